//! Seeded faults, on the simulated link and on one node. The timeout is a minute, so a hang ends in a timeout, which
//! no schedule accepts.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ferry::interop::fault_injection;
use ferry::{DType, Device, Error, Group, Link};
use ferry_test_support::{Executor, in_parallel, rng};
use googletest::prelude::{expect_that, gt, gtest};

use crate::disagreements::dispatch;
use crate::work::{Work, blamed};

const STEPS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    /// The rank dies this many microseconds into a step, or into the recovery that follows it.
    Die(u64),
    Close,
    Refuse,
    Disagree,
    /// The rank sleeps for this many microseconds before the step.
    Sleep(u64),
}

#[derive(Debug)]
struct Schedule {
    seed: u64,
    /// The node of each rank.
    nodes: Vec<usize>,
    is_masking: bool,
    /// The rank, the step and the kind of each fault. No rank has two.
    faults: Vec<(usize, u64, Fault)>,
}

impl Schedule {
    fn new(seed: usize) -> Self {
        let mut random = rng(("schedule", seed));
        let (ranks, count) = (random.usize(3..=6), random.usize(2..=3));
        let nodes = (0..ranks)
            .map(|rank| if rank < count { rank } else { random.usize(..count) })
            .collect();
        let (first, faults) = (random.usize(..ranks), random.usize(1..=2));
        let mut fault = |index: usize| {
            let micros = random.u64(..4000);
            let kinds = [
                Fault::Die(micros),
                Fault::Die(4 * micros),
                Fault::Die(micros / 4),
                Fault::Close,
                Fault::Refuse,
                Fault::Disagree,
                Fault::Sleep(5 * micros),
            ];
            ((first + index) % ranks, random.u64(..STEPS), kinds[random.usize(..kinds.len())])
        };
        let faults = (0..faults).map(&mut fault).collect();
        Self { seed: seed as u64, nodes, is_masking: !seed.is_multiple_of(3), faults }
    }

    fn has(&self, rank: usize, is_meant: impl Fn(Fault) -> bool) -> bool {
        self.faults.iter().any(|&(whose, _, fault)| whose == rank && is_meant(fault))
    }

    fn check_error(&self, error: &Error, step: u64) -> Result<()> {
        let disagrees = |rank| self.has(rank, |fault| fault == Fault::Disagree);
        let is_right = match (error, blamed(error)) {
            (Error::Mismatch { rank, peer, .. }, _) => disagrees(*rank) || disagrees(*peer),
            (Error::PeerRefused { peer, .. }, _) => self.has(*peer, |fault| fault == Fault::Refuse),
            (Error::PeerLeft { cause, .. }, Some((peer, ..))) if cause == "has died" => {
                self.has(peer, |fault| matches!(fault, Fault::Die(_)))
            }
            // A rank that has finished its last step does not wait for one that repeats it.
            (Error::PeerLeft { cause, .. }, Some((peer, ..)))
                if cause == "has closed its group" =>
            {
                self.has(peer, |fault| fault == Fault::Close)
                    || self.is_masking && step + 1 == STEPS
            }
            _ => false,
        };
        ensure!(is_right, "in step {step}: {error}");
        Ok(())
    }

    /// Returns how many errors the rank has met.
    fn play(&self, group: &mut Group, work: &Work) -> Result<usize> {
        let (rank, mut step, mut errors) = (group.rank(), 0, 0);
        let mut own = self.faults.iter().find(|fault| fault.0 == rank).copied();
        thread::scope(|scope| {
            let mut is_doomed = false;
            while step < STEPS {
                let mut outcome = Ok(());
                match own.take_if(|fault| fault.1 == step).map(|fault| fault.2) {
                    Some(Fault::Die(micros)) => {
                        let kill = fault_injection::killer(group);
                        scope.spawn(move || (thread::sleep(Duration::from_micros(micros)), kill()));
                        is_doomed = true;
                    }
                    Some(Fault::Close) => break,
                    Some(Fault::Refuse) => {
                        ensure!(group.layout(&group.device().empty(1, 1, DType::F32)?, 1).is_err())
                    }
                    Some(Fault::Disagree) => {
                        outcome = dispatch(group, DType::U8, [1 + rank, 1, 1]).map_err(Into::into)
                    }
                    Some(Fault::Sleep(micros)) => thread::sleep(Duration::from_micros(micros)),
                    None => {}
                }
                let error: Error = match outcome.and_then(|()| work.check(group, step)) {
                    Ok(()) => {
                        step += 1;
                        continue;
                    }
                    // An error of any other type means that an output was wrong.
                    Err(error) => error.downcast()?,
                };
                errors += 1;
                if !is_doomed {
                    self.check_error(&error, step)?;
                }
                if !self.is_masking {
                    break;
                }
                match group.recover(step) {
                    Ok(least) => step = least,
                    Err(_) if is_doomed => break,
                    Err(error) => bail!("it has not recovered: {error}"),
                }
                let is_lost = |&peer: &usize| {
                    self.has(peer, |fault| matches!(fault, Fault::Die(_) | Fault::Close))
                };
                let masked = group.masked();
                ensure!(
                    is_doomed || step + 1 == STEPS || masked.iter().all(is_lost),
                    "{masked:?} are masked"
                );
            }
            Ok(errors)
        })
    }

    fn check(&self) -> Result<usize> {
        let work = Work::new(self.nodes.len());
        let options = work.options().masking(self.is_masking).link(Link::Simulated(self.seed));
        let rank = |device: Device, rendezvous: ferry::Rendezvous| {
            let node = self.nodes[rendezvous.rank()].to_string();
            match Group::join(&device, rendezvous.on_node(&node), &options) {
                Ok(mut group) => self.play(&mut group, &work),
                // A rank may leave while another is yet to hear that the set-up has ended.
                Err(error) => self.check_error(&error, 0).map(|()| 1),
            }
        };
        let errors = Executor::CPU
            .run_threads(self.nodes.len(), rank)
            .with_context(|| format!("{self:?}"))?;
        Ok(errors.into_iter().sum())
    }
}

#[gtest]
fn a_thousand_schedules_end_without_a_hang_or_a_wrong_row() -> Result<()> {
    let errors = in_parallel(1000, 10, |seed| Schedule::new(seed).check())?;
    expect_that!(errors.into_iter().filter(|&errors| errors > 0).count(), gt(750));
    Ok(())
}

/// Here a rank may complete an eager call in which its peers fail.
#[gtest]
fn schedules_on_one_node_end_as_well() -> Result<()> {
    let errors = in_parallel(300, 10, |seed| {
        let mut schedule = Schedule::new(seed);
        schedule.nodes.fill(0);
        schedule.check()
    })?;
    expect_that!(errors.into_iter().filter(|&errors| errors > 0).count(), gt(225));
    Ok(())
}
