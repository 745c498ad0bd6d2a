//! Which ranks share a node, and which rank forwards whose tokens.
//!
//! A token crosses the network once for each node that it goes to. The rank that receives it there,
//! and passes it on inside the node, is the *forwarder* of the token's *source* rank. A rank's
//! *rail* is its forwarders and its sources on other nodes. A *masked* rank is one that the group
//! goes on without.

use std::collections::BTreeSet;

use crate::abi;
use crate::error::{Result, check_limit};

/// The node of every rank. Nodes may be unequal, and their ranks need not be consecutive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// By rank: its node, and its local rank there.
    places: Vec<(usize, usize)>,
    /// By node: its ranks, in order.
    ranks_by_node: Vec<Vec<usize>>,
    /// The masked ranks, or `None` if masking is off. A masked rank keeps its node and its local
    /// rank.
    masked: Option<BTreeSet<usize>>,
}

/// Checks the number of ranks against its limit.
pub fn check_ranks(ranks: usize) -> Result<u32> {
    check_limit("the number of ranks", ranks, 1, abi::MAX_RANKS)
}

impl Topology {
    /// Groups ranks into nodes. Each rank joins the first node that has room, and with all of whose
    /// ranks it `can_share` memory. Nodes are numbered as they first appear.
    ///
    /// If more ranks can share memory than a node holds, they form nodes of 64, unless only the largest
    /// size makes the nodes equal. A small last node would have to forward for all the others.
    pub fn discover(ranks: usize, can_share: impl Fn(usize, usize) -> bool) -> Result<Self> {
        check_ranks(ranks)?;
        let most = abi::MAX_NODE_RANKS as usize;
        let largest = Self::fill(ranks, most, &can_share);
        let is_cut = largest.ranks_by_node.iter().filter(|node| node.len() == most).any(|full| {
            let mut outside = (0..ranks).filter(|rank| !full.contains(rank));
            outside.any(|rank| {
                full.iter().all(|&other| can_share(rank, other) && can_share(other, rank))
            })
        });
        if !is_cut {
            return Ok(largest);
        }
        let usual = Self::fill(ranks, 64, &can_share);
        let is_equal = |topology: &Self| ranks == topology.nodes() * topology.max_node_size();
        Ok(if is_equal(&largest) && !is_equal(&usual) { largest } else { usual })
    }

    fn fill(ranks: usize, node_size: usize, can_share: impl Fn(usize, usize) -> bool) -> Self {
        let mut topology = Self { places: Vec::new(), ranks_by_node: Vec::new(), masked: None };
        for rank in 0..ranks {
            let admits = |node_ranks: &Vec<usize>| {
                node_ranks.len() < node_size
                    && node_ranks
                        .iter()
                        .all(|&other| can_share(rank, other) && can_share(other, rank))
            };
            let node = topology.ranks_by_node.iter().position(admits).unwrap_or_else(|| {
                topology.ranks_by_node.push(Vec::new());
                topology.ranks_by_node.len() - 1
            });
            topology.places.push((node, topology.ranks_by_node[node].len()));
            topology.ranks_by_node[node].push(rank);
        }
        topology
    }

    /// A topology whose nodes have these sizes, and consecutive ranks.
    pub fn of_sizes(sizes: &[usize]) -> Result<Self> {
        let mut nodes = Vec::new();
        for (node, &size) in sizes.iter().enumerate() {
            check_limit("the number of ranks in a node", size, 1, abi::MAX_NODE_RANKS)?;
            nodes.resize(nodes.len() + size, node);
        }
        Self::discover(nodes.len(), |one, other| nodes[one] == nodes[other])
    }

    /// This topology with masking on, and these ranks masked.
    #[must_use]
    pub fn masking(&self, masked: BTreeSet<usize>) -> Self {
        Self { masked: Some(masked), ..self.clone() }
    }

    /// Whether ranks can be masked.
    pub fn is_masking(&self) -> bool {
        self.masked.is_some()
    }

    /// Whether the group goes on without `rank`.
    pub fn is_masked(&self, rank: usize) -> bool {
        self.masked.as_ref().is_some_and(|masked| masked.contains(&rank))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.places.len()
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.ranks_by_node.len()
    }

    /// The node of `rank`.
    pub fn node_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The index of `rank` in its node.
    pub fn local_rank_of(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The ranks of `node`, in order.
    pub fn ranks_in(&self, node: usize) -> &[usize] {
        &self.ranks_by_node[node]
    }

    /// The size of the largest node.
    pub fn max_node_size(&self) -> usize {
        self.ranks_by_node.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The rank of `node` that passes on the tokens of `source`. If the node is large enough, it
    /// has the same local rank as `source`, so that the two are on one rail of the network.
    ///
    /// If that rank is masked, the node's other ranks divide its sources among them. A masked rank
    /// is returned only if the whole node is masked.
    pub fn forwarder(&self, source: usize, node: usize) -> usize {
        let node_ranks = &self.ranks_by_node[node];
        let on_rail = node_ranks[self.local_rank_of(source) % node_ranks.len()];
        if !self.is_masked(on_rail) {
            return on_rail;
        }
        let mut present = node_ranks.iter().copied().filter(|&rank| !self.is_masked(rank));
        let choice =
            (self.node_of(source) + self.local_rank_of(source)) % present.clone().count().max(1);
        present.nth(choice).unwrap_or(on_rail)
    }

    /// The forwarders of `rank` on the other nodes, from the next node on.
    pub fn forwarders(&self, rank: usize) -> impl Iterator<Item = usize> {
        let (own, nodes) = (self.node_of(rank), self.nodes());
        (1..nodes).map(move |distance| self.forwarder(rank, (own + distance) % nodes))
    }

    /// The ranks of other nodes whose forwarder `rank` is, in order.
    pub fn sources(&self, rank: usize) -> impl Iterator<Item = usize> {
        let own = self.node_of(rank);
        (0..self.ranks()).filter(move |&source| {
            source != rank && !self.is_masked(source) && self.forwarder(source, own) == rank
        })
    }

    /// How many source slots a forwarder needs: one for its own tokens, and one for each source.
    /// The rank with the most sources is the first of the smallest node, or with masking that
    /// node's last survivor.
    pub fn source_slots(&self) -> usize {
        let source_slots = |size: usize| match self.masked {
            None => self.ranks_by_node.iter().map(|node| node.len().div_ceil(size)).sum(),
            Some(_) => 1 + self.ranks() - size,
        };
        self.ranks_by_node.iter().map(Vec::len).min().map_or(1, source_slots)
    }

    /// The ranks of other nodes that `rank` talks to in normal mode, in order.
    pub fn rail(&self, rank: usize) -> Vec<usize> {
        let mut peers: Vec<usize> = self.forwarders(rank).chain(self.sources(rank)).collect();
        peers.retain(|&peer| !self.is_masked(peer));
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn gpus_without_peer_access_are_separate_nodes() {
        let pairs = Topology::discover(6, |one, other| one % 3 == other % 3).unwrap();
        expect_eq!([0, 1, 2].map(|node| pairs.ranks_in(node)), [[0, 3], [1, 4], [2, 5]]);
        // A chain is not a node, and access must go both ways.
        let chain = Topology::discover(3, |one, other| one.abs_diff(other) <= 1).unwrap();
        expect_eq!((chain.ranks_in(0), chain.ranks_in(1)), (&[0, 1][..], &[2][..]));
        expect_eq!(Topology::discover(2, |one, _| one == 0).unwrap().nodes(), 2);
        let sizes = |ranks, can_share: fn(usize, usize) -> bool| {
            let topology = Topology::discover(ranks, can_share).unwrap();
            topology.ranks_by_node.iter().map(Vec::len).collect::<Vec<_>>()
        };
        expect_eq!(sizes(72, |_, _| true), [72]);
        expect_eq!(sizes(73, |_, _| true), [64, 9]);
        expect_eq!(sizes(128, |_, _| true), [64, 64]);
        expect_eq!(sizes(144, |_, _| true), [72, 72]);
        expect_eq!(sizes(76, |one, other| one / 72 == other / 72), [72, 4]);
    }

    #[gtest]
    fn connections_grow_with_nodes() {
        let topology = Topology::of_sizes(&[8; 128]).unwrap();
        expect_eq!(
            topology.rail(11),
            (3..1024).step_by(8).filter(|&rank| rank != 11).collect::<Vec<_>>()
        );
        expect_eq!(topology.source_slots(), 128);
    }

    #[gtest]
    fn the_others_of_its_node_share_a_masked_forwarders_sources() {
        let topology = Topology::of_sizes(&[3; 4]).unwrap().masking([0, 4, 9, 10, 11].into());
        let sources = [1, 2].map(|rank| topology.sources(rank).collect::<Vec<_>>());
        expect_eq!(sources, [vec![6, 7], vec![3, 5, 8]]);
        expect_eq!(topology.rail(1), [5, 6, 7]);
        expect_eq!(topology.source_slots(), 10);
    }

    #[gtest]
    fn source_slots_cover_the_busiest_forwarder() {
        for sizes in [&[3, 4, 1][..], &[2, 7, 5], &[64, 1], &[4]] {
            let topology = Topology::of_sizes(sizes).unwrap();
            let most = (0..topology.ranks()).map(|rank| topology.sources(rank).count()).max();
            expect_eq!(Some(topology.source_slots() - 1), most, "{sizes:?}");
        }
    }
}
