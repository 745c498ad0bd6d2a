//! The tables through which a rank's kernels find the ranks of other nodes.

use bytemuck::cast_slice;

use crate::Topology;
use crate::abi::{self, Address};

/// The tables of an `abi::Internode`, end to end.
pub struct Directory {
    words: Vec<u32>,
    /// Of the five tables, in bytes.
    offsets: [Address; 5],
    numbers: abi::Internode,
}

impl Directory {
    /// Of `rank`.
    pub fn new(topology: &Topology, rank: usize) -> Self {
        let (ranks, nodes, own) = (topology.ranks(), topology.nodes(), topology.node_of(rank));
        let end_towards = |from: usize, to: usize| (to + nodes - from - 1) % nodes;
        let local_ranks: Vec<usize> =
            (0..nodes).flat_map(|node| topology.ranks_in(node)).copied().collect();
        // Ranks begin with different peers, each with those of its own rail.
        let rotated = |node: usize| {
            let local_ranks = topology.ranks_in(node % nodes);
            let first = topology.local_rank_of(rank) + usize::from(node % nodes == own);
            local_ranks
                .iter()
                .cycle()
                .skip(first % local_ranks.len())
                .take(local_ranks.len())
                .copied()
        };
        let turns: Vec<usize> = (own + 1..=own + nodes).flat_map(rotated).collect();

        let mut entries = vec![abi::RankEntry::default(); ranks];
        let mut lanes = vec![0; topology.ranks_in(own).len()];
        for (source, entry) in entries.iter_mut().enumerate() {
            // A masked rank's messages read as this rank's own.
            let stand_in = if topology.is_masked(source) { rank } else { source };
            let forwarder = topology.local_rank_of(topology.forwarder(stand_in, own));
            let is_remote = topology.node_of(stand_in) != own;
            lanes[forwarder] += u32::from(is_remote);
            entry.node = topology.node_of(source) as u32;
            entry.local_rank = topology.local_rank_of(source) as u32;
            entry.forwarder = forwarder as u32;
            entry.lane = if is_remote { lanes[forwarder] } else { 0 };
        }
        (0..).zip(&turns).for_each(|(turn, &rank)| entries[rank].turn = turn);

        let mut first = 0;
        let node_entries: Vec<abi::NodeEntry> = (0..nodes)
            .map(|node| {
                let size = topology.ranks_in(node).len() as u32;
                first += size;
                let end = if node == own { abi::NO_END } else { end_towards(own, node) as u32 };
                abi::NodeEntry { first: first - size, size, end }
            })
            .collect();

        let end =
            |peer: usize, far_end: usize| abi::End { peer: peer as u32, far_end: far_end as u32 };
        let outward = topology.forwarders(rank).map(|peer| {
            end(peer, nodes - 1 + topology.sources(peer).take_while(|&other| other < rank).count())
        });
        let homeward =
            topology.sources(rank).map(|peer| end(peer, end_towards(topology.node_of(peer), own)));
        let ends: Vec<abi::End> = outward.chain(homeward).collect();

        let narrow = |ranks: Vec<usize>| ranks.into_iter().map(|rank| rank as u32).collect();
        let (local_ranks, turns): (Vec<u32>, Vec<u32>) = (narrow(local_ranks), narrow(turns));
        // The ends come last, since masking changes their number and must move no table.
        let tables = [
            cast_slice(&entries),
            cast_slice(&node_entries),
            &local_ranks[..],
            &turns,
            cast_slice(&ends),
        ];
        let mut end = 0;
        Self {
            words: tables.concat(),
            offsets: tables.map(|table| {
                end += size_of_val(table);
                (end - size_of_val(table)) as Address
            }),
            numbers: abi::Internode {
                node: own as u32,
                node_count: nodes as u32,
                first_local_rank: node_entries[own].first,
                sources: (ends.len() + 1 - nodes) as u32,
                ..abi::zeroed()
            },
        }
    }

    /// The most that the tables of any rank take.
    pub(crate) fn most_bytes(topology: &Topology) -> usize {
        topology.ranks() * (size_of::<abi::RankEntry>() + 8)
            + topology.nodes() * size_of::<abi::NodeEntry>()
            + (topology.nodes() + topology.lanes()) * size_of::<abi::End>()
    }

    /// The tables.
    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.words)
    }

    /// `sizes` with this rank's part filled in, for a copy of the tables at `address`.
    pub fn describe(&self, address: Address, sizes: abi::Internode) -> abi::Internode {
        let [ranks, nodes, local_ranks, turns, ends] = self.offsets.map(|offset| address + offset);
        let abi::Internode { node, node_count, first_local_rank, sources, .. } = self.numbers;
        abi::Internode {
            ranks,
            nodes,
            ends,
            local_ranks,
            turns,
            node,
            node_count,
            first_local_rank,
            sources,
            ..sizes
        }
    }
}
