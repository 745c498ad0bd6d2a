//! Limits and arithmetic that the modes share when they fill in a kernel's arguments.

use crate::abi;
use crate::error::{Result, check_limit};

/// The most elements in a row, and the most scales in a row.
pub const MAX_COLUMNS: u32 = 1 << 24;

impl abi::CallSignature {
    /// The signature of a call that runs on `channels` blocks. The fields that are not listed are
    /// 0.
    pub fn new(operation: u32, channels: u32, others: &[(abi::SignatureField, u32)]) -> Self {
        let mut signature = Self::default();
        let always = [(abi::FIELD_OPERATION, operation), (abi::FIELD_CHANNELS, channels)];
        for &(field, value) in always.iter().chain(others) {
            signature.values[field as usize] = value;
        }
        signature
    }
}

/// Whether an `abi::Operation` belongs to low-latency mode rather than to normal mode.
pub fn is_low_latency(operation: u32) -> bool {
    abi::LOW_LATENCY_OPERATIONS >> operation & 1 != 0
}

impl abi::Divisor {
    /// Precomputes the multiplier with which a kernel divides by `value`, which must not be 0.
    pub fn new(value: u32) -> Self {
        Self { multiplier: (1_u64 << 63).div_ceil(value.into()), value, reserved: 0 }
    }
}

impl abi::DispatchArgs {
    /// What an eager call needs in order to stage this dispatch's tokens.
    pub fn eager_rows(&self) -> abi::EagerRows {
        abi::EagerRows {
            input: self.input,
            input_scales: self.input_scales,
            cast: self.cast,
            payload: self.payload,
            row_bytes: self.row_bytes,
            scale_columns: self.scale_columns,
            staged_bytes: self.staged_bytes,
            token_limit: self.token_limit,
        }
    }
}

impl abi::CombineArgs {
    /// Whether a rank returns each of a token's rows by itself, rather than one for all of them.
    pub fn returns_singly(&self) -> bool {
        self.plan.slot_row != 0 && self.sum_order == abi::SUM_ONCE
    }
}

/// Checks the number of experts against its limit.
pub fn check_experts(experts: usize) -> Result<u32> {
    check_limit("the number of experts", experts, 1, abi::MAX_EXPERTS)
}

/// Checks top-k against its limit.
pub fn check_topk(topk: usize) -> Result<u32> {
    check_limit("top-k", topk, 1, abi::MAX_TOPK)
}

/// Checks the hidden size against its limit.
pub fn check_hidden(hidden: usize) -> Result<u32> {
    check_limit("the hidden size", hidden, 1, MAX_COLUMNS)
}

/// Checks the number of scales in a row against its limit.
pub fn check_scale_columns(columns: usize) -> Result<u32> {
    check_limit("the number of scales per row", columns, 1, MAX_COLUMNS)
}

/// Cuts a row into the fewest equal chunks of at most `largest` bytes, and returns their size.
/// `largest` must be a multiple of 128, and the result is one.
pub fn chunk_bytes(row_bytes: u32, largest: u32) -> u32 {
    row_bytes.div_ceil(row_bytes.div_ceil(largest)).next_multiple_of(128)
}

/// The size of a staged token: its row, padded to 16 bytes, then the `words` of its scales and
/// payload, padded to 128.
pub fn staged_bytes(row_bytes: u32, words: u32) -> u32 {
    (row_bytes.next_multiple_of(16) + 4 * words).next_multiple_of(128)
}
