//! Hundreds of ranks, and many orders of arrival.

use std::fs;

use anyhow::{Result, ensure};
use ferry::{Group, GroupOptions, Link, ReturnPath};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Memory, on_both_executors};
use googletest::prelude::gtest;

/// A layer with a few tokens on each rank, which takes several rounds, and a step of the same size.
fn small(ranks: usize) -> (layer::Scenario, step::Scenario) {
    let (hidden, experts, topk) = (8, ranks + 7, 8);
    let layer = layer::Scenario {
        ranks,
        tokens: &[1, 0, 3, 2],
        hidden,
        experts,
        topk,
        memories: &[Memory::Mixed],
        staging_bytes: 320 * ranks.max(288),
        ..layer::BASE
    };
    (
        layer,
        step::Scenario {
            ranks,
            tokens: &[1, 2, 0],
            max_tokens: 2,
            hidden,
            experts,
            topk,
            ..step::BASE
        },
    )
}

fn check_both(group: &mut Group) -> Result<()> {
    let (layer, step) = small(group.ranks());
    layer.check_rank(group)?;
    step.check_way(group, step::WAYS[1], 0)
}

fn on_threads(executor: Executor, ranks: usize) -> Result<()> {
    let (layer, step) = small(ranks);
    executor
        .run(ranks, &layer.options().arena_bytes(16 << 20).low_latency(step.room()), check_both)
        .map(drop)
}

#[gtest]
fn on_the_simulated_link_512_ranks_in_64_nodes() -> Result<()> {
    on_threads(Executor::CPU.across(64, Link::Simulated(512)), 512)
}

#[gtest]
fn on_the_simulated_link_1024_ranks_in_17_nodes() -> Result<()> {
    on_threads(Executor::CPU.across(17, Link::Simulated(1024)), 1024)
}

#[gtest]
fn puts_may_arrive_in_any_order() -> Result<()> {
    (0..12).try_for_each(|seed| {
        let (ranks, nodes) = (3 + seed % 5, 2 + seed % 3);
        let (tour, executor) =
            (Tour::new(ranks), Executor::CPU.across(nodes, Link::Simulated(seed as u64)));
        executor.run(ranks, &tour.options(), |group| tour.check_rank(group)).map(drop)
    })
}

#[gtest]
fn over_real_sockets_256_ranks() -> Result<()> {
    let (layer, step) = small(256);
    let options = layer.options().arena_bytes(16 << 20).link(Link::Tcp).low_latency(step.room());
    Job::of_nodes(Executor::CPU, &[8; 32], 8)
        .check(|device, rendezvous| check_both(&mut Group::join(&device, rendezvous, &options)?))
}

/// A rank has seven sockets to the other ranks of its node. To each other node it has three: one
/// for control and two for data.
#[gtest]
fn on_rails_connections_grow_with_nodes() -> Result<()> {
    let (layer, step) = small(32);
    let options = layer.options().arena_bytes(0).link(Link::Tcp);
    let with = |path| options.clone().low_latency(step.room().return_path(path));
    let choices = [with(ReturnPath::Rail), with(ReturnPath::NodeSums), options.clone()];
    Job::each(&choices, 1, |_| Job::of_nodes(Executor::CPU, &[8; 4], 1), count_sockets)
}

fn count_sockets(options: &GroupOptions, job: Job) -> Result<()> {
    job.check(|device, rendezvous| {
        let is_socket = |entry: &fs::DirEntry| {
            fs::read_link(entry.path())
                .is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
        };
        let sockets =
            || anyhow::Ok(fs::read_dir("/proc/self/fd")?.flatten().filter(is_socket).count());
        let before = sockets()?;
        let mut group = Group::join(&device, rendezvous, options)?;
        let sockets = sockets()? - before;
        ensure!(sockets == 7 + 3 * 3, "it has {sockets} sockets");
        Ok(group.barrier()?)
    })
}

/// With more than 32 nodes, or 32 ranks in a node, each lane of a warp must handle more than one.
fn more_than_32(executor: Executor, nodes: usize) -> Result<()> {
    let ranks = 34;
    let (layer, step) = small(ranks);
    let options =
        layer.options().sms(2).arena_bytes(16 << 20).link(Link::Tcp).low_latency(step.room());
    Job::new(executor, 2, 17).check(|device, rendezvous| {
        let node = rendezvous.rank().min(nodes - 1);
        check_both(&mut Group::join(&device, rendezvous.on_node(&node.to_string()), &options)?)
    })
}

on_both_executors! {
    more_than_32_nodes => |on| more_than_32(on, 34),
    more_than_32_ranks_in_a_node => |on| more_than_32(on, 2),
}
