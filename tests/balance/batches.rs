//! Copies for one batch: their plan, their weights and their gradients.

use anyhow::{Result, ensure};
use ferry::{DType, Element, Group, bf16};
use ferry_reference::{Real, Routing, combine, even_split};
use ferry_test_support::{
    Executor, POISON, Pattern, failure, finish_calls, on_every_topology, options, random_reals, rng,
};

use super::{poisoned, survives};

/// What one rank has got from `balance`.
struct Planned {
    slot_idx: Vec<i64>,
    mapping: Vec<i32>,
    load: Vec<i32>,
    nodes: Vec<usize>,
}

/// Checks what any right plan must be like, and returns the hottest rank's load over its node's mean.
fn plan(on: Executor, routing: &Routing, spare: usize, masked: &[usize]) -> Result<f64> {
    let (ranks, topk) = (routing.ranks(), routing.topk());
    let play = |group: &mut Group| {
        if !survives(group, masked)? {
            return Ok(None);
        }
        let (device, tokens) = (group.device().clone(), routing.token_count(group.rank()));
        let ids = device.upload(routing.ids(group.rank()), tokens, topk)?;
        let mut slot_idx = poisoned(&device, tokens, topk, DType::I64)?;
        let mut mapping = poisoned(&device, ranks, spare, DType::I32)?;
        let mut load = poisoned(&device, ranks, 1, DType::I32)?;
        group.balance(&ids, routing.experts(), &mut slot_idx, &mut mapping, &mut load)?;
        finish_calls(group, !routing.out_of_range(group.rank()).is_empty())?;
        let (slot_idx, mapping, load) = (slot_idx.read()?, mapping.read()?, load.read()?);
        Ok(Some(Planned { slot_idx, mapping, load, nodes: group.nodes() }))
    };
    let options = options().sms(3).arena_bytes(0).masking(!masked.is_empty());
    let all = on.run(ranks, &options, play)?;
    let Planned { mapping, load, nodes, .. } = all.iter().flatten().next().unwrap();

    let has_copy = |&rank: &usize| mapping[rank * spare..][..spare].iter().any(|&id| id != -1);
    ensure!(!masked.iter().any(has_copy), "a masked rank has a copy in {mapping:?}");

    let own = routing.experts().div_ceil(ranks);
    let mut rows = vec![0; ranks];
    for (source, planned) in
        all.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)))
    {
        ensure!(
            (&planned.mapping, &planned.load) == (mapping, load),
            "rank {source} has another plan"
        );
        for (token, slots) in routing.tokens(source).zip(planned.slot_idx.chunks(topk)) {
            for (k, &slot) in slots.iter().enumerate() {
                let Some(expert) = routing.expert(token, k) else {
                    ensure!(slot == -1, "{token:?} has an expert in its unused slot {k}");
                    continue;
                };
                let (rank, index) = (slot as usize / (own + spare), slot as usize % (own + spare));
                let held = match index.checked_sub(own) {
                    None => routing.local_experts(rank).nth(index),
                    Some(index) => usize::try_from(mapping[rank * spare + index]).ok(),
                };
                ensure!(held == Some(expert), "{token:?} gets {held:?} for expert {expert}");
                ensure!(nodes[rank] == nodes[routing.rank_of(expert)], "a copy has left its node");
                rows[rank] += i32::from(!slots[..k].contains(&slot) && !masked.contains(&rank));
            }
        }
    }
    ensure!(rows == *load, "the ranks get {rows:?}, and were told {load:?}");
    let over_mean = |rank: usize| {
        let node = (0..ranks).filter(|&it| nodes[it] == nodes[rank] && !masked.contains(&it));
        f64::from(rows[rank]) * node.clone().count() as f64
            / node.map(|it| f64::from(rows[it])).sum::<f64>()
    };
    Ok((0..ranks).map(over_mean).fold(0.0, f64::max))
}

/// Each expert is chosen less often than the one before it.
fn skewed(ranks: usize, tokens: usize, experts: usize) -> Routing {
    let mut random = rng("skewed");
    let mut ids =
        || (0..tokens * 4).map(|_| (random.f64().powi(2) * experts as f64) as i64).collect();
    Routing::new(experts, 4, (0..ranks).map(|_| ids()).collect())
}

fn a_skewed_load_becomes_even(on: Executor) -> Result<()> {
    let imbalance = plan(on, &skewed(9, 700, 36), 2, &[])?;
    ensure!(imbalance < 1.03, "the hottest rank has {imbalance} times the mean");
    Ok(())
}

fn any_routing_gets_a_right_plan(on: Executor) -> Result<()> {
    let patterns = [Pattern::OutOfRange, Pattern::OneRank, Pattern::OneExpert, Pattern::Padded];
    for (pattern, (experts, topk, spare)) in
        patterns.into_iter().zip([(23, 5, 1), (64, 32, 16), (3, 2, 1), (1000, 1, 3)])
    {
        plan(on, &pattern.routing(2, &[90, 0, 1, 37, 5, 64], experts, topk), spare, &[])?;
    }
    plan(on, &Pattern::Uniform.routing(2, &[0; 4], 8, 2), 1, &[]).map(drop)
}

/// Fetches and reduces along a random mapping, twice, so that the second calls reuse the staging.
fn fetch_and_reduce<T: Real + Element>(
    on: Executor,
    elements: usize,
    masked: &[usize],
) -> Result<()> {
    const RANKS: usize = 7;
    const EXPERTS: usize = 16;
    const SPARE: usize = 3;
    let play = |group: &mut Group| {
        if !survives(group, masked)? {
            return Ok(());
        }
        let (device, rank, nodes) = (group.device().clone(), group.rank(), group.nodes());
        let owner = |expert| {
            (0..RANKS).find(|&it| even_split(EXPERTS, RANKS, it).contains(&expert)).unwrap()
        };
        let row = |key: (&str, usize)| random_reals::<T>(key, elements);
        for seed in 0..2 {
            let mut random = rng(seed);
            let choose = |slot: usize| {
                let near: Vec<usize> =
                    (0..EXPERTS).filter(|&it| nodes[owner(it)] == nodes[slot / SPARE]).collect();
                near.get(random.usize(..near.len() + 2)).copied()
            };
            let held: Vec<Option<usize>> = (0..RANKS * SPARE).map(choose).collect();
            let ids: Vec<i32> = held.iter().map(|it| it.map_or(-1, |it| it as i32)).collect();
            let mapping = device.upload(&ids, RANKS, SPARE)?;
            let (own, slots) = (group.local_experts(EXPERTS), rank * SPARE..(rank + 1) * SPARE);
            let weights: Vec<T> = own.clone().flat_map(|it| row(("expert", it))).collect();
            let mut weights = device.upload(&weights, own.len(), elements)?;
            let gradients: Vec<T> = slots.clone().flat_map(|it| row(("copy", it))).collect();
            let gradients = device.upload(&gradients, SPARE, elements)?;
            let mut copies = poisoned(&device, SPARE, elements, T::DTYPE)?;
            group.fetch_weights(&mapping, EXPERTS, &weights, &mut copies)?;
            group.reduce_gradients(&mapping, EXPERTS, &gradients, &mut weights)?;
            group.synchronize()?;

            let bytes = |row: Vec<T>| bytemuck::cast_slice::<T, u8>(&row).to_vec();
            let fetched = |slot: usize| match held[slot].filter(|&it| !masked.contains(&owner(it)))
            {
                Some(expert) => bytes(row(("expert", expert))),
                None => vec![POISON; elements * size_of::<T>()],
            };
            ensure!(slots.flat_map(fetched).eq(copies.read::<u8>()?), "wrong copies");
            let reduced = |expert: usize| {
                let is_copy =
                    |slot: &usize| held[*slot] == Some(expert) && !masked.contains(&(slot / SPARE));
                let mut rows = vec![row(("expert", expert))];
                rows.extend((0..held.len()).filter(is_copy).map(|slot| row(("copy", slot))));
                bytes(if rows.len() == 1 { rows.remove(0) } else { combine(elements, rows) })
            };
            ensure!(own.flat_map(reduced).eq(weights.read::<u8>()?), "wrong gradients");
        }
        Ok(())
    };
    let options =
        options().sms(2).arena_bytes(0).staging_bytes(128 << 10).masking(!masked.is_empty());
    on.run(RANKS, &options, play).map(drop)
}

fn a_copy_of_no_expert_of_the_node_is_named(on: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let device = group.device().clone();
        let mapping = device.upload(&[-1, 7, -1], 3, 1)?;
        let (weights, mut copies) =
            (device.empty(2, 4, DType::F32)?, device.empty(1, 4, DType::F32)?);
        // The ranks of other nodes learn of the fault only in their next call.
        let outcome = failure(group, |group| {
            group.fetch_weights(&mapping, 6, &weights, &mut copies).and_then(|()| group.barrier())
        })?;
        let cause = "spare slot 0 of rank 1 names expert 7, which is not in that rank's node";
        ensure!(outcome.contains(cause), "{outcome}");
        Ok(())
    };
    on.run(3, &options(), play).map(drop)
}

on_every_topology! {
    a_skewed_load_becomes_even,
    any_routing_gets_a_right_plan,
    a_copy_of_no_expert_of_the_node_is_named,
    masked_ranks_get_no_copy => |on| plan(on, &skewed(9, 60, 18), 2, &[0, 4]).map(drop),
    weights_are_fetched_and_gradients_added => |on| {
        fetch_and_reduce::<bf16>(on, 40_008, &[])?;
        fetch_and_reduce::<f32>(on, 4, &[])
    },
    masked_ranks_have_no_weights_or_gradients => |on| fetch_and_reduce::<f32>(on, 600, &[3]),
}

ferry_test_support::without_a_gpu! {
    more_ranks_than_lanes_make_one_plan => |on| plan(on, &skewed(34, 20, 68), 1, &[]).map(drop),
}
