//! The twin of `cuda/intranode/terms.cuh`: which terms a token's sum has in a combine, and in which
//! order. In this file a slot is always a top-k slot.

use ferry_core::{EvenSplit, abi};

use crate::memory::{Memory, Rows};
use crate::returned::Returned;
use crate::routing::{Ids, Tiles};
use crate::rows::Stores;

/// Whether a rank has one row for each token that it holds, and returns it as it is.
pub fn returns_rows_as_they_are(args: &abi::CombineArgs) -> bool {
    args.plan.slot_row == 0 && args.weights == 0 && args.packs == 0
}

/// The slots for which a held token returns a row singly, each with that row. A dropped row is `None`.
pub fn single_rows<'a>(
    memory: Memory,
    args: &abi::CombineArgs,
    held: usize,
) -> impl Iterator<Item = (usize, Option<&'a [u8]>)> + use<'a> {
    let (topk, table) = (args.plan.topk as usize, args.plan.slot_row);
    let ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
    let input = Rows::new(memory, args.input, args.row_bytes);
    (0..topk).filter(move |slot| ids.get(held * topk + slot) >= 0).filter_map(move |slot| {
        let row: i32 = memory.entry(table, held * topk + slot);
        (row >= -1).then(|| (slot, usize::try_from(row).ok().map(|row| input.row(row))))
    })
}

/// Copies one of [`single_rows`], or a part of it. A dropped row returns as zeros.
pub fn return_single_row(args: &abi::CombineArgs, to: &mut [u8], row: Option<&[u8]>) {
    match row {
        Some(row) => Returned::from(args).copy(to, row, Stores::Cached),
        None => to.fill(0),
    }
}

/// The rows with which the sum of one of this rank's tokens begins.
pub fn biases<'a>(
    memory: Memory,
    args: &abi::CombineArgs,
    token: usize,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let row_bytes = args.row_bytes;
    let given = args.bias.into_iter().filter(|&bias| bias != 0);
    given.map(move |bias| Rows::new(memory, bias, row_bytes).row(token))
}

/// What one expert rank returns for a token, or for one of its slots.
pub struct Term {
    pub expert_rank: usize,
    /// The token's position among those that this rank has sent there.
    pub position: usize,
    /// What tells the token's terms apart: the slot if rows return singly, else the expert rank.
    pub index: usize,
    pub weight: f32,
}

/// Finds the terms of this rank's tokens.
pub struct TermFinder<'a> {
    memory: Memory,
    args: &'a abi::CombineArgs,
    tiles: Tiles<'a>,
    split: EvenSplit,
}

impl<'a> TermFinder<'a> {
    pub fn new(memory: Memory, args: &'a abi::CombineArgs) -> Self {
        let (plan, ranks) = (&args.plan, args.peers.ranks as usize);
        let tiles = Tiles::new(memory, plan.tiles, plan.tokens, ranks);
        Self { memory, args, tiles, split: EvenSplit::new(plan.experts as usize, ranks) }
    }

    /// Replaces `terms` by those of `token`, in the order in which they are added.
    pub fn find(&self, token: usize, terms: &mut Vec<Term>) {
        let (args, topk) = (self.args, self.args.plan.topk as usize);
        let term = |expert_rank, index, weight| {
            let position = self.tiles.position(token, expert_rank)?;
            Some(Term { expert_rank, position, index, weight })
        };
        terms.clear();
        if args.sent_ids == 0 {
            return terms.extend((0..args.peers.ranks as usize).filter_map(|at| term(at, at, 1.0)));
        }
        let ids: &[u16] = self.memory.read(args.sent_ids + (2 * token * topk) as u64, topk);
        for (slot, &id) in ids.iter().enumerate().filter(|(_, id)| **id != abi::NO_EXPERT as u16) {
            let expert_rank = self.split.part_of(id.into());
            let weight = match args.slot_weights {
                0 => 1.0,
                weights => self.memory.entry(weights, token * topk + slot),
            };
            if !args.returns_singly() {
                terms.retain(|earlier| earlier.expert_rank != expert_rank);
                terms.extend(term(expert_rank, expert_rank, weight));
            } else if !ids[..slot].contains(&id) {
                terms.extend(term(expert_rank, slot, weight));
            }
        }
    }
}
