//! Whose fault it is when paths fail.
//!
//! A path fails at both ends, and neither can tell which is broken. So the rank that is on the most
//! of them is blamed, which keeps a recovery from masking a bad port's partners one after the other.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferry_bootstrap::Meeting;
use serde::{Deserialize, Serialize};

use super::Refusal;

/// The attempts since a rank's link last worked in which one of its paths has failed.
#[derive(Default)]
pub(crate) struct Strikes(AtomicUsize);

#[derive(Serialize, Deserialize)]
struct Complaint {
    /// Some of those that the rank cannot reach.
    peers: Vec<usize>,
    /// Of the first.
    cause: String,
    strikes: usize,
}

impl Strikes {
    /// All ranks call it together, each with the peers that it cannot reach and the causes.
    pub(super) fn judge(
        &self,
        meeting: &mut Meeting,
        failures: Vec<(usize, String)>,
    ) -> Result<(), Refusal> {
        let peers = failures.iter().map(|(peer, _)| *peer).collect();
        let own = failures.into_iter().next().map(|(_, cause)| Complaint {
            peers,
            cause,
            strikes: self.0.fetch_add(1, Ordering::Relaxed),
        });
        let mut all = meeting.all_gather(&own)?;
        let complaints: Vec<_> =
            meeting.present().iter().filter_map(|&rank| Some((rank, all[rank].take()?))).collect();
        culprit(&complaints, all.len()).map_or(Ok(()), |(rank, complaint)| {
            Err(Refusal::Unusable { rank: *rank, cause: complaint.cause.clone() })
        })
    }

    pub(super) fn clear(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

/// Of ranks on as many failed paths, one that has failed before, and else the lowest.
fn culprit(complaints: &[(usize, Complaint)], ranks: usize) -> Option<&(usize, Complaint)> {
    let mut ends = vec![0; ranks];
    for (rank, complaint) in complaints {
        ends[*rank] += complaint.peers.len();
        complaint.peers.iter().for_each(|&peer| ends[peer] += 1);
    }
    complaints.iter().min_by_key(|(rank, complaint)| Reverse((ends[*rank], complaint.strikes)))
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    /// Each rank with the peers that it names, and its strikes.
    fn blamed(ranks: &[(usize, &[usize], usize)]) -> Option<usize> {
        let complaint = |&(rank, peers, strikes): &(_, &[usize], _)| {
            (rank, Complaint { peers: peers.to_vec(), cause: String::new(), strikes })
        };
        culprit(&ranks.iter().map(complaint).collect::<Vec<_>>(), 16).map(|(rank, _)| *rank)
    }

    #[gtest]
    fn a_port_that_two_ranks_share_is_blamed_though_each_rank_names_only_two_peers() {
        let healthy = (0..8).map(|rank| (rank, &[14, 15][..], 3));
        let all: Vec<_> = healthy.chain([14, 15].map(|rank| (rank, &[0, 1][..], 0))).collect();
        expect_eq!(blamed(&all), Some(14));
    }

    #[gtest]
    fn of_the_ends_of_one_path_it_is_the_one_that_has_failed_before() {
        expect_eq!(blamed(&[(1, &[9], 0), (9, &[1], 0)]), Some(1));
        expect_eq!(blamed(&[(0, &[9], 0), (9, &[0], 1)]), Some(9));
        expect_eq!(blamed(&[]), None);
    }
}
