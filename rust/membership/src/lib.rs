//! Who is in a group, and who is at fault for a failure.
//!
//! Nothing here does I/O or reads a clock, so its races can be tested on virtual time. The
//! `handle_*` methods take what has happened, and the `poll*` methods take the time and say what to
//! send. `ferry_bootstrap` drives them from the control channel's thread.
//!
//! An [`Inquiry`] follows a chain of waits to the rank that holds up a call. A [`Membership`]
//! probes the paths to a rank's peers while the group is held up, and agrees with those peers on
//! who goes on after a failure. `docs/architecture.md` states what that guarantees.

#![forbid(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

mod hosts;
mod inquiry;
mod membership;
mod path;
mod reminder;
mod report;
mod stalls;
mod view;

pub use inquiry::{Absence, Inquiry, Remark, Suspect, Wait};
pub use membership::{Config, Membership, Message, Request};
pub use reminder::Reminder;
pub use report::{Phase, Proposal, Ranks, Report};
pub use stalls::Stalls;
