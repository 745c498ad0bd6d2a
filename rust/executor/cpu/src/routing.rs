//! Reading top-k ids, tiles and a plan's tables, like `cuda/common/routing.cuh` and `plan.cuh` but
//! one entry at a time. In this file a slot is always a top-k slot, and a *held* token is one that
//! this rank receives.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address};

use crate::memory::{Memory, field};

const TILE_TOKENS: usize = abi::TILE_TOKENS as usize;

/// A `[tokens][topk]` table of int32 or int64.
#[derive(Clone, Copy)]
pub struct Ids {
    pub memory: Memory,
    pub address: Address,
    pub id_bytes: u32,
}

impl Ids {
    pub fn get(self, index: usize) -> i64 {
        match self.id_bytes {
            8 => self.memory.place(self.address + 8 * index as u64).get(),
            _ => self.memory.place::<i32>(self.address + 4 * index as u64).get().into(),
        }
    }

    pub fn set(self, index: usize, id: i32) {
        match self.id_bytes {
            8 => self.memory.place(self.address + 8 * index as u64).set(i64::from(id)),
            _ => self.memory.place(self.address + 4 * index as u64).set(id),
        }
    }

    /// Calls `visit` for every slot of `tokens` tokens, in order.
    pub fn for_each(self, tokens: u32, topk: u32, experts: u32, mut visit: impl FnMut(Slot)) {
        let (topk, mut named) = (topk as usize, [0; abi::MAX_TOPK as usize]);
        for token in 0..tokens as usize {
            for slot in 0..topk {
                let index = token * topk + slot;
                let id = self.get(index);
                named[slot] = id;
                let expert = (0..i64::from(experts)).contains(&id).then_some(id as usize);
                let first_slot =
                    named[..slot].iter().position(|&other| other == id).unwrap_or(slot);
                visit(Slot { token, slot, index, id, expert, first_slot });
            }
        }
    }
}

/// One top-k slot of one token.
#[derive(Clone, Copy)]
pub struct Slot {
    pub token: usize,
    pub slot: usize,
    /// Its flat index in the `[tokens][topk]` table.
    pub index: usize,
    pub id: i64,
    /// The id, if it is in range.
    pub expert: Option<usize>,
    /// The first slot of the token that has the same id.
    pub first_slot: usize,
}

impl Slot {
    /// Its expert, unless an earlier slot of the token names that too.
    pub fn new_expert(self) -> Option<usize> {
        self.expert.filter(|_| self.first_slot == self.slot)
    }

    /// This slot, or an unused one if its expert `is_masked`.
    pub fn unless(self, is_masked: impl Fn(usize) -> bool) -> Self {
        if self.expert.is_some_and(is_masked) {
            Self { id: -1, expert: None, ..self }
        } else {
            self
        }
    }

    /// Tells the host if the id is out of range, unless it has yet to read an earlier report.
    pub fn report_if_unrouted(self, memory: Memory, status: Address, experts: u32) {
        let report = field!(memory.place(status), Status.unrouted);
        let pending = field!(report, Unrouted.pending).atomic();
        if self.expert.is_none() && self.id != -1 && pending.load(Acquire) == 0 {
            field!(report, Unrouted.token).set(self.token as u32);
            field!(report, Unrouted.slot).set(self.slot as u32);
            field!(report, Unrouted.experts).set(experts);
            field!(report, Unrouted.value).set(self.id);
            pending.store(1, Release);
        }
    }
}

/// A layout's tiles.
pub struct Tiles<'a> {
    pub all: &'a [abi::Tile],
    pub tokens: usize,
    ranks: usize,
}

impl<'a> Tiles<'a> {
    pub fn count(tokens: u32, ranks: usize) -> usize {
        (tokens as usize / TILE_TOKENS + 1) * ranks
    }

    pub fn new(memory: Memory, address: Address, tokens: u32, ranks: usize) -> Self {
        Self::of(memory.read(address, Self::count(tokens, ranks)), tokens, ranks)
    }

    pub fn of(all: &'a [abi::Tile], tokens: u32, ranks: usize) -> Self {
        Self { all, tokens: tokens as usize, ranks }
    }

    /// How many tokens before `token` go to `rank`.
    pub fn before(&self, token: usize, rank: usize) -> usize {
        let tile = self.all[token / TILE_TOKENS * self.ranks + rank];
        (tile.before + (tile.bits & ((1 << (token % TILE_TOKENS)) - 1)).count_ones()) as usize
    }

    /// The position of `token` among those that go to `rank`, if it goes there.
    pub fn position(&self, token: usize, rank: usize) -> Option<usize> {
        let tile = self.all[token / TILE_TOKENS * self.ranks + rank];
        (tile.bits >> (token % TILE_TOKENS) & 1 != 0).then(|| self.before(token, rank))
    }
}

/// Fills in `Tile::before` from the tiles' bits, and adds each rank's tokens to `per_rank`.
pub fn number_tiles(tiles: &mut [abi::Tile], per_rank: &mut [u32]) {
    for row in tiles.chunks_mut(per_rank.len()) {
        for (tile, count) in row.iter_mut().zip(&mut *per_rank) {
            tile.before = *count;
            *count += tile.bits.count_ones();
        }
    }
}

/// Removes from `rows`, which are one source's, those whose tokens belong to `round`. Yields each
/// with its token's offset in the round.
pub fn take_round(
    memory: Memory,
    plan: &abi::PlanView,
    rows: &mut Range<usize>,
    round: usize,
    length: usize,
) -> impl Iterator<Item = (usize, usize)> + use<> {
    let tokens = &memory.read::<u32>(plan.source_token, rows.end)[rows.start..];
    let count = tokens.partition_point(|&token| (token as usize) < (round + 1) * length);
    let first = rows.start;
    rows.start += count;
    (first..).zip(tokens[..count].iter().map(move |&token| token as usize - round * length))
}

/// The rows that a held token has in the tensors of dispatch and combine, in slot order.
pub fn rows_of(
    memory: Memory,
    plan: &abi::PlanView,
    held: usize,
) -> impl Iterator<Item = usize> + use<> {
    let slots = if plan.slot_row == 0 { 0 } else { plan.topk as usize };
    let slot_row: &[i32] = memory.read(plan.slot_row + (4 * held * slots) as u64, slots);
    let per_expert = slot_row.iter().filter_map(|&row| usize::try_from(row).ok());
    (slots == 0).then_some(held).into_iter().chain(per_expert)
}

/// Where the rows of each source lie among those that this rank holds.
pub fn held_rows(
    memory: Memory,
    plan: &abi::PlanView,
    ranks: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let ends = memory.read::<u32>(plan.source_end, ranks).iter();
    ends.scan(0, |begin, &end| Some(std::mem::replace(begin, end as usize)..end as usize))
}

/// What `CombineWeightsArgs::input` has for slot `index` of the held tokens, given that struct's
/// `held_ids`.
pub fn slot_value(plan: &abi::PlanView, input: Address, held_ids: Ids, index: usize) -> f32 {
    let memory = held_ids.memory;
    if held_ids.address != 0 {
        let row = index / plan.topk as usize;
        return if held_ids.get(index) < 0 { 0.0 } else { memory.entry(input, row) };
    }
    if plan.slot_row == 0 {
        return memory.entry(input, index);
    }
    match memory.entry::<i32>(plan.slot_row, index) {
        -1 => 0.0,
        row => memory.entry(input, row.max(-2 - row) as usize),
    }
}

/// The places (ranks or nodes) that one of this rank's own tokens goes to, ordered by the last slot
/// that goes to each. `place` maps an expert rank to its place.
pub fn in_slot_order(
    memory: Memory,
    args: &abi::CombineArgs,
    token: usize,
    place: impl Fn(usize) -> usize,
) -> Vec<usize> {
    let (topk, split) = (
        args.plan.topk as usize,
        EvenSplit::new(args.plan.experts as usize, args.peers.ranks as usize),
    );
    let ids = memory.read::<u16>(args.sent_ids + (2 * token * topk) as u64, topk).iter();
    let mut places = Vec::with_capacity(topk);
    for id in ids.filter(|&&id| u32::from(id) != abi::NO_EXPERT) {
        let place = place(split.part_of(usize::from(*id)));
        places.retain(|&earlier| earlier != place);
        places.push(place);
    }
    places
}
