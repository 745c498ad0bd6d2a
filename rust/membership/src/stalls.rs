//! Checking an accusation against what a rank has seen itself.
//!
//! A host that is cut off sees its healthy peers go silent, and accuses one of them. Its accusation
//! may arrive at any time. The others have seen that host stall and the accused answer, so they
//! name the former.

use std::collections::BTreeMap;

use ferry_core::{Blame, Cause};

use crate::report::{Ranks, Report};
use crate::view::View;

/// The ranks that have lately been slow to answer, and so are the likely cause of a timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stalls {
    /// The peers that this rank has seen stall.
    seen: Ranks,
    /// The ranks that may be named.
    suspects: Ranks,
    /// The one to name in place of a rank that is no suspect. Without it, any rank may be named.
    first: Option<usize>,
    /// If only peers have seen stalls, and those do not show which of several hosts is at fault:
    /// the peers on those hosts that have seen one, each with the ranks on the hosts that have
    /// stalled for it.
    witnesses: Option<BTreeMap<usize, Ranks>>,
}

impl Stalls {
    pub(crate) fn of(view: &View, seen: Ranks) -> Self {
        let own = view.reports[&view.rank];
        let stalled = if seen.is_empty() { reported_stalls(view) } else { seen.clone() };
        // A rank to which there is no connection is judged by the others of its host.
        let hosts: Ranks = stalled.iter().map(|&rank| view.hosts.0[rank]).collect();
        let (suspects, cleared): (Ranks, Ranks) =
            view.hosts.all_but(&own.masked).partition(|rank| {
                stalled.contains(rank)
                    || !view.reports.contains_key(rank) && hosts.contains(&view.hosts.0[*rank])
            });
        // If most hosts have stalled for this rank, it is likelier that this one was cut off.
        let is_cut_off = !seen.is_empty() && hosts.len() > view.hosts.spanned_by(cleared);
        let is_witness = |(rank, report): &(&usize, &&Report)| {
            hosts.contains(&view.hosts.0[**rank]) && !report.paths.stalled.is_empty()
        };
        let testimony = |(&rank, report): (&usize, &&Report)| {
            let far: Ranks = report.paths.stalled.iter().map(|&rank| view.hosts.0[rank]).collect();
            (
                rank,
                view.hosts
                    .all_but(&own.masked)
                    .filter(|&it| far.contains(&view.hosts.0[it]))
                    .collect(),
            )
        };
        let witnesses = (seen.is_empty() && hosts.len() > 1)
            .then(|| view.reports.iter().filter(is_witness).map(testimony).collect());
        Self { first: stalled.first().copied().filter(|_| !is_cut_off), seen, suspects, witnesses }
    }

    /// Whether this rank's own pings bear out that `rank` has been silent.
    pub fn has_seen(&self, rank: usize) -> bool {
        self.seen.contains(&rank)
    }

    /// The rank to name for a wait of `waiter`, if that is known, which seemed to be for `suspect`.
    pub fn culprit(&self, waiter: Option<usize>, suspect: usize) -> usize {
        match (&self.witnesses, waiter) {
            // A healthy rank that has seen a stall accuses a rank that stalled, and no other.
            (Some(witnesses), Some(waiter)) => match witnesses.get(&waiter) {
                Some(stalled) if !stalled.contains(&suspect) => waiter,
                _ => suspect,
            },
            _ if self.suspects.contains(&suspect) => suspect,
            _ => self.first.unwrap_or(suspect),
        }
    }

    /// If `blame` accuses a rank that has answered while another has stalled, blames that other
    /// rank instead. The caller must not pass a death that it has seen itself.
    pub fn correct(&self, blame: Blame) -> Blame {
        let is_accusation =
            matches!(blame.cause, Cause::Absent { .. } | Cause::Unreachable(_) | Cause::Died);
        let waiter =
            if let Cause::Absent { waiter, .. } = blame.cause { Some(waiter) } else { None };
        match self.culprit(waiter, blame.rank) {
            rank if is_accusation && rank != blame.rank => silent(rank),
            _ => blame,
        }
    }
}

/// Blames a rank that has stalled, in place of one that was accused.
pub(crate) fn silent(rank: usize) -> Blame {
    let cause = "it has been silent, so it was stopped or cut off".to_owned();
    Blame { rank, cause: Cause::Unreachable(cause) }
}

/// The likely cause of the stalls that peers report. Either end of a stalled path may be at fault,
/// so this picks the ranks whose stalled paths lead to the most hosts.
fn reported_stalls(view: &View) -> Ranks {
    let mut far_hosts = BTreeMap::<usize, Ranks>::new();
    let masked = &view.reports[&view.rank].masked;
    for (&rank, report) in &view.reports {
        for &peer in report.paths.stalled.difference(masked) {
            far_hosts.entry(rank).or_default().insert(view.hosts.0[peer]);
            far_hosts.entry(peer).or_default().insert(view.hosts.0[rank]);
        }
    }
    let most = far_hosts.values().map(Ranks::len).max();
    far_hosts.into_iter().filter(|(_, hosts)| Some(hosts.len()) == most).map(|it| it.0).collect()
}
