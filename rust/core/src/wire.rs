//! Where things lie in the memory that a rank's link reads and writes.

use crate::{Directory, Topology, abi};

/// What low-latency calls across nodes need room for. All sizes are multiples of 128.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "`abi::Cluster` describes them")]
pub struct LowLatencyWire {
    pub slots: u32,
    pub message_bytes: u64,
    pub returns_bytes: u64,
    pub outgoing_bytes: u64,
}

/// The same on every rank of a group of several nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WireLayout {
    /// With the sizes and offsets alone.
    pub sizes: abi::Internode,
    /// Of wire memory.
    pub bytes: usize,
    /// How many signals follow the `abi::ProxyQueue`.
    pub signals: usize,
    /// Where the directory lies in the window, and where all that follows the header there ends.
    pub directory_offset: usize,
    #[allow(missing_docs)]
    pub tables_end: usize,
}

impl WireLayout {
    /// The rounds of normal mode get `staging_bytes` of wire memory, as they do of the window.
    pub fn new(topology: &Topology, staging_bytes: usize, low_latency: LowLatencyWire) -> Self {
        let (ranks, lanes) = (topology.ranks() as u64, topology.lanes() as u64);
        let (nodes, local_ranks) = (topology.nodes() as u64, topology.max_node_size() as u64);
        let (ends, masks) = (nodes + lanes - 2, nodes.max(lanes));
        let (rounds, slots) = (u64::from(abi::WIRE_SLOTS), u64::from(low_latency.slots));

        let counts = local_ranks * (1 + u64::from(abi::MAX_EXPERTS).div_ceil(ranks));
        let entry_bytes = (u64::from(abi::CALL_HEADER_BYTES) + 4 * counts).next_multiple_of(128);
        let slot_bytes = staging_bytes as u64 / (ends * rounds) / 128 * 128;
        let end_bytes = 2 * entry_bytes + rounds * slot_bytes + slots * low_latency.message_bytes;
        let outgoing_offset = ends * end_bytes + slots * low_latency.returns_bytes;

        let entries_offset = size_of::<abi::WindowHeader>().next_multiple_of(128) as u64;
        let masks_offset = entries_offset + 2 * lanes * entry_bytes;
        let tiles = 2 * rounds * masks * u64::from(abi::MAX_ROUND_WORDS);
        let directory_offset = masks_offset as usize + tiles as usize * size_of::<abi::Tile>();
        let return_signals = ends as u32 * abi::END_SIGNALS;
        Self {
            sizes: abi::Internode {
                end_bytes,
                entry_bytes,
                slot_bytes,
                message_bytes: low_latency.message_bytes,
                returns_offset: ends * end_bytes,
                returns_bytes: low_latency.returns_bytes,
                outgoing_offset,
                outgoing_bytes: low_latency.outgoing_bytes,
                entries_offset,
                masks_offset,
                masks: masks as u32,
                lanes: lanes as u32,
                max_node_size: local_ranks as u32,
                return_signals,
                ..abi::zeroed()
            },
            bytes: (outgoing_offset + 2 * low_latency.outgoing_bytes) as usize,
            signals: return_signals as usize + (slots * ranks) as usize,
            directory_offset,
            tables_end: directory_offset + Directory::most_bytes(topology),
        }
    }
}
