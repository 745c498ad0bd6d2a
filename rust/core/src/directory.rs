//! The tables through which a rank's kernels find the ranks of other nodes.
//! `cuda/common/abi/nodes.h` defines them.

use bytemuck::cast_slice;

use crate::Topology;
use crate::abi::{self, Address};

/// One rank's copy of the five tables that an `abi::Internode` points to, in one block of memory.
/// The executor writes it into the rank's window.
pub struct Directory {
    words: Vec<u32>,
    /// Where each table begins, in bytes.
    offsets: [Address; 5],
    /// The fields of `abi::Internode` that are numbers and differ from rank to rank.
    numbers: abi::Internode,
}

impl Directory {
    /// Builds the tables of `rank`.
    pub fn new(topology: &Topology, rank: usize) -> Self {
        let (ranks, nodes, own) = (topology.ranks(), topology.nodes(), topology.node_of(rank));
        // A rank's connections to its forwarders begin with the node after its own.
        let connection_to = |from: usize, to: usize| (to + nodes - from - 1) % nodes;
        let ranks_by_node: Vec<usize> =
            (0..nodes).flat_map(|node| topology.ranks_in(node)).copied().collect();
        // So that ranks do not all begin with the same peer, each begins a node with the rank on
        // its own rail, and its own node with the rank after itself.
        let rotated = |node: usize| {
            let node_ranks = topology.ranks_in(node % nodes);
            let first = topology.local_rank_of(rank) + usize::from(node % nodes == own);
            node_ranks.iter().cycle().skip(first % node_ranks.len()).take(node_ranks.len()).copied()
        };
        let peer_order: Vec<usize> = (own + 1..=own + nodes).flat_map(rotated).collect();

        let mut rank_infos = vec![abi::RankInfo::default(); ranks];
        let mut slots_taken = vec![0; topology.ranks_in(own).len()];
        for (source, info) in rank_infos.iter_mut().enumerate() {
            // A masked rank sends nothing. Its entry points to this rank's own message, which is
            // always there and has the right signature.
            let stand_in = if topology.is_masked(source) { rank } else { source };
            let forwarder = topology.local_rank_of(topology.forwarder(stand_in, own));
            let is_remote = topology.node_of(stand_in) != own;
            slots_taken[forwarder] += u32::from(is_remote);
            info.node = topology.node_of(source) as u32;
            info.local_rank = topology.local_rank_of(source) as u32;
            info.forwarder = forwarder as u32;
            info.source_slot = if is_remote { slots_taken[forwarder] } else { 0 };
        }
        (0..).zip(&peer_order).for_each(|(order, &rank)| rank_infos[rank].order = order);

        let mut first = 0;
        let node_infos: Vec<abi::NodeInfo> = (0..nodes)
            .map(|node| {
                let size = topology.ranks_in(node).len() as u32;
                first += size;
                let connection =
                    if node == own { abi::NO_CONNECTION } else { connection_to(own, node) as u32 };
                abi::NodeInfo { first: first - size, size, connection }
            })
            .collect();

        let connection = |peer: usize, index_on_peer: usize| abi::Connection {
            peer: peer as u32,
            index_on_peer: index_on_peer as u32,
        };
        let to_forwarders = topology.forwarders(rank).map(|peer| {
            connection(
                peer,
                nodes - 1 + topology.sources(peer).take_while(|&other| other < rank).count(),
            )
        });
        let to_sources = topology
            .sources(rank)
            .map(|peer| connection(peer, connection_to(topology.node_of(peer), own)));
        let connections: Vec<abi::Connection> = to_forwarders.chain(to_sources).collect();

        let narrow = |ranks: Vec<usize>| ranks.into_iter().map(|rank| rank as u32).collect();
        let (ranks_by_node, peer_order): (Vec<u32>, Vec<u32>) =
            (narrow(ranks_by_node), narrow(peer_order));
        // The connections come last, since masking changes their number and must move no table.
        let tables = [
            cast_slice(&rank_infos),
            cast_slice(&node_infos),
            &ranks_by_node[..],
            &peer_order,
            cast_slice(&connections),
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
                node_begin: node_infos[own].first,
                sources: (connections.len() + 1 - nodes) as u32,
                ..abi::zeroed()
            },
        }
    }

    /// The most bytes that the tables of any rank take.
    pub(crate) fn most_bytes(topology: &Topology) -> usize {
        topology.ranks() * (size_of::<abi::RankInfo>() + 8)
            + topology.nodes() * size_of::<abi::NodeInfo>()
            + (topology.nodes() + topology.source_slots()) * size_of::<abi::Connection>()
    }

    /// The tables, as they are to be copied to the device.
    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.words)
    }

    /// Completes `sizes`, which is `WireLayout::sizes`, with this rank's numbers and with the
    /// addresses of its tables, given that they have been copied to `address`.
    pub fn describe(&self, address: Address, sizes: abi::Internode) -> abi::Internode {
        let [ranks, nodes, ranks_by_node, peer_order, connections] =
            self.offsets.map(|offset| address + offset);
        let abi::Internode { node, node_count, node_begin, sources, .. } = self.numbers;
        abi::Internode {
            ranks,
            nodes,
            connections,
            ranks_by_node,
            peer_order,
            node,
            node_count,
            node_begin,
            sources,
            ..sizes
        }
    }
}
