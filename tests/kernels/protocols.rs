//! Cases that take the kernels through rounds, rings and slots with few tokens and blocks. The other
//! suites reach the same paths with sizes that would take the simulator too long.

use anyhow::{Result, ensure};
use ferry::interop::GroupExt;
use ferry::{DType, DispatchOptions, Error, Padding, PlanOptions};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Memory, POISON, Pattern, on_every_topology, random_bytes};

const SMALL: layer::Scenario =
    layer::Scenario { ranks: 3, tokens: &[40, 9, 23], experts: 9, sms: 1, ..layer::BASE };
const CRAMPED: layer::Scenario = layer::Scenario { staging_bytes: 64 << 10, ..SMALL };

/// With a row per token, and with a row per expert, for which expert ranks make partial sums.
fn both_ways(executor: Executor, scenario: layer::Scenario) -> Result<()> {
    scenario.check(executor)?;
    let per_expert = Some(2);
    layer::Scenario { per_expert, weighted: true, memories: &[Memory::Mixed], ..scenario }
        .check(executor)
}

/// Unless a dispatch is eager, peers store straight to a lent output. In a whole layer, the next
/// call's own waits would hide a late store.
fn a_lent_output_is_complete_when_dispatch_ends(executor: Executor) -> Result<()> {
    let outcome = executor.run(SMALL.ranks, &SMALL.options().sms(2), |group| {
        let (device, rank, routing) = (group.device().clone(), group.rank(), SMALL.routing(0));
        let (tokens, row_of) = (routing.token_count(rank), |token| random_bytes(token, 64));
        let ids = device.upload(routing.ids(rank), tokens, SMALL.topk)?;
        let layout = group.layout(&ids, SMALL.experts)?;
        let plan = group.plan(&layout, &PlanOptions::default())?;
        let rows: Vec<u8> = routing.tokens(rank).flat_map(row_of).collect();
        let input = device.upload(&rows, tokens, 64)?;
        let expected: Vec<u8> = routing.rank_plan(rank).rows.into_iter().flat_map(row_of).collect();
        let mut output = group.lend(plan.rows(), 64, DType::U8)?;
        for is_eager in [[false; 4], [true; 4]].concat() {
            group.set_eager(is_eager);
            output.fill(POISON)?;
            group.dispatch(&plan, &input, &mut output, DispatchOptions::default())?;
            ensure!(output.read::<u8>()? == expected, "the dispatched rows are wrong");
        }
        Ok(())
    });
    outcome.map(drop)
}

/// With no wait on the host, ranks drift apart by as many calls as their slots allow.
fn steps_back_to_back(executor: Executor) -> Result<()> {
    let scenario = step::Scenario { ranks: 4, tokens: &[7, 2], sms: 2, ..step::BASE };
    let outcome = executor
        .run(scenario.ranks, &scenario.options(), |group| scenario.check_back_to_back(group));
    outcome.map(drop)
}

/// In the largest node, a lane or a warp follows up to three peers.
fn more_ranks_than_lanes(executor: Executor) -> Result<()> {
    let (ranks, tokens, hidden, experts) = (72, &[2, 0, 1], 16, 144);
    let memories = &[Memory::Mixed];
    let layer = layer::Scenario {
        ranks,
        tokens,
        hidden,
        experts,
        topk: 24,
        memories,
        staging_bytes: 128 << 10,
        ..CRAMPED
    };
    let step = step::Scenario { ranks, tokens, max_tokens: 2, hidden, experts, ..step::BASE };
    let outcome = executor.run(ranks, &layer.options().low_latency(step.room()), |group| {
        layer.check_rank(group)?;
        step.check_way(group, step::WAYS[2], 0)
    });
    outcome.map(drop)
}

/// A group with masking on runs the other build of the low-latency kernels.
fn the_build_for_masking(executor: Executor) -> Result<()> {
    let step = step::BASE;
    executor
        .run(step.ranks, &step.options().masking(true), |group| step.check_rank(group))
        .map(drop)
}

fn a_masked_rank(executor: Executor) -> Result<()> {
    const MASKED: usize = 1;
    let tour = Tour::new(4);
    let outcome = executor.run(4, &tour.options().sms(2).masking(true), |group| {
        let outcome = group.set_masked(&[MASKED], true);
        if group.rank() == MASKED {
            ensure!(outcome == Err(Error::Masked { rank: MASKED }), "{outcome:?}");
            return Ok(());
        }
        outcome?;
        tour.check_rank(group)
    });
    outcome.map(drop)
}

on_every_topology! {
    // Staging has room for three rounds of five tokens.
    dispatch_in_many_rounds => |on| {
        layer::Scenario { dispatched: DType::I64, hidden: 480, scale_columns: 3, ..CRAMPED }.check(on)
    },
    rings_of_one_slot => |on| both_ways(on, layer::Scenario { tokens: &[12, 5], hidden: 7168, ..CRAMPED }),
    short_rows_in_runs => |on| both_ways(on, layer::Scenario { tokens: &[150, 30], hidden: 448, topk: 2, ..CRAMPED }),
    rows_in_several_chunks => |on| {
        both_ways(on, layer::Scenario { tokens: &[7, 2], hidden: 8200, combined: DType::F32, dispatched: DType::F32, biases: 1, sms: 2, ..SMALL })
    },
    more_terms_than_buffers => |on| {
        both_ways(on, layer::Scenario { ranks: 5, tokens: &[20, 3], hidden: 2048, experts: 15, topk: 12, ..SMALL })
    },
    a_plan_in_many_rounds => |on| {
        let memories = &[Memory::Mixed];
        layer::Scenario { tokens: &[700, 40], hidden: 8, experts: 40, topk: 32, memories, ..CRAMPED }.check(on)
    },
    padding_in_a_graph => |on| {
        let (padding, memories) = (Padding::ZeroAll, &[Memory::Mixed]);
        both_ways(on, layer::Scenario { padding, captured: true, hidden: 130, scale_columns: 40, memories, ..SMALL })
    },
    // One rank holds every expert of every token, which is more than its outgoing buffer takes.
    a_hot_rank_returns_its_rows_in_batches => |on| {
        step::Scenario { ranks: 12, tokens: &[3], max_tokens: 3, hidden: 128, experts: 96, topk: 8, pattern: Pattern::OneRank, sms: 2, ..step::BASE }.check(on)
    },
    a_lent_output_is_complete_when_dispatch_ends,
    more_ranks_than_lanes,
    steps_back_to_back,
    the_build_for_masking,
    a_masked_rank,
}
