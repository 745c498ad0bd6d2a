//! A rank that is slow, but not lost.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_test_support::{Executor, on_every_topology};

use crate::work::Work;

/// The slow rank changes with the kind of step, so each answer must leave out the earlier steps.
fn one_call_names_the_straggler_in_either_mode(executor: Executor) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(900);
    let work = Work::new(6);
    let answers = executor.run(6, &work.options(), |group| {
        (0..3).try_for_each(|step| work.check(group, step))?;
        let mut answers = Vec::new();
        for (step, slow) in [(0, 4), (1, 0), (2, 5)] {
            group.straggler()?;
            if group.rank() == slow {
                thread::sleep(DELAY);
            }
            work.check(group, step)?;
            let found = group.straggler()?.context("nobody is named")?;
            ensure!(found.rank == slow && DELAY / 2 < found.delay, "{found:?} in step {step}");
            answers.push(found);
        }
        let waits = group.waits()?;
        // With three nodes, rank 1 is the only other rank of rank 4's.
        ensure!(group.rank() != 1 || (DELAY / 2..3 * DELAY).contains(&waits[4]), "{waits:?}");
        Ok(answers)
    })?;
    ensure!(answers.iter().all(|own| *own == answers[0]), "{answers:?}");
    Ok(())
}

on_every_topology!(one_call_names_the_straggler_in_either_mode);
