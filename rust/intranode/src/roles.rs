//! Divides the warps and shared memory of a block of combine among the roles that
//! `cuda/intranode/combine.cu` describes. Each rank may choose differently.

use ferry_core::abi::{self, ADDER_BYTES, COMBINE_WARPS, SINGLE_WARP_BYTES};
use ferry_core::{RUN_BYTES, chunk_bytes};
use ferry_executor::Budget;

/// The pushers that only copy a row for each token.
const MOST_PUSHERS: u32 = 8;
/// Those that make partial sums. More would leave the reducers too little shared memory for long rows.
const MOST_SUMMING_PUSHERS: u32 = 10;
/// Those that must look up each of many short chunks.
const MOST_SHORT_PUSHERS: u32 = 13;
const MOST_STAGES: u32 = 16;
/// The most loads that a block's pipelines have in flight. Each has its own mbarrier, and more of
/// those slow an SM down: 60 by an eighth, and 110 by half.
const MOST_LOADS: u32 = 48;
/// The warps that send and poll the rings' counts.
const SIGNALLING_WARPS: u32 = 2;

/// Whether this rank must weigh, add or pack a token's rows before it returns them as one.
pub fn has_partial_sums(args: &abi::CombineArgs) -> bool {
    (args.plan.slot_row != 0 || args.weights != 0 || args.packs != 0) && !args.returns_singly()
}

/// Whether this rank's rows go through the rings, rather than being read in place.
fn pushes_rows(args: &abi::CombineArgs) -> bool {
    args.input_offset == 0 && args.peers.ranks > 1
}

/// Fills in the roles in `args`, whose chunk size and ring depth must be set already. Returns the
/// bytes of shared memory that a block needs.
pub fn assign(budget: &Budget, args: &mut abi::CombineArgs) -> u32 {
    let (ranks, chunk) = (args.peers.ranks, args.chunk_bytes);
    let is_single_warp = suits_single_warp_reducers(args);
    (args.claimed_chunks, args.pusher_bytes) = (1, chunk);
    if has_partial_sums(args) {
        let least_part = if args.packs == 0 { 128 } else { RUN_BYTES };
        // Most partial sums have one or two rows. The buffer holds both, unless they are long.
        args.pusher_bytes = (2 * chunk).min(4 * ADDER_BYTES).max(least_part * args.plan.topk);
        let most = if is_single_warp { MOST_SHORT_PUSHERS } else { MOST_SUMMING_PUSHERS };
        args.pushers = most.min(budget.buffers(args.pusher_bytes, ranks, 0) * 2 / 3);
        if args.ring_depth.value < abi::MAX_RING_DEPTH {
            args.early_pushers = args.pushers - 1;
        }
        // One load finds the rows of all tokens in a claim, each of which takes a lane for each row.
        let tokens = if args.plan.slot_row == 0 { 32 } else { 32 / args.plan.topk };
        let chunks = (tokens - 1) * args.row_bytes.div_ceil(chunk) + 1;
        args.claimed_chunks = (args.ring_depth.value / 4).clamp(1, chunks.min(4));
    } else if args.returns_singly() {
        args.pushers = MOST_SHORT_PUSHERS.min(budget.buffers(chunk, ranks, 0) / 2);
    } else if pushes_rows(args) {
        let buffers = budget.buffers(chunk, ranks, 0) / 2;
        args.pushers = MOST_PUSHERS.min(buffers);
        // Short rows lie back to back at both ends, so one copy takes several.
        let together = if chunk == args.row_bytes { args.ring_depth.value / 2 } else { 1 };
        args.claimed_chunks = together.min(buffers / args.pushers).max(1);
        args.pusher_bytes = args.claimed_chunks * chunk;
    }
    let warps = COMBINE_WARPS - if args.pushers > 0 { SIGNALLING_WARPS + args.pushers } else { 0 };
    let pushed = Budget::shared_bytes_for(args.pushers, args.pusher_bytes, 0);

    args.adders = if is_single_warp { 0 } else { chunk.div_ceil(ADDER_BYTES) };
    args.stage_bytes = if is_single_warp { chunk_bytes(chunk, SINGLE_WARP_BYTES) } else { chunk };
    // A warp that adds may read past the end of the last buffer.
    let other =
        pushed + if is_single_warp { SINGLE_WARP_BYTES } else { args.adders * ADDER_BYTES - chunk };
    let buffers = budget.buffers(args.stage_bytes, ranks, other);
    let reducers = (warps / (1 + args.adders)).min(buffers / 2);
    args.reducers = reducers;
    let loads = if is_single_warp { buffers } else { buffers.min(MOST_LOADS) };
    args.stages = (loads / reducers).min(MOST_STAGES);
    Budget::shared_bytes_for(reducers * args.stages, args.stage_bytes, ranks) + other
}

/// Whether one warp should both load and add, instead of a pipeline of a loader and adders.
///
/// A single warp saves the hand-off of each term, which dominates for short chunks. But it frees no
/// ring slot until it has read all terms of a sum, so it needs deeper rings, especially if there
/// are many terms or if it must take a chunk in several parts. The limits are where the two kinds
/// are equally fast on an H100.
fn suits_single_warp_reducers(args: &abi::CombineArgs) -> bool {
    let parts = args.chunk_bytes.div_ceil(SINGLE_WARP_BYTES);
    let depth_for_parts = if parts > 1 { 8 } else { 1 };
    let (most_parts, least_depth) = match args.plan.topk {
        _ if has_partial_sums(args) || args.returns_singly() => (2, depth_for_parts),
        2 if pushes_rows(args) => (3, depth_for_parts),
        3.. if pushes_rows(args) => (2, 24),
        _ => (2, 1),
    };
    let is_aligned = (args.input | args.output | u64::from(args.row_bytes)).is_multiple_of(16);
    let is_plain = is_aligned && args.bias == [0; 2] && args.packs == 0;
    parts <= most_parts && args.ring_depth.value >= least_depth && is_plain
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    const HOPPER: Budget = Budget {
        sms: 4,
        shared_bytes: 227 << 10,
        cache_bytes: 25 << 20,
        resident_sms: 66,
        is_eager: true,
    };

    /// A top-8 combine whose input is not lent, and whose rows are one chunk each.
    fn call(ranks: u32, chunk: u32, depth: u32) -> abi::CombineArgs {
        let mut args: abi::CombineArgs = abi::zeroed();
        (args.peers.ranks, args.plan.topk, args.input) = (ranks, 8, 4096);
        (args.row_bytes, args.chunk_bytes) = (chunk, chunk);
        args.ring_depth = abi::Divisor::new(depth);
        args
    }

    fn top(topk: u32, mut args: abi::CombineArgs) -> abi::CombineArgs {
        args.plan.topk = topk;
        args
    }

    fn lent(args: abi::CombineArgs) -> abi::CombineArgs {
        abi::CombineArgs { input_offset: 4096, ..args }
    }

    fn weighted(args: abi::CombineArgs) -> abi::CombineArgs {
        abi::CombineArgs { weights: 4096, ..args }
    }

    fn packed(args: abi::CombineArgs) -> abi::CombineArgs {
        abi::CombineArgs { packs: 1, ..args }
    }

    fn check_fit(budget: &Budget, mut args: abi::CombineArgs) {
        let shared_bytes = assign(budget, &mut args);
        assert_that!(shared_bytes + abi::BLOCK_STATE_BYTES, le(budget.shared_bytes));
        let signalling = if args.pushers > 0 { SIGNALLING_WARPS } else { 0 };
        assert_that!(
            args.reducers * (1 + args.adders) + args.pushers + signalling,
            le(COMBINE_WARPS)
        );
        assert_that!((args.reducers, args.stages), (ge(1), ge(2)));
        assert_that!(
            args.pushers > 0,
            eq(args.plan.slot_row != 0 || has_partial_sums(&args) || pushes_rows(&args))
        );
        assert_that!(args.pusher_bytes, ge(args.chunk_bytes));
        assert_that!(args.early_pushers, lt(args.pushers.max(1)));
        let held = if args.adders == 0 { SINGLE_WARP_BYTES } else { args.adders * ADDER_BYTES };
        assert_that!(args.stage_bytes, le(held));
    }

    #[gtest]
    fn every_assignment_fits_its_block() {
        for budget in [99, 163, 227].map(|kib| Budget { shared_bytes: kib << 10, ..HOPPER }) {
            for chunk in (128..=4 * ADDER_BYTES).step_by(128) {
                for (ranks, depth) in [(1, 32), (2, 1), (8, 12), (8, 32), (72, 2), (72, 32)] {
                    let args = call(ranks, chunk, depth);
                    let mut once = abi::CombineArgs { sum_order: abi::SUM_ONCE, ..args };
                    once.plan.slot_row = 4096;
                    for args in [
                        args,
                        top(2, args),
                        lent(args),
                        weighted(args),
                        weighted(top(32, args)),
                        once,
                        packed(top(32, args)),
                    ] {
                        check_fit(&budget, args);
                    }
                }
            }
        }
    }

    #[gtest]
    fn single_warps_reduce_only_short_aligned_chunks_in_deep_rings() {
        let assigned = |mut args| {
            assign(&HOPPER, &mut args);
            (args.adders, args.stage_bytes)
        };
        expect_eq!(assigned(call(8, 2048, 24)), (0, 2048));
        expect_eq!(assigned(call(8, 2048, 23)), (1, 2048));
        expect_eq!(assigned(top(2, call(8, 8192, 8))), (0, 2816));
        expect_eq!(assigned(top(1, call(8, 5120, 2))), (0, 2560));
        expect_eq!(assigned(lent(call(8, 4096, 2))), (0, 2048));
        expect_eq!(assigned(lent(call(8, 6272, 32))), (2, 6272));
        expect_eq!(assigned(weighted(call(8, 3072, 2))), (0, 3072));
        expect_eq!(assigned(weighted(call(8, 4096, 8))), (0, 2048));
        expect_eq!(assigned(weighted(call(8, 4096, 7))), (2, 4096));
        expect_eq!(assigned(abi::CombineArgs { input: 4104, ..call(8, 2048, 32) }), (1, 2048));
        expect_eq!(assigned(abi::CombineArgs { output: 4104, ..call(8, 2048, 32) }), (1, 2048));
        expect_eq!(assigned(abi::CombineArgs { bias: [0, 4096], ..call(8, 2048, 32) }), (1, 2048));
    }
}
