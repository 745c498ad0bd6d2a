//! `ferry bench --link model`: one rank is timed alone, against peers that are played.
//!
//! All ranks first make a call for real, which leaves the peers' data where rank 0 reads it. Rank 0 then
//! repeats that call, and the link plays the peers' signals. That spoils the group, so each call gets a
//! new one.

use anyhow::{Context, Result, ensure};
use ferry::Group;
use ferry::interop::emulation::{REHEARSALS, begin_rehearsal, play_peers};

use super::measurement::Measured;
use super::timing::Batch;
use crate::machine::{Hardware, Machine, Rank};
use crate::selection::{Memory, Operation, Selection};
use crate::workload::{Shape, Workload};

/// The plan of a larger batch reuses its buffers, which then hold only the last rounds of the peers'.
const MOST_PLANNED_TOKENS: usize = 4096;

/// Returns the results of rank 0 alone. `measure` times a selection in a new group.
pub fn measure(
    machine: &Machine,
    workload: &Workload,
    selection: &Selection,
    measure: impl Fn(&Workload, &Selection) -> Result<(Hardware, Vec<Measured>)>,
) -> Result<(Hardware, Vec<Measured>)> {
    // Rank 0 cannot tell what the other nodes send each other.
    let workload = workload.around_first(machine.ranks_on_devices(workload.shape.ranks));
    let (mut hardware, mut all) = (None, Measured::default());
    for (op, memory) in calls(&workload.shape, selection)? {
        let (its_hardware, mut ranks) = measure(&workload, &selection.narrowed(op, memory))?;
        let mut first = ranks.swap_remove(0);
        all.calls.append(&mut first.calls);
        (hardware, all) = (Some(its_hardware), Measured { calls: all.calls, ..first });
    }
    Ok((hardware.context("the options leave no call to time")?, vec![all]))
}

fn calls(shape: &Shape, selection: &Selection) -> Result<Vec<(Operation, Memory)>> {
    use Operation::{Combine, Dispatch, Layout, Plan, Split, Step};
    let can_plan = shape.tokens <= MOST_PLANNED_TOKENS;
    ensure!(
        can_plan || !selection.has(Plan, false),
        "played peers can plan at most {MOST_PLANNED_TOKENS} tokens, not {}",
        shape.tokens
    );
    let ops = match shape.variant {
        Some(_) => [(Layout, false), (Plan, can_plan), (Dispatch, true), (Combine, true)],
        None => [(Dispatch, true), (Combine, true), (Step, true), (Split, false)],
    };
    let mut calls = Vec::new();
    for (op, _) in ops.into_iter().filter(|&(op, is_usual)| selection.has(op, is_usual)) {
        // Across nodes, only a combine reads a lent tensor in place.
        let lends = [Combine, Step].contains(&op)
            && shape.variant.map_or(shape.keeps_to_rails(), |variant| !variant.is_per_expert());
        let memories = selection.memories();
        let differing = if lends { &memories[..] } else { &memories[memories.len() - 1..] };
        calls.extend(differing.iter().map(|&memory| (op, memory)));
    }
    Ok(calls)
}

/// Rehearses `call` on all ranks, and times it on rank 0. The others return no samples.
pub fn sample(
    rank: &mut Rank,
    bytes: usize,
    mut call: impl FnMut(&mut Group) -> ferry::Result<()>,
) -> Result<Vec<f64>> {
    rank.group.synchronize()?;
    rank.barrier()?;
    begin_rehearsal(&rank.group)?;
    rank.barrier()?;
    (0..REHEARSALS).try_for_each(|_| call(&mut rank.group))?;
    rank.group.synchronize()?;
    rank.barrier()?;
    let mut samples = Vec::new();
    if !rank.is_played() {
        play_peers(&mut rank.group)?;
        let own_bytes = bytes / rank.group.ranks();
        samples = Batch::capture_alone(&mut rank.group, own_bytes, call)?.time(&rank.group)?;
    }
    rank.barrier()?;
    Ok(samples)
}
