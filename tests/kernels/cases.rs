//! Which cases of the other suites run in the simulator, and with how many seeds.

use anyhow::Result;
use ferry::Link;
use ferry_test_support::{Executor, Hosts, for_each_seed};

/// Runs a case under each seed, on one node or with the ranks going round three.
fn simulate(
    name: &str,
    seeds: u64,
    hosts: Hosts,
    across: bool,
    body: fn(Executor) -> Result<()>,
) -> Result<()> {
    for_each_seed(name, seeds, |seed| {
        let executor = Executor::simulator(seed, hosts);
        body(if across { executor.across(3, Link::Simulated(seed)) } else { executor })
    })
}

/// Makes a test `table::case::topology` for each `case: topology(seeds), ...;`, where a topology is
/// `one_node` or `nodes`.
macro_rules! simulated {
    ($table:ident, $hosts:expr => $($case:ident: $($topology:ident($seeds:literal)),+;)*) => {
        mod $table {$(
            mod $case {$(
                #[googletest::gtest]
                fn $topology() -> anyhow::Result<()> {
                    use crate::cases::*;
                    let name = concat!(module_path!(), "::", stringify!($topology));
                    let across = stringify!($topology) == "nodes";
                    simulate(name, $seeds, $hosts, across, crate::$table::$case::body)
                }
            )+}
        )*}
    };
}

simulated! { layout, Hosts::InLockstep =>
    int32_ids: one_node(1);
    padding_goes_nowhere: one_node(1);
    a_repeated_expert_counts_once: one_node(1);
    the_first_id_out_of_range_is_reported: one_node(1);
    the_most_experts_and_slots: one_node(1);
    fewer_experts_than_ranks: one_node(1);
    token_counts_around_every_boundary: one_node(1);
    an_id_beyond_32_bits_is_not_taken_for_its_low_half: one_node(1);
}

simulated! { normal_shapes, Hosts::InLockstep =>
    a_small_layer: one_node(3), nodes(3);
    nobody_has_tokens: one_node(1), nodes(1);
    one_rank_gets_everything: one_node(1), nodes(1);
    every_slot_names_one_expert: one_node(1);
    ids_out_of_range_are_not_routed: one_node(1), nodes(1);
    a_large_expert_alignment: one_node(1), nodes(1);
    scales_with_any_strides: one_node(1), nodes(1);
    misaligned_tensors: one_node(1), nodes(1);
    every_type: one_node(1);
    ranks_without_experts: one_node(1), nodes(1);
    shapes_and_budgets_change_between_calls: one_node(1);
    routing_around_the_end_of_a_round: one_node(1);
    a_given_layout: one_node(1);
    one_token_beside_thousands: one_node(1);
    room_for_tokens_apart_from_rows: one_node(1);
    rows_that_overflow_are_dropped: one_node(1);
    sums_in_slot_order: one_node(1);
    rows_in_the_callers_order: one_node(1);
    one_rounding: one_node(1);
    one_rounding_of_repeated_experts: one_node(1);
    one_rounding_of_dropped_rows: one_node(1);
    one_rounding_of_many_chunks: one_node(1);
    one_rounding_of_top_32: one_node(1);
    one_rounding_past_long_runs_of_unrouted_tokens: one_node(1);
    scales_in_columns_around_gaps: one_node(1);
    scales_in_columns_with_a_budget_beyond_half_of_the_gpu: one_node(1);
}

simulated! { normal_eager, Hosts::InLockstep =>
    eager_and_other_layers_back_to_back: one_node(1);
    batches_right_at_the_eager_limit: one_node(1);
}

simulated! { low_latency_shapes, Hosts::InLockstep =>
    a_small_step: one_node(3), nodes(3);
    every_cast_of_every_type: one_node(1);
    rows_that_are_quantised_already: one_node(1), nodes(1);
    the_scales_of_a_large_step: one_node(1), nodes(1);
    misaligned_tensors: one_node(1), nodes(1);
    every_pattern: one_node(1), nodes(1);
    ids_out_of_range_are_not_routed: one_node(1), nodes(1);
    combine_leaves_out_masked_slots: one_node(1), nodes(1);
    top_32_of_4096: one_node(1), nodes(1);
    uneven_experts: one_node(1), nodes(1);
    any_sm_budget: one_node(1), nodes(1);
}
