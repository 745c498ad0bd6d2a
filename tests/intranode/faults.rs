//! Bad arguments, ranks that disagree, and peers that are late or gone. The timeout is a minute, so
//! a rank that waited for it would report the wrong error.

use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry::interop::{self, GroupExt, PlanCopies, Routing};
use ferry::{
    CombineOptions, DType, Device, DispatchOptions, Error, Group, Plan, PlanOptions, Rendezvous,
    Tensor,
};
use ferry_scenarios::round_trip::RoundTrip;
use ferry_test_support::{
    Executor, Job, capture, failure, host, on_both_executors, on_every_topology, options,
};
use googletest::prelude::{contains_substring, each, eq, expect_eq, expect_that};

/// Every rank sends two tokens to every rank.
fn plan_for(group: &mut Group, options: &PlanOptions) -> ferry::Result<Plan> {
    let ranks = group.ranks();
    let ids: Vec<i32> = (0..ranks as i32).cycle().take(2 * ranks).collect();
    let layout = group.layout(&group.device().upload(&ids, 2, ranks)?, ranks)?;
    group.plan(&layout, options)
}

fn dispatch(group: &mut Group, plan: &Plan, hidden: usize, dtype: DType) -> ferry::Result<()> {
    let input = group.device().empty(2, hidden, dtype)?;
    group.dispatch(
        plan,
        &input,
        &mut group.lend(plan.rows(), hidden, dtype)?,
        DispatchOptions::default(),
    )
}

/// [`plan_for`] and [`dispatch`] in one call, with room for `rows`. Rank `r` sends bytes of `r + 1`.
fn fused(
    group: &mut Group,
    options: &PlanOptions,
    rows: usize,
    hidden: usize,
) -> ferry::Result<Tensor> {
    let (device, ranks) = (group.device().clone(), group.ranks());
    let ids: Vec<i32> = (0..ranks as i32).cycle().take(2 * ranks).collect();
    let ids = device.upload(&ids, 2, ranks)?;
    let input = device.upload(&vec![group.rank() as u8 + 1; 2 * hidden], 2, hidden)?;
    let mut output = device.upload(&vec![0_u8; rows * hidden], rows, hidden)?;
    group.plan_and_dispatch(
        &ids,
        ranks,
        options,
        &input,
        &mut output,
        DispatchOptions::default(),
    )?;
    Ok(output)
}

fn options_that_do_not_go_together_are_refused(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &options(), |group| {
        let (device, plain) = (group.device().clone(), PlanOptions::default());
        let (by_rank, by_expert) =
            (plan_for(group, &plain)?, plan_for(group, &plain.per_expert(1))?);
        let empty = |rows, columns, dtype| device.empty(rows, columns, dtype);
        let (rows, mut result) = (empty(4, 8, DType::BF16)?, empty(2, 8, DType::BF16)?);
        let (table, weights) = (empty(4, 2, DType::I32)?, empty(4, 1, DType::F32)?);
        let ids = device.upload(&[0_i32, 1, 0, 1], 2, 2)?;
        let layout = group.layout(&ids, 2)?;
        let given =
            group.given_layout(&ids, [layout.tokens_per_expert(), layout.token_in_rank()])?;
        let given = group.plan(&given, &plain)?;
        let copying = |copies| interop::copy_tables(plain.max_rows(4), copies);
        let none = PlanCopies::default();
        let mut errors = Vec::new();
        for options in [
            plain.per_expert(1).max_tokens(4),
            plain.max_rows(4).max_tokens(4),
            plain.per_expert(1).max_rows(4).drop_overflow(),
            copying(PlanCopies { source_token: Some(&table), ..none }),
            copying(PlanCopies { expert_load: Some(&weights), ..none }),
            copying(PlanCopies { sent_idx: Some(&ids), ..none }),
        ] {
            errors.push(failure(group, |group| plan_for(group, &options))?);
        }
        errors.push(failure(group, |group| fused(group, &plain.max_rows(5), 4, 8))?);
        errors.push(failure(group, |group| {
            let (plan, options) = ((Routing::Ids(&ids, 2), &plain), DispatchOptions::default());
            group.plan_and_dispatch_from(
                plan,
                None,
                &result,
                &mut empty(4, 8, DType::BF16)?,
                options,
            )
        })?);
        let (sum, once) = (CombineOptions::default, || CombineOptions::default().round_once());
        for (plan, options) in [
            (&by_rank, interop::with_slot_rows(sum(), &table)),
            (&by_expert, interop::with_slot_rows(sum(), &ids)),
            (&by_expert, interop::with_slot_rows(once().weights(&weights), &table)),
            (&given, once()),
        ] {
            errors.push(failure(group, |group| group.combine(plan, &rows, &mut result, options))?);
        }
        RoundTrip::check(group, 0)?;
        Ok(errors)
    })?;
    expect_eq!(
        errors[1],
        [
            "max_tokens: it needs max_rows and a row per expert",
            "max_tokens: it needs max_rows and a row per expert",
            "drop_overflow: it needs max_rows, max_tokens and a row per expert",
            "the source tokens: its shape is [4, 2], but that of the plan's table is [4, 1]",
            "the experts' load: its dtype is f32, but must be i32",
            "the copy of topk_idx: a plan from a layout has none",
            "the output: its shape is [4, 8], but [the plan's rows, hidden] is [5, 8]",
            "max_rows: it is needed unless the rows were counted",
            "the slots' rows: they need a plan with a row per expert",
            "the slots' rows: its shape is [2, 2], but [held tokens, topk] is [4, 2]",
            "the slots' rows: one rounding takes no weights with them",
            "the plan: this needs a routing that follows the ids",
        ]
    );
    Ok(())
}

/// An eager call has no closing barrier, so a rank that has all it needs completes it.
fn the_peer_of_a_rank_that_overflows_fails_once_it_needs_that_rank(
    executor: Executor,
) -> Result<()> {
    let drops = PlanOptions::default().per_expert(1).drop_overflow();
    for is_eager in [true, false] {
        for options in [[PlanOptions::default(); 2], [drops.max_tokens(3), drops.max_tokens(4)]] {
            let errors = executor.run(2, &self::options(), |group| {
                group.set_eager(is_eager);
                let rank = group.rank();
                let call = |group: &mut Group| fused(group, &options[rank], 3 + rank, 1);
                if rank == 0 || !is_eager {
                    return failure(group, call);
                }
                ensure!(call(group)?.read::<u8>()? == [1, 1, 2, 2]);
                failure(group, Group::barrier)
            })?;
            let cause = "rank 0 receives 4 rows in call 1, but its plan has room for 3";
            let call = if is_eager { "barrier" } else { "dispatch" };
            let told = format!("{call} (call 2) needs rank 0, which has failed: {cause}");
            expect_eq!(errors, [cause, told.as_str()]);
        }
    }
    Ok(())
}

fn a_call_that_all_refuse_leaves_the_group_usable(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &options().staging_bytes(64 << 10), |group| {
        let (device, plan) = (group.device().clone(), plan_for(group, &PlanOptions::default())?);
        let empty = |rows, columns, dtype| device.empty(rows, columns, dtype);
        let (tokens, mut rows) = (empty(2, 8, DType::BF16)?, empty(4, 8, DType::BF16)?);
        let (foreign, mut result) =
            (Device::cpu().empty(2, 8, DType::BF16)?, empty(2, 8, DType::BF16)?);
        let (plain, sum) = (DispatchOptions::default, CombineOptions::default);
        let errors = [
            failure(group, |group| {
                group.dispatch(&plan, &empty(3, 8, DType::BF16)?, &mut rows, plain())
            })?,
            failure(group, |group| {
                group.dispatch(&plan, &tokens, &mut empty(5, 8, DType::BF16)?, plain())
            })?,
            failure(group, |group| {
                group.dispatch(&plan, &tokens, &mut empty(4, 8, DType::F16)?, plain())
            })?,
            failure(group, |group| {
                group.dispatch(&plan, &empty(8, 2, DType::BF16)?.transposed(), &mut rows, plain())
            })?,
            failure(group, |group| group.dispatch(&plan, &foreign, &mut rows, plain()))?,
            failure(group, |group| dispatch(group, &plan, 0, DType::U8))?,
            failure(group, |group| dispatch(group, &plan, 30_000, DType::U8))?,
            failure(group, |group| {
                group.combine(&plan, &empty(4, 8, DType::I32)?, &mut result, sum())
            })?,
            failure(group, |group| {
                group.combine(
                    &plan,
                    &rows,
                    &mut result,
                    sum().bias(&tokens).bias(&tokens).bias(&tokens),
                )
            })?,
            failure(group, |group| {
                group.combine(&plan, &rows, &mut result, sum().weights(&empty(4, 2, DType::F32)?))
            })?,
            failure(group, |group| plan_for(group, &PlanOptions::default().per_expert(0)))?,
        ];
        RoundTrip::check(group, 0)?;
        Ok(errors)
    })?;
    expect_eq!(
        errors[1],
        [
            "the input: its shape is [3, 8], but [tokens, hidden] is [2, 8]",
            "the output: its shape is [5, 8], but [the plan's rows, hidden] is [4, 8]",
            "the output: its dtype is f16, but must be bf16",
            "the input: its strides are [1, 2], but must be [8, 1]",
            "the input: it belongs to another `Device`, whose work is not in order with this one's",
            "the hidden size is 0, but must be from 1 to 16777216",
            "dispatch needs 90240 bytes of staging, but the group has 65536",
            "the input: its dtype is i32, but must be bf16 or f16 or f32",
            "the number of biases is 3, but must be from 0 to 2",
            "the weights: its shape is [4, 2], but [the plan's rows, 1] is [4, 1]",
            "the expert alignment is 0, but must be from 1 to 65536",
        ]
    );
    Ok(())
}

fn a_rank_that_refuses_alone_is_named(executor: Executor) -> Result<()> {
    for retries in [false, true] {
        let done = Barrier::new(3);
        let errors = executor.run(3, &options(), |group| {
            let plan = plan_for(group, &PlanOptions::default().max_rows(6))?;
            let hidden = if group.rank() == 1 { 0 } else { 8 };
            let mut error = failure(group, |group| dispatch(group, &plan, hidden, DType::U8));
            if retries && group.rank() == 1 {
                error = failure(group, |group| dispatch(group, &plan, 8, DType::U8));
            }
            done.wait();
            error
        })?;
        let named = contains_substring("rank 1 refused its arguments to dispatch (call 2)");
        expect_that!(
            errors.iter().step_by(if retries { 1 } else { 2 }).collect::<Vec<_>>(),
            each(googletest::prelude::points_to(named))
        );
    }
    Ok(())
}

fn ranks_that_disagree_are_told_both_values(executor: Executor) -> Result<()> {
    type Call = fn(&mut Group, &[Plan; 2], usize) -> ferry::Result<()>;
    let cases: [(Call, &str, [&str; 2]); 7] = [
        (
            |group, plans, rank| {
                let empty = |rows| group.device().empty(rows, 8, DType::BF16);
                let (input, mut output, sum) = (empty(4)?, empty(2)?, CombineOptions::default());
                group.combine(
                    &plans[0],
                    &input,
                    &mut output,
                    if rank == 0 { sum } else { sum.round_once() },
                )
            },
            "the order of the sum",
            ["by rank", "rounded once"],
        ),
        (
            |group, _, rank| {
                fused(group, &PlanOptions::default().per_expert(1 + rank), 4, 8).map(drop)
            },
            "the arrangement of rows",
            ["a row per expert, aligned to 1", "a row per expert, aligned to 2"],
        ),
        (
            |group, plans, rank| dispatch(group, &plans[0], 8 + rank, DType::U8),
            "the hidden size",
            ["8", "9"],
        ),
        (
            |group, plans, rank| dispatch(group, &plans[0], 8, [DType::F16, DType::BF16][rank]),
            "the dtype",
            ["f16", "bf16"],
        ),
        (
            |group, plans, rank| dispatch(group, &plans[rank], 8, DType::U8),
            "the plan",
            ["the one from call 1", "the one from call 2"],
        ),
        (
            |group, plans, rank| {
                if rank == 0 { group.barrier() } else { dispatch(group, &plans[0], 8, DType::U8) }
            },
            "the operation",
            ["barrier", "dispatch"],
        ),
        (
            |group, _, rank| {
                plan_for(group, &PlanOptions::default().per_expert(1 + rank)).map(drop)
            },
            "the arrangement of rows",
            ["a row per expert, aligned to 1", "a row per expert, aligned to 2"],
        ),
    ];
    let ways = [true, false].into_iter().take(if executor.nodes.is_some() { 1 } else { 2 });
    for (is_eager, (call, what, values)) in ways.flat_map(|way| cases.map(|case| (way, case))) {
        executor.run(2, &options(), |group| {
            group.set_eager(is_eager);
            let (rank, worst_case) = (group.rank(), PlanOptions::default().max_rows(4));
            let plans = [plan_for(group, &worst_case)?, plan_for(group, &worst_case)?];
            let error = failure(group, |group| call(group, &plans, rank))?;
            let both = format!(
                "(call 3): rank {rank} has {}, rank {} has {}",
                values[rank],
                1 - rank,
                values[1 - rank]
            );
            ensure!(
                error.starts_with(&format!("ranks disagree on {what} in"))
                    && error.ends_with(&both),
                "{error}"
            );
            ensure!(failure(group, Group::barrier)? == error, "a later call has another error");
            Ok(())
        })?;
    }
    Ok(())
}

/// An eager dispatch kernel compares no signatures if it follows its plan in one call.
fn a_fused_call_compares_the_shapes_of_its_rows(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &options(), |group| {
        failure(group, |group| fused(group, &PlanOptions::default(), 4, 8 + group.rank()))
    })?;
    expect_eq!(
        errors[0],
        "ranks disagree on the hidden size in plan and dispatch (call 1): rank 0 has 8, rank 1 has 9"
    );
    Ok(())
}

fn too_many_rows_end_the_group_with_both_numbers(executor: Executor) -> Result<()> {
    for (tight, rows) in [
        (PlanOptions::default().max_rows(3), 4),
        (PlanOptions::default().per_expert(8).max_rows(7), 8),
    ] {
        let errors = executor.run(2, &options(), |group| {
            let options = if group.rank() == 0 { tight } else { tight.max_rows(8) };
            failure(group, |group| {
                plan_for(group, &options).and_then(|plan| dispatch(group, &plan, 8, DType::U8))
            })
        })?;
        let cause = format!(
            "rank 0 receives {rows} rows in call 1, but its plan has room for {}",
            rows - 1
        );
        expect_that!(errors[0], eq(&cause));
        expect_that!(
            errors[1],
            contains_substring(format!("needs rank 0, which has failed: {cause}"))
        );
    }
    Ok(())
}

fn a_silent_peer_is_named_and_the_device_stays_usable(executor: Executor) -> Result<()> {
    let (done, timeout) = (Barrier::new(2), Duration::from_secs(2));
    executor
        .run(2, &options().timeout(timeout), |group| {
            let outcome =
                (group.rank() == 0).then(|| group.barrier().and_then(|()| group.synchronize()));
            done.wait();
            let (host, cause) = (host(), "it is alive, but has not got that far".to_owned());
            let expected = Error::Timeout {
                rank: 0,
                peer: 1,
                host,
                operation: "barrier",
                call: 1,
                timeout,
                cause,
            };
            ensure!(
                outcome.iter().all(|outcome| outcome.as_ref() == Err(&expected)),
                "{outcome:?}"
            );
            RoundTrip::check(
                &mut Group::join(group.device(), Rendezvous::threads(1).remove(0), &options())?,
                0,
            )
        })
        .map(drop)
}

fn a_late_rank_leaves_the_memory_of_a_failed_call_alone(executor: Executor) -> Result<()> {
    [true, false].into_iter().try_for_each(|is_eager| come_late(executor, is_eager))
}

/// An eager call finds its rows staged, so the late rank completes it and fails only in its next.
/// Its error still names the call in which its peer waited.
fn come_late(executor: Executor, is_eager: bool) -> Result<()> {
    let barrier = Barrier::new(2);
    let errors = executor.run(2, &options().timeout(Duration::from_secs(2)), |group| {
        group.set_eager(is_eager);
        let plan = plan_for(group, &PlanOptions::default())?;
        let (input, mut output) =
            (group.device().upload(&[1_u8; 32], 2, 16)?, group.lend(4, 16, DType::U8)?);
        (0..3).try_for_each(|_| group.barrier())?;
        (group.rank() == 1).then(|| barrier.wait());
        let mut received = None;
        let error = failure(group, |group| {
            group.dispatch(&plan, &input, &mut output, DispatchOptions::default())?;
            received = Some(group.synchronize().and_then(|()| output.read::<u8>())?);
            group.barrier()
        });
        let filled = output.fill(7).and_then(|()| group.device().synchronize());
        (group.rank() == 0).then(|| barrier.wait());
        barrier.wait();
        ensure!(
            filled.and_then(|()| output.read::<u8>())? == [7; 64]
                && !group.is_lent(&group.lend(1, 1, DType::U8)?)
        );
        ensure!(received == (is_eager && group.rank() == 1).then(|| vec![1; 64]), "{received:?}");
        error
    })?;
    let late =
        "rank 0 waited 2s for rank 1 in dispatch (call 6): it is alive, but has not got that far";
    expect_eq!(errors, [late; 2]);
    Ok(())
}

/// A second thread has the device's lock while it replays a call that no peer will answer.
fn dropping_a_group_frees_a_thread_that_waits_in_it(executor: Executor) -> Result<()> {
    let done = Barrier::new(2);
    executor
        .run_threads(2, |device, rendezvous| {
            let mut group = Group::join(&device, rendezvous, &options().timeout(Duration::MAX))?;
            let (graph, ()) = capture(&mut group, Group::barrier)?;
            let mut outcome = Ok(());
            if group.rank() == 0 {
                std::thread::scope(|scope| {
                    scope.spawn(|| outcome = graph.replay().and_then(|()| device.synchronize()));
                    std::thread::sleep(Duration::from_millis(100));
                    drop(group);
                });
            }
            done.wait();
            Ok(outcome?)
        })
        .map(drop)
}

fn a_peer_that_has_closed_is_named(executor: Executor) -> Result<()> {
    let errors = executor.run(2, &options(), |group| {
        let plan = plan_for(group, &PlanOptions::default().max_rows(4))?;
        group.synchronize()?;
        (group.rank() == 0)
            .then(|| failure(group, |group| dispatch(group, &plan, 8, DType::U8)))
            .transpose()
    })?;
    expect_eq!(
        errors[0].as_deref(),
        Some("dispatch (call 2) needs rank 1, which has closed its group")
    );
    Ok(())
}

fn a_process_that_has_died_is_named(executor: Executor) -> Result<()> {
    let processes = Job::new(executor, 2, 1).run(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &options())?;
        RoundTrip::check(&mut group, 0)?;
        if group.rank() == 1 {
            std::process::exit(9);
        }
        let error = failure(&mut group, Group::barrier)?;
        ensure!(error == "barrier (call 4) needs rank 1, which has died", "{error}");
        Ok(())
    })?;
    expect_eq!(processes[1].status.code(), Some(9));
    processes[0].check()
}

fn set_up_names_what_is_wrong(executor: Executor) -> Result<()> {
    let join = |of_rank: fn(usize) -> ferry::GroupOptions| {
        executor.run_threads(2, |device, rendezvous| {
            let options = of_rank(rendezvous.rank());
            Ok(Group::join(&device, rendezvous, &options).err().context("it joined")?.to_string())
        })
    };
    expect_eq!(
        join(|rank| options().staging_bytes((1 + rank) << 20))?,
        [
            "ranks disagree on the bytes of staging in set-up (call 0): rank 0 has 1048576, rank 1 has 2097152",
            "ranks disagree on the bytes of staging in set-up (call 0): rank 1 has 2097152, rank 0 has 1048576",
        ]
    );
    expect_that!(
        join(|rank| options().sms(rank))?,
        each(contains_substring("the SM budget is 0, but must be from 1 to 128"))
    );
    expect_that!(
        join(|rank| options().arena_bytes(rank << 46))?,
        each(contains_substring("out of memory: 7036"))
    );

    let too_many =
        Group::join(&executor.device(0)?, Rendezvous::threads(1025).remove(0), &options());
    expect_eq!(
        too_many.err().context("it joined")?.to_string(),
        "the number of ranks is 1025, but must be from 1 to 1024"
    );
    let shared = executor.device(0)?;
    let errors = executor.run_threads(2, |_, rendezvous| {
        Ok(Group::join(&shared, rendezvous, &options()).err().context("it joined")?.to_string())
    })?;
    expect_that!(errors, each(contains_substring("has the same `Device` or stream as rank")));
    Ok(())
}

fn tables_that_a_kernel_could_not_trust_are_refused(executor: Executor) -> Result<()> {
    executor
        .run(1, &options(), |group| {
            let device = group.device().clone();
            let trip = RoundTrip::new(group, 0, 2, 8)?;
            let (graph, plan) = device.capture(|| trip.plan(group))?;
            let mut other = Group::join(&device, Rendezvous::threads(1).remove(0), &options())?;
            let ids = device.upload(&[0_i32], 1, 1)?;
            let exact = |group: &mut Group| {
                group
                    .layout(&ids, 1)
                    .and_then(|layout| group.plan(&layout, &PlanOptions::default()))
            };
            let errors = [
                failure(group, |group| dispatch(group, &plan, 8, DType::U8))?,
                failure(&mut other, |other| dispatch(other, &plan, 8, DType::U8))?,
                failure(group, |group| device.capture(|| exact(group)))?,
                failure(group, |_| device.capture(|| ids.read::<i32>()))?,
            ];
            ensure!(
                errors
                    == [
                        "the plan: it was made in a graph that has not been replayed yet",
                        "the plan: it was made by another group",
                        "max_rows: a plan needs it while a graph is captured",
                        "read: it cannot be part of a graph that is being captured",
                    ],
                "{errors:?}"
            );
            graph.replay()?;
            dispatch(group, &plan, 8, DType::U8)?;
            Ok(group.synchronize()?)
        })
        .map(drop)
}

on_every_topology!(
    a_rank_that_refuses_alone_is_named,
    options_that_do_not_go_together_are_refused,
    ranks_that_disagree_are_told_both_values,
    too_many_rows_end_the_group_with_both_numbers,
    a_silent_peer_is_named_and_the_device_stays_usable,
    dropping_a_group_frees_a_thread_that_waits_in_it,
    a_peer_that_has_closed_is_named,
    a_process_that_has_died_is_named,
    set_up_names_what_is_wrong,
    tables_that_a_kernel_could_not_trust_are_refused,
);

on_both_executors!(
    a_fused_call_compares_the_shapes_of_its_rows,
    the_peer_of_a_rank_that_overflows_fails_once_it_needs_that_rank,
    a_call_that_all_refuse_leaves_the_group_usable,
    a_late_rank_leaves_the_memory_of_a_failed_call_alone
);
