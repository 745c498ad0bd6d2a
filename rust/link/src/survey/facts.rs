//! What a survey finds. The names of the fields are those of `ferry doctor --json`.

use serde::{Deserialize, Serialize};

/// Something that a rank has chosen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// `None` if there is nothing to choose.
    pub value: Option<String>,
    /// The variable or the rule that it came from, or why there is none.
    pub why: String,
}

impl Choice {
    /// One that has a value.
    pub fn new(value: impl ToString, why: impl ToString) -> Self {
        Self { value: Some(value.to_string()), why: why.to_string() }
    }

    /// One that has none.
    pub fn none(why: impl ToString) -> Self {
        Self { value: None, why: why.to_string() }
    }
}

/// How a rank reaches other nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// Its adapter and port.
    pub port: Choice,
    /// The index and the address that it uses with its first peer.
    pub gid: Choice,
    /// Where verbs have it: `gpu` with GPUDirect RDMA, and else `host`.
    pub wire_memory: Choice,
    /// Where it takes TCP connections.
    pub tcp_address: Choice,
}

/// How a check or a transfer came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Nothing is amiss.
    Ok,
    /// Ferry works, but could be faster.
    Warning,
    /// Something that the job needs does not work.
    Failed,
}

/// The outcome of a check.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    /// How bad it is.
    pub status: Status,
    /// One word for what was checked.
    pub topic: String,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub advice: Option<String>,
}

impl Finding {
    /// One without advice.
    pub fn new(status: Status, topic: &str, detail: impl ToString) -> Self {
        Self { status, topic: topic.to_owned(), detail: detail.to_string(), advice: None }
    }

    /// Adds advice.
    #[must_use]
    pub fn advise(self, advice: impl ToString) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

/// The transfers between two ranks of different nodes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pair {
    /// `verbs` or `tcp`.
    pub link: String,
    /// The lower one first.
    pub ranks: [usize; 2],
    /// A warning means that the pair is slow.
    pub status: Status,
    /// What each of the two sent, in GB/s. `None` if the pair was not timed.
    pub gbps: Option<[f64; 2]>,
    /// Why it failed, or what it is slow against.
    pub detail: Option<String>,
}

/// What the transfers tell their caller as they go. Only rank 0 learns of pairs.
#[derive(Clone, Debug)]
pub enum Update {
    /// A step has ended.
    Step,
    /// It replaces any earlier one of the same link and ranks.
    Pair(Pair),
    /// One that is about the whole job.
    Finding(Finding),
    /// What a group would use.
    Link(Choice),
}
