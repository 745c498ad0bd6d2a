//! Bad arguments, ranks that disagree, and peers that are gone.

use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Result, ensure};
use ferry::interop::GroupExt;
use ferry::{
    Cast, DType, Error, Group, LowLatencyCombine, LowLatencyDispatch, LowLatencyOptions,
    LowLatencyPlan,
};
use ferry_test_support::{Executor, Slab, failure, on_both_executors, on_every_topology, options};
use googletest::prelude::{contains_substring, each, expect_eq, expect_that};

use ferry_scenarios::step::{BASE, CombineIds, Scenario, Step, WAYS};

const PAIR: Scenario = Scenario { ranks: 2, ..BASE };

/// Sends every token to expert 0. There is one expert on each rank.
fn dispatch(
    group: &mut Group,
    tokens: usize,
    max_tokens: usize,
    hidden: usize,
) -> ferry::Result<LowLatencyPlan> {
    let (device, ranks) = (group.device().clone(), group.ranks());
    let (input, mut ids) =
        (device.empty(tokens, hidden, DType::U8)?, device.empty(tokens, 1, DType::I32)?);
    ids.fill(0)?;
    let mut output = device.empty(ranks * max_tokens, hidden, DType::U8)?;
    group.low_latency_dispatch(
        LowLatencyDispatch::new(&input, &ids, ranks, &mut output).max_tokens(max_tokens),
    )
}

fn calls_that_all_refuse_leave_the_group_usable(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &PAIR.options(), |group| {
        let device = group.device().clone();
        let cast = |group: &mut Group, dtype, scale_rows| {
            let (input, ids) = (device.empty(1, 200, dtype)?, device.empty(1, 1, DType::I32)?);
            let (mut output, mut scales) =
                (device.empty(32, 200, DType::F8E4M3)?, device.empty(scale_rows, 32, DType::F32)?);
            group.low_latency_dispatch(
                LowLatencyDispatch::new(&input, &ids, 2, &mut output).cast(Cast::Fp8, &mut scales),
            )
        };
        let plan = dispatch(group, 2, 16, 8)?;
        let combine = |group: &mut Group, tokens, topk, weighted| {
            let (input, ids) =
                (device.empty(32, 8, DType::F32)?, device.empty(tokens, topk, DType::I32)?);
            let (weights, mut output) =
                (device.empty(tokens, weighted, DType::F32)?, device.empty(tokens, 8, DType::F32)?);
            group.low_latency_combine(
                LowLatencyCombine::new(&plan, &input, &weights, &mut output).topk_idx(&ids),
            )
        };
        let errors = [
            failure(group, |group| dispatch(group, 768, 512, 8))?,
            failure(group, |group| dispatch(group, 1, 16, 8192))?,
            failure(group, |group| dispatch(group, 0, 0, 8))?,
            failure(group, |group| cast(group, DType::I8, 2))?,
            failure(group, |group| cast(group, DType::F16, 1))?,
            failure(group, |group| combine(group, 3, 1, 1))?,
            failure(group, |group| combine(group, 2, 33, 33))?,
            failure(group, |group| combine(group, 2, 3, 1))?,
        ];
        PAIR.check_rank(group)?;
        Ok(errors)
    })?;
    expect_eq!(
        errors[0],
        [
            "the number of tokens in a low-latency call is 768, but must be from 0 to 512",
            "this low-latency dispatch needs 525824 bytes of staging, but the group has 263168",
            "the maximum tokens of a low-latency call is 0, but must be from 1 to 65536",
            "the input: its dtype is i8, but a cast takes bf16, f16 or f32",
            "the output's scales: its shape is [1, 32], but [local experts * scales, ranks * max_tokens] is [2, 32]",
            "the number of dispatched tokens to combine is 3, but must be from 0 to 2",
            "top-k is 33, but must be from 1 to 32",
            "the weights: its shape is [2, 1], but [tokens, topk] is [2, 3]",
        ]
    );
    let without_room =
        executor.run(1, &options(), |group| failure(group, |group| dispatch(group, 1, 1, 8)))?;
    expect_eq!(without_room, ["the group: it was set up without `GroupOptions::low_latency`"]);
    Ok(())
}

fn a_batch_that_is_too_large_on_one_rank_fails_on_all(executor: Executor) -> Result<()> {
    let done = Barrier::new(2);
    let errors = executor.run(2, &PAIR.options(), |group| {
        let error = failure(group, |group| dispatch(group, 16 + group.rank(), 16, 8));
        done.wait();
        error
    })?;
    expect_eq!(
        errors,
        [
            "rank 1 refused its arguments to low-latency dispatch (call 1); its own error has the cause",
            "the number of tokens in a low-latency call is 17, but must be from 0 to 16",
        ]
    );
    Ok(())
}

fn ranks_that_disagree_are_told_both_values(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &PAIR.options(), |group| {
        failure(group, |group| dispatch(group, 1, 4 + group.rank(), 8))
    })?;
    expect_eq!(
        errors,
        [
            "ranks disagree on the maximum tokens in low-latency dispatch (call 1): rank 0 has 4, rank 1 has 5",
            "ranks disagree on the maximum tokens in low-latency dispatch (call 1): rank 1 has 5, rank 0 has 4",
        ]
    );
    let errors = executor.run(2, &PAIR.options(), |group| {
        let mut slab = Slab::new(false);
        let mut step = Step::prepared(PAIR, WAYS[group.rank()], group, &mut slab)?;
        failure(group, |group| step.queue(group))
    })?;
    expect_that!(
        errors,
        each(contains_substring("disagree on splitting the halves in low-latency combine"))
    );
    Ok(())
}

/// Dispatches 16 tokens to experts 0 and 1, but the first to 3 instead of 1. Then combines them,
/// with `last_id` in the last slot.
fn combine_with_last_id(group: &mut Group, is_split: bool, last_id: i64) -> ferry::Result<()> {
    let (device, hidden) = (group.device().clone(), 256);
    let mut ids = [0, 1].repeat(16);
    ids[1] = 3;
    let (mut tokens, sent) =
        (device.upload(&vec![1_f32; 16 * hidden], 16, hidden)?, device.upload(&ids, 16, 2)?);
    let mut rows = group.lend(2 * 32, hidden, DType::F32)?;
    let plan = group.low_latency_dispatch(LowLatencyDispatch::new(&tokens, &sent, 4, &mut rows))?;
    ids[31] = last_id;
    let (given, weights) = (device.upload(&ids, 16, 2)?, device.upload(&[1_f32; 32], 16, 2)?);
    let request = LowLatencyCombine::new(&plan, &rows, &weights, &mut tokens).topk_idx(&given);
    match is_split {
        true => group.send_combine(request)?.receive(),
        false => group.low_latency_combine(request),
    }
}

fn an_id_that_was_not_dispatched_is_named(executor: Executor) -> Result<()> {
    // Another token's expert, the first id out of range, and two that alias ids when narrowed.
    for (id, is_split) in [(3, false), (4, true), (0xffff, false), ((1 << 32) + 1, true)] {
        let done = Barrier::new(2);
        let errors = executor.run(2, &PAIR.options().sms(1), |group| {
            let error = failure(group, |group| {
                combine_with_last_id(group, is_split, [1, id][group.rank()])?;
                group.synchronize()?;
                dispatch(group, 1, 1, 8)
            });
            done.wait();
            error
        })?;
        let cause = format!(
            "topk_idx: on rank 1, token 15, slot 1 names expert {id} in low-latency combine \
             (call 2), but the dispatch did not send that token there"
        );
        expect_eq!(errors[1], cause);
        expect_that!(errors[0], contains_substring(cause));
    }
    Ok(())
}

fn combine_leaves_out_the_ids_of_a_masked_rank(executor: Executor) -> Result<()> {
    let combine_ids = CombineIds::Redrawn { topk: 6, fewer_tokens: 1 };
    let scenario = Scenario { combine_ids, ..BASE };
    let play = |group: &mut Group| {
        if group.rank() == 2 {
            return Ok(());
        }
        failure(group, Group::barrier)?;
        group.recover(0)?;
        ensure!(group.masked() == [2]);
        scenario.check_rank(group)
    };
    executor.run(BASE.ranks, &scenario.options().masking(true), play).map(drop)
}

fn a_peer_that_has_closed_is_named(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &PAIR.options(), |group| {
        dispatch(group, 1, 1, 8)?;
        group.synchronize()?;
        (group.rank() == 0).then(|| failure(group, |group| dispatch(group, 1, 1, 8))).transpose()
    })?;
    expect_eq!(
        errors[0].as_deref(),
        Some("low-latency dispatch (call 2) needs rank 1, which has closed its group")
    );
    Ok(())
}

/// Rank 0's rows are lent, so rank 1 reads them in place. By then rank 0 has timed out, and may
/// have reused that memory.
fn a_late_rank_does_not_trust_the_rows_of_a_lender_that_gave_up(executor: Executor) -> Result<()> {
    let barrier = Barrier::new(2);
    let errors = executor.run(2, &PAIR.options().timeout(Duration::from_secs(2)), |group| {
        let mut slab = Slab::new(false);
        let mut step = Step::prepared(PAIR, WAYS[2], group, &mut slab)?;
        let plan = group.low_latency_dispatch(step.dispatch.request())?;
        (group.rank() == 1).then(|| barrier.wait());
        let error = failure(group, |group| group.low_latency_combine(step.combine.request(&plan)));
        (group.rank() == 0).then(|| barrier.wait());
        error
    })?;
    let late = "rank 0 waited 2s for rank 1 in low-latency combine (call 2): it is alive, but has not got that far";
    expect_eq!(errors, [late; 2]);
    Ok(())
}

/// The host cannot count the calls that a graph replays, so the kernel does.
fn a_replay_beyond_the_calls_in_flight_is_an_error(executor: Executor) -> Result<()> {
    let alone = Scenario { ranks: 1, ..BASE };
    executor
        .run(1, &alone.options(), |group| {
            let mut slab = Slab::new(false);
            let mut step = Step::prepared(alone, WAYS[1], group, &mut slab)?;
            let (graph, _) = group.device().clone().capture(|| dispatch(group, 1, 1, 8))?;
            let _unreceived = group.send_dispatch(step.dispatch.request())?;
            graph.replay()?;
            group.synchronize()?;
            graph.replay()?;
            ensure!(group.synchronize() == Err(Error::TooManyInFlight { limit: 2 }));
            Ok(())
        })
        .map(drop)
}

fn a_failed_allocation_gives_needed_and_free(executor: Executor) -> Result<()> {
    let options = options().low_latency(LowLatencyOptions::new(65536, 1 << 20, 256, 32));
    let expected = options.window_bytes(1)? as u64;
    executor
        .run_threads(1, |device, rendezvous| match Group::join(&device, rendezvous, &options) {
            Err(Error::OutOfMemory { needed, free }) => {
                ensure!(needed == expected && (1..needed).contains(&free));
                Ok(())
            }
            other => anyhow::bail!("{other:?}"),
        })
        .map(drop)
}

/// The query is queued behind a call that has yet to fail.
fn a_queued_query_of_the_mask_shows_the_rank_at_fault(executor: Executor) -> Result<()> {
    let query = |group: &mut Group| {
        let mut mask = group.device().upload(&[7_i32; 4], 4, 1)?;
        group.query_mask(&mut mask).and_then(|()| mask.read::<i32>())
    };
    let checked = Barrier::new(4);
    executor.run(4, &options().masking(true), |group| {
        let before = query(group);
        checked.wait();
        ensure!(before? == [0; 4]);
        if group.rank() == 2 {
            return Ok(());
        }
        let queued = group.barrier();
        let mask = query(group)?;
        ensure!(mask == [0, 0, 1, 0], "{mask:?}");
        ensure!(queued.and(group.synchronize()).is_err() && group.masked().is_empty());
        group.recover(0)?;
        ensure!(query(group)? == [0, 0, 1, 0] && group.masked() == [2]);
        Ok(())
    })?;
    Ok(())
}

on_every_topology!(
    a_queued_query_of_the_mask_shows_the_rank_at_fault,
    combine_leaves_out_the_ids_of_a_masked_rank,
    an_id_that_was_not_dispatched_is_named,
    a_batch_that_is_too_large_on_one_rank_fails_on_all,
    ranks_that_disagree_are_told_both_values,
    a_peer_that_has_closed_is_named,
);

on_both_executors!(
    calls_that_all_refuse_leave_the_group_usable,
    a_late_rank_does_not_trust_the_rows_of_a_lender_that_gave_up,
    a_replay_beyond_the_calls_in_flight_is_an_error,
    a_failed_allocation_gives_needed_and_free
);
