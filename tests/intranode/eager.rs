//! Where the eager protocols end, and how they mix with those for large batches.

use anyhow::{Context, Result, ensure};
use ferry::Group;
use ferry_scenarios::layer::{BASE, Layer, Order, Room, Scenario, Way};
use ferry_test_support::{
    Executor, ExecutorKind, Memory, Pattern, Slab, capture, on_both_executors, on_every_topology,
    rng,
};

const RANKS: usize = 3;

/// Layers of many shapes, ways and SM budgets follow each other with no wait on the host, first as
/// they are queued and then from a graph. Some of their calls are eager, and others too large.
fn eager_and_other_layers_back_to_back(executor: Executor) -> Result<()> {
    const BATCHES: [&[usize]; 5] = [&[1], &[0, 9, 3], &[30, 2, 45], &[2, 1, 400], &[0]];
    let base = Scenario {
        ranks: RANKS,
        room: Room::MaxRows,
        experts: 7,
        topk: 3,
        staging_bytes: 64 << 10,
        ..BASE
    };
    let play = |group: &mut Group| {
        let (mut slab, mut shared) = (Slab::new(false), rng("layers"));
        let mut layer = |_| {
            let per_expert = shared.bool().then_some(2);
            let scenario = Scenario {
                tokens: BATCHES[shared.usize(..BATCHES.len())],
                hidden: [24, 136][shared.usize(..2)],
                scale_columns: shared.usize(..3),
                column_major_scales: shared.bool(),
                per_expert,
                room: if per_expert.is_some() && shared.bool() {
                    Room::DropsBeyond(50)
                } else {
                    base.room
                },
                order: [Order::ByRank, Order::RoundOnce][shared.usize(..2)],
                weighted: shared.bool(),
                ..base
            };
            let memory = Memory::ALL[shared.usize(..3)];
            let way = Way { memory, is_eager: shared.u8(..4) != 0, is_fused: shared.bool() };
            Ok((shared.usize(1..8), Layer::new(scenario, way, group, &mut slab, 0)?))
        };
        let count = 100;
        let mut layers = (0..count).map(&mut layer).collect::<Result<Vec<_>>>()?;
        let queue = |group: &mut Group, layers: &mut [(usize, Layer)]| {
            layers.iter_mut().try_for_each(|(sms, layer)| {
                group.set_sms(*sms).and_then(|()| layer.queue(group).map(drop))
            })
        };
        let (graph, ()) = capture(group, |group| queue(group, &mut layers))?;
        for turn in 0..3 {
            slab.poison();
            for (index, (_, layer)) in layers.iter().enumerate() {
                layer.describe(group, &mut slab, turn * count + index);
            }
            slab.upload()?;
            if turn == 0 { queue(group, &mut layers) } else { graph.replay() }?;
            // One more call makes the next turn begin with the other eager buffer.
            (turn == 1).then(|| group.barrier()).transpose()?;
            group.synchronize()?;
            slab.verify().with_context(|| format!("turn {turn}"))?;
        }
        Ok(())
    };
    executor.run(RANKS, &base.options_across(), play).map(drop)
}

/// With the least staging, the eager buffer of four ranks holds 72 tokens of 1 KiB for a dispatch, and
/// 36 for a combine. Only a dispatch that is not eager writes to its peers' lent outputs.
fn batches_right_at_the_eager_limit(executor: Executor) -> Result<()> {
    for tokens in [&[36, 5][..], &[5, 37], &[72, 5], &[5, 73]] {
        let by_rank =
            Scenario { tokens, pattern: Pattern::Uniform, staging_bytes: 64 << 10, ..BASE };
        let once = Scenario { per_expert: Some(1), order: Order::RoundOnce, ..by_rank };
        let way = |memory, is_fused| Way { memory, is_eager: true, is_fused };
        executor.run(4, &by_rank.options(), |group| {
            by_rank.check_way(group, way(Memory::Lent, true), 0)?;
            let written: u64 = group.traffic()?.written.iter().sum();
            // A simulated GPU may have so small a cache that the limit is lower.
            let is_simulated = matches!(executor.kind, ExecutorKind::Simulator { .. });
            ensure!(is_simulated || (written > 0) == tokens.contains(&73), "{tokens:?}: {written}");
            by_rank.check_way(group, way(Memory::Caller, false), 1)?;
            once.check_way(group, way(Memory::Caller, true), 2)
        })?;
    }
    Ok(())
}

on_every_topology!(eager_and_other_layers_back_to_back);
on_both_executors!(batches_right_at_the_eager_limit);
