//! Which ranks share a node, and who forwards for whom.

use std::collections::BTreeSet;

use crate::{Result, abi, check_limit};

/// The node of every rank. Nodes may be unequal, and their ranks need not be consecutive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// By rank: its node, and its index there.
    places: Vec<(usize, usize)>,
    /// By node: its ranks, in order.
    local_ranks: Vec<Vec<usize>>,
    /// `None` if ranks cannot be masked. Those that are keep their places.
    masked: Option<BTreeSet<usize>>,
}

/// The number of ranks, within its limit.
pub fn check_ranks(ranks: usize) -> Result<u32> {
    check_limit("the number of ranks", ranks, 1, abi::MAX_RANKS)
}

impl Topology {
    /// Each rank joins the first node that has room, and with all of whose ranks it `can_share`
    /// memory. Nodes are numbered as they first appear.
    pub fn discover(ranks: usize, can_share: impl Fn(usize, usize) -> bool) -> Result<Self> {
        check_ranks(ranks)?;
        let mut topology = Self { places: Vec::new(), local_ranks: Vec::new(), masked: None };
        for rank in 0..ranks {
            let admits = |local_ranks: &Vec<usize>| {
                local_ranks.len() < abi::MAX_NODE_RANKS as usize
                    && local_ranks
                        .iter()
                        .all(|&other| can_share(rank, other) && can_share(other, rank))
            };
            let node = topology.local_ranks.iter().position(admits).unwrap_or_else(|| {
                topology.local_ranks.push(Vec::new());
                topology.local_ranks.len() - 1
            });
            topology.places.push((node, topology.local_ranks[node].len()));
            topology.local_ranks[node].push(rank);
        }
        Ok(topology)
    }

    /// Nodes of consecutive ranks.
    pub fn of_sizes(sizes: &[usize]) -> Result<Self> {
        let mut nodes = Vec::new();
        for (node, &size) in sizes.iter().enumerate() {
            check_limit("the number of ranks in a node", size, 1, abi::MAX_NODE_RANKS)?;
            nodes.resize(nodes.len() + size, node);
        }
        Self::discover(nodes.len(), |one, other| nodes[one] == nodes[other])
    }

    /// The same with masking on, and these ranks masked.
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
        self.local_ranks.len()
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
        &self.local_ranks[node]
    }

    /// The size of the largest node.
    pub fn max_node_size(&self) -> usize {
        self.local_ranks.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The rank of `node` that passes on the tokens of `source`. It has the same index where the
    /// node is large enough, so that the two are on one rail of the network.
    ///
    /// The others of the node share a masked rank's sources. It stays only if they are all masked.
    pub fn forwarder(&self, source: usize, node: usize) -> usize {
        let local_ranks = &self.local_ranks[node];
        let on_rail = local_ranks[self.local_rank_of(source) % local_ranks.len()];
        if !self.is_masked(on_rail) {
            return on_rail;
        }
        let mut present =
            local_ranks.iter().copied().filter(|&local_rank| !self.is_masked(local_rank));
        let turn =
            (self.node_of(source) + self.local_rank_of(source)) % present.clone().count().max(1);
        present.nth(turn).unwrap_or(on_rail)
    }

    /// The forwarders of `rank` on the other nodes, from the next node on.
    pub fn forwarders(&self, rank: usize) -> impl Iterator<Item = usize> {
        let (own, nodes) = (self.node_of(rank), self.nodes());
        (1..nodes).map(move |turn| self.forwarder(rank, (own + turn) % nodes))
    }

    /// The ranks of other nodes whose forwarder `rank` is, in order.
    pub fn sources(&self, rank: usize) -> impl Iterator<Item = usize> {
        let own = self.node_of(rank);
        (0..self.ranks()).filter(move |&source| {
            source != rank && !self.is_masked(source) && self.forwarder(source, own) == rank
        })
    }

    /// One more than the most sources that a rank can have: the first rank of the smallest node, or
    /// with masking its last survivor.
    pub fn source_slots(&self) -> usize {
        let source_slots = |size: usize| match self.masked {
            None => self.local_ranks.iter().map(|node| node.len().div_ceil(size)).sum(),
            Some(_) => 1 + self.ranks() - size,
        };
        self.local_ranks.iter().map(Vec::len).min().map_or(1, source_slots)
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
        expect_eq!(Topology::discover(72, |_, _| true).unwrap().ranks_in(1).len(), 8);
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
