//! The library's limits, against which the command checks its arguments and files.

use ferry_core::abi;

pub const MAX_RANKS: usize = abi::MAX_RANKS as usize;
pub const MAX_TOKENS: usize = abi::MAX_TOKENS as usize;
pub const MAX_HIDDEN: usize = ferry_core::MAX_COLUMNS as usize;
pub const MAX_EXPERTS: usize = abi::MAX_EXPERTS as usize;
pub const MAX_TOPK: usize = abi::MAX_TOPK as usize;
pub const MAX_SMS: usize = abi::MAX_CHANNELS as usize;
