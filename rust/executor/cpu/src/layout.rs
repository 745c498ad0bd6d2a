//! The twin of `cuda/layout/layout.cu`. One thread counts straight into the outputs, so it needs
//! neither spans nor the window's scratch.

use ferry_core::{EvenSplit, abi};

use crate::call::Masked;
use crate::memory::Memory;
use crate::routing::{Ids, Tiles, number_tiles};

pub fn run(memory: Memory, args: &abi::LayoutArgs) {
    let (tokens, ranks) = (args.tokens as usize, args.ranks as usize);
    let split = EvenSplit::new(args.experts as usize, ranks);
    let rank_of: Vec<usize> =
        (0..args.experts as usize).map(|expert| split.part_of(expert)).collect();
    let node_of_rank = (args.nodes > 1).then(|| memory.read::<u32>(args.node_of_rank, ranks));
    let per_rank: &mut [u32] = memory.write(args.tokens_per_rank, ranks);
    let per_node: &mut [u32] = memory.write(args.tokens_per_node, args.nodes as usize);
    let per_expert: &mut [u32] = memory.write(args.tokens_per_expert, args.experts as usize);
    let in_rank: &mut [u8] = memory.write(args.token_in_rank, tokens * ranks);
    let tiles: &mut [abi::Tile] = memory.write(args.tiles, Tiles::count(args.tokens, ranks));
    let ids: &mut [u16] = memory.write(args.ids, tokens * args.topk as usize);
    for counts in [&mut *per_rank, &mut *per_node, &mut *per_expert] {
        counts.fill(0);
    }
    in_rank.fill(0);
    tiles.fill(abi::Tile::default());

    let tile_tokens = abi::TILE_TOKENS as usize;
    let mut last_in_node = vec![usize::MAX; per_node.len()];
    let mut mark = |token: usize, rank: usize| {
        let node = node_of_rank.map_or(0, |table| table[rank] as usize);
        per_node[node] += u32::from(last_in_node[node] != token);
        last_in_node[node] = token;
        in_rank[token * ranks + rank] = 1;
        tiles[token / tile_tokens * ranks + rank].bits |= 1 << (token % tile_tokens);
    };
    let masked = Masked(memory.read(args.masked, if args.masked == 0 { 0 } else { ranks }));
    let table = Ids { memory, address: args.topk_idx, id_bytes: args.id_bytes };
    table.for_each(args.tokens, args.topk, args.experts, |slot| {
        let slot = slot.unless(|expert| masked.has(rank_of[expert]));
        ids[slot.index] = slot.expert.unwrap_or(abi::NO_EXPERT as usize) as u16;
        slot.report_if_unrouted(memory, args.status, args.experts);
        if let Some(expert) = slot.new_expert().filter(|_| args.given_ranks == 0) {
            per_expert[expert] += 1;
            mark(slot.token, rank_of[expert]);
        }
    });
    if args.given_ranks != 0 {
        let given = memory.read::<u8>(args.given_ranks, tokens * ranks).iter().enumerate();
        given
            .filter(|(index, goes)| **goes != 0 && !masked.has(index % ranks))
            .for_each(|(index, _)| mark(index / ranks, index % ranks));
        per_expert.copy_from_slice(memory.read(args.given_counts, args.experts as usize));
    }

    number_tiles(tiles, per_rank);
}
