//! Low-latency combines whose rows return through the forwarders, singly or summed on each node.

use std::sync::Barrier;

use anyhow::Result;
use ferry::interop::GroupExt;
use ferry::{DType, Group, ReturnPath};
use ferry_scenarios::step::{self, CombineIds, Form, Scenario};
use ferry_test_support::{Executor, Pattern, on_both_executors};

/// Seven ranks make three nodes of unequal size.
const BASE: Scenario = Scenario { ranks: 7, experts: 30, topk: 6, ..step::BASE };

fn across(executor: Executor, nodes: usize) -> Executor {
    executor.spread(nodes, 5)
}

fn each(executor: Executor, scenarios: impl IntoIterator<Item = Scenario>) -> Result<()> {
    scenarios
        .into_iter()
        .flat_map(on_rails)
        .try_for_each(|scenario| scenario.check(across(executor, 3)))
}

fn on_rails(scenario: Scenario) -> [Scenario; 2] {
    [ReturnPath::Rail, ReturnPath::NodeSums]
        .map(|path| Scenario { return_path: Some(path), ..scenario })
}

fn every_pattern(executor: Executor) -> Result<()> {
    each(executor, Pattern::VALID.map(|pattern| Scenario { pattern, hidden: 64, ..BASE }))
}

fn rows_of_any_type_and_size(executor: Executor) -> Result<()> {
    let base = Scenario { ranks: 4, tokens: &[5, 0, 2], form: Form::AsIs, timed: true, ..BASE };
    let rows = [(7168, DType::BF16, false), (1031, DType::F16, true), (3, DType::F32, false)];
    each(
        executor,
        rows.map(|(hidden, combined, misaligned)| Scenario {
            hidden,
            combined,
            misaligned,
            ..base
        }),
    )
}

fn the_combine_may_have_other_ids(executor: Executor) -> Result<()> {
    let redrawn = |topk| CombineIds::Redrawn { topk, fewer_tokens: 1 };
    let ids = [CombineIds::Thinned, redrawn(1), redrawn(32)];
    each(executor, ids.map(|combine_ids| Scenario { combine_ids, hidden: 64, ..BASE }))
}

fn a_node_may_have_one_rank(executor: Executor) -> Result<()> {
    on_rails(Scenario { ranks: 5, sms: 1, ..BASE })
        .into_iter()
        .try_for_each(|it| it.check(across(executor, 5)))
}

/// One buffer holds the rows of every call, so no step may overwrite what a forwarder still reads.
fn steps_back_to_back(executor: Executor) -> Result<()> {
    let scenario = Scenario {
        ranks: 4,
        tokens: &[7, 2],
        sms: 2,
        return_path: Some(ReturnPath::NodeSums),
        ..BASE
    };
    let outcome = across(executor, 2)
        .run(scenario.ranks, &scenario.options(), |group| scenario.check_back_to_back(group));
    outcome.map(drop)
}

/// The ranks go round the nodes, so the second loss leaves a node with no rank.
fn masked_ranks_return_nothing(executor: Executor) -> Result<()> {
    on_rails(BASE).into_iter().try_for_each(|scenario| mask_two(executor, scenario))
}

fn mask_two(executor: Executor, scenario: Scenario) -> Result<()> {
    let checked = [Barrier::new(6), Barrier::new(5)];
    let play = |group: &mut Group| {
        for (lost, checked) in [1, 4].into_iter().zip(&checked) {
            if group.rank() == lost {
                break;
            }
            let outcome = group.set_masked(&[lost], true).map_err(Into::into);
            let outcome = outcome.and_then(|()| scenario.check_rank(group));
            checked.wait();
            outcome?;
        }
        Ok(())
    };
    across(executor, 3).run(BASE.ranks, &scenario.options().masking(true), play).map(drop)
}

on_both_executors!(
    every_pattern,
    rows_of_any_type_and_size,
    the_combine_may_have_other_ids,
    a_node_may_have_one_rank,
    steps_back_to_back,
    masked_ranks_return_nothing,
);
