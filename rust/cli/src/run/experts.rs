//! The stand-in experts of normal mode, and the result that combine must make of their rows.

use ferry::bf16;
use ferry_reference::{Token, combine_fp8, partial_sum, returned_rows, returned_rows_by_slot};

use super::rows::{Rows, gain};
use crate::variant::Variant;
use crate::workload::{Shape, Workload};

/// What one dispatched row is multiplied by on its way to the sum.
pub struct Multipliers {
    /// The experts multiply the row by this.
    pub factor: f32,
    /// Combine then multiplies it by this.
    pub weight: f32,
}

impl Multipliers {
    /// For a row with one expert. If combine does not apply the router's weight, the expert does.
    pub fn of_expert(variant: Variant, weight: f32, expert: usize) -> Self {
        match variant.weights {
            true => Self { factor: gain(expert), weight },
            false => Self { factor: weight * gain(expert), weight: 1.0 },
        }
    }

    /// For a row that serves all of a rank's slots, each with its weight and its expert. A weighted
    /// combine takes the weight of the last.
    pub fn of_rank(variant: Variant, slots: impl Iterator<Item = (f32, usize)>) -> Self {
        slots.fold(Self { factor: 0.0, weight: 1.0 }, |sum, (weight, expert)| Self {
            factor: sum.factor + weight * gain(expert),
            weight: if variant.weights { weight } else { 1.0 },
        })
    }
}

/// The combined row of `token`, from the routing alone. `nodes` has the node of each rank.
pub fn expected(
    workload: &Workload,
    variant: Variant,
    rows: &Rows,
    nodes: &[usize],
    token: Token,
) -> Vec<bf16> {
    let (routing, weights) = (&workload.routing, workload.weights(token));
    let hidden = workload.shape.hidden;
    let slots_on = |rank: usize| {
        routing.routed_slots(token).filter(move |&(_, expert)| routing.rank_of(expert) == rank)
    };
    let of_expert = |expert| {
        Multipliers::of_expert(variant, routing.row_weight(token, expert, weights), expert)
    };
    let of_rank = |rank| {
        Multipliers::of_rank(variant, slots_on(rank).map(|(slot, expert)| (weights[slot], expert)))
    };
    let rows_of = |multipliers: Vec<Multipliers>| {
        let row = |by: Multipliers| (by.weight, rows.scaled(rows.delivered(token), by.factor));
        multipliers.into_iter().map(row).collect::<Vec<_>>()
    };
    let sum = |multipliers| partial_sum(hidden, rows_of(multipliers));
    let unweighted = |sums: Vec<Vec<bf16>>| sums.into_iter().map(|sum| (1.0, sum)).collect();
    let mut ranks = routing.expert_ranks(token);
    if !variant.is_per_expert() && !variant.round_once {
        let sums = returned_rows(nodes, ranks, |rank| sum(vec![of_rank(rank)]));
        return last_sum(&workload.shape, unweighted(sums));
    }
    // The other orders go by the last slot that a rank or a node serves.
    ranks.sort_by_key(|&rank| slots_on(rank).last());
    let returned = match (variant.round_once, variant.is_per_expert()) {
        (true, true) => rows_of(routing.experts_of(token).into_iter().map(of_expert).collect()),
        (true, false) => rows_of(ranks.into_iter().map(of_rank).collect()),
        (false, _) => unweighted(returned_rows_by_slot(nodes, ranks, |rank| {
            sum(routing.experts_on(token, rank).into_iter().map(of_expert).collect())
        })),
    };
    last_sum(&workload.shape, returned)
}

/// What a token's source rank makes of the `(weight, row)`s that return to it.
pub fn last_sum(shape: &Shape, returned: Vec<(f32, Vec<bf16>)>) -> Vec<bf16> {
    match shape.fp8_combine {
        true => combine_fp8(shape.hidden, &[], returned),
        false => partial_sum(shape.hidden, returned),
    }
}
