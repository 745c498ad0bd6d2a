//! Offsets past 2^31 and 2^32. Only the rows around those offsets are filled and checked.

use anyhow::{Result, ensure};
use ferry::{CombineOptions, DType, DispatchOptions, PlanOptions, bf16};
use ferry_reference::combine;
use ferry_test_support::{Executor, POISON, on_both_executors, options, random_reals};

const HIDDEN: usize = 1 << 19;

fn row(index: usize) -> Vec<bf16> {
    // Summing once normalises NaNs and zeros, so that combine returns these same bits.
    combine(HIDDEN, [random_reals::<bf16>(index, HIDDEN)])
}

fn holds(tensor: &ferry::Tensor, place: usize, expected: &[bf16]) -> Result<bool> {
    Ok(tensor.read_rows::<u8>(place..place + 1)? == bytemuck::cast_slice::<_, u8>(expected))
}

/// Rank 0 sends all its rows to rank 1, and gets them back.
fn dense_tensors(executor: Executor) -> Result<()> {
    // A row is 1 MiB. On a GPU the tensors exceed 2^32 elements. On the CPU, to save memory, they
    // exceed only 2^32 bytes.
    let tokens = if executor.is_gpu() { 8194 } else { 4098 };
    let marks = || {
        [0, 2047, 2048, 4095, 4096, 4097, 8191, 8192, 8193]
            .into_iter()
            .filter(|&mark| mark < tokens)
    };
    for lent in [true, false] {
        executor.run_threads(2, |device, rendezvous| {
            let rank = rendezvous.rank();
            let arena = if lent && rank == 1 { tokens << 20 } else { 0 };
            let mut group =
                ferry::Group::join(&device, rendezvous, &options().sms(16).arena_bytes(arena))?;
            let own = if rank == 0 { tokens } else { 0 };
            let layout = group.layout(&device.upload(&vec![1_i32; own], own, 1)?, 2)?;
            let plan = group.plan(&layout, &PlanOptions::default())?;
            let mut rows = device.empty(own, HIDDEN, DType::BF16)?;
            let mut received = group.lend(plan.rows(), HIDDEN, DType::BF16)?;
            ensure!(group.is_lent(&received) == (arena > 0));
            for mark in marks().filter(|_| rank == 0) {
                rows.write_rows(mark..mark + 1, &row(mark))?;
            }
            group.dispatch(&plan, &rows, &mut received, DispatchOptions::default())?;
            for mark in marks().filter(|_| rank == 0) {
                rows.write_rows(mark..mark + 1, &vec![POISON; 2 * HIDDEN])?;
            }
            group.combine(&plan, &received, &mut rows, CombineOptions::default())?;
            group.synchronize()?;
            for mark in marks() {
                ensure!(
                    holds(if rank == 0 { &rows } else { &received }, mark, &row(mark))?,
                    "row {mark}, lent: {lent}"
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The alignment puts each expert's one row 2^30 elements after the last.
fn sparse_experts(executor: Executor) -> Result<()> {
    const ALIGNMENT: usize = (1 << 30) / HIDDEN;
    executor
        .run(1, &options(), |group| {
            let device = group.device().clone();
            let layout = group.layout(&device.upload(&[0_i64, 1, 2, 3, 4], 5, 1)?, 5)?;
            let plan = group.plan(&layout, &PlanOptions::default().per_expert(ALIGNMENT))?;
            let mut rows = device.upload(&(0..5).flat_map(row).collect::<Vec<_>>(), 5, HIDDEN)?;
            let mut received = device.empty(plan.rows(), HIDDEN, DType::BF16)?;
            group.dispatch(&plan, &rows, &mut received, DispatchOptions::default())?;
            rows.fill(POISON)?;
            group.combine(&plan, &received, &mut rows, CombineOptions::default())?;
            group.synchronize()?;
            for token in 0..5 {
                ensure!(
                    holds(&received, token * ALIGNMENT, &row(token))?
                        && holds(&rows, token, &row(token))?,
                    "token {token}"
                );
            }
            Ok(())
        })
        .map(drop)
}

on_both_executors!(dense_tensors, sparse_experts);
