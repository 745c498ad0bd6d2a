//! One rank's proposal, as a function of the latest reports.
//!
//! A proposal is computed anew whenever a report changes. A peer's accusation is evidence and no
//! more, so a rank is lost only if all that go on have left it out of their own proposals.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::hosts::Hosts;
use crate::report::{Phase, Ranks, Report};

/// What a rank has to go by.
pub(crate) struct View<'a> {
    pub(crate) rank: usize,
    pub(crate) hosts: &'a Hosts,
    /// The report of each rank that this one has not masked, its own included.
    pub(crate) reports: BTreeMap<usize, &'a Report>,
}

impl View<'_> {
    /// Whether this rank accepts that `peer` goes on without it. It does if a caller has asked for
    /// that. Otherwise it refuses if the ranks that were left out with it, and that could still go
    /// on with it, are on more hosts than the peer's group.
    pub(crate) fn yields_to(&self, peer: usize) -> bool {
        let (own, Report { masked: theirs, requested, .. }) =
            (self.reports[&self.rank], self.reports[&peer]);
        if own.is_returning || requested.contains(&self.rank) {
            return true;
        }
        let could_go_on = |rank: &usize| {
            self.reports.get(rank).is_some_and(|it| it.phase != Phase::Out)
                && !own.paths.cut.contains(rank)
        };
        let left_out = theirs.iter().copied().filter(could_go_on);
        // If the two sides of an even split have given up on each other, neither yields. Otherwise
        // both could lose ranks when it heals.
        let has_given_up = own.phase == Phase::Voting
            && own.proposal.masked.contains(&peer)
            && own.paths.stalled.contains(&peer)
            && self.hosts.0[peer] != self.hosts.0[self.rank];
        self.hosts.spanned_by(left_out) + usize::from(has_given_up)
            <= self.hosts.spanned_by(self.hosts.all_but(theirs))
    }

    /// The ranks that this one proposes to go on. That may leave out this rank itself, which then
    /// waits to hear what the others agree on. `masked_by` has the peers that have masked this
    /// rank.
    pub(crate) fn members(&self, round: u64, masked_by: &Ranks) -> Ranks {
        let cut = &self.reports[&self.rank].paths.cut;
        let mut candidates: Ranks = self.reports.keys().copied().collect();
        candidates.retain(|rank| !cut.contains(rank) && !masked_by.contains(rank));
        let overdue = self.overdue(&candidates, round);
        candidates.retain(|rank| !overdue.contains(rank));
        let losers = self.losers(&candidates);
        candidates.retain(|rank| !losers.contains(rank));
        candidates
    }

    /// The ranks that have not joined the vote, and that this rank or the larger side of the group
    /// has given up on.
    fn overdue(&self, candidates: &Ranks, round: u64) -> Ranks {
        let voters = candidates.iter().map(|rank| self.reports[rank]);
        let named: Ranks = voters.flat_map(|report| report.overdue.iter().copied()).collect();
        let is_overdue = |late: &usize| {
            let has_given_up = |rank: &usize| {
                let report = self.reports[rank];
                report.phase == Phase::Voting && report.overdue.contains(late)
            };
            self.reports.get(late).is_some_and(|report| !report.has_joined(round))
                && (has_given_up(&self.rank)
                    || self.hosts.is_larger_side(self.reports.keys().copied(), has_given_up))
        };
        named.into_iter().filter(is_overdue).collect()
    }

    /// Ranks whose path is cut cannot go on together, so one of each such pair loses.
    ///
    /// The ranks are kept in the order of their trouble, least first. A faulty host has trouble
    /// with every healthy one, and a healthy host only with the faulty ones, so a healthy majority
    /// is kept whole. Ties go by host, so that the same end loses however many connections between
    /// two hosts have failed. Newcomers come last, so none displaces a member.
    fn losers(&self, candidates: &Ranks) -> Ranks {
        let mut conflicts = BTreeMap::<usize, Vec<usize>>::new();
        for &rank in candidates {
            for &peer in self.reports[&rank].paths.cut.intersection(candidates) {
                conflicts.entry(rank).or_default().push(peer);
                conflicts.entry(peer).or_default().push(rank);
            }
        }
        let trouble = self.trouble(conflicts.keys().copied());
        let mut order: Vec<usize> = conflicts.keys().copied().collect();
        order.sort_by_cached_key(|rank| {
            let troubled = &trouble[rank];
            let host = self.hosts.0[*rank];
            let size = self.hosts.0.iter().filter(|&&other| other == host).count();
            let troubled_hosts = self.hosts.spanned_by(troubled.iter().copied());
            (self.reports[rank].is_new, troubled_hosts, Reverse(size), host, troubled.len())
        });
        let mut losers = Ranks::new();
        for rank in order {
            if !losers.contains(&rank) {
                losers.extend(&conflicts[&rank]);
            }
        }
        losers
    }

    /// The peers with which each of `ranks` has had trouble, by its own report or by theirs. The
    /// report of a rank that was cut off may be old. Once it has caught up, it has all that the
    /// others say, so all who hear that rank agree on its trouble.
    fn trouble(&self, ranks: impl Iterator<Item = usize>) -> BTreeMap<usize, Ranks> {
        let mut all: BTreeMap<usize, Ranks> =
            ranks.map(|rank| (rank, self.reports[&rank].paths.troubled.clone())).collect();
        for (&witness, Report { paths, .. }) in &self.reports {
            for rank in paths.stalled.union(&paths.cut) {
                all.entry(*rank).and_modify(|trouble| _ = trouble.insert(witness));
            }
        }
        all
    }
}
