//! Why a step of the set-up failed.

use std::io;

use ferry_core::{Blame, Cause, Error, Scene, interrupt};

use crate::deadline::Deadline;
use crate::messenger::Departure;

pub(crate) enum SetupError {
    /// This rank found the failure itself, with this cause.
    Here(String),
    /// Code outside this crate failed during a step, or interrupted it.
    Caller(Error),
    /// Another rank is at fault.
    Elsewhere(Blame),
}

/// Lists ranks for a message, as in "ranks 1, 2".
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    const MOST: usize = 32;
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let names: Vec<String> = ranks.iter().take(MOST).map(usize::to_string).collect();
    let more = if ranks.len() > MOST {
        format!(" and {} more", ranks.len() - MOST)
    } else {
        String::new()
    };
    format!("{noun} {}{more}", names.join(", "))
}

impl SetupError {
    pub(crate) fn left(peer: usize, departure: Departure) -> Self {
        Self::Elsewhere(departure.blame(peer))
    }

    /// `what` continues the sentence "ranks 1, 2 did not".
    pub(crate) fn timed_out(
        rank: usize,
        missing: &[usize],
        deadline: Deadline,
        what: &str,
    ) -> Self {
        let cause = format!("{} did not {what}", name_ranks(missing));
        let cause = Cause::Absent { waiter: rank, call: None, timeout: deadline.timeout(), cause };
        Self::Elsewhere(Blame { rank: missing[0], cause })
    }

    /// Fails if the host program wants the wait to end, as on Ctrl-C.
    pub(crate) fn check_interrupt(rank: usize, deadline: Deadline) -> Result<(), Self> {
        let Scene { operation, call } = Scene::SET_UP;
        match interrupt::is_requested(deadline.elapsed()) {
            true => Err(Self::Caller(Error::Aborted { rank, operation, call })),
            false => Ok(()),
        }
    }

    pub(crate) fn blame(&self, rank: usize) -> Blame {
        match self {
            Self::Here(cause) => Blame::failed(rank, cause),
            Self::Caller(error) => Blame::of(rank, error),
            Self::Elsewhere(blame) => blame.clone(),
        }
    }

    pub(crate) fn into_error(self, rank: usize, hosts: &[String]) -> Error {
        match self {
            Self::Here(cause) => Error::Setup { rank, cause },
            Self::Caller(error) => error,
            Self::Elsewhere(blame) => blame.to_error(Scene::SET_UP, hosts),
        }
    }
}

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        let is_at_limit =
            rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::MFILE);
        let hint =
            if is_at_limit { "; raise the hard limit of open files (ulimit -Hn)" } else { "" };
        Self::Here(format!("the control channel failed: {error}{hint}"))
    }
}
