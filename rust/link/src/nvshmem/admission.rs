//! Whether a group can run on NVSHMEM. Every rank decides it alike, from what all have said.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A process's place in the NVSHMEM job that it has joined. It can join only one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub pe: i32,
    pub pes: i32,
    /// Known if Ferry has started the job.
    pub job: Option<String>,
}

/// What a rank says of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    pub process: u64,
    pub host: u64,
    /// All that rules NVSHMEM out on this rank.
    pub obstacles: Vec<String>,
    pub version: String,
    pub seat: Option<Seat>,
}

/// Each rank's PE, or the rank at fault and the cause.
pub fn admit(cards: &[Card]) -> Result<Vec<i32>, (usize, String)> {
    let mut processes = BTreeMap::new();
    for (rank, card) in cards.iter().enumerate() {
        if let Some(peer) = processes.insert(card.process, rank) {
            let cause = format!(
                "NVSHMEM needs a process for each rank, and it shares one with rank {peer}"
            );
            return Err((rank, cause));
        }
    }
    check_hosts(cards)?;
    if let Some(rank) = cards.iter().position(|card| !card.obstacles.is_empty()) {
        return Err((rank, cards[rank].obstacles.join("; ")));
    }
    if let Some(rank) = cards.iter().position(|card| card.version != cards[0].version) {
        let (own, first) = (&cards[rank].version, &cards[0].version);
        return Err((rank, format!("it has NVSHMEM {own}, and rank 0 has {first}")));
    }
    match cards.iter().position(|card| card.seat.is_some()) {
        Some(first) => share(cards, first),
        None => Ok((0..cards.len() as i32).collect()),
    }
}

fn check_hosts(cards: &[Card]) -> Result<(), (usize, String)> {
    let size = |rank: usize| cards.iter().filter(|card| card.host == cards[rank].host).count();
    let Some(rank) = (1..cards.len()).find(|&rank| size(rank) != size(0)) else { return Ok(()) };
    let (own, first) = (size(rank), size(0));
    let cause = format!(
        "NVSHMEM needs as many ranks on every host, but its host has {own} and that of rank 0 has {first}"
    );
    Err((rank, cause))
}

/// All PEs of a job must allocate together, so a group can share only a job that it fills.
fn share(cards: &[Card], first: usize) -> Result<Vec<i32>, (usize, String)> {
    let job = cards[first].seat.as_ref().map(|seat| &seat.job);
    let mut pes = Vec::new();
    for (rank, card) in cards.iter().enumerate() {
        let difference = match &card.seat {
            None => format!("its process is in none, while that of rank {first} is"),
            Some(seat) if seat.pes as usize != cards.len() => {
                format!(
                    "its process is in a job of {}, and the group has {}",
                    seat.pes,
                    cards.len()
                )
            }
            Some(seat) if Some(&seat.job) != job => format!("it is not in the job of rank {first}"),
            Some(seat) => match pes.iter().position(|&pe| pe == seat.pe) {
                Some(peer) => format!("it is not in the job of rank {peer}"),
                None => {
                    pes.push(seat.pe);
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

    /// Two hosts of two ranks, after a change to each rank's card.
    fn verdict(change: impl Fn(usize, &mut Card)) -> std::result::Result<Vec<i32>, String> {
        let card = |rank: usize| {
            let (process, host) = (rank as u64, rank as u64 % 2);
            let mut card = Card { process, host, version: "3.4.5".to_owned(), ..Card::default() };
            change(rank, &mut card);
            card
        };
        admit(&[0, 1, 2, 3].map(card)).map_err(|(rank, cause)| format!("{rank}: {cause}"))
    }

    fn seated(seats: [Option<(i32, i32, &str)>; 4]) -> std::result::Result<Vec<i32>, String> {
        verdict(|rank, card| {
            card.seat = seats[rank].map(|(pe, pes, job)| Seat {
                pe,
                pes,
                job: (!job.is_empty()).then(|| job.to_owned()),
            })
        })
    }

    #[gtest]
    fn a_new_job_numbers_its_pes_by_rank() {
        expect_eq!(verdict(|_, _| ()), Ok(vec![0, 1, 2, 3]));
    }

    #[gtest]
    fn the_rank_that_does_not_fit_is_named() {
        expect_that!(
            verdict(|rank, card| card.process = rank as u64 % 3),
            err(eq("3: NVSHMEM needs a process for each rank, and it shares one with rank 0"))
        );
        expect_that!(
            verdict(|rank, card| card.host = u64::from(rank == 2)),
            err(all!(starts_with("2: "), ends_with("its host has 1 and that of rank 0 has 3")))
        );
        expect_that!(
            verdict(|rank, card| card.version += if rank == 1 { "0" } else { "" }),
            err(eq("1: it has NVSHMEM 3.4.50, and rank 0 has 3.4.5"))
        );
        expect_that!(
            verdict(|rank, card| card.obstacles = vec!["this".to_owned(); rank / 2 * 2]),
            err(eq("2: this; this"))
        );
    }

    #[gtest]
    fn a_job_is_shared_by_the_same_processes_in_any_order() {
        for job in ["", "ours"] {
            expect_eq!(seated([2, 0, 3, 1].map(|pe| Some((pe, 4, job)))), Ok(vec![2, 0, 3, 1]));
        }
    }

    #[gtest]
    fn a_job_of_other_processes_is_not_shared() {
        let seat = |pe| Some((pe, 4, "one"));
        for (seats, rank, difference) in [
            ([None, seat(1), seat(2), seat(3)], 0, "is in none, while that of rank 1 is"),
            ([0, 1, 2, 3].map(|pe| Some((pe, 8, ""))), 0, "a job of 8, and the group has 4"),
            ([seat(0), seat(1), Some((2, 4, "two")), seat(3)], 2, "not in the job of rank 0"),
            ([0, 1, 2, 1].map(|pe| Some((pe, 4, ""))), 3, "not in the job of rank 1"),
        ] {
            expect_that!(
                seated(seats),
                err(all!(starts_with(format!("{rank}: ")), ends_with(difference)))
            );
        }
    }
}
