//! The libfabric link on the real library's software providers, behind a stand-in that imposes EFA's
//! restrictions: `rust/link/doubles/strict_fabric.rs`.

#[allow(dead_code)]
#[path = "../faults/replacement.rs"]
mod replacement;
#[allow(dead_code)]
#[path = "../faults/work.rs"]
mod work;

use std::process::Command;
use std::{env, fs, path};

use anyhow::{Context, Result, ensure};
use ferry::{Error, Group, Link};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Memory, Pattern};
use googletest::prelude::{expect_eq, gtest};
use serde_json::{Value, json};

use crate::replacement::{Loss, Story};

/// The variables with which a process loads the stand-in, and that the real library.
fn variables(provider: &str, ports: usize) -> Result<[(&'static str, String); 4]> {
    let stamp = fs::canonicalize(env::var("FERRY_TEST_LIBFABRIC_STAMP")?)?;
    let text = |path: path::PathBuf| path.display().to_string();
    Ok([
        ("LD_PRELOAD", text(path::absolute(env::var("FERRY_TEST_STRICT_FABRIC")?)?)),
        ("FERRY_TEST_LIBFABRIC", text(stamp.with_file_name("env/lib/libfabric.so.1"))),
        ("FI_PROVIDER", provider.to_owned()),
        ("FERRY_PORTS_PER_RANK", ports.to_string()),
    ])
}

fn job(sizes: &[usize], provider: &str, ports: usize) -> Job {
    let set = |job: Job, (name, value): (_, String)| job.variable(name, |_| value.clone());
    variables(provider, ports)
        .unwrap()
        .into_iter()
        .fold(Job::of_nodes(Executor::CPU, sizes, 1), set)
}

fn reordered_writes() -> Result<u64> {
    // SAFETY: the library is loaded already, and the type is the stand-in's.
    unsafe {
        Ok(libloading::Library::new("libfabric.so.1")?
            .get::<extern "C" fn() -> u64>("double_reordered")?())
    }
}

#[gtest]
fn every_call_works_on_each_topology() -> Result<()> {
    let cases: [(&[usize], _, _); 7] = [
        (&[1, 1], "tcp", 1),
        (&[2, 2], "tcp", 1),
        (&[2, 2], "shm", 1),
        (&[2, 2], "tcp", 4),
        (&[4, 4], "tcp", 1),
        (&[2; 4], "tcp", 1),
        (&[3, 4, 1], "tcp", 2),
    ];
    Job::each(
        &cases,
        1,
        |&(sizes, provider, ports)| job(sizes, provider, ports),
        |_, job| {
            job.check(|device, rendezvous| {
                let tour = Tour::new(rendezvous.ranks());
                let group =
                    &mut Group::join(&device, rendezvous, &tour.options().link(Link::Libfabric))?;
                ensure!(group.link() == Some(Link::Libfabric));
                tour.check_rank(group)?;
                ensure!(reordered_writes()? > 0, "the stand-in has kept the order");
                Ok(())
            })
        },
    )
}

/// Rows of DeepSeek-V3's size make puts that are striped, and small staging makes many rounds.
#[gtest]
fn large_puts_and_a_hot_rank_cross_three_ports() -> Result<()> {
    let (ranks, hidden, pattern) = (4, 7168, Pattern::Uniform);
    let memories = &[Memory::Mixed];
    let layer =
        layer::Scenario { ranks, tokens: &[400, 130], hidden, pattern, memories, ..layer::BASE };
    let step =
        step::Scenario { ranks, tokens: &[64], max_tokens: 64, hidden, pattern, ..step::BASE };
    job(&[2, 2], "tcp", 3).check(|device, rendezvous| {
        let options = step.options().staging_bytes(4 << 20).link(Link::Libfabric);
        let group = &mut Group::join(&device, rendezvous, &options)?;
        layer.check_rank(group)?;
        step.check_way(group, step::WAYS[0], 0)?;
        step::Scenario { pattern: Pattern::OneRank, ..step }.check_way(group, step::WAYS[1], 1)
    })
}

#[gtest]
fn a_killed_rank_is_masked_and_replaced() -> Result<()> {
    let story = Story { nodes: &[0, 0, 1], lost: &[2], loss: Loss::Killed, link: Link::Libfabric };
    story.check(&job(&[4], "tcp", 2).run(|device, process| story.play(&device, process.rank()))?)
}

#[gtest]
fn a_rank_without_a_provider_is_named_on_all() -> Result<()> {
    let job =
        job(&[1, 2], "tcp", 1).variable("FI_PROVIDER", |rank| ["tcp", "efa"][rank / 2].to_owned());
    job.check(|device, rendezvous| {
        let options = Tour::new(3).options().link(Link::Libfabric);
        let error = Group::join(&device, rendezvous, &options).err().context("it joined")?;
        ensure!(
            matches!(&error, Error::Link { rank: 2, cause } if cause.contains("FI_PROVIDER")),
            "{error}"
        );
        Ok(())
    })
}

#[gtest]
fn the_doctor_times_every_pair() -> Result<()> {
    [1, 2].into_iter().try_for_each(check_doctor)
}

fn check_doctor(ports: usize) -> Result<()> {
    let mut doctor = Command::new(env::var("FERRY_PROGRAM")?);
    doctor.args("doctor --device cpu --nodes 2 --link libfabric --json".split(' '));
    let output = doctor.envs(variables("tcp", ports)?).output()?;
    ensure!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout)?;
    expect_eq!(report["link"]["value"], json!("libfabric"));
    expect_eq!(report["ranks"][0]["port"]["value"], json!("lo"));
    let pairs = report["pairs"].as_array().context("there are no pairs")?;
    let over_link: Vec<&Value> = pairs.iter().filter(|pair| pair["link"] == "libfabric").collect();
    let are_timed = over_link.iter().all(|pair| pair["gbps"][0].as_f64() > Some(0.0));
    ensure!(!over_link.is_empty() && are_timed, "{pairs:?}");
    Ok(())
}
