//! Why a step of the set-up failed.

use std::io;

use ferry_core::Error;

use crate::deadline::Deadline;
use crate::transport::Farewell;

pub(crate) enum Setback {
    /// This rank is the first to know.
    Here(String),
    /// The caller's own part of a step failed.
    Caller(Error),
    /// Another rank failed first. Its number and cause are passed on unchanged, so that every rank
    /// names the one at fault rather than one that waited for it.
    Elsewhere { culprit: usize, cause: String },
}

impl Setback {
    pub(crate) fn left(peer: usize, farewell: Farewell) -> Self {
        let (culprit, cause) = match farewell {
            Farewell::Closed => (peer, "it closed the group during set-up".to_owned()),
            Farewell::Died => (peer, "it died during set-up".to_owned()),
            Farewell::Failed { culprit, cause } => (culprit, cause),
        };
        Self::Elsewhere { culprit, cause }
    }

    /// `what` continues the sentence "waited for ranks 1, 2 to".
    pub(crate) fn timed_out(
        rank: usize,
        missing: &[usize],
        deadline: Deadline,
        what: &str,
    ) -> Self {
        let noun = if missing.len() == 1 { "rank" } else { "ranks" };
        let missing = missing.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let timeout = deadline.timeout();
        Self::Here(format!(
            "rank {rank} timed out after {timeout:?} waiting for {noun} {missing} to {what}"
        ))
    }

    pub(crate) fn farewell(&self, rank: usize) -> Farewell {
        match self {
            Self::Here(cause) => Farewell::failed(rank, cause),
            Self::Caller(error) => Farewell::failed(rank, &error.to_string()),
            Self::Elsewhere { culprit, cause } => Farewell::failed(*culprit, cause),
        }
    }

    pub(crate) fn into_error(self, rank: usize) -> Error {
        match self {
            Self::Here(cause) => Error::Setup { rank, cause },
            Self::Caller(error) => error,
            Self::Elsewhere { culprit, cause } => Error::PeerLeft {
                peer: culprit,
                operation: "set-up",
                call: 0,
                cause: format!("failed: {cause}"),
            },
        }
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        let is_at_limit =
            rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::MFILE);
        let hint =
            if is_at_limit { "; raise the hard limit of open files (ulimit -Hn)" } else { "" };
        Self::Here(format!("the control channel failed: {error}{hint}"))
    }
}
