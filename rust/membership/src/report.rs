//! What a rank tells its peers about itself.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A set of ranks.
pub type Ranks = BTreeSet<usize>;

/// Where a rank stands in its group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It makes calls, or has failed and not yet begun a recovery.
    #[default]
    Running,
    /// It is in a recovery, and its proposal may still change.
    Voting,
    /// Every rank that goes on has made the same proposal, and this one is setting up with them.
    Agreed,
    /// It is no longer a member.
    Out,
}

/// A membership, as a rank proposes it or has agreed on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// Numbers the group's memberships. The first is 0, and each attempt to recover has a later
    /// one.
    pub round: u64,
    /// The ranks that are not members.
    pub masked: Ranks,
}

/// A rank's whole state, as far as its peers need it. It is sent whenever it changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    #[allow(missing_docs)]
    pub phase: Phase,
    /// While the rank votes, what it proposes now. Otherwise the last that it proposed.
    pub proposal: Proposal,
    /// The ranks that it has masked, by an agreement or at a caller's request. Unlike those of a
    /// proposal, they stay masked until a caller unmasks them.
    pub(crate) masked: Ranks,
    /// Those of them that its own caller has asked to mask.
    pub(crate) requested: Ranks,
    /// Whether it was out when it joined the vote, and so cannot form a group without a member.
    pub(crate) is_returning: bool,
    /// Whether it is a newcomer: a new process in a masked rank's place, which has not yet set up
    /// with the members. They give it little time, and it loses every conflict with one of them.
    pub(crate) is_new: bool,
    /// The step that the caller passed to the recovery.
    pub(crate) step: u64,
    /// The peers that have not joined the vote, and for which it has waited long enough.
    pub(crate) overdue: Ranks,
    pub(crate) paths: Paths,
}

/// What a rank has seen of the paths to the peers that it has not masked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Paths {
    /// The peers that have left, or have not answered for a whole timeout.
    pub(crate) cut: Ranks,
    /// The peers that have lately been slow to answer.
    pub(crate) stalled: Ranks,
    /// Both of those, and the peers that report this rank as stalled. A rank whose process was
    /// stopped has seen no stall itself.
    pub(crate) troubled: Ranks,
}

impl Report {
    /// Whether the rank has joined the vote of `round`. One that votes in an earlier round will
    /// follow to the later.
    pub(crate) fn has_joined(&self, round: u64) -> bool {
        self.phase == Phase::Voting || self.phase == Phase::Agreed && self.proposal.round >= round
    }
}
