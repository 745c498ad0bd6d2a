//! Masks that callers ask for and lift, on a network without faults. Each rank has its own host.

use std::time::{Duration, Instant};

use ferry_membership::{Config, Membership, Phase, Request};
use googletest::prelude::*;

/// The timeout, in ticks of a tenth of a second.
const TIMEOUT: u32 = 30;

struct Group {
    /// `None` for a rank that has died.
    ranks: Vec<Option<Membership>>,
    now: Instant,
}

impl Group {
    fn new(ranks: usize, needs_majority: bool) -> Self {
        let (now, timeout) = (Instant::now(), Duration::from_millis(100) * TIMEOUT);
        let member = |rank| {
            let (hosts, peers) =
                ((0..ranks).collect(), (0..ranks).filter(|&it| it != rank).collect());
            Some(Membership::new(Config { rank, hosts, peers, timeout, needs_majority }, now))
        };
        Self { ranks: (0..ranks).map(member).collect(), now }
    }

    fn run(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.now += Duration::from_millis(100);
            let mut sent = Vec::new();
            for (rank, member) in self.ranks.iter_mut().enumerate() {
                let Some(member) = member else { continue };
                member.poll(self.now, |peer, message| sent.push((rank, peer, message.clone())));
            }
            for (rank, peer, message) in sent {
                if let Some(member) = &mut self.ranks[peer] {
                    member.handle_message(rank, message);
                }
            }
        }
    }

    /// The callers join a vote, and commit its outcome after `ticks`.
    fn recover(&mut self, callers: &[usize], request: Request, ticks: u32) {
        for &rank in callers {
            self.ranks[rank].as_mut().unwrap().join_vote(request.clone());
        }
        self.run(ticks);
        self.ranks.iter_mut().flatten().for_each(Membership::commit);
        self.run(1);
    }

    fn kill(&mut self, rank: usize) {
        self.ranks[rank] = None;
        self.ranks.iter_mut().flatten().for_each(|member| member.handle_departure(rank, false));
    }

    /// For each rank, its mask if it is running, and otherwise what has become of it.
    fn states(&self) -> Vec<String> {
        let state = |member: &Option<Membership>| match member.as_ref().map(Membership::own) {
            Some(own) if own.phase == Phase::Running => format!("{:?}", own.proposal.masked),
            Some(own) => format!("{:?}", own.phase),
            None => "Dead".to_owned(),
        };
        self.ranks.iter().map(state).collect()
    }
}

fn mask(ranks: &[usize]) -> Request {
    Request { mask: ranks.iter().copied().collect(), ..Request::default() }
}

fn unmask(ranks: &[usize]) -> Request {
    Request { unmask: Some(ranks.iter().copied().collect()), ..Request::default() }
}

#[gtest]
fn a_caller_can_mask_the_larger_side() {
    for needs_majority in [false, true] {
        let mut group = Group::new(3, needs_majority);
        group.recover(&[2], mask(&[0, 1]), 5);
        expect_eq!(group.states(), ["Out", "Out", "{0, 1}"]);
    }
}

#[gtest]
fn a_rank_is_taken_back_although_one_that_masked_it_has_died_in_a_vote() {
    let mut group = Group::new(4, false);
    group.recover(&[0, 1, 2], mask(&[3]), 5);
    group.recover(&[2], Request::default(), 2);
    group.kill(2);
    group.recover(&[0, 1], Request::default(), 5);
    expect_eq!(group.states(), ["{2, 3}", "{2, 3}", "Dead", "Out"]);
    group.recover(&[0, 1, 3], unmask(&[0, 1, 2, 3]), 5);
    expect_eq!(group.states(), ["{2}", "{2}", "Dead", "{2}"]);
}

#[gtest]
fn the_old_mask_of_a_rank_that_is_out_expels_nobody() {
    let mut group = Group::new(4, false);
    group.recover(&[1, 2, 3], mask(&[0]), 5);
    group.recover(&[2, 3], mask(&[1]), 5);
    group.recover(&[0, 2, 3], unmask(&[0, 1]), TIMEOUT + 5);
    expect_eq!(group.states(), ["{1}", "Out", "{1}", "{1}"]);
    group.recover(&[0, 2, 3], unmask(&[0, 1, 2, 3]), TIMEOUT + 5);
    expect_eq!(group.states(), ["{1}", "Out", "{1}", "{1}"]);
    group.recover(&[0, 1, 2, 3], unmask(&[1]), 5);
    expect_eq!(group.states(), ["{}"; 4]);
}

#[gtest]
fn ranks_that_nobody_takes_back_form_no_group_of_their_own() {
    let mut group = Group::new(3, false);
    group.recover(&[0], mask(&[1, 2]), 5);
    group.recover(&[1, 2], unmask(&[0, 1, 2]), TIMEOUT + 5);
    expect_eq!(group.states(), ["{1, 2}", "Out", "Out"]);
    group.kill(0);
    group.recover(&[1, 2], unmask(&[0, 1, 2]), 5);
    expect_eq!(group.states(), ["Dead", "Out", "Out"]);
}

#[gtest]
fn a_rank_stays_masked_unless_all_take_it_back() {
    let mut group = Group::new(3, false);
    group.recover(&[0, 1], mask(&[2]), 5);
    group.recover(&[0, 2], unmask(&[2]), 2);
    group.recover(&[1], Request::default(), TIMEOUT + 5);
    expect_eq!(group.states(), ["{2}", "{2}", "Out"]);
}
