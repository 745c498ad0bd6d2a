//! Which pairs of ranks are tried, in which rounds, and which count as slow. No I/O.

use std::collections::BTreeSet;

use ferry_core::Topology;

/// Two ranks, the lower one first.
pub type Ranks = [usize; 2];

pub fn ordered(one: usize, other: usize) -> Ranks {
    [one.min(other), one.max(other)]
}

/// The peers that a rank tries, in ascending order: its rail, and all ranks of the nodes before and
/// after its own. Low-latency mode sends across the rails. A fabric whose rails are not joined
/// fails that between any two nodes, so the neighbouring ones are enough.
pub fn peers(topology: &Topology, rank: usize) -> Vec<usize> {
    let (own, nodes) = (topology.node_of(rank), topology.nodes());
    let beside = [own + 1, own + nodes - 1].map(|node| node % nodes);
    let across =
        beside.into_iter().filter(|&node| node != own).flat_map(|node| topology.ranks_in(node));
    let peers: BTreeSet<usize> = across.copied().chain(topology.rail(rank)).collect();
    peers.into_iter().collect()
}

/// The pairs that normal mode uses, in an order that makes for few rounds.
pub fn rails(topology: &Topology) -> Vec<Ranks> {
    let of_rank = |rank| topology.forwarders(rank).map(move |peer| ordered(rank, peer));
    let pairs: BTreeSet<Ranks> = (0..topology.ranks()).flat_map(of_rank).collect();
    let mut pairs: Vec<Ranks> = pairs.into_iter().collect();
    // Pairs of nodes with the same sum have no node in common.
    pairs.sort_by_key(|&[one, other]| {
        (topology.node_of(one) + topology.node_of(other)) % topology.nodes()
    });
    pairs
}

/// The partner of `rank` in each round. A pair goes in the first round in which both are free.
pub fn rounds(pairs: &[Ranks], ranks: usize, rank: usize) -> Vec<Option<usize>> {
    let mut rounds: Vec<Vec<Option<usize>>> = Vec::new();
    for &[one, other] in pairs {
        let is_free = |round: &Vec<Option<usize>>| round[one].is_none() && round[other].is_none();
        let round = rounds.iter().position(is_free).unwrap_or_else(|| {
            rounds.push(vec![None; ranks]);
            rounds.len() - 1
        });
        (rounds[round][one], rounds[round][other]) = (Some(other), Some(one));
    }
    rounds.into_iter().map(|round| round[rank]).collect()
}

/// The rate of a healthy pair. It is the upper quartile and not the median, because with three or
/// four nodes a single slow one is in half of the pairs or more.
pub fn typical(rates: impl Iterator<Item = f64>) -> Option<f64> {
    let mut rates: Vec<f64> = rates.collect();
    rates.sort_by(f64::total_cmp);
    rates.get(3 * rates.len() / 4).copied()
}

pub fn is_slow(rate: f64, typical: f64) -> bool {
    rate < typical / 2.0
}
