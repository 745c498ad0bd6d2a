//! Following a placement, and moving weights from one to another.

use anyhow::{Result, ensure};
use ferry::{DType, ExpertMap, Group};
use ferry_test_support::{
    Executor, POISON, Pattern, capture, failure, finish_calls, on_both_executors,
    on_every_topology, options, random_bytes, rng,
};

use super::{poisoned, survives};

const RANKS: usize = 6;
const EXPERTS: usize = 20;
const SLOTS: usize = 6;

/// Every expert once, and further copies at random. Rank 0 is full, and some others are not.
pub fn random_map(seed: usize, ranks: usize, experts: usize, slots: usize) -> Result<ExpertMap> {
    let (mut random, mut held) = (rng(("map", seed)), vec![Vec::new(); ranks]);
    let mut order: Vec<usize> = (0..experts).collect();
    random.shuffle(&mut order);
    order.iter().enumerate().for_each(|(index, &expert)| held[index % ranks].push(expert));
    for (rank, own) in held.iter_mut().enumerate() {
        let wanted = if rank == 0 { slots } else { slots - random.usize(..2) };
        for &expert in &order {
            if own.len() < wanted && !own.contains(&expert) {
                own.push(expert);
            }
        }
        random.shuffle(own);
    }
    Ok(ExpertMap::new(experts, held)?)
}

/// The expert slot of the copy of `expert` that takes this rank's token.
fn chosen(group: &Group, map: &ExpertMap, token: usize, expert: usize) -> i64 {
    let (nodes, masked) = (group.nodes(), group.masked());
    let mut holders: Vec<usize> =
        (0..RANKS).filter(|&rank| map.slots()[rank].contains(&expert)).collect();
    let narrow = |holders: &mut Vec<usize>, keeps: &dyn Fn(&usize) -> bool| {
        if holders.iter().any(keeps) {
            holders.retain(keeps);
        }
    };
    narrow(&mut holders, &|rank| !masked.contains(rank));
    narrow(&mut holders, &|rank| !masked.contains(rank) && nodes[*rank] == nodes[group.rank()]);
    let rank = holders[(token + group.rank()) % holders.len()];
    (rank * SLOTS + map.slots()[rank].iter().position(|&it| it == expert).unwrap()) as i64
}

fn follow_maps(on: Executor, pattern: Pattern, masked: &[usize]) -> Result<()> {
    let play = |group: &mut Group| {
        if !survives(group, masked)? {
            return Ok(());
        }
        let routing = pattern.routing(1, &[300, 0, 7, 33, 1, 64], EXPERTS, 5);
        let (ids, tokens) = (routing.ids(group.rank()), routing.token_count(group.rank()));
        let topk_idx = group.device().upload(ids, tokens, 5)?;
        let mut slot_idx = poisoned(group.device(), tokens, 5, DType::I64)?;
        let mut placement = group.placement(&random_map(0, RANKS, EXPERTS, SLOTS)?)?;
        let mut place = |group: &mut Group| group.place(&placement, &topk_idx, &mut slot_idx);
        let graph = masked.is_empty().then(|| capture(group, &mut place)).transpose()?;
        for seed in 1..4 {
            placement.set(&random_map(seed, RANKS, EXPERTS, SLOTS)?)?;
            match &graph {
                Some((graph, ())) => graph.replay()?,
                None => group.place(&placement, &topk_idx, &mut slot_idx)?,
            }
            finish_calls(group, !routing.out_of_range(group.rank()).is_empty())?;
            let expected = ids.iter().enumerate().map(|(index, &id)| match id as usize {
                expert @ ..EXPERTS => chosen(group, placement.map(), index / 5, expert),
                _ => -1,
            });
            ensure!(expected.eq(slot_idx.read::<i64>()?), "wrong slots with map {seed}");
        }
        Ok(())
    };
    on.run(RANKS, &options().sms(2).masking(!masked.is_empty()), play).map(drop)
}

fn move_weights(on: Executor, ranks: usize, bytes: usize) -> Result<()> {
    let (old, new) = (random_map(1, ranks, EXPERTS, SLOTS)?, random_map(2, ranks, EXPERTS, 5)?);
    let play = |group: &mut Group| {
        let rows_of = |map: &ExpertMap, rank: usize| -> Vec<u8> {
            let row = |slot| {
                map.slots()[rank]
                    .get(slot)
                    .map_or(vec![POISON; bytes], |it| random_bytes(it, bytes))
            };
            (0..map.slots_per_rank()).flat_map(row).collect()
        };
        let weights = group.device().upload(&rows_of(&old, group.rank()), SLOTS, bytes)?;
        let mut moved = poisoned(group.device(), 5, bytes, DType::U8)?;
        group.move_experts(&old, &new, &weights, &mut moved)?;
        group.synchronize()?;
        ensure!(moved.read::<u8>()? == rows_of(&new, group.rank()), "wrong weights");
        Ok(())
    };
    on.run(ranks, &options().sms(2).arena_bytes(0), play).map(drop)
}

/// Both sizes of an expert are cut into the same tokens, and both maps need the same dispatches.
fn ranks_that_move_different_experts_are_told(on: Executor) -> Result<()> {
    let sizes = "an expert's size in bytes in move of experts";
    for (seeds, bytes, expected) in [
        ([2, 3], [28_672; 2], &["the placements in move of experts"][..]),
        ([2, 2], [28_672, 43_008], &[sizes, "has 28672", "has 43008"]),
    ] {
        let play = |group: &mut Group| {
            let is_odd = usize::from(group.rank() == 1);
            let old = random_map(1, RANKS, EXPERTS, SLOTS)?;
            let new = random_map(seeds[is_odd], RANKS, EXPERTS, SLOTS)?;
            let weights = poisoned(group.device(), SLOTS, bytes[is_odd], DType::U8)?;
            let mut moved = poisoned(group.device(), SLOTS, bytes[is_odd], DType::U8)?;
            let message =
                failure(group, |group| group.move_experts(&old, &new, &weights, &mut moved))?;
            ensure!(expected.iter().all(|part| message.contains(part)), "{message}");
            Ok(())
        };
        on.run(RANKS, &options().sms(2).arena_bytes(0), play)?;
    }
    Ok(())
}

fn a_map_of_another_size_is_refused(on: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let message = failure(group, |group| group.placement(&ExpertMap::in_order(8, 3)?))?;
        ensure!(message.ends_with("it is for 3 ranks, and the group has 2"), "{message}");
        let mut placement = group.placement(&ExpertMap::in_order(8, 2)?)?;
        let message = placement.set(&ExpertMap::in_order(9, 2)?).unwrap_err().to_string();
        ensure!(message.ends_with("are [9, 2, 5], but must stay [8, 2, 4]"), "{message}");
        Ok(())
    };
    on.run(2, &options(), play).map(drop)
}

on_both_executors! {
    a_map_of_another_size_is_refused,
}

on_every_topology! {
    a_graph_follows_each_new_map => |on| follow_maps(on, Pattern::OutOfRange, &[]),
    surviving_copies_take_the_tokens_of_masked_ranks => |on| follow_maps(on, Pattern::Messy, &[1, 3]),
    different_moves_are_refused => ranks_that_move_different_experts_are_told,
    weights_move_to_a_new_placement => |on| [60_000, 1001].into_iter().try_for_each(|bytes| move_weights(on, RANKS, bytes)),
}

ferry_test_support::without_a_gpu! {
    weights_reach_more_ranks_than_a_token_can => |on| move_weights(on, 35, 48),
}
