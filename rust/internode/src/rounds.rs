//! Sizes a call's rounds. All but the parts follow only from what the ranks agree on.

use ferry_core::abi::{self, INTERNODE_COMBINE_BUFFERS, INTERNODE_DISPATCH_BUFFERS, WIRE_SLOTS};
use ferry_core::{Error, Result, operation_name};
use ferry_executor::LaunchContext;

/// A put of this size takes the fastest links 20 µs. Larger ones only delay the first and the last.
const LARGEST_MESSAGE: u64 = 1 << 20;
/// About what a warp moves in one task.
const TASK_BYTES: u32 = 32 << 10;

/// A size of round, with the bytes that it takes of a wire slot and of staging.
struct Candidate {
    rounds: abi::Rounds,
    message_bytes: u64,
    staging_bytes: u64,
}

/// The largest round that fits.
fn choose(
    context: &LaunchContext,
    internode: &abi::Internode,
    signature: &abi::CallSignature,
    record_bytes: u32,
    measure: impl Fn(abi::Rounds) -> Candidate,
) -> Result<abi::Rounds> {
    let available = context.window.peers().staging_bytes;
    let of_size = |tokens: u32| {
        measure(abi::Rounds { record_bytes, tokens, words: tokens.div_ceil(32), ..abi::zeroed() })
    };
    let fits = |candidate: &Candidate| {
        candidate.message_bytes <= internode.wire_slot_bytes
            && candidate.staging_bytes <= available
            && (candidate.message_bytes <= LARGEST_MESSAGE || candidate.rounds.tokens == 1)
    };
    let sizes = (0..=(32 * abi::MAX_ROUND_WORDS).ilog2()).rev().map(|power| of_size(1 << power));
    sizes.into_iter().find(fits).map(|candidate| candidate.rounds).ok_or_else(|| {
        let (least, slots) =
            (of_size(1), (internode.node_count + internode.source_slots - 2) * WIRE_SLOTS);
        let wire_bytes = least.message_bytes.next_multiple_of(128) * u64::from(slots);
        let what = operation_name(signature.values[abi::FIELD_OPERATION as usize]);
        Error::StagingTooSmall { what, needed: least.staging_bytes.max(wire_bytes), available }
    })
}

/// The parts of a word that give each about `TASK_BYTES`, if one in `sparseness` of its tokens has
/// work. A small record takes as long as one of 4 KiB.
fn parts(rounds: &abi::Rounds, sparseness: u32) -> u32 {
    let per_task = (TASK_BYTES / rounds.record_bytes).clamp(1, 8) * sparseness;
    (rounds.tokens.min(32) / per_task).max(1).next_power_of_two()
}

/// A rank holds about one token in this many.
fn sparseness(context: &LaunchContext, signature: &abi::CallSignature) -> u32 {
    (context.ranks() as u32 / signature.values[abi::FIELD_TOPK as usize]).max(1)
}

/// For messages whose heads have `more_tables` of tiles beside their own.
pub fn for_dispatch(
    context: &LaunchContext,
    internode: &abi::Internode,
    signature: &abi::CallSignature,
    record_bytes: u32,
    more_tables: u32,
) -> Result<abi::Rounds> {
    let rounds = choose(context, internode, signature, record_bytes, |rounds| {
        let tiles = (1 + more_tables) * rounds.words * size_of::<abi::Tile>() as u32;
        let head_bytes = u64::from(tiles.next_multiple_of(128));
        let records = u64::from(rounds.tokens) * u64::from(record_bytes);
        let buffer_bytes = (head_bytes + records).next_multiple_of(128);
        Candidate {
            rounds: abi::Rounds { buffer_bytes, head_bytes, ..rounds },
            message_bytes: buffer_bytes,
            staging_bytes: u64::from(INTERNODE_DISPATCH_BUFFERS * internode.source_slots)
                * buffer_bytes,
        }
    })?;
    let parts = [parts(&rounds, 1), 0, parts(&rounds, sparseness(context, signature))];
    Ok(abi::Rounds { parts, ..rounds })
}

pub fn for_combine(
    context: &LaunchContext,
    internode: &abi::Internode,
    args: &abi::CombineArgs,
) -> Result<abi::Rounds> {
    let tag_bytes = if args.sent_ids == 0 { 0 } else { 16 };
    let (ranks, record_bytes) =
        (context.ranks() as u64, args.row_bytes.next_multiple_of(16) + tag_bytes);
    let rounds = choose(context, internode, &args.signature, record_bytes, |rounds| {
        let lists = ranks * u64::from(rounds.words) * size_of::<abi::PartialSumList>() as u64;
        let head_bytes = lists.next_multiple_of(128);
        let message_bytes = u64::from(rounds.tokens) * u64::from(record_bytes);
        let buffer_bytes = (head_bytes + ranks * message_bytes).next_multiple_of(128);
        Candidate {
            rounds: abi::Rounds { buffer_bytes, head_bytes, ..rounds },
            message_bytes,
            staging_bytes: u64::from(INTERNODE_COMBINE_BUFFERS) * buffer_bytes
                + u64::from(WIRE_SLOTS) * message_bytes,
        }
    })?;
    let partials = if args.input_offset == 0 {
        parts(&rounds, sparseness(context, &args.signature))
    } else {
        1
    };
    // A sum loads several rows for each that it stores.
    let sums = (2 * parts(&rounds, 1)).min(rounds.tokens.min(32));
    Ok(abi::Rounds { parts: [partials, sums, sums], ..rounds })
}
