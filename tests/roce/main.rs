//! The verbs link through real libibverbs, on Soft-RoCE. This program runs as root in the guest of
//! `tools/guest`, one test at a time, and changes that guest's network.

mod doctor;
mod fabric;
mod rails;
#[allow(dead_code)]
#[path = "../faults/replacement.rs"]
mod replacement;
#[allow(dead_code)]
#[path = "../faults/work.rs"]
mod work;

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ferry::{DType, Error, Group, GroupOptions, Link};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Memory, Pattern, failure};
use googletest::prelude::{expect_eq, gtest};
use serde_json::{Value, json};

use crate::fabric::{
    Change, counters, for_each_adapter, with_a_narrow_hop, with_known_addresses, without_arp,
    without_ipv4,
};
use crate::replacement::{Loss, Story};

/// A job whose adapters retry 6 times, because Soft-RoCE takes 7 to mean for ever. `timeout` is
/// `NCCL_IB_TIMEOUT`, which must be long under emulation.
fn job(sizes: &[usize], timeout: u8) -> Job {
    let job =
        Job::of_nodes(Executor::CPU, sizes, 1).variable("NCCL_IB_RETRY_CNT", |_| "6".to_owned());
    job.variable("NCCL_IB_TIMEOUT", |_| timeout.to_string())
}

fn tour(job: Job, ranks: usize, choice: Link, expected: Link) -> Result<()> {
    let tour = Tour::new(ranks);
    job.check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &tour.options().link(choice))?;
        ensure!(group.link() == Some(expected), "the link is {:?}", group.link());
        tour.check_rank(&mut group)
    })
}

fn verbs() -> GroupOptions {
    Tour::new(2).options().link(Link::Verbs)
}

/// Every rank must fail to join, with all of `causes` in its error.
fn refused(job: Job, causes: &[&str]) -> Result<()> {
    job.check(|device, rendezvous| {
        let error = Group::join(&device, rendezvous, &verbs()).err().context("it joined")?;
        let text = error.to_string();
        ensure!(
            matches!(error, Error::Link { .. }) && causes.iter().all(|cause| text.contains(cause)),
            "{text}"
        );
        Ok(())
    })
}

#[gtest]
fn two_nodes_over_ipv4_by_default() -> Result<()> {
    let _no_ipv6 = Change::new(
        "ip -6 address del 2001:db8::$n/64 dev e$n",
        "ip -6 address add 2001:db8::$n/64 dev e$n",
    )?;
    tour(job(&[2, 2], 18), 4, Link::Auto, Link::Verbs)
}

#[gtest]
fn unequal_nodes() -> Result<()> {
    tour(job(&[3, 4, 1], 18), 8, Link::Verbs, Link::Verbs)
}

#[gtest]
fn four_nodes_on_an_ipv6_only_fabric_need_no_setting() -> Result<()> {
    let _no_ipv4 = without_ipv4()?;
    tour(job(&[1; 4], 18).bootstrap_at("[::1]"), 4, Link::Auto, Link::Verbs)
}

#[gtest]
fn large_batches_and_large_puts() -> Result<()> {
    let many = layer::Scenario {
        ranks: 2,
        tokens: &[16384, 8192],
        hidden: 8,
        pattern: Pattern::Uniform,
        memories: &[Memory::Mixed],
        ..layer::BASE
    };
    job(&[1, 1], 18).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &many.options().link(Link::Verbs))?;
        many.check_rank(&mut group)?;
        layer::Scenario { tokens: &[150, 40], hidden: 7168, ..many }.check_rank(&mut group)
    })
}

#[gtest]
fn with_adaptive_routing_every_signal_may_follow_its_bytes_in_a_write_of_its_own() -> Result<()> {
    let job = job(&[2, 1], 18).variable("NCCL_IB_ADAPTIVE_ROUTING", |_| "1".to_owned());
    tour(job.variable("NCCL_IB_AR_THRESHOLD", |_| "0".to_owned()), 3, Link::Verbs, Link::Verbs)
}

#[gtest]
fn ranks_may_differ_in_their_number_of_queue_pairs() -> Result<()> {
    let count = |rank: usize| ["1", "3"][rank].to_owned();
    tour(
        job(&[1, 1], 18).variable("NCCL_IB_QPS_PER_CONNECTION", count),
        2,
        Link::Verbs,
        Link::Verbs,
    )
}

/// As in a pod with SR-IOV, sysfs lists all four adapters, but only the last has its device file.
#[gtest]
fn adapters_that_do_not_open_are_passed_over() -> Result<()> {
    let _hidden = Change::new(
        "[ $n = 4 ] || mv /dev/infiniband/uverbs$((n - 1)) /dev/hidden$n",
        "[ ! -e /dev/hidden$n ] || mv /dev/hidden$n /dev/infiniband/uverbs$((n - 1))",
    )?;
    tour(job(&[1, 1], 18), 2, Link::Verbs, Link::Verbs)
}

#[gtest]
fn a_failure_gives_what_the_adapter_has_reported() -> Result<()> {
    let _restore = Change::new("true", "ip link set p$n up")?;
    job(&[1, 1], 15).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &verbs())?;
        group.barrier()?;
        if group.rank() == 0 {
            Change::apply("ip link set p$n down")?;
        }
        Job::gather(group.rank(), 2)?;
        let error = failure(&mut group, Group::barrier)?;
        ensure!(error.contains("has reported that") && error.contains("port went down"), "{error}");
        Ok(())
    })
}

#[gtest]
fn refusals_keep_their_order_and_a_death_is_named() -> Result<()> {
    let processes = job(&[1, 1], 18).run(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &verbs())?;
        let ids = device.empty(1, 1, DType::F32)?;
        for _ in 0..20 {
            ensure!(group.layout(&ids, 4).is_err());
            group.barrier()?;
        }
        group.synchronize()?;
        if group.rank() == 1 {
            std::process::exit(9);
        }
        let error = failure(&mut group, Group::barrier)?;
        ensure!(error.ends_with("needs rank 1, which has died"), "{error}");
        Ok(())
    })?;
    expect_eq!(processes[1].status.code(), Some(9));
    processes[0].check()
}

/// Rank 0 takes over the forwarding of rank 1, and then rank 2 that of rank 3.
#[gtest]
fn the_survivors_of_a_killed_and_of_a_stopped_rank_carry_on() -> Result<()> {
    let step = step::Scenario { hidden: 64, ..step::BASE };
    let layer = layer::Scenario { hidden: 64, memories: &[Memory::Caller], ..layer::BASE };
    let options = step.options().staging_bytes(1 << 20).link(Link::Verbs).masking(true);
    let processes = job(&[2, 2], 18).run(|device, rendezvous| {
        let rank = rendezvous.rank();
        Job::gather(rank, 4)?;
        let mut group =
            Group::join(&device, rendezvous, &options.clone().timeout(Duration::from_secs(6)))?;
        let stop = "kill -STOP $PPID; for _ in $(seq 150); do [ -e /tmp/lost3 ] || sleep 0.2; done; \
                    kill -KILL $PPID";
        let harms = [(1, "kill -KILL $PPID", "has died"), (3, stop, "stopped or cut off")];
        for (victim, script, cause) in harms {
            if rank == victim {
                Command::new("sh").args(["-c", script]).status()?;
            }
            let error = failure(&mut group, Group::barrier)?;
            ensure!(error.contains(&format!("rank {victim}")) && error.ends_with(cause), "{error}");
            group.recover(0)?;
            fs::write(format!("/tmp/lost{victim}"), "")?;
            layer.check_rank(&mut group)?;
            step.check_way(&mut group, step::WAYS[1], victim)?;
        }
        ensure!(group.masked() == [1, 3]);
        Ok(())
    })?;
    processes.iter().step_by(2).try_for_each(|process| process.check())
}

/// Wire memory gets new pages, so a registration from before would deliver rows to the old ones.
#[gtest]
fn a_group_resumes_with_its_wire_memory_registered_anew() -> Result<()> {
    let step = step::Scenario { hidden: 64, ..step::BASE };
    let options = step.options().staging_bytes(1 << 20).link(Link::Verbs);
    job(&[2, 2], 18).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &options)?;
        step.check_way(&mut group, step::WAYS[1], 0)?;
        group.suspend()?;
        ensure!(group.memory().wire == 0);
        group.resume()?;
        step.check_way(&mut group, step::WAYS[1], 1)
    })
}

/// Rank 3's port drops everything. With low-latency mode, rank 3 is connected to both ranks of the
/// other node, and alone is masked. Without it, rank 3 is connected to rank 1, which is masked
/// too. Rank 0 then takes over, and alone sees the new connection fail, because it has to look up
/// the address.
#[gtest]
fn a_port_that_drops_everything_does_not_cost_the_other_node() -> Result<()> {
    let layer = layer::Scenario { hidden: 64, memories: &[Memory::Caller], ..layer::BASE };
    let normal = layer.options().link(Link::Verbs).masking(true);
    let cases = [
        (normal.clone().low_latency(step::BASE.room()), "true", &[3][..]),
        (normal, "[ $n != 1 ] || ip neighbour del 192.0.2.4 dev e1", &[1, 3]),
    ];
    let play = |(options, forget, masked): &(GroupOptions, &str, &[usize]), job: Job| {
        let _known = with_known_addresses()?;
        let _restore = Change::new(forget, "tc qdisc del dev p4 root 2>/dev/null || true")?;
        job.check(|device, rendezvous| {
            let mut group = Group::join(&device, rendezvous, options)?;
            if group.rank() == 0 {
                for_each_adapter("tc qdisc replace dev p4 root netem loss 100%")?;
            }
            Job::gather(group.rank(), 4)?;
            failure(&mut group, |group| (0..3).try_for_each(|_| group.barrier()))?;
            let recovered = group.recover(0);
            if masked.contains(&group.rank()) {
                ensure!(matches!(recovered, Err(Error::Link { .. })), "{recovered:?}");
                return Ok(());
            }
            ensure!(recovered == Ok(0) && group.masked() == *masked, "{:?}", group.masked());
            layer.check_rank(&mut group)
        })
    };
    Job::each(&cases, 1, |_| job(&[2, 2], 16), play)
}

/// Rank 0's only connection works, so it must learn the cause from the others. The group's timeout
/// is shorter than the adapters' own.
#[gtest]
fn a_path_that_only_other_ranks_use_is_explained_on_all() -> Result<()> {
    let _known = with_known_addresses()?;
    let _silent = Change::new(
        "tc qdisc replace dev p4 root netem loss 100%",
        "tc qdisc del dev p4 root 2>/dev/null || true",
    )?;
    let options =
        GroupOptions::default().arena_bytes(0).link(Link::Verbs).timeout(Duration::from_secs(10));
    job(&[2, 2], 22).check(|device, rendezvous| {
        let error =
            Group::join(&device, rendezvous, &options).err().context("it joined")?.to_string();
        ensure!(
            error.contains("(rxe4:1, GID ") && error.contains("did not complete in 5.0s"),
            "{error}"
        );
        Ok(())
    })
}

#[gtest]
fn packets_may_be_lost_and_reordered() -> Result<()> {
    let _lossy = Change::new(
        "tc qdisc add dev p$n root netem loss 2% delay 1ms reorder 25%",
        "tc qdisc del dev p$n root",
    )?;
    let retries = || counters("completer_retry_err").map(|each| each.iter().sum::<u64>());
    let before = retries()?;
    tour(job(&[2, 1], 15), 3, Link::Verbs, Link::Verbs)?;
    ensure!(retries()? > before, "nothing was sent again");
    Ok(())
}

#[gtest]
fn an_address_that_does_not_answer_at_first_is_asked_again() -> Result<()> {
    let deaf = without_arp()?;
    let job = job(&[1, 1], 18);
    let join = |device, rendezvous| Ok(Group::join(&device, rendezvous, &verbs())?.barrier()?);
    if !Job::is_parent() {
        return job.check(join);
    }
    let answer_late = thread::spawn(move || {
        let is_asked = || for_each_adapter("ip -4 neighbour | grep -q INCOMPLETE").is_ok();
        let was_asked = (0..300).any(|_| (thread::sleep(Duration::from_millis(100)), is_asked()).1);
        // The kernel gives up after one second.
        thread::sleep(Duration::from_millis(1500));
        drop(deaf);
        was_asked
    });
    let outcome = job.check(join);
    ensure!(answer_late.join().unwrap(), "no address was looked up");
    outcome
}

#[gtest]
fn an_address_that_never_answers_is_named() -> Result<()> {
    let _deaf = without_arp()?;
    refused(
        job(&[1, 1], 18).variable("NCCL_IB_RETRY_CNT", |_| "1".to_owned()),
        &[" 192.0.2.1, IPv4, RoCE v2) cannot reach rank 1 (rxe2:1", "did not answer in 2 tries"],
    )
}

#[gtest]
fn the_ends_agree_on_the_smaller_mtu() -> Result<()> {
    let _narrow = Change::new("ip link set e2 mtu 1500", "ip link set e2 mtu 4200")?;
    tour(job(&[1, 1], 18), 2, Link::Verbs, Link::Verbs)
}

#[gtest]
fn a_switch_with_a_smaller_mtu_shows_at_set_up() -> Result<()> {
    let _narrow = with_a_narrow_hop()?;
    refused(job(&[1, 1], 15), &["status 12", "a switch's MTU"])
}

#[gtest]
fn mismatched_address_families_are_named() -> Result<()> {
    let job = job(&[1, 1], 18)
        .variable("NCCL_IB_ADDR_FAMILY", |rank| ["AF_INET", "AF_INET6"][rank].to_owned());
    refused(
        job,
        &[
            "rank 0 (rxe1:1, GID ",
            " 192.0.2.1, IPv4, RoCE v2) and rank 1 (rxe2:1, GID ",
            " 2001:db8::2, IPv6, RoCE v2) have no address family in common",
        ],
    )
}

#[gtest]
fn a_dead_port_that_a_rank_must_use_is_named() -> Result<()> {
    let _dead = Change::new("ip link set p2 down", "ip link set p2 up")?;
    let job = job(&[1, 1], 18).variable("NCCL_IB_HCA", |rank| format!("rxe{}", rank + 1));
    refused(
        job,
        &[
            "the link of rank 1 failed: no port that NCCL_IB_HCA=rxe2 admits is active",
            "rxe2:1 is DOWN",
        ],
    )
}

#[gtest]
fn a_dead_port_is_passed_over() -> Result<()> {
    let _dead = Change::new("ip link set p2 down", "ip link set p2 up")?;
    tour(job(&[1, 1], 18), 2, Link::Auto, Link::Verbs)
}

#[gtest]
fn on_a_fabric_that_drops_everything_the_default_is_tcp() -> Result<()> {
    let _silent =
        Change::new("tc qdisc add dev p$n root netem loss 100%", "tc qdisc del dev p$n root")?;
    tour(job(&[1, 1], 15), 2, Link::Auto, Link::Tcp)
}

#[gtest]
fn a_port_that_dies_in_a_job_is_status_12_in_words() -> Result<()> {
    let _restore = Change::new("true", "tc qdisc del dev p2 root 2>/dev/null || true")?;
    job(&[1, 1], 15).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &verbs())?;
        group.barrier()?;
        if group.rank() == 0 {
            for_each_adapter("tc qdisc replace dev p2 root netem loss 100%")?;
        }
        let error = failure(&mut group, |group| (0..3).try_for_each(|_| group.barrier()))?;
        let words = [
            "(rxe1:1, GID ",
            " 192.0.2.1, IPv4, RoCE v2)",
            "(rxe2:1, GID ",
            " 192.0.2.2, IPv4, RoCE v2)",
            "status 12",
            "Likely causes",
        ];
        ensure!(words.iter().all(|word| error.contains(word)), "{error}");
        Ok(())
    })
}

#[gtest]
fn the_granite_routing_verifies_on_two_and_four_nodes() -> Result<()> {
    for (nodes, mode) in [(2, "normal"), (4, "normal"), (2, "low-latency"), (4, "low-latency")] {
        let arguments =
            format!("run --link verbs --nodes {nodes} --mode {mode} --ranks 4 --tokens 32 --json");
        let output = Command::new("./ferry").args(arguments.split(' ')).output()?;
        ensure!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let report: Value = serde_json::from_slice(&output.stdout)?;
        expect_eq!(
            [&report["verified"], &report["link"], &report["nodes"]],
            [&json!(true), &json!("verbs"), &json!(nodes)]
        );
    }
    Ok(())
}

#[gtest]
fn a_new_process_takes_the_place_of_a_killed_rank_0() -> Result<()> {
    let story = Story { nodes: &[0, 0, 1], lost: &[0], loss: Loss::Killed, link: Link::Verbs };
    story.check(&job(&[4], 18).run(|device, process| story.play(&device, process.rank()))?)
}

/// The rows are large enough that their puts are striped.
#[gtest]
fn two_ranks_stripe_their_puts_over_two_adapters_each() -> Result<()> {
    let memories = &[Memory::Caller];
    let layer = layer::Scenario { ranks: 2, tokens: &[100], hidden: 2048, memories, ..layer::BASE };
    let before = counters("sent_pkts")?;
    job(&[1, 1], 18).variable("FERRY_PORTS_PER_RANK", |_| "2".to_owned()).check(
        |device, rendezvous| {
            layer.check_rank(&mut Group::join(
                &device,
                rendezvous,
                &layer.options().link(Link::Verbs),
            )?)
        },
    )?;
    let after = counters("sent_pkts")?;
    let packets: Vec<u64> = after.iter().zip(before).map(|(now, then)| now - then).collect();
    let mean = packets.iter().sum::<u64>() / 4;
    // A row is one packet. A rank sends nearly 100 in each of two calls, so a port has half of 200.
    ensure!(
        (90..120).contains(&mean) && packets.iter().all(|&own| own.abs_diff(mean) < 10),
        "{packets:?}"
    );
    Ok(())
}
