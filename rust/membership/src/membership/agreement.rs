//! The transitions that follow from the peers' reports: adopting a mask, giving up, and agreeing.

use super::{Membership, Peer};
use crate::report::{Phase, Ranks, Report};

impl Membership {
    /// Takes in the latest reports, which may end the vote or this rank's membership.
    pub(super) fn revise(&mut self) {
        let masked_by = self.masked_by();
        let yields = |&peer: &usize| self.needs_majority || self.view().yields_to(peer);
        if self.own.masked.contains(&self.rank) || masked_by.iter().any(yields) {
            return self.withdraw();
        }
        let has_committed = |report: &Report| {
            report.phase == Phase::Running && report.proposal == self.own.proposal
        };
        if has_committed(&self.own) && self.others().all(|(_, peer)| has_committed(&peer.report)) {
            self.masks.truncate(1);
        }
        // Until it votes, a rank keeps its evidence against the ranks that others have masked.
        if self.vote.is_some() {
            self.adopt_masks();
        }
        let Some(vote) = &self.vote else { return };
        let round = self.next_round;
        let unmasked = || self.peers.iter().filter(|(rank, _)| !self.own.masked.contains(rank));
        let absent = unmasked().filter(|(_, peer)| !peer.report.has_joined(round));
        // A peer that was itself held up is not late, and will come once its own call has failed.
        let was_waiting = |peer: &Peer| {
            peer.last_held_up.is_some_and(|at| vote.since.saturating_sub(at) < self.timeout / 2)
        };
        let is_overdue = |&(&rank, peer): &(&usize, &Peer)| {
            self.timers.has_vote_timed_out || vote.overdue == Some(rank) && !was_waiting(peer)
        };
        let overdue = absent.filter(is_overdue).map(|(&rank, _)| rank).collect();
        let joined = unmasked().filter(|(_, peer)| peer.report.has_joined(round));
        let latest = joined.map(|(_, peer)| peer.report.proposal.round);
        self.own.proposal.round = latest.fold(self.own.proposal.round, u64::max);
        self.own.overdue = overdue;
        let members = self.view().members(round, &masked_by);
        self.own.proposal.masked = self.hosts.all_but(&members).collect();
        if members.contains(&self.rank) && self.others().all(|(rank, _)| self.agrees(rank)) {
            self.conclude();
        }
    }

    fn is_unmasking(&self) -> bool {
        self.vote.as_ref().is_some_and(|vote| vote.is_unmasking)
    }

    /// Whether the masks in a peer's report count. In a vote to unmask, they count only once the
    /// peer has joined, and never if it is gone, since they may be the very masks that are to be
    /// lifted.
    fn is_current(&self, rank: usize, report: &Report) -> bool {
        !self.own.masked.contains(&rank)
            && (!self.is_unmasking() || report.has_joined(self.next_round) && !self.is_cut(rank))
    }

    /// The peers that have masked this rank. While it asks to be taken back, it gives them a
    /// timeout to change their minds.
    fn masked_by(&self) -> Ranks {
        let has_masked_this = |&(&rank, Peer { report, .. }): &(&usize, &Peer)| {
            let is_present = report.phase != Phase::Out && !self.is_cut(rank);
            report.masked.contains(&self.rank)
                && !self.own.masked.contains(&rank)
                && (!self.is_unmasking() || is_present && self.timers.has_vote_timed_out)
        };
        self.peers.iter().filter(has_masked_this).map(|(&rank, _)| rank).collect()
    }

    /// Masks the ranks that a peer has masked, unless this rank is among them. That takes over no
    /// accusation: a peer masks a rank only at a caller's request, or by an agreement, in which
    /// this rank has taken part.
    fn adopt_masks(&mut self) {
        for (&rank, Peer { report, .. }) in &self.peers {
            if self.is_current(rank, report)
                && !report.masked.contains(&self.rank)
                && !report.masked.is_subset(&self.own.masked)
            {
                self.own.masked.extend(&report.masked);
                self.has_news = true;
            }
        }
    }

    /// Whether `peer` proposes the same as this rank. The report of a stalled peer does not count,
    /// since that peer could not set up with the others.
    pub(super) fn agrees(&self, peer: usize) -> bool {
        let report = self.report_of(peer);
        !self.timers.still_stalled.contains(&peer)
            && report.has_joined(self.next_round)
            && report.proposal == self.own.proposal
    }

    fn conclude(&mut self) {
        // Ranks that were out must not form a second group beside the one that masked them.
        let is_unwanted = self.peers.values().any(|peer| peer.report.masked.contains(&self.rank));
        if self.own.is_returning
            && (is_unwanted || self.own.is_new)
            && self.others().all(|(_, it)| it.report.is_returning)
        {
            return self.withdraw();
        }
        if self.needs_majority && !self.masks.iter().all(|masked| self.is_majority_without(masked))
        {
            // A rank that the caller has masked will soon say that it is out, and then not count.
            let is_leaving = |rank| {
                self.peers
                    .get(rank)
                    .is_some_and(|it| !it.path.has_ended && it.report.phase != Phase::Out)
            };
            if self.timers.has_vote_timed_out || !self.own.requested.iter().any(is_leaving) {
                self.is_outnumbered = true;
                self.withdraw();
            }
            return;
        }
        self.own.is_returning = false;
        (self.own.phase, self.vote) = (Phase::Agreed, None);
        self.own.masked.clone_from(&self.own.proposal.masked);
        let newcomers = self.others().filter(|(_, peer)| peer.report.is_new).map(|(rank, _)| rank);
        let newcomers = newcomers.chain(self.own.is_new.then_some(self.rank));
        self.masks.push(newcomers.chain(self.own.masked.iter().copied()).collect());
        self.next_round = self.own.proposal.round + 1;
    }

    /// Whether the proposal keeps the larger side of an earlier membership, whose mask is `masked`.
    /// Ranks that are known to have left count for neither side. A membership on one host needs no
    /// majority, because no network can split it.
    fn is_majority_without(&self, masked: &Ranks) -> bool {
        let has_left = |rank: &usize| {
            self.peers.get(rank).is_some_and(|Peer { report, has_resigned, .. }| {
                (*has_resigned || report.phase == Phase::Out) && !report.masked.contains(&self.rank)
            })
        };
        let whole = self.hosts.all_but(masked).filter(|rank| !has_left(rank));
        self.hosts.spanned_by(whole.clone()) == 1
            || self.hosts.is_larger_side(whole, |rank| !self.own.proposal.masked.contains(rank))
    }
}
