//! Who is at fault for a failure. It passes unchanged from rank to rank, so that each names that one
//! and not another that waited for it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Longer causes are cut, so that word of one fits in a socket's buffer without a wait.
const MAX_CAUSE_BYTES: usize = 4096;

/// A rank, and what it has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Blame {
    pub rank: usize,
    pub cause: Cause,
}

/// What a rank has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `Error`")]
pub enum Cause {
    /// It said goodbye.
    Closed,
    /// Its connection ended without a word.
    Died,
    /// `waiter` has given up on it.
    Absent { waiter: usize, timeout: Duration, cause: String },
    /// It does not answer, and a link to it has broken like this.
    Unreachable(String),
    /// It refused a call that others made.
    Refused,
    /// It has `ours`, and `peer` has `theirs`.
    Mismatch { what: String, ours: String, peer: usize, theirs: String },
    /// It has begun a recovery.
    Recovering,
    /// The others go on without it.
    Masked,
    /// Its own error.
    Failed(String),
}

/// Where a failure has met a rank.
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
    /// For an error of the rank's own.
    pub fn failed(rank: usize, cause: &str) -> Self {
        let cause = cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned();
        Self { rank, cause: Cause::Failed(cause) }
    }

    /// Whether a group that carries on is to do so without the rank.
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

    /// `hosts` has the name of each rank's, as far as they are known.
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
            Cause::Absent { waiter: rank, timeout, cause } => {
                return Error::Timeout { rank, peer, host, operation, call, timeout, cause };
            }
            Cause::Mismatch { what, ours, peer, theirs } => {
                let rank = self.rank;
                return Error::Mismatch { operation, call, what, rank, ours, peer, theirs };
            }
        };
        Error::PeerLeft { peer, host, operation, call, cause }
    }

    /// The reverse, for the error of `rank`.
    pub fn of(rank: usize, error: &Error) -> Self {
        match error.clone() {
            Error::Mismatch { what, rank, ours, peer, theirs, .. } => {
                Self { rank, cause: Cause::Mismatch { what, ours, peer, theirs } }
            }
            _ => Self::failed(rank, &error.to_string()),
        }
    }
}
