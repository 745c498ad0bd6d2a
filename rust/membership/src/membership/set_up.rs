//! Who is at fault when a group fails to form.
//!
//! Until the group has formed, each rank has a path only to the root of the set-up, which has one to
//! every rank. Nobody is masked then, so the pings serve only to check accusations.

use ferry_core::{Blame, Cause};

use super::Membership;
use crate::report::Ranks;
use crate::stalls::silent;

impl Membership {
    /// Checks `blame` for a failure of the first set-up. If it is a timeout that accuses one host
    /// while another has stalled, a stalled rank is blamed instead.
    ///
    /// A peer that reports this rank as stalled counts as stalled itself, since the fault is at one end of
    /// their path. Failing that, a rank that has seen no stall takes the root's word for who has stalled.
    /// A death is believed, since the set-up's connections do not end because of silence.
    pub fn check_set_up_blame(&self, blame: Blame) -> Blame {
        let mut stalled = self.seen_stalls();
        let reports =
            || self.peers.iter().map(|(&peer, state)| (peer, &state.report.paths.stalled));
        if stalled.is_empty() {
            stalled = reports()
                .filter(|(_, its)| its.contains(&self.rank))
                .map(|(peer, _)| peer)
                .collect();
        }
        if stalled.is_empty() {
            stalled = reports().flat_map(|(_, its)| its).copied().collect::<Ranks>();
        }
        let host_of = |rank: &usize| self.hosts.0.get(*rank);
        let is_suspect = stalled.iter().any(|rank| host_of(rank) == host_of(&blame.rank));
        match (stalled.first(), &blame.cause) {
            (Some(&rank), Cause::Absent { .. }) if !is_suspect => silent(rank),
            _ => blame,
        }
    }
}
