//! Which pairs are tried, what counts as slow, and which link is predicted.

use std::collections::BTreeSet;

use ferry_core::Topology;
use ferry_link::Link;
use ferry_link::probe::Status;
use googletest::prelude::*;

use crate::diagnostics::{against_ports, predict_link};
use crate::plan::{is_slow, ordered, peers, rails, rounds, typical};
use crate::transfers::Totals;
use crate::update::Pair;

#[gtest]
fn the_rounds_have_every_connection_of_normal_mode_once() {
    for sizes in [&[1, 1][..], &[3, 4, 1], &[2; 7], &[64, 1]] {
        let topology = Topology::of_sizes(sizes).unwrap();
        let (pairs, ranks) = (rails(&topology), topology.ranks());
        let partners: Vec<_> = (0..ranks).map(|rank| rounds(&pairs, ranks, rank)).collect();
        for (rank, own) in partners.iter().enumerate() {
            let mut met: Vec<usize> = own.iter().flatten().copied().collect();
            met.sort_unstable();
            expect_eq!(met, topology.rail(rank));
            for (round, partner) in own.iter().enumerate() {
                expect_true!(partner.is_none_or(|partner| partners[partner][round] == Some(rank)));
            }
            for peer in peers(&topology, rank) {
                expect_true!(peers(&topology, peer).contains(&rank));
            }
        }
    }
}

#[gtest]
fn the_largest_job_has_a_round_for_each_node() {
    let topology = Topology::of_sizes(&[8; 128]).unwrap();
    let pairs = rails(&topology);
    let nodes = pairs.iter().map(|pair| ordered(pair[0] / 8, pair[1] / 8));
    expect_eq!(nodes.collect::<BTreeSet<_>>().len(), 128 * 127 / 2);
    expect_le!(rounds(&pairs, 1024, 0).len(), 128);
    // The rail, and the other seven of each neighbouring node.
    expect_eq!(peers(&topology, 11).len(), 127 + 14);
}

#[gtest]
fn one_slow_node_of_three_stands_out() {
    let rates = [48.0, 47.0, 5.0, 6.0, 5.0, 6.0];
    let typical = typical(rates.into_iter()).unwrap();
    expect_eq!(rates.map(|rate| is_slow(rate, typical)), [false, false, true, true, true, true]);
}

#[gtest]
fn a_fabric_that_is_slow_throughout_is_judged_by_its_ports() {
    let detail = |gbps: f64, nominal: f64| {
        let (link, gbps) = ("verbs".to_owned(), Some([gbps, 50.0]));
        let pair = Pair { link, ranks: [0, 1], status: Status::Ok, gbps, detail: None };
        against_ports(&[pair], &[Some(50.0), Some(nominal)]).map(|finding| finding.detail)
    };
    expect_that!(detail(5.0, 50.0), some(eq("the typical pair reaches 10.0% of its ports' rate")));
    expect_eq!(detail(5.0, 12.5), None);
}

#[gtest]
fn the_predicted_link_follows_the_trial_of_verbs_only_if_the_choice_is_automatic() {
    let across =
        ", and the trial of verbs passes only along the rails, so low-latency mode takes TCP";
    for (asked, failed_and_on_rails, link, why) in [
        (Link::Auto, None, Link::Tcp, ", and no rank has an RDMA port"),
        (Link::Auto, Some((0, 0)), Link::Verbs, ", and the trial of verbs passes on all ranks"),
        (Link::Auto, Some((2, 0)), Link::Verbs, across),
        (Link::Auto, Some((2, 1)), Link::Tcp, ", and the trial of verbs fails between some ranks"),
        (Link::Verbs, Some((2, 1)), Link::Verbs, ""),
        (Link::Tcp, None, Link::Tcp, ""),
        (Link::Nvshmem, Some((0, 0)), Link::Nvshmem, "; the pairs are tried over the other links"),
    ] {
        let verbs = failed_and_on_rails.map(|(failed, on_rails)| {
            (Link::Verbs, Totals { failed, on_rails, ..Totals::default() })
        });
        expect_eq!(predict_link(asked, verbs.as_slice()), (link, why.to_owned()));
    }
}
