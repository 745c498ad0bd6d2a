//! What the transfers report while they run.

use ferry_link::probe::{Choice, Finding, Status};
use serde::Serialize;

/// The result of the transfers between two ranks of different nodes. The fields have their names in
/// `ferry doctor --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pair {
    /// The name of the link.
    pub link: String,
    /// The two ranks, the lower one first.
    pub ranks: [usize; 2],
    /// A warning means that the pair is slow.
    pub status: Status,
    /// The rate at which each of the two sent, in GB/s. `None` if the pair was not timed.
    pub gbps: Option<[f64; 2]>,
    /// Why the pair failed, or the typical rate that it falls short of.
    pub detail: Option<String>,
}

/// A report of progress. Only rank 0 learns of pairs.
#[derive(Clone, Debug)]
pub enum Update {
    /// A step has ended, so the rank is not stuck.
    Step,
    /// A pair's result, which replaces any earlier one for the same link and ranks.
    Pair(Pair),
    /// A finding about the whole job.
    Finding(Finding),
    /// The link that a group would use.
    Link(Choice),
}
