//! Who is in a group, and who is at fault for a failure.
//!
//! Nothing here does I/O or reads a clock, so its races can be tested on virtual time. The
//! `handle_*` methods take what has happened, and the `poll*` methods take the time and say what to
//! send. `ferry_bootstrap` drives them from the control channel's thread.
//!
//! A [`StallProbe`] follows a chain of waits to the rank that holds up a call. A [`Membership`]
//! pings the paths to a rank's peers while the group is held up, and agrees with those peers on
//! who goes on after a failure. `docs/architecture.md` states what that guarantees.

#![forbid(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

mod hosts;
mod membership;
mod path;
mod reminder;
mod report;
mod stall_probe;
mod stalls;
mod view;

pub use membership::{Config, History, Membership, Message, Request};
pub use reminder::Reminder;
pub use report::{Phase, Proposal, Ranks, Report};
pub use stall_probe::{Absence, ProbeMessage, StallProbe, Suspect, Wait};
pub use stalls::Stalls;
