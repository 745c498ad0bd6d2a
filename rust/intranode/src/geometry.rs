//! Chooses each kernel's grid, and the sizes of its rounds, chunks and rings.
//!
//! Peers address each other's staging, so the number of channels and the division of the staging
//! depend only on values that all ranks agree on. How a block uses its own warps and shared memory
//! may differ between ranks.

use ferry_core::abi::{self, ADDER_BYTES, COMBINE_WARPS, DISPATCH_BUFFERS};
use ferry_core::{Error, Result, chunk_bytes, staged_bytes};
use ferry_executor::{Budget, Grid};

use crate::roles;

/// The grid of the kernels that only signal.
pub const ONE_THREAD_PER_PEER: Grid =
    Grid { blocks: 1, warps: abi::MAX_NODE_RANKS / 32, shared_bytes: 0 };

/// Rows move fastest in one chunk. This fits a row of 7168 BF16 values, and takes four adder warps.
const LARGEST_CHUNK: u32 = 4 * ADDER_BYTES;
/// With less staging than this for each ring, a call uses fewer channels.
const SMALLEST_CHUNK: u32 = 1024;
/// With more L2 than this for each block, there are too few blocks to saturate the memory.
const ROOMY_CACHE: u32 = 512 << 10;

/// Divides the staging among as many channels as the budget allows and as get `least` bytes each.
/// Returns the channels, which it also enters in `signature`, and the bytes of each.
fn divide(
    budget: &Budget,
    peers: &abi::Peers,
    signature: &mut abi::CallSignature,
    least: u32,
) -> Result<(u32, u64)> {
    let (needed, available) = (u64::from(least), peers.staging_bytes);
    let channels = (available / needed).min(budget.sms.into());
    if channels == 0 {
        let what = ferry_core::operation_name(signature.values[abi::FIELD_OPERATION as usize]);
        return Err(Error::StagingTooSmall { what, needed, available });
    }
    signature.values[abi::FIELD_CHANNELS as usize] = channels as u32;
    Ok((channels as u32, available / channels))
}

fn at_most_all_tokens(tokens: u64) -> u32 {
    tokens.min(abi::MAX_TOKENS.into()) as u32
}

pub fn plan(budget: &Budget, args: &mut abi::PlanArgs) -> Result<Grid> {
    // This follows `Planner::staged` in the kernel. A round need not begin or end with a tile, so
    // it has two more rows of tiles than its tokens fill. It is padded to 128 bytes.
    let row_of_tiles = args.peers.ranks * size_of::<abi::Tile>() as u32;
    let fixed = 2 * row_of_tiles + 128;
    let per_token = 6 * args.plan.topk + row_of_tiles.div_ceil(abi::TILE_TOKENS);
    let least = fixed + abi::TILE_TOKENS * per_token;
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, least)?;
    args.round_tokens = at_most_all_tokens((bytes - u64::from(fixed)) / u64::from(per_token));
    args.ranks = abi::Divisor::new(args.peers.ranks);
    args.topk = abi::Divisor::new(args.plan.topk);
    Ok(Grid { blocks, warps: 32, shared_bytes: 0 })
}

pub fn dispatch(budget: &Budget, args: &mut abi::DispatchArgs) -> Result<Grid> {
    args.staged_bytes = staged_bytes(args.row_bytes, args.scale_columns);
    let per_token = DISPATCH_BUFFERS * args.staged_bytes;
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, per_token)?;
    // Staged rows are never written back to memory if they fill only half of the cache. With a
    // small top-k they get up to all of it, so that a round has enough work to hide its signals'
    // round trip.
    let cache = budget.cache_bytes / blocks;
    let staged_cache = cache / (args.plan.topk + 3).min(8) * 4;
    // A few SMs are limited by their own stores, and lose more to signals than to write-backs, so
    // they take larger rounds.
    let staged_cache = if cache > ROOMY_CACHE { staged_cache / 2 * 3 } else { staged_cache };
    let cached = (staged_cache / per_token).max(2);
    args.round_tokens = at_most_all_tokens((bytes / u64::from(per_token)).min(cached.into()));

    args.chunk_bytes = chunk_bytes(args.row_bytes, LARGEST_CHUNK);
    let movers = budget.buffers(args.chunk_bytes, args.peers.ranks, 0).min(abi::DISPATCH_WARPS - 1);
    let shared_bytes = Budget::shared_bytes_for(movers, args.chunk_bytes, args.peers.ranks);
    Ok(Grid { blocks, warps: movers + 1, shared_bytes })
}

pub fn combine(budget: &Budget, args: &mut abi::CombineArgs) -> Result<Grid> {
    let (ranks, has_partial_sums) = (args.peers.ranks, roles::has_partial_sums(args));
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, ranks * SMALLEST_CHUNK)?;
    let ring_bytes = (bytes / u64::from(ranks)).min(1 << 30) as u32;
    let rings = (ranks - u32::from(!has_partial_sums)).max(1);
    // `room` is the cache for one ring. A source rank waits for the emptiest of its rings, so a few
    // rings need less depth than many.
    let room = budget.cache_bytes / 8 * (rings + 3).min(8) / (blocks * rings);
    // Halving the chunks lets shallow rings fit the cache. It also makes for more reducers, which
    // helps if both token reducers and partial reducers are needed.
    let halves = has_partial_sums || room < 2 * args.row_bytes.min(LARGEST_CHUNK);
    let largest = if halves { LARGEST_CHUNK / 2 } else { LARGEST_CHUNK };
    let chunk = chunk_bytes(args.row_bytes, largest.min(ring_bytes / 128 * 128));
    let cached = (room + chunk / 2) / chunk;
    args.chunk_bytes = chunk;
    args.chunks_per_row = abi::Divisor::new(args.row_bytes.div_ceil(chunk));
    let depth = cached.clamp(2, abi::MAX_RING_DEPTH).min(ring_bytes / chunk);
    args.ring_depth = abi::Divisor::new(depth);
    Ok(Grid { blocks, warps: COMBINE_WARPS, shared_bytes: roles::assign(budget, args) })
}

pub fn combine_weights(budget: &Budget, args: &mut abi::CombineWeightsArgs) -> Result<Grid> {
    let per_token = 4 * args.peers.ranks * args.plan.topk;
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, per_token)?;
    args.round_tokens = at_most_all_tokens(bytes / u64::from(per_token));
    Ok(Grid { blocks, warps: 32, shared_bytes: 0 })
}
