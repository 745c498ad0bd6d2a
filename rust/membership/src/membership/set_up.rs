//! Who is at fault when a group fails to form.
//!
//! Until the group has formed, each rank has a path only to the root of the set-up, which has one
//! to every rank. Nobody is masked then, so the pings serve only to check accusations.

use ferry_core::{Blame, Cause};

use super::Membership;
use crate::report::Ranks;
use crate::stalls::silent;

impl Membership {
    /// Checks `blame` for a failure of the first set-up. If it is a timeout that accuses one host
    /// while another has stalled, a stalled rank is blamed instead.
    ///
    /// The rank uses the best evidence that it has:
    ///
    /// 1. The stalls that it has seen.
    /// 2. The peers that report this rank as stalled, since the fault is at one end of their path.
    /// 3. The stalled ranks that the root reports as cut.
    /// 4. The root's other stalls. A short outage of the root itself can cause those, on some of
    ///    its paths and not on others.
    ///
    /// A death is believed, since the set-up's connections do not end because of silence.
    pub fn check_set_up_blame(&self, blame: Blame) -> Blame {
        let reports = || self.peers.iter().map(|(&peer, state)| (peer, &state.report.paths));
        let evidence: [Ranks; 4] = [
            self.seen_stalls(),
            reports().filter(|(_, its)| its.stalled.contains(&self.rank)).map(|it| it.0).collect(),
            reports().flat_map(|(_, its)| its.stalled.intersection(&its.cut)).copied().collect(),
            reports().flat_map(|(_, its)| &its.stalled).copied().collect(),
        ];
        let stalled = evidence.into_iter().find(|ranks| !ranks.is_empty()).unwrap_or_default();
        let host_of = |rank: &usize| self.hosts.0.get(*rank);
        let is_suspect = stalled.iter().any(|rank| host_of(rank) == host_of(&blame.rank));
        match (stalled.first(), &blame.cause) {
            (Some(&rank), Cause::Absent { .. }) if !is_suspect => silent(rank),
            _ => blame,
        }
    }
}
