//! The library's errors.

use std::time::Duration;

/// The result of anything in Ferry that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the numbers. Variants may be added, but their fields stay as they are.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant's fields")]
pub enum Error {
    /// An argument has the wrong shape, type or value.
    #[error("{name}: {problem}")]
    InvalidArgument { name: String, problem: String },

    /// A size is outside what Ferry or this group supports.
    #[error("{what} is {value}, but must be from {min} to {max}")]
    Limit { what: &'static str, value: u64, min: u64, max: u64 },

    /// A call needs more staging than the group was created with, or in low-latency mode larger
    /// low-latency slots.
    #[error("{what} needs {needed} bytes of staging, but the group has {available}")]
    StagingTooSmall { what: &'static str, needed: u64, available: u64 },

    /// A low-latency call began while the most that the group allows were unfinished.
    #[error(
        "a low-latency call may begin only once the call {limit} before it is received \
         (calls in flight: {limit})"
    )]
    TooManyInFlight { limit: usize },

    /// An allocation failed.
    #[error("out of memory: {needed} bytes are needed and {free} are free")]
    OutOfMemory { needed: u64, free: u64 },

    /// There is no usable device, or its driver or the operating system refused a request.
    #[error("{call} failed: {cause}")]
    Device { call: String, cause: String },

    /// The ranks could not form a group.
    #[error("rank {rank} could not join its group: {cause}")]
    Setup { rank: usize, cause: String },

    /// An id was neither -1 nor an expert. Its slot was left unrouted, and the group goes on.
    #[error(
        "rank {rank}: token {token}, slot {slot} names expert {value}, but there are {experts}; \
         the slot was not routed"
    )]
    ExpertOutOfRange { rank: usize, token: usize, slot: usize, value: i64, experts: usize },

    /// Two ranks made different calls, or were set up differently. `call` is 0 during set-up.
    #[error(
        "ranks disagree on {what} in {operation} (call {call}): rank {rank} has {ours}, \
         rank {peer} has {theirs}"
    )]
    Mismatch {
        operation: &'static str,
        call: u64,
        what: String,
        rank: usize,
        ours: String,
        peer: usize,
        theirs: String,
    },

    /// More rows arrived than a plan's `max_rows`.
    #[error(
        "rank {rank} receives {rows} rows in call {call}, but its plan has room for {capacity}"
    )]
    Overflow { rank: usize, call: u64, rows: u64, capacity: u64 },

    /// `peer` held up a call until `rank` gave up. It is the rank at fault, not one that was waiting
    /// too.
    #[error(
        "rank {rank} waited {timeout:?} for rank {peer} on {host} in {operation} (call {call}): \
         {cause}"
    )]
    Timeout {
        rank: usize,
        peer: usize,
        host: String,
        operation: &'static str,
        call: u64,
        timeout: Duration,
        cause: String,
    },

    /// A peer refused its own arguments to a call that this rank made.
    #[error(
        "rank {peer} on {host} refused its arguments to {operation} (call {call}); its own error has \
         the cause"
    )]
    PeerRefused { peer: usize, host: String, operation: &'static str, call: u64 },

    /// A peer that a call needs has closed, died or failed.
    #[error("{operation} (call {call}) needs rank {peer} on {host}, which {cause}")]
    PeerLeft { peer: usize, host: String, operation: &'static str, call: u64, cause: String },

    /// The others have gone on without this rank.
    #[error("rank {rank} has been masked, and its group goes on without it")]
    Masked { rank: usize },

    /// The link between nodes could not carry this rank's puts.
    #[error("the link of rank {rank} failed: {cause}")]
    Link { rank: usize, cause: String },

    /// The group was closed or interrupted while a call was running.
    #[error(
        "rank {rank} gave up {operation} (call {call}) because its group was closed or interrupted"
    )]
    Aborted { rank: usize, operation: &'static str, call: u64 },

    /// A kernel stopped making progress by itself, which is a bug in Ferry.
    #[error("rank {rank} stalled inside {operation} (call {call}); this is a bug in Ferry")]
    Stalled { rank: usize, operation: &'static str, call: u64 },
}

impl Error {
    #[doc(hidden)]
    pub fn invalid(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::InvalidArgument { name: name.into(), problem: problem.into() }
    }
}

/// Returns `value` in the ABI's width if it is from `min` to `max`.
pub fn check_limit(what: &'static str, value: usize, min: u32, max: u32) -> Result<u32> {
    match u32::try_from(value) {
        Ok(value) if (min..=max).contains(&value) => Ok(value),
        _ => Err(Error::Limit { what, value: value as u64, min: min.into(), max: max.into() }),
    }
}
