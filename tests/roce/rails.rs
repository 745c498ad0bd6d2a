//! The return paths of a low-latency combine: which fabrics they need, and what they post.

use std::process::Command;

use anyhow::{Result, ensure};
use ferry::Link;
use googletest::prelude::{expect_eq, gtest};

use crate::fabric::Change;
use crate::{job, refused, tour};

/// Ranks 0 and 2 keep the switch, and ranks 1 and 3 get another.
fn rail_only() -> Result<Change> {
    Change::new(
        "[ $n != 1 ] || ip link add rail up type bridge mcast_snooping 0; \
         [ $((n % 2)) = 1 ] || ip link set p$n master rail; ip neighbour flush dev e$n",
        "ip link set p$n master switch; ip neighbour flush dev e$n; [ $n != 4 ] || ip link del rail",
    )
}

#[gtest]
fn on_a_rail_only_fabric_both_modes_work_with_one_rounding() -> Result<()> {
    let _rails = rail_only()?;
    let job = job(&[2, 2], 18).variable("FERRY_RETURN_PATH", |_| "rail".to_owned());
    tour(job, 4, Link::Auto, Link::Verbs)
}

#[gtest]
fn on_a_rail_only_fabric_direct_returns_are_refused_with_the_cure() -> Result<()> {
    let _rails = rail_only()?;
    let job = job(&[2, 2], 18).variable("NCCL_IB_RETRY_CNT", |_| "1".to_owned());
    refused(job, &["cannot reach rank", "set FERRY_RETURN_PATH=rail"])
}

/// The work requests of each rank in one step of two nodes of two.
fn work_requests(arguments: &str) -> Result<usize> {
    let output = Command::new("./ferry")
        .args("run --ranks 4 --nodes 2 --link verbs --mode low-latency --tokens 16".split(' '))
        .args(arguments.split(' '))
        .envs([("NCCL_IB_RETRY_CNT", "6"), ("NCCL_IB_TIMEOUT", "18")])
        .env("NCCL_IB_ADAPTIVE_ROUTING", "1")
        .env("FERRY_LOG", "ferry_link::verbs::driver=trace")
        .output()?;
    let log = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{log}");
    let counts =
        log.lines().filter_map(|line| Some(line.split_once("work_requests=")?.1.parse::<usize>()));
    // The command puts a barrier before and after each call, which takes one.
    Ok(counts.sum::<Result<usize, _>>()? / 4 - 4)
}

/// A step puts two messages to each other node, and rows to each of its ranks or only to one. With
/// adaptive routing, a put of more than 8 KiB takes a second work request for its signal.
#[gtest]
fn a_step_posts_a_few_work_requests_for_each_node() -> Result<()> {
    expect_eq!(work_requests("--hidden 8 --return-path direct")?, 2 + 2);
    expect_eq!(work_requests("--hidden 8 --return-path node-sums")?, 2 + 1);
    expect_eq!(work_requests("--hidden 1024 --return-path node-sums")?, 2 + 1 + 2);
    Ok(())
}
