//! Who is at fault for a failure. A [`Blame`] passes unchanged from rank to rank, so that every
//! rank's error names the rank at fault, and not one that was only waiting for it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::fault::operation_name;

/// Longer causes are cut, so that a message with one fits in a socket's buffer and is sent without
/// a wait.
const MAX_CAUSE_BYTES: usize = 4096;

/// The rank at fault, and what it has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Blame {
    pub rank: usize,
    pub cause: Cause,
}

/// What the rank at fault has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `Error`")]
pub enum Cause {
    /// It closed its group.
    Closed,
    /// Its connection ended without a departure message.
    Died,
    /// The rank `waiter` timed out while waiting for it. `call` has the `abi::OP_*` and the number
    /// of the waiter's call, or is `None` in the set-up. Other ranks may hear of it in a later call.
    Absent { waiter: usize, call: Option<(u32, u64)>, timeout: Duration, cause: String },
    /// It does not answer, and a link to it has broken with this error.
    Unreachable(String),
    /// It refused its own arguments to a call that others made.
    Refused,
    /// It disagrees with `peer` on `what`: it has `ours`, and `peer` has `theirs`.
    Mismatch { what: String, ours: String, peer: usize, theirs: String },
    /// It has begun a recovery.
    Recovering,
    /// The others go on without it.
    Masked,
    /// It failed by itself, with this error.
    Failed(String),
}

/// The call that a rank was in when it learned of a failure, for its error message.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Scene {
    pub operation: &'static str,
    pub call: u64,
}

impl Scene {
    /// Forming a group.
    pub const SET_UP: Self = Self { operation: "set-up", call: 0 };
}

impl Blame {
    /// Blames `rank` for an error of its own.
    pub fn failed(rank: usize, cause: &str) -> Self {
        let cause = cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned();
        Self { rank, cause: Cause::Failed(cause) }
    }

    /// Whether the rank counts as lost, so that a group with masking on goes on without it.
    pub fn is_loss(&self) -> bool {
        matches!(
            self.cause,
            Cause::Closed
                | Cause::Died
                | Cause::Absent { .. }
                | Cause::Unreachable(_)
                | Cause::Masked
        )
    }

    /// The error that reports this blame. `hosts` has the name of each rank's host, as far as they
    /// are known.
    pub fn to_error(&self, Scene { operation, call }: Scene, hosts: &[String]) -> Error {
        let peer = self.rank;
        let host = hosts.get(peer).map_or("an unknown host", String::as_str).to_owned();
        let cause = match self.cause.clone() {
            Cause::Closed => "has closed its group".to_owned(),
            Cause::Died => "has died".to_owned(),
            Cause::Recovering => "has begun a recovery".to_owned(),
            Cause::Failed(cause) => format!("has failed: {cause}"),
            Cause::Unreachable(cause) => format!("cannot be reached: {cause}"),
            Cause::Masked => return Error::Masked { rank: peer },
            Cause::Refused => return Error::PeerRefused { peer, host, operation, call },
            Cause::Absent { waiter: rank, call, timeout, cause } => {
                let Scene { operation, call } = call.map_or(Scene::SET_UP, |(operation, call)| {
                    Scene { operation: operation_name(operation), call }
                });
                return Error::Timeout { rank, peer, host, operation, call, timeout, cause };
            }
            Cause::Mismatch { what, ours, peer, theirs } => {
                let rank = self.rank;
                return Error::Mismatch { operation, call, what, rank, ours, peer, theirs };
            }
        };
        Error::PeerLeft { peer, host, operation, call, cause }
    }

    /// The blame that `rank` sends to its peers for its own `error`.
    pub fn of(rank: usize, error: &Error) -> Self {
        match error.clone() {
            Error::Mismatch { what, rank, ours, peer, theirs, .. } => {
                Self { rank, cause: Cause::Mismatch { what, ours, peer, theirs } }
            }
            _ => Self::failed(rank, &error.to_string()),
        }
    }
}
