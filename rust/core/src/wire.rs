//! Computes the layout of wire memory, which a rank's link reads and writes, and of the internode
//! tables in its window. `cuda/common/abi/nodes.h` draws both.

use crate::{Directory, Topology, abi};

/// The wire memory that low-latency calls across nodes need. All sizes are multiples of 128.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LowLatencyWire {
    /// The number of low-latency slots.
    pub slots: u32,
    /// The room for one message.
    pub message_bytes: u64,
    /// The room in one low-latency slot for the rows that a combine receives.
    pub returns_bytes: u64,
    /// The size of each of the two buffers for the rows that a combine sends.
    pub outgoing_bytes: u64,
    /// Whether a combine returns rows straight to their source ranks, and not through forwarders.
    pub returns_directly: bool,
}

/// The sizes and offsets of wire memory and of the window's internode tables. They are the same on
/// every rank of the group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WireLayout {
    /// Has only the sizes and offsets. `Directory::describe` adds what is particular to a rank.
    pub sizes: abi::Internode,
    /// The size of wire memory.
    pub bytes: usize,
    /// How many signals follow the `abi::ProxyQueue`.
    pub signals: usize,
    /// Where the `Directory` lies in the window.
    pub directory_offset: usize,
    /// Where the internode tables end in the window. The directory is the last of them.
    pub tables_end: usize,
    /// Whether a rank exchanges puts only with its rail.
    pub keeps_to_rails: bool,
}

impl WireLayout {
    /// Lays the memory out. The wire slots of all connections together get `staging_bytes`, which
    /// is also the size of the window's staging.
    pub fn new(topology: &Topology, staging_bytes: usize, low_latency: LowLatencyWire) -> Self {
        let (ranks, source_slots) = (topology.ranks() as u64, topology.source_slots() as u64);
        let (nodes, max_node_size) = (topology.nodes() as u64, topology.max_node_size() as u64);
        let (connections, bitmaps) = (nodes + source_slots - 2, nodes.max(source_slots));
        let (wire_slots, slots) = (u64::from(abi::WIRE_SLOTS), u64::from(low_latency.slots));

        // Wire memory. An entry message has a count for each rank of a node, and each of its
        // experts.
        let counts = max_node_size * (1 + u64::from(abi::MAX_EXPERTS).div_ceil(ranks));
        let entry_bytes = (u64::from(abi::CALL_HEADER_BYTES) + 4 * counts).next_multiple_of(128);
        let wire_slot_bytes = staging_bytes as u64 / (connections * wire_slots) / 128 * 128;
        let connection_bytes =
            2 * entry_bytes + wire_slots * wire_slot_bytes + slots * low_latency.message_bytes;
        let outgoing_offset = connections * connection_bytes + slots * low_latency.returns_bytes;

        // The tables that follow the window's header.
        let entries_offset = size_of::<abi::WindowHeader>().next_multiple_of(128) as u64;
        let bitmaps_offset = entries_offset + 2 * source_slots * entry_bytes;
        let tiles = 2 * wire_slots * bitmaps * u64::from(abi::MAX_ROUND_WORDS);
        let directory_offset = bitmaps_offset as usize + tiles as usize * size_of::<abi::Tile>();
        let return_signals = connections as u32 * abi::CONNECTION_SIGNALS;
        Self {
            sizes: abi::Internode {
                connection_bytes,
                entry_bytes,
                wire_slot_bytes,
                message_bytes: low_latency.message_bytes,
                returns_offset: connections * connection_bytes,
                returns_bytes: low_latency.returns_bytes,
                outgoing_offset,
                outgoing_bytes: low_latency.outgoing_bytes,
                entries_offset,
                bitmaps_offset,
                bitmaps: bitmaps as u32,
                source_slots: source_slots as u32,
                max_node_size: max_node_size as u32,
                return_signals,
                ..abi::zeroed()
            },
            bytes: (outgoing_offset + 2 * low_latency.outgoing_bytes) as usize,
            signals: return_signals as usize + (slots * ranks) as usize,
            directory_offset,
            tables_end: directory_offset + Directory::most_bytes(topology),
            keeps_to_rails: !low_latency.returns_directly,
        }
    }
}
