//! Small calls of both modes, whose every output is compared with the reference.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use ferry::{Error, Group, GroupOptions};
use ferry_scenarios::{layer, step};
use ferry_test_support::Memory;

/// What the ranks do while faults are injected.
#[derive(Clone, Copy)]
pub struct Work {
    pub layer: layer::Scenario,
    pub step: step::Scenario,
}

impl Work {
    /// A layer runs eagerly and then not. Staging is small enough that the latter takes several rounds.
    pub fn new(ranks: usize) -> Self {
        let (experts, hidden) = (2 * ranks + 1, 96);
        let layer = layer::Scenario {
            ranks,
            tokens: &[40, 0, 9, 70],
            hidden,
            experts,
            memories: &[Memory::Mixed],
            staging_bytes: 64 << 10,
            ..layer::BASE
        };
        let step = step::Scenario {
            ranks,
            tokens: &[4, 1, 0, 3],
            max_tokens: 4,
            hidden,
            experts,
            ..step::BASE
        };
        Self { layer, step }
    }

    pub fn options(&self) -> GroupOptions {
        self.layer.options().arena_bytes(32 << 20).low_latency(self.step.room())
    }

    /// Runs and checks one step. Steps cycle through a layer in normal mode, an unsplit low-latency
    /// step and a split one.
    pub fn check(&self, group: &mut Group, step: u64) -> Result<()> {
        match step as usize % 3 {
            0 => self.layer.check_rank(group),
            turn => self.step.check_way(group, step::WAYS[turn - 1], step as usize),
        }
    }

    /// Runs steps up to `end`, calling `before` ahead of each. It recovers from each
    /// `ferry::Error`, and returns those errors.
    pub fn carry_on(
        &self,
        group: &mut Group,
        end: u64,
        mut before: impl FnMut(u64),
    ) -> Result<Vec<Error>> {
        let (mut step, mut errors) = (0, Vec::new());
        while step < end {
            before(step);
            match self.check(group, step) {
                Ok(()) => step += 1,
                Err(error) => {
                    errors.push(error.downcast()?);
                    ensure!(errors.len() < 9, "{errors:?}");
                    step = group.recover(step)?;
                }
            }
        }
        Ok(errors)
    }
}

/// The rank that an error blames, with its host, the operation and the call.
pub fn blamed(error: &Error) -> Option<(usize, &str, &str, u64)> {
    match error {
        Error::PeerLeft { peer, host, operation, call, .. }
        | Error::PeerRefused { peer, host, operation, call }
        | Error::Timeout { peer, host, operation, call, .. } => {
            Some((*peer, host, operation, *call))
        }
        _ => None,
    }
}

/// A barrier with a timeout, so that a rank whose test has failed does not leave the others waiting
/// for ever.
pub struct Gate(usize, Mutex<usize>, Condvar);

impl Gate {
    pub fn new(threads: usize) -> Self {
        Self(threads, Mutex::new(0), Condvar::new())
    }

    /// Returns whether this thread was the last to come.
    pub fn pass(&self) -> Result<bool> {
        let mut come = self.1.lock().unwrap();
        *come += 1;
        let (is_last, all) = (come.is_multiple_of(self.0), come.next_multiple_of(self.0));
        self.2.notify_all();
        let waited = self.2.wait_timeout_while(come, Duration::from_secs(30), |come| *come < all);
        ensure!(!waited.unwrap().1.timed_out(), "another rank has not come");
        Ok(is_last)
    }
}
