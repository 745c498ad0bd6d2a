//! The vote in a recovery, by which the ranks agree on whom to mask. It has no I/O and no clock.
//!
//! Every rank proposes a set of ranks to mask, and adds the other ranks' sets to its own. The sets
//! only grow, so they converge. A rank decides once every rank outside its set proposes the same
//! set in the same round. If one of those enlarges its set afterwards, the bootstrap that follows
//! the vote fails, and a later round begins.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The ranks that one rank wants masked in one round of the vote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) round: u64,
    pub(crate) masked: BTreeSet<usize>,
    /// The step that the rank passed to `Group::recover`. Proposals match even if theirs differ.
    pub(crate) step: u64,
}

impl Proposal {
    pub(crate) fn matches(&self, other: &Self) -> bool {
        (self.round, &self.masked) == (other.round, &other.masked)
    }
}

/// A peer as the vote sees it: whether it has left, and its latest proposal.
#[derive(Clone, Copy)]
pub(crate) struct Voter<'a> {
    pub(crate) rank: usize,
    pub(crate) has_left: bool,
    pub(crate) proposal: Option<&'a Proposal>,
}

/// The state of the vote, as one rank sees it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// All ranks that are not masked agree. The value is the lowest step in their proposals.
    Agreed(u64),
    /// These peers have not yet made a proposal that matches this rank's.
    Open(Vec<usize>),
    /// The others go on without this rank.
    Masked,
}

/// One rank's part in the vote.
pub(crate) struct Ballot {
    pub(crate) rank: usize,
    pub(crate) own: Proposal,
    /// Whether the rank asks to be readmitted. If a peer's proposal masks it, it then moves on to
    /// the next round instead of giving up.
    pub(crate) insists: bool,
}

impl Ballot {
    /// Merges the peers' proposals into `own`. If that changes `own`, the caller must send it to
    /// the peers before it acts on the result.
    pub(crate) fn revise(&mut self, voters: &[Voter]) -> Standing {
        loop {
            let before = self.own.clone();
            for voter in voters {
                let own = &mut self.own;
                let counts = |theirs: &&Proposal| {
                    theirs.round >= own.round && !own.masked.contains(&voter.rank)
                };
                match voter.proposal.filter(counts) {
                    Some(theirs) if theirs.masked.contains(&self.rank) && !self.insists => {
                        own.round = theirs.round;
                        return Standing::Masked;
                    }
                    Some(theirs) if theirs.masked.contains(&self.rank) => {
                        own.round = theirs.round + 1
                    }
                    Some(theirs) => {
                        own.round = theirs.round;
                        own.masked.extend(&theirs.masked);
                    }
                    None => {}
                }
            }
            // A peer may have masked this rank before it left, and a masked peer's proposal is
            // ignored. So the peers that have left are masked only after theirs have been read.
            self.own
                .masked
                .extend(voters.iter().filter(|voter| voter.has_left).map(|voter| voter.rank));
            if self.own == before {
                break;
            }
        }
        let present = || voters.iter().filter(|voter| !self.own.masked.contains(&voter.rank));
        if present().all(|voter| voter.proposal.is_some_and(|theirs| theirs.matches(&self.own))) {
            let steps = present().filter_map(|voter| voter.proposal).map(|theirs| theirs.step);
            return Standing::Agreed(steps.fold(self.own.step, u64::min));
        }
        let is_absent =
            |voter: &&Voter| voter.proposal.is_none_or(|theirs| !theirs.matches(&self.own));
        Standing::Open(present().filter(is_absent).map(|voter| voter.rank).collect())
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn proposal(round: u64, masked: &[usize], step: u64) -> Proposal {
        Proposal { round, masked: masked.iter().copied().collect(), step }
    }

    /// Rank 0 hears `theirs` from the ranks after it.
    fn revise(own: Proposal, insists: bool, theirs: &[Option<Proposal>]) -> (Standing, Proposal) {
        let voter =
            |(rank, proposal)| Voter { rank, has_left: false, proposal: Option::as_ref(proposal) };
        let mut ballot = Ballot { rank: 0, own, insists };
        (ballot.revise(&(1..).zip(theirs).map(voter).collect::<Vec<_>>()), ballot.own)
    }

    #[gtest]
    fn a_rank_takes_the_latest_round_and_every_mask() {
        let theirs = [Some(proposal(2, &[3], 5)), Some(proposal(1, &[1], 4)), None];
        expect_eq!(
            revise(proposal(1, &[], 9), false, &theirs),
            (Standing::Open(vec![2]), proposal(2, &[3], 9))
        );
        let theirs = [Some(proposal(2, &[3], 5)), Some(proposal(2, &[3], 4)), None];
        expect_eq!(revise(proposal(1, &[], 9), false, &theirs).0, Standing::Agreed(4));
    }

    #[gtest]
    fn a_masked_rank_has_no_say() {
        let theirs = [Some(proposal(7, &[0], 0))];
        expect_eq!(
            revise(proposal(1, &[1], 3), false, &theirs),
            (Standing::Agreed(3), proposal(1, &[1], 3))
        );
    }

    #[gtest]
    fn a_rank_that_is_masked_gives_up_or_waits_for_the_next_round() {
        let theirs = [Some(proposal(1, &[0], 0))];
        expect_eq!(revise(proposal(1, &[], 0), false, &theirs).0, Standing::Masked);
        expect_eq!(
            revise(proposal(1, &[], 0), true, &theirs),
            (Standing::Open(vec![1]), proposal(2, &[], 0))
        );
    }
}
