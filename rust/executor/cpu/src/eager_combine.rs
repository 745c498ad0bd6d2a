//! The twin of `cuda/intranode/eager_combine.cuh`, with the same cells. It moves whole rows.

use ferry_core::abi::{self, Address, Descriptor};

use crate::call::Outcome;
use crate::channel::Channel;
use crate::combine::partial_sum_terms;
use crate::eager::eager_buffer;
use crate::memory::Rows;
use crate::returned::Returned;
use crate::routing::held_rows;
use crate::rows::Stores;
use crate::terms::{TermFinder, biases, return_single_row, returns_rows_as_they_are, single_rows};

pub fn run(mut channel: Channel, args: &abi::CombineArgs) -> Outcome {
    let descriptor = Descriptor { rows_offset: args.input_offset, ..Descriptor::default() };
    let written = if args.input_offset == 0 { return_rows(&channel, args) } else { Vec::new() };
    channel.follow(&args.plan, descriptor)?;
    for (source, rows) in written.into_iter().enumerate() {
        channel.count_traffic(
            source,
            rows * Returned::from(args).bytes(args.row_bytes as usize),
            0,
        );
    }
    sum_tokens(&channel, args);

    // Check that no lender gave up while its rows were read, and let it reuse them.
    if channel.theirs.iter().all(|theirs| theirs.rows_offset == 0) {
        return Ok(());
    }
    channel.check_waiting(channel.present_ranks().map(|peer| (peer, peer)))?;
    channel.take_step(1)
}

/// The cell of a token of `source`. `index` is an expert rank, or a top-k slot.
fn cell(
    channel: &Channel,
    args: &abi::CombineArgs,
    source: usize,
    token: usize,
    index: usize,
) -> Address {
    let terms = if args.returns_singly() { args.plan.topk as usize } else { channel.ranks() };
    eager_buffer(&args.peers, source, channel.epoch)
        + (token * terms + index) as u64 * u64::from(args.row_bytes.next_multiple_of(128))
}

/// Writes this rank's terms into their cells. Returns how many it wrote for each source rank.
fn return_rows(channel: &Channel, args: &abi::CombineArgs) -> Vec<usize> {
    let (memory, rank) = (channel.memory, channel.rank());
    let input = Rows::new(memory, args.input, args.row_bytes);
    let returned = Returned::from(args);
    let (mut written, mut terms) = (vec![0; channel.ranks()], Vec::new());
    for (source, held) in held_rows(memory, &args.plan, channel.ranks()).enumerate() {
        if source == rank && returns_rows_as_they_are(args) {
            continue;
        }
        for held in held {
            let token = memory.entry::<u32>(args.plan.source_token, held) as usize;
            let mut take_cell = |index| {
                written[source] += 1;
                memory.write(
                    cell(channel, args, source, token, index),
                    returned.bytes(input.row_bytes),
                )
            };
            if args.returns_singly() {
                single_rows(memory, args, held)
                    .for_each(|(slot, row)| return_single_row(args, take_cell(slot), row));
            } else if returns_rows_as_they_are(args) {
                Stores::Cached.copy(take_cell(rank), input.row(held));
            } else {
                terms.clear();
                terms.extend(partial_sum_terms(memory, args, held));
                returned.sum(take_cell(rank), &terms);
            }
        }
    }
    written
}

/// The rows of `peer` for this rank, if they are read in place.
fn rows_in_place(channel: &Channel, args: &abi::CombineArgs, peer: usize) -> Option<Rows> {
    let theirs = &channel.theirs[peer];
    let input = match theirs.rows_offset {
        _ if peer == channel.rank() && returns_rows_as_they_are(args) => args.input,
        0 => return None,
        offset => args.peers.windows[peer] + offset,
    };
    let input = Rows::new(channel.memory, input, args.row_bytes);
    channel.count_traffic(peer, 0, channel.ours[peer].sent_rows as usize * input.row_bytes);
    Some(Rows { address: input.address_of(theirs.held_begin as usize), ..input })
}

fn sum_tokens(channel: &Channel, args: &abi::CombineArgs) {
    let (memory, finder) = (channel.memory, TermFinder::new(channel.memory, args));
    let in_place: Vec<_> =
        (0..channel.ranks()).map(|peer| rows_in_place(channel, args, peer)).collect();
    let output = Rows::new(memory, args.output, args.row_bytes);
    let (mut found, mut terms) = (Vec::new(), Vec::new());
    for token in 0..args.plan.tokens as usize {
        finder.find(token, &mut found);
        terms.clear();
        terms.extend(biases(memory, args, token).map(|row| (1.0, row)));
        let (returned, biases) = (Returned::from(args), terms.len());
        terms.extend(found.iter().map(|term| {
            let row = in_place[term.expert_rank].map_or_else(
                || cell(channel, args, channel.rank(), token, term.index),
                |rows| rows.address_of(term.position),
            );
            (term.weight, memory.read(row, returned.bytes(output.row_bytes)))
        }));
        returned.add_up(&terms, biases, output.row_mut(token), Stores::Cached);
    }
}
