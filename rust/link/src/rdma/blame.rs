//! Choosing the rank to blame when paths between ranks fail during set-up.
//!
//! Neither end of a path can tell which end is broken, and resolving an address may fail at only
//! one. So the rank that is on the most failed paths is blamed. Otherwise a recovery could mask the
//! healthy partners of a bad port, one after the other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use ferry_bootstrap::Bootstrap;
use serde::{Deserialize, Serialize};

use crate::provider::Refusal;

/// The most failures that a rank reports. Two are enough to tell a bad port from its partners, and
/// the reports must stay small because every rank gets all of them.
pub const MOST_FAILURES: usize = 2;

const RAIL_ONLY: &str = ". Only paths between rails were seen to fail, so if the fabric joins only the ports \
                         of one rail, set FERRY_RETURN_PATH=rail";

/// Counts the attempts at set-up in which one of this rank's paths has failed, since the link last
/// worked. It breaks the tie between the two ends of a path.
#[derive(Default)]
pub struct Strikes(AtomicUsize);

#[derive(Serialize, Deserialize)]
struct Report {
    /// Some of the peers that the rank cannot reach, with the causes.
    failures: Vec<(usize, String)>,
    strikes: usize,
    /// Whether a path to a rank of its own rail has failed.
    has_lost_rail: bool,
}

impl Strikes {
    /// Refuses the link, naming one rank, if any path has failed. All ranks call it together, each
    /// with the peers that it cannot reach and the causes.
    pub fn judge(
        &self,
        bootstrap: &mut Bootstrap,
        rail: &[usize],
        mut failures: Vec<(usize, String)>,
    ) -> Result<(), Refusal> {
        let has_lost_rail = failures.iter().any(|(peer, _)| rail.contains(peer));
        failures.truncate(MOST_FAILURES);
        let all = bootstrap.all_gather(&Report {
            failures,
            strikes: self.0.load(Ordering::Relaxed),
            has_lost_rail,
        })?;
        let reports: Reports = bootstrap.present().iter().map(|&rank| (rank, &all[rank])).collect();
        let paths = failed_paths(&reports);
        self.0.fetch_add(paths.contains_key(&bootstrap.rank()).into(), Ordering::Relaxed);
        let cure = if reports.values().any(|report| report.has_lost_rail) { "" } else { RAIL_ONLY };
        culprit(&reports, &paths).map_or(Ok(()), |(rank, cause)| {
            Err(Refusal::Unusable { rank, cause: format!("{cause}{cure}") })
        })
    }

    pub fn clear(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

type Reports<'a> = BTreeMap<usize, &'a Report>;
/// For each rank, the other ends of its failed paths.
type Paths = BTreeMap<usize, BTreeSet<usize>>;

fn failed_paths(reports: &Reports) -> Paths {
    let mut paths = Paths::new();
    for (&rank, report) in reports {
        for &(peer, _) in &report.failures {
            paths.entry(rank).or_default().insert(peer);
            paths.entry(peer).or_default().insert(rank);
        }
    }
    paths
}

/// The rank on the most failed paths, with a cause. A tie goes to the rank with the most strikes,
/// then to one that has reported a failure itself, and then to the lowest.
fn culprit<'a>(reports: &Reports<'a>, paths: &Paths) -> Option<(usize, &'a str)> {
    let (&rank, others) = paths.iter().min_by_key(|(rank, others)| {
        Reverse((others.len(), reports[rank].strikes, !reports[rank].failures.is_empty()))
    })?;
    let theirs = others.iter().flat_map(|other| &reports[other].failures);
    let failure = reports[&rank].failures.iter().chain(theirs.filter(|it| it.0 == rank)).next();
    failure.map(|(_, cause)| (rank, cause.as_str()))
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    /// The culprit and the cause, given each rank with the peers that it reports and its strikes.
    fn blamed(ranks: &[(usize, &[usize], usize)]) -> Option<String> {
        let report = |&(rank, peers, strikes): &(usize, &[usize], _)| {
            let failures = peers.iter().map(|&peer| (peer, format!("{rank} to {peer}"))).collect();
            (rank, Report { failures, strikes, has_lost_rail: true })
        };
        let all: Vec<_> = ranks.iter().map(report).collect();
        let reports = all.iter().map(|(rank, report)| (*rank, report)).collect();
        culprit(&reports, &failed_paths(&reports)).map(|(rank, cause)| format!("{rank}: {cause}"))
    }

    #[gtest]
    fn a_port_that_two_ranks_share_is_blamed_though_each_rank_names_only_two_peers() {
        let healthy = (0..8).map(|rank| (rank, &[14, 15][..], 3));
        let all: Vec<_> = healthy.chain([14, 15].map(|rank| (rank, &[0, 1][..], 0))).collect();
        expect_that!(blamed(&all), some(eq("14: 14 to 0")));
    }

    #[gtest]
    fn of_the_ends_of_one_path_it_is_the_one_that_has_failed_before() {
        expect_that!(blamed(&[(1, &[9], 0), (9, &[1], 0)]), some(eq("1: 1 to 9")));
        expect_that!(blamed(&[(0, &[9], 0), (9, &[0], 1)]), some(eq("9: 9 to 0")));
        expect_that!(blamed(&[(0, &[], 0), (9, &[], 1)]), none());
    }

    #[gtest]
    fn a_rank_may_be_at_fault_without_having_noticed() {
        expect_that!(blamed(&[(0, &[], 0), (9, &[0], 0)]), some(eq("9: 9 to 0")));
        expect_that!(blamed(&[(0, &[9], 0), (9, &[], 1)]), some(eq("9: 0 to 9")));
        expect_that!(blamed(&[(0, &[9], 0), (1, &[9], 0), (9, &[], 0)]), some(eq("9: 0 to 9")));
    }
}
