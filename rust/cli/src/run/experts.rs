//! The stand-in experts of normal mode, and the result that combine must make of their rows.

use ferry::bf16;
use ferry_reference::{Token, combine, partial_sum, returned_rows};

use super::rows::{Rows, gain};
use crate::variant::Variant;
use crate::workload::Workload;

/// What becomes of one dispatched row.
pub struct Term {
    /// The experts multiply the row by this.
    pub factor: f32,
    /// Combine then multiplies it by this.
    pub weight: f32,
}

impl Term {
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
        slots.fold(Self { factor: 0.0, weight: 1.0 }, |term, (weight, expert)| Self {
            factor: term.factor + weight * gain(expert),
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
    let of_expert =
        |expert| Term::of_expert(variant, routing.row_weight(token, expert, weights), expert);
    let of_rank =
        |rank| Term::of_rank(variant, slots_on(rank).map(|(slot, expert)| (weights[slot], expert)));
    let sum = |terms: Vec<Term>| {
        let row = |term: &Term| (term.weight, rows.scaled(rows.delivered(token), term.factor));
        partial_sum(hidden, terms.iter().map(row))
    };
    let mut ranks = routing.expert_ranks(token);
    if !variant.is_per_expert() && !variant.round_once {
        return combine(hidden, returned_rows(nodes, ranks, |rank| sum(vec![of_rank(rank)])));
    }
    // The other orders go by the last slot that a rank or a node serves.
    ranks.sort_by_key(|&rank| slots_on(rank).last());
    if variant.round_once {
        return sum(match variant.is_per_expert() {
            true => routing.experts_of(token).into_iter().map(of_expert).collect(),
            false => ranks.into_iter().map(of_rank).collect(),
        });
    }
    let on_rank =
        |&rank: &usize| sum(routing.experts_on(token, rank).into_iter().map(of_expert).collect());
    let on_node =
        |node| combine(hidden, ranks.iter().filter(|&&rank| nodes[rank] == node).map(on_rank));
    let mut order = Vec::new();
    for &rank in &ranks {
        order.retain(|&node| node != nodes[rank]);
        order.push(nodes[rank]);
    }
    combine(hidden, order.into_iter().map(on_node))
}
