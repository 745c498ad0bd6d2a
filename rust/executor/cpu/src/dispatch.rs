//! The twin of `cuda/intranode/dispatch.cu`, with the same staging, rounds and steps.
//!
//! It writes rows straight into outputs that are lent (in a window, so zero-copy), and stages them
//! for the other ranks. One thread does the work of the movers and of the signalling warp, and
//! copies whole rows from memory to memory, so it reads a token once for each destination. It finds
//! where a round ends in `source_token`, and does not use `Mailbox::round_end`. It stores scales at
//! any strides, so it needs no `DispatchArgs::held_scales` to transpose them from.

use std::ops::Range;

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, staging};
use crate::eager::{eager_tokens, is_eager, stage_tokens};
use crate::memory::Memory;
use crate::routing::{Tiles, held_rows, rows_of, take_round};
use crate::rows::{Input, RowPlace, RowShape, Stores};

pub fn run(memory: Memory, args: &abi::DispatchArgs) -> Outcome {
    let plan = &args.plan;
    let descriptor = Descriptor {
        scale_row_stride: args.output_scales.row_stride,
        scale_column_stride: args.output_scales.column_stride,
        rows_offset: args.output_offset,
        scales_offset: args.output_scales_offset,
        ..Descriptor::default()
    };
    let mut channel = Channel::begin(Call::new(memory, &args.peers, args.signature, plan.header)?);
    if is_eager(memory, plan, args.token_limit) {
        return run_eagerly(channel, args);
    }
    channel.follow(plan, descriptor)?;
    channel.check_waiting(channel.present_ranks().map(|peer| (peer, peer)))?;
    let mut held: Vec<_> = held_rows(memory, plan, channel.ranks()).collect();
    let most_rows = held.iter().map(Range::len).sum::<usize>().max(plan.tokens as usize);
    let dispatcher = Dispatcher {
        args,
        channel: &channel,
        tiles: Tiles::new(memory, plan.tiles, plan.tokens, channel.ranks()),
        shape: RowShape::of(memory, args),
        input: Input::of(memory, args),
        stores: Stores::for_bytes(most_rows * args.row_bytes as usize),
    };

    let in_rounds = channel.present_ranks().any(|peer| channel.theirs[peer].rows_offset == 0);
    let rounds = if in_rounds { channel.rounds(args.round_tokens as usize) } else { 0 };
    if rounds == 0 {
        dispatcher.scatter(0..plan.tokens as usize, 0);
    }
    for round in 0..=rounds {
        if round > 0 {
            channel.await_step(round)?;
        }
        if round < rounds {
            dispatcher.scatter(round_of(plan.tokens, round, args.round_tokens as usize), round);
            channel.announce(round + 1);
        }
        if round > 0 && args.output_offset == 0 {
            dispatcher.gather(round - 1, &mut held);
        }
    }
    zero_padding(dispatcher.shape, args);
    dispatcher.count_traffic();
    channel.take_step(rounds + 1)
}

/// The twin of `cuda/intranode/eager_dispatch.cuh`.
fn run_eagerly(mut channel: Channel, args: &abi::DispatchArgs) -> Outcome {
    let (memory, plan) = (channel.memory, &args.plan);
    let header: abi::PlanHeader = memory.place(plan.header).get();
    let epoch = if args.is_staged == 0 { channel.epoch } else { header.id.into() };
    if args.is_staged == 0 {
        stage_tokens(&channel, &args.eager_rows(), plan.tokens);
        channel.exchange(|_| Descriptor::default())?;
    }

    let shape = RowShape::of(memory, args);
    let stores = Stores::for_bytes(header.rows as usize * args.row_bytes as usize);
    for (source, held) in held_rows(memory, plan, channel.ranks()).enumerate() {
        channel.count_traffic(source, 0, held.len() * shape.token_bytes());
        let staged = eager_tokens(&args.peers, source, epoch);
        for held in held {
            let token: u32 = memory.entry(plan.source_token, held);
            let from = shape.staged(staged + u64::from(token) * u64::from(args.staged_bytes));
            for row in rows_of(memory, plan, held) {
                shape.copy(shape.in_matrix(args.output, args.output_scales, row), from, stores);
            }
        }
    }
    stores.finish();
    zero_padding(shape, args);
    Ok(())
}

struct Dispatcher<'a> {
    args: &'a abi::DispatchArgs,
    channel: &'a Channel<'a>,
    tiles: Tiles<'a>,
    shape: RowShape,
    input: Input,
    stores: Stores,
}

impl Dispatcher<'_> {
    fn per_expert(&self) -> bool {
        self.args.plan.slot_row != 0
    }

    fn output(&self, row: usize) -> RowPlace {
        self.shape.in_matrix(self.args.output, self.args.output_scales, row)
    }

    fn staged(&self, rank: usize, round: usize, offset: usize) -> RowPlace {
        let args = self.args;
        let index = round % abi::DISPATCH_BUFFERS as usize * args.round_tokens as usize + offset;
        self.shape.staged(staging(&args.peers, rank) + index as u64 * u64::from(args.staged_bytes))
    }

    /// Where the row at `position` of those for `peer` goes in that peer's output. `None` if the
    /// peer gathers from the staging instead.
    fn direct(&self, peer: usize, position: usize) -> Option<RowPlace> {
        let (theirs, window) = (&self.channel.theirs[peer], self.args.peers.windows[peer]);
        let row = theirs.held_begin as usize + position;
        if peer == self.channel.rank() && !self.per_expert() {
            return Some(self.output(row));
        }
        let scales = abi::Scales {
            data: window + theirs.scales_offset,
            row_stride: theirs.scale_row_stride,
            column_stride: theirs.scale_column_stride,
            ..abi::zeroed()
        };
        (theirs.rows_offset != 0)
            .then(|| self.shape.in_matrix(window + theirs.rows_offset, scales, row))
    }

    fn scatter(&self, tokens: Range<usize>, round: usize) {
        for (offset, token) in tokens.enumerate() {
            let from = self.input.token(token);
            let mut stages = false;
            for peer in self.channel.present_ranks() {
                let Some(position) = self.tiles.position(token, peer) else { continue };
                match self.direct(peer, position) {
                    Some(to) => self.shape.copy(to, from, self.stores),
                    None => stages = true,
                }
            }
            if stages {
                self.shape.copy(
                    self.staged(self.channel.rank(), round, offset),
                    from,
                    Stores::Cached,
                );
            }
        }
        self.stores.finish();
    }

    /// Copies one round from the source ranks' staging to the output. `held` has, by source rank,
    /// the held rows that are still to come.
    fn gather(&self, round: usize, held: &mut [Range<usize>]) {
        let (plan, memory) = (&self.args.plan, self.shape.memory);
        let length = self.args.round_tokens as usize;
        for source in self.channel.present_ranks() {
            if source == self.channel.rank() && !self.per_expert() {
                continue;
            }
            for (row, offset) in take_round(memory, plan, &mut held[source], round, length) {
                let from = self.staged(source, round, offset);
                for to in rows_of(memory, plan, row) {
                    self.shape.copy(self.output(to), from, self.stores);
                }
            }
        }
        self.stores.finish();
    }

    fn count_traffic(&self) {
        let bytes = self.shape.token_bytes();
        for peer in self.channel.present_ranks() {
            let (ours, theirs) = (&self.channel.ours[peer], &self.channel.theirs[peer]);
            let written = if theirs.rows_offset != 0 { ours.sent_rows } else { 0 };
            let read = if ours.rows_offset == 0 { theirs.sent_rows } else { 0 };
            self.channel.count_traffic(peer, written as usize * bytes, read as usize * bytes);
        }
    }
}

/// Zeroes what `DispatchArgs::padding` asks for.
pub fn zero_padding(shape: RowShape, args: &abi::DispatchArgs) {
    let (plan, memory) = (&args.plan, shape.memory);
    let zero = |rows: Range<u32>| {
        rows.for_each(|row| {
            shape.zero(shape.in_matrix(args.output, args.output_scales, row as usize))
        })
    };
    let mut end = memory.place::<abi::PlanHeader>(plan.header).get().rows;
    if plan.slot_row != 0 && args.padding != abi::PADDING_UNTOUCHED {
        let split = EvenSplit::new(plan.experts as usize, args.peers.ranks as usize);
        let experts = split.range(args.peers.rank as usize).len();
        let begin: &[u32] = memory.read(plan.expert_begin, experts + 1);
        for (local, rows) in memory.read::<u32>(plan.rows_per_expert, experts).iter().enumerate() {
            zero(begin[local] + rows..begin[local + 1]);
        }
        end = begin[experts];
    }
    if args.padding == abi::PADDING_ZERO_ALL {
        zero(end..plan.output_rows);
    }
}
