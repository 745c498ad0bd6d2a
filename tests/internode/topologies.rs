//! Nodes of various sizes, emulated by separate processes that talk over TCP.

use anyhow::{Result, ensure};
use ferry::{Group, GroupOptions, Link, LowLatencyOptions};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Memory, Pattern, on_both_executors};
use googletest::prelude::{expect_eq, expect_le, gtest};

/// On the CPU each rank is a process. On a GPU each node is one, because processes that share a GPU
/// run in time slices, which is slow.
fn job(executor: Executor, sizes: &[usize]) -> Job {
    Job::of_nodes(executor, sizes, if executor.is_gpu() { 8 } else { 1 })
}

fn tour(job: Job, sizes: &[usize], link: Link) -> Result<()> {
    let nodes: Vec<usize> =
        sizes.iter().enumerate().flat_map(|(node, &size)| vec![node; size]).collect();
    let tour = Tour::new(nodes.len());
    job.check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &tour.options().link(link))?;
        ensure!((group.nodes(), group.link()) == (nodes.clone(), Some(Link::Tcp)));
        tour.check_rank(&mut group)
    })
}

fn over_tcp(executor: Executor, sizes: &[usize]) -> Result<()> {
    tour(job(executor, sizes), sizes, Link::Tcp)
}

/// Batches of different sizes, far larger than the staging, so that they go in many rounds.
pub const LARGE_BATCHES: layer::Scenario = layer::Scenario {
    ranks: 8,
    tokens: &[16384, 8192],
    hidden: 32,
    experts: 64,
    topk: 8,
    pattern: Pattern::Uniform,
    memories: &[Memory::Mixed],
    staging_bytes: 1 << 20,
    ..layer::BASE
};

fn large_batches_on_four_nodes(executor: Executor) -> Result<()> {
    let scenario = LARGE_BATCHES;
    job(executor, &[2; 4]).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &scenario.options().link(Link::Tcp))?;
        scenario.check_rank(&mut group)?;
        layer::Scenario { pattern: Pattern::OneRank, ..scenario }.check_rank(&mut group)
    })
}

/// Rows of DeepSeek-V3's size. They make puts of about a megabyte, which alternate between the TCP
/// streams.
pub fn headline_rows(ranks: usize) -> (layer::Scenario, step::Scenario) {
    let (hidden, pattern) = (7168, Pattern::Uniform);
    let layer = layer::Scenario { ranks, tokens: &[400, 130], hidden, pattern, ..layer::BASE };
    let step =
        step::Scenario { ranks, tokens: &[64], max_tokens: 64, hidden, pattern, ..step::BASE };
    (layer, step)
}

fn the_headline_rows(executor: Executor) -> Result<()> {
    let (layer, step) = headline_rows(4);
    job(executor, &[2, 2]).check(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &step.options().link(Link::Tcp))?;
        layer.check_rank(&mut group)?;
        step.check_rank(&mut group)
    })
}

/// One rank has every expert of every token, so it returns several times as many rows as its
/// outgoing buffer holds.
pub const HOT_RANK: step::Scenario = step::Scenario {
    ranks: 12,
    tokens: &[16, 16, 9],
    experts: 96,
    topk: 8,
    pattern: Pattern::OneRank,
    ..step::BASE
};

fn a_hot_rank_returns_its_rows_in_batches(executor: Executor) -> Result<()> {
    HOT_RANK.check(executor.spread(4, 1))
}

on_both_executors! {
    two_nodes_of_one => |on| over_tcp(on, &[1, 1]),
    two_nodes_of_two => |on| over_tcp(on, &[2, 2]),
    two_nodes_of_four => |on| over_tcp(on, &[4, 4]),
    four_nodes_of_two => |on| over_tcp(on, &[2; 4]),
    unequal_nodes => |on| over_tcp(on, &[3, 4, 1]),
    large_batches_on_four_nodes,
    the_headline_rows,
    a_hot_rank_returns_its_rows_in_batches,
}

#[gtest]
fn five_nodes_of_eight() -> Result<()> {
    over_tcp(Executor::CPU, &[8; 5])
}

#[gtest]
fn over_ipv6() -> Result<()> {
    tour(job(Executor::CPU, &[2, 1]).bootstrap_at("[::1]"), &[2, 1], Link::Tcp)
}

/// Verbs fail on one rank, as they do on EFA or in a container without the NICs.
#[gtest]
fn where_verbs_do_not_work_the_default_is_tcp() -> Result<()> {
    let job = job(Executor::CPU, &[1, 2])
        .variable("NCCL_IB_DISABLE", |rank| u8::from(rank == 2).to_string());
    tour(job, &[1, 2], Link::Auto)
}

#[gtest]
fn a_single_node_needs_no_link() -> Result<()> {
    let tour = Tour::new(2);
    job(Executor::CPU, &[2]).variable("NCCL_SOCKET_IFNAME", |_| "none".to_owned()).check(
        |device, rendezvous| {
            let mut group = Group::join(&device, rendezvous, &tour.options().link(Link::Verbs))?;
            ensure!(group.link().is_none());
            tour.check_rank(&mut group)
        },
    )
}

/// The window has 3 MiB of staging for each rank, under 4 MiB of tables, and four slots. A slot has a
/// message of 1.78 MiB from each node, and 14 MiB of returned rows.
#[gtest]
fn memory_follows_tokens_and_not_experts() -> Result<()> {
    let bytes = |nodes: usize, experts| {
        let room = LowLatencyOptions::new(128, 7168, experts, 8);
        GroupOptions::default().arena_bytes(0).low_latency(room).cluster_bytes(&vec![8; nodes])
    };
    let mebibytes = |bytes: ferry::ClusterBytes| (bytes.window >> 20, bytes.wire >> 20);
    expect_eq!(mebibytes(bytes(2, 256)?), (122, 202));
    expect_eq!(mebibytes(bytes(8, 256)?), (308, 418));
    expect_le!(mebibytes(bytes(8, 4096)?).1, 418 + 15);
    Ok(())
}
