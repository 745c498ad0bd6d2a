//! Whether a group can run on NVSHMEM. Every rank decides it from the same gathered facts, and so
//! reaches the same answer.

use std::collections::BTreeMap;

use ferry_core::Error;
use serde::{Deserialize, Serialize};

/// A process's place in the NVSHMEM job that it has joined. A process can join only one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobPlace {
    pub pe: i32,
    pub pes: i32,
    /// The job's name, if it was Ferry that started it and not the host program.
    pub job: Option<String>,
}

/// What a rank tells the others before any of them starts NVSHMEM.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RankInfo {
    pub process: u64,
    pub host: u64,
    /// All that rules NVSHMEM out on this rank.
    pub obstacles: Vec<String>,
    pub version: String,
    pub place: Option<JobPlace>,
}

/// The error of every rank, when NVSHMEM does not work on `rank`.
pub fn refusal(rank: usize, cause: &str) -> Error {
    Error::Link { rank, cause: format!("{cause}; FERRY_LINK=verbs needs no NVSHMEM") }
}

/// The error of a group that asks for masking.
pub fn masking_refusal() -> Error {
    let problem = "it does not work over NVSHMEM, whose job cannot lose a process; turn it off, or \
                   use FERRY_LINK=verbs";
    Error::invalid("masking", problem)
}

/// Returns each rank's PE (its index in the NVSHMEM job), or the rank at fault and the cause.
pub fn admit(ranks: &[RankInfo]) -> Result<Vec<i32>, (usize, String)> {
    let mut processes = BTreeMap::new();
    for (rank, info) in ranks.iter().enumerate() {
        if let Some(peer) = processes.insert(info.process, rank) {
            let cause = format!(
                "NVSHMEM needs a process for each rank, and it shares one with rank {peer}"
            );
            return Err((rank, cause));
        }
    }
    check_hosts(ranks)?;
    if let Some(rank) = ranks.iter().position(|info| !info.obstacles.is_empty()) {
        return Err((rank, ranks[rank].obstacles.join("; ")));
    }
    if let Some(rank) = ranks.iter().position(|info| info.version != ranks[0].version) {
        let (own, first) = (&ranks[rank].version, &ranks[0].version);
        return Err((rank, format!("it has NVSHMEM {own}, and rank 0 has {first}")));
    }
    match ranks.iter().position(|info| info.place.is_some()) {
        Some(first) => share(ranks, first),
        None => Ok((0..ranks.len() as i32).collect()),
    }
}

fn check_hosts(ranks: &[RankInfo]) -> Result<(), (usize, String)> {
    let size = |rank: usize| ranks.iter().filter(|info| info.host == ranks[rank].host).count();
    let Some(rank) = (1..ranks.len()).find(|&rank| size(rank) != size(0)) else { return Ok(()) };
    let (own, first) = (size(rank), size(0));
    let cause = format!(
        "NVSHMEM needs as many ranks on every host, but its host has {own} and that of rank 0 has {first}"
    );
    Err((rank, cause))
}

/// All PEs of a job must allocate together, so a group can share only a job that it fills.
fn share(ranks: &[RankInfo], first: usize) -> Result<Vec<i32>, (usize, String)> {
    let job = ranks[first].place.as_ref().map(|place| &place.job);
    let mut pes = Vec::new();
    for (rank, info) in ranks.iter().enumerate() {
        let difference = match &info.place {
            None => format!("its process is in none, while that of rank {first} is"),
            Some(place) if place.pes as usize != ranks.len() => {
                format!(
                    "its process is in a job of {}, and the group has {}",
                    place.pes,
                    ranks.len()
                )
            }
            Some(place) if Some(&place.job) != job => {
                format!("it is not in the job of rank {first}")
            }
            Some(place) => match pes.iter().position(|&pe| pe == place.pe) {
                Some(peer) => format!("it is not in the job of rank {peer}"),
                None => {
                    pes.push(place.pe);
                    continue;
                }
            },
        };
        let cause = format!(
            "a process can be in only one NVSHMEM job, which a group may share if it has the same \
             processes, but {difference}"
        );
        return Err((rank, cause));
    }
    Ok(pes)
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    /// Two hosts of two ranks, after a change to each rank's info.
    fn admitted(change: impl Fn(usize, &mut RankInfo)) -> std::result::Result<Vec<i32>, String> {
        let info = |rank: usize| {
            let (process, host) = (rank as u64, rank as u64 % 2);
            let mut info =
                RankInfo { process, host, version: "3.4.5".to_owned(), ..RankInfo::default() };
            change(rank, &mut info);
            info
        };
        admit(&[0, 1, 2, 3].map(info)).map_err(|(rank, cause)| format!("{rank}: {cause}"))
    }

    fn placed(places: [Option<(i32, i32, &str)>; 4]) -> std::result::Result<Vec<i32>, String> {
        admitted(|rank, info| {
            info.place = places[rank].map(|(pe, pes, job)| JobPlace {
                pe,
                pes,
                job: (!job.is_empty()).then(|| job.to_owned()),
            })
        })
    }

    #[gtest]
    fn a_new_job_numbers_its_pes_by_rank() {
        expect_eq!(admitted(|_, _| ()), Ok(vec![0, 1, 2, 3]));
    }

    #[gtest]
    fn the_rank_that_does_not_fit_is_named() {
        expect_that!(
            admitted(|rank, info| info.process = rank as u64 % 3),
            err(eq("3: NVSHMEM needs a process for each rank, and it shares one with rank 0"))
        );
        expect_that!(
            admitted(|rank, info| info.host = u64::from(rank == 2)),
            err(all!(starts_with("2: "), ends_with("its host has 1 and that of rank 0 has 3")))
        );
        expect_that!(
            admitted(|rank, info| info.version += if rank == 1 { "0" } else { "" }),
            err(eq("1: it has NVSHMEM 3.4.50, and rank 0 has 3.4.5"))
        );
        expect_that!(
            admitted(|rank, info| info.obstacles = vec!["this".to_owned(); rank / 2 * 2]),
            err(eq("2: this; this"))
        );
    }

    #[gtest]
    fn a_job_is_shared_by_the_same_processes_in_any_order() {
        for job in ["", "ours"] {
            expect_eq!(placed([2, 0, 3, 1].map(|pe| Some((pe, 4, job)))), Ok(vec![2, 0, 3, 1]));
        }
    }

    #[gtest]
    fn a_job_of_other_processes_is_not_shared() {
        let place = |pe| Some((pe, 4, "one"));
        for (places, rank, difference) in [
            ([None, place(1), place(2), place(3)], 0, "is in none, while that of rank 1 is"),
            ([0, 1, 2, 3].map(|pe| Some((pe, 8, ""))), 0, "a job of 8, and the group has 4"),
            ([place(0), place(1), Some((2, 4, "two")), place(3)], 2, "not in the job of rank 0"),
            ([0, 1, 2, 1].map(|pe| Some((pe, 4, ""))), 3, "not in the job of rank 1"),
        ] {
            expect_that!(
                placed(places),
                err(all!(starts_with(format!("{rank}: ")), ends_with(difference)))
            );
        }
    }
}
