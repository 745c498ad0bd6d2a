//! Chooses each kernel's grid, and the sizes of its rounds, chunks and rings.
//!
//! Peers address each other's staging, so the number of channels and the division of the staging
//! depend only on values that all ranks agree on. How a block uses its own warps and shared memory
//! may differ between ranks.

use ferry_core::abi::{self, ADDER_BYTES, COMBINE_WARPS, DISPATCH_BUFFERS};
use ferry_core::{Error, RUN_BYTES, Result, chunk_bytes, returned_bytes};
use ferry_executor::rows::size_cast;
use ferry_executor::{Budget, Grid};

use crate::roles;

/// The grid of the kernels that only signal.
pub const ONE_THREAD_PER_PEER: Grid = Grid { blocks: 1, warps: abi::PEER_WARPS, shared_bytes: 0 };

/// Rows move fastest in one chunk. This fits a row of 7168 BF16 values, and takes four adder warps.
const LARGEST_CHUNK: u32 = 4 * ADDER_BYTES;
/// The same with room for the row's scales.
const LARGEST_STAGED_CHUNK: u32 = LARGEST_CHUNK + 1024;
/// Larger batches would leave movers without work in a round.
const MOST_BATCH_TOKENS: u32 = 4;
/// With less staging than this for each ring, a call uses fewer channels.
const SMALLEST_CHUNK: u32 = 1024;
/// The static shared memory of the planning kernel.
const PLAN_STATE_BYTES: u32 = 2560;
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

/// The tokens below which a call is eager, if each takes `token_bytes` of the `available` ones.
///
/// An eager call writes all of its rows before any is read. That saves round trips, but it stops paying
/// once the rows no longer stay in the L2, of which the budget counts half.
fn token_limit(budget: &Budget, available: u64, token_bytes: u64) -> u32 {
    let bytes = available.min(2 * u64::from(budget.cache_bytes));
    if budget.is_eager { (bytes / token_bytes) as u32 + 1 } else { 0 }
}

/// Divides the first half of the eager buffer as `cuda/intranode/routes.cuh` describes. That half is
/// large enough for one channel at any shape.
pub fn plan(budget: &Budget, args: &mut abi::PlanArgs) -> Grid {
    let (ranks, experts, topk) = (args.peers.ranks, args.plan.experts, args.plan.topk);
    let (columns, available) = (experts.div_ceil(ranks) + 1, (args.peers.eager_bytes / 2) as u32);
    args.counts_bytes = (4 * (1 + columns)).next_multiple_of(128);
    let sent_bytes = (4 * (ranks + 1)).next_multiple_of(128);
    let tile_bytes = abi::TILE_TOKENS * topk * 12;
    let least = sent_bytes + ranks * (args.counts_bytes + tile_bytes);
    let blocks = (available / least).min(budget.sms).min(budget.resident_sms);
    args.signature.values[abi::FIELD_CHANNELS as usize] = blocks;
    args.messages_offset = blocks * sent_bytes;
    let room = (available - args.messages_offset) / (blocks * ranks) - args.counts_bytes;
    // A route names its token within the round in 16 bits.
    args.round_tiles = (room / tile_bytes).min((1 << 16) / abi::TILE_TOKENS);
    args.message_bytes = args.counts_bytes + args.round_tiles * tile_bytes;
    args.experts_each = experts / ranks;
    [args.topk, args.ranks, args.channels] = [topk, ranks, blocks].map(abi::Divisor::new);
    // These are the tables of `Router` and of `Placement`. Only thousands of experts on a GPU with little
    // shared memory need a shorter span than the threads allow.
    let bytes =
        |tiles| 4 * ((experts + ranks) * (tiles + 1) + ranks + 1 + 2 * (ranks + 1) * columns);
    // Every warp runs the kernel's scalar code, so a batch within one tile is faster with half of them.
    let is_small = args.plan.tokens < abi::TILE_TOKENS && topk <= abi::PLAN_WARPS / 2;
    let warps = if is_small { abi::PLAN_WARPS / 2 } else { abi::PLAN_WARPS };
    let fits = |&tiles: &u32| bytes(tiles) + PLAN_STATE_BYTES <= budget.shared_bytes;
    args.span_tiles =
        (1..=abi::PLAN_SPAN_TILES.min(32 / topk * warps / 32)).rfind(fits).unwrap_or(1);
    Grid { blocks, warps, shared_bytes: bytes(args.span_tiles) }
}

pub fn dispatch(budget: &Budget, args: &mut abi::DispatchArgs) -> Result<Grid> {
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

    args.token_limit = token_limit(budget, args.peers.eager_bytes / 2, args.staged_bytes.into());
    args.resident_blocks = blocks.min(budget.resident_sms);

    // A mover gathers several short tokens at once, to keep enough bytes in flight across NVLink. Each
    // token takes a lane for each row that it may have.
    let lanes = if args.plan.slot_row == 0 { 1 } else { args.plan.topk };
    let cast_bytes = size_cast(&mut args.cast, LARGEST_CHUNK);
    let each = (budget.shared_bytes / abi::DISPATCH_WARPS).max(cast_bytes) / args.staged_bytes;
    let batch = each.min(32 / lanes).clamp(1, MOST_BATCH_TOKENS);
    args.batch_tokens = abi::Divisor::new(batch);
    args.chunk_bytes = match args.staged_bytes {
        ..=LARGEST_STAGED_CHUNK => batch * args.staged_bytes,
        _ => chunk_bytes(args.row_bytes, LARGEST_CHUNK),
    }
    .max(cast_bytes);
    let movers = budget.buffers(args.chunk_bytes, args.peers.ranks, 0).min(abi::DISPATCH_WARPS - 1);
    let shared_bytes = Budget::shared_bytes_for(movers, args.chunk_bytes, args.peers.ranks);
    Ok(Grid { blocks, warps: movers + 1, shared_bytes })
}

pub fn combine(budget: &Budget, args: &mut abi::CombineArgs) -> Result<Grid> {
    let is_by_slot = args.returns_singly();
    let blocks =
        if is_by_slot { shared_ring(budget, args)? } else { ring_for_each_rank(budget, args)? };
    args.chunks_per_row = abi::Divisor::new(args.row_bytes.div_ceil(args.chunk_bytes));
    args.topk = abi::Divisor::new(args.plan.topk);
    let terms = if is_by_slot { args.plan.topk } else { args.peers.ranks };
    let token_bytes = u64::from(terms) * u64::from(args.row_bytes.next_multiple_of(128));
    args.token_limit = token_limit(budget, args.peers.eager_bytes, token_bytes);
    args.resident_blocks = blocks.min(budget.resident_sms);
    // The eager protocol keeps its lists of terms where the reducers have their buffers.
    let shared_bytes = roles::assign(budget, args).max(COMBINE_WARPS * abi::SUM_STATE_BYTES + 1024);
    Ok(Grid { blocks, warps: COMBINE_WARPS, shared_bytes })
}

/// The size of a combine's chunks, at most `largest`. Rows that are packed are cut only between runs.
fn combine_chunk(args: &abi::CombineArgs, largest: u32) -> u32 {
    let unit = if args.packs == 0 { 128 } else { RUN_BYTES };
    chunk_bytes(args.row_bytes, largest / unit * unit).next_multiple_of(unit)
}

/// What a chunk takes of its ring slot, and so of the cache.
fn returned(args: &abi::CombineArgs, chunk: u32) -> u32 {
    returned_bytes(args.packs != 0, chunk)
}

/// Sizes the ring through which rows return singly, whose entries have a chunk for each top-k slot.
/// Returns the channels.
fn shared_ring(budget: &Budget, args: &mut abi::CombineArgs) -> Result<u32> {
    let topk = args.plan.topk;
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, topk * SMALLEST_CHUNK)?;
    let slot_bytes = (bytes / u64::from(topk)).min(1 << 30) as u32;
    let chunk = combine_chunk(args, LARGEST_CHUNK.min(slot_bytes));
    let cached = (budget.cache_bytes / (blocks * topk)).div_ceil(returned(args, chunk));
    args.chunk_bytes = chunk;
    args.ring_depth =
        abi::Divisor::new(cached.clamp(2, abi::MAX_RING_DEPTH).min(slot_bytes / chunk));
    Ok(blocks)
}

/// Sizes the rings through which partial sums return. Returns the channels.
fn ring_for_each_rank(budget: &Budget, args: &mut abi::CombineArgs) -> Result<u32> {
    let (ranks, has_partial_sums) = (args.peers.ranks, roles::has_partial_sums(args));
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, ranks * SMALLEST_CHUNK)?;
    let ring_bytes = (bytes / u64::from(ranks)).min(1 << 30) as u32;
    let rings = (ranks - u32::from(!has_partial_sums)).max(1);
    // `room` is the cache for one ring. A source rank waits for the emptiest of its rings, so a few
    // rings need less depth than many.
    let room = budget.cache_bytes / 8 * (rings + 3).min(8) / (blocks * rings);
    // Halving the chunks lets shallow rings fit the cache. A pusher that sums gains nothing by that,
    // since it has to look up the rows of each chunk.
    let halves = !has_partial_sums && room < 2 * args.row_bytes.min(LARGEST_CHUNK);
    let largest = if halves { LARGEST_CHUNK / 2 } else { LARGEST_CHUNK };
    let chunk = combine_chunk(args, largest.min(ring_bytes));
    let cached = (room + returned(args, chunk) / 2) / returned(args, chunk);
    args.chunk_bytes = chunk;
    let depth = cached.clamp(2, abi::MAX_RING_DEPTH).min(ring_bytes / chunk);
    args.ring_depth = abi::Divisor::new(depth);
    Ok(blocks)
}

pub fn combine_weights(budget: &Budget, args: &mut abi::CombineWeightsArgs) -> Result<Grid> {
    let per_token = 4 * args.peers.ranks * args.plan.topk;
    let (blocks, bytes) = divide(budget, &args.peers, &mut args.signature, per_token)?;
    args.round_tokens = at_most_all_tokens(bytes / u64::from(per_token));
    Ok(Grid { blocks, warps: 32, shared_bytes: 0 })
}
