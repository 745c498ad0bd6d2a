//! Which of a token's cells have rows, in a combine that gives it a cell for each top-k slot. It is
//! `SingleRows::has_row` of `cuda/internode/combine.cu`, as each end of the row works it out.

use ferry_core::{EvenSplit, abi};

use super::rounds::set_bits;
use crate::memory::Memory;
use crate::routing::Ids;

/// The slots for which this rank returns a row of a held token, with a bit for each.
pub fn served_slots(memory: Memory, args: &abi::CombineArgs, held: usize) -> u32 {
    let ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
    let expert = |slot| usize::try_from(ids.get(held * args.plan.topk as usize + slot)).ok();
    slots_with_rows(args, expert, |_| 0)
}

/// The slots for which rows return to one of this rank's own tokens, each with its expert rank.
pub fn serving_ranks(
    memory: Memory,
    args: &abi::CombineArgs,
    token: usize,
) -> impl Iterator<Item = (usize, usize)> + use<> {
    let topk = args.plan.topk as usize;
    let split = EvenSplit::new(args.plan.experts as usize, args.peers.ranks as usize);
    let ids: &[u16] = memory.read(args.sent_ids + (2 * token * topk) as u64, topk);
    let expert = |slot: usize| (u32::from(ids[slot]) != abi::NO_EXPERT).then(|| ids[slot].into());
    set_bits(slots_with_rows(args, expert, |expert| split.part_of(expert)))
        .map(move |slot| (slot, split.part_of(ids[slot].into())))
}

/// An expert's row takes the first slot that names it, and a rank's the last slot that it serves.
fn slots_with_rows(
    args: &abi::CombineArgs,
    expert: impl Fn(usize) -> Option<usize>,
    rank_of: impl Fn(usize) -> usize,
) -> u32 {
    let (topk, by_expert) = (args.plan.topk as usize, args.returns_singly());
    let mut keys = [None; abi::MAX_TOPK as usize];
    for (slot, key) in keys[..topk].iter_mut().enumerate() {
        *key = if by_expert { expert(slot) } else { expert(slot).map(&rank_of) };
    }
    let has_row = |&slot: &usize| {
        let rivals = if by_expert { &keys[..slot] } else { &keys[slot + 1..topk] };
        keys[slot].is_some() && !rivals.contains(&keys[slot])
    };
    (0..topk).filter(has_row).fold(0, |bits, slot| bits | 1 << slot)
}
