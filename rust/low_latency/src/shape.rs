//! The shape of a call, and where it puts the parts of its messages in a low-latency slot.
//!
//! A *route* is one top-k choice of one token. `abi::LowLatencyDispatchArgs`,
//! `abi::LowLatencyCombineArgs` and their internode forms describe the parts.

use ferry_core::{Result, abi, check_limit};

use crate::return_path::ReturnPath;

/// Each part of a slot begins on a multiple of this many bytes.
pub const ALIGNMENT: u64 = 128;

/// The sizes that all ranks of a call agree on, apart from those of a row.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub ranks: u32,
    pub max_tokens: u32,
    pub experts: u32,
    pub topk: u32,
}

pub fn check_max_tokens(max_tokens: usize) -> Result<u32> {
    check_limit(
        "the maximum tokens of a low-latency call",
        max_tokens,
        1,
        abi::MAX_LOW_LATENCY_TOKENS,
    )
}

impl Shape {
    pub fn most_local_experts(self) -> u32 {
        self.experts.div_ceil(self.ranks)
    }

    /// The most routes that one rank's tokens can have.
    pub fn most_routes(self) -> u64 {
        u64::from(self.max_tokens * self.topk)
    }

    /// The most rows that one expert rank returns to one source rank.
    pub fn most_rows_per_source(self) -> u64 {
        u64::from(self.max_tokens * self.topk.min(self.most_local_experts()))
    }

    /// On one node: where a dispatch's routes begin, where its staged tokens begin, and where they
    /// end.
    pub fn dispatch_offsets(self, staged_bytes: u32) -> [u64; 3] {
        let routes = words(u64::from(self.ranks * (self.most_local_experts() + 1)));
        let staged = routes + words(2 * u64::from(self.ranks) * self.most_routes());
        [routes, staged, staged + u64::from(self.max_tokens) * u64::from(staged_bytes)]
    }

    /// On one node: where the rows that a combine receives begin and end.
    pub fn combine_offsets(self, row_bytes: u32) -> [u64; 2] {
        let staged = words(self.most_routes());
        [staged, staged + self.most_routes() * u64::from(row_bytes.next_multiple_of(16))]
    }

    /// Across nodes: where the routes of a dispatch's message begin, and where a full message ends.
    pub fn message_offsets(self, max_node_size: u32, staged_bytes: u32) -> [u64; 2] {
        let begins = words((max_node_size * (self.most_local_experts() + 1)).into());
        let (routes, tokens) =
            (u64::from(abi::CALL_HEADER_BYTES) + begins, u64::from(self.max_tokens));
        [routes, routes + words(self.most_routes() + tokens) + tokens * u64::from(staged_bytes)]
    }
}

/// The sizes and offsets of a combine that keeps to rails. `abi::InternodeRailCombineArgs` and
/// `LowLatencyWire` describe them.
pub struct RailRoom {
    pub message_bytes: u64,
    pub returns_bytes: u64,
    pub outgoing_bytes: u64,
    pub rows_bytes: u64,
    pub sums_bytes: u64,
    pub records_offset: u64,
    pub own_sums_offset: u64,
}

impl RailRoom {
    /// A combine may have more terms for a token than its dispatch had top-k slots, so there is room
    /// for the most.
    pub fn new(
        shape: Shape,
        row_bytes: u32,
        path: ReturnPath,
        nodes: u32,
        source_slots: u32,
    ) -> Self {
        let terms = u64::from(shape.max_tokens * abi::MAX_TOPK);
        let (records, record_terms) = match path {
            ReturnPath::NodeSums => (shape.max_tokens.into(), abi::MAX_TOPK),
            _ => (shape.most_routes(), 2),
        };
        let sums_bytes = rows(records, row_bytes);
        let records_offset = words(2 * u64::from(source_slots) * shape.most_routes());
        let own_sums_offset = records_offset + words(terms);
        Self {
            message_bytes: u64::from(abi::CALL_HEADER_BYTES)
                + words(2 * records * u64::from(record_terms)),
            returns_bytes: (own_sums_offset + sums_bytes).max(u64::from(nodes - 1) * sums_bytes),
            outgoing_bytes: u64::from(source_slots - 1) * sums_bytes,
            rows_bytes: rows(u64::from(shape.ranks) * shape.most_rows_per_source(), row_bytes),
            sums_bytes,
            records_offset,
            own_sums_offset,
        }
    }
}

/// The bytes of a part that holds `count` rows, each padded to 16 bytes.
pub fn rows(count: u64, row_bytes: u32) -> u64 {
    (count * u64::from(row_bytes.next_multiple_of(16))).next_multiple_of(ALIGNMENT)
}

/// The bytes of a part that holds `count` words of 32 bits.
fn words(count: u64) -> u64 {
    (4 * count).next_multiple_of(ALIGNMENT)
}
