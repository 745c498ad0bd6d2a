//! A short series of calls in both modes, which every link must carry correctly.

use anyhow::{Context, Result, ensure};
use ferry::{DType, Group, GroupOptions, Padding};
use ferry_reference::Routing;
use ferry_test_support::{Memory, Pattern, Slab, capture};

use crate::{layer, step};

/// The series for some number of ranks. All of it runs in one group.
pub struct Tour {
    layer: layer::Scenario,
    step: step::Scenario,
}

/// The rows that `rank` must send between nodes: one for each of its tokens and each other node
/// that the token goes to.
pub fn wire_rows(routing: &Routing, nodes: &[usize], rank: usize) -> u64 {
    let reached = |token| {
        let mut reached: Vec<usize> =
            routing.expert_ranks(token).into_iter().map(|peer| nodes[peer]).collect();
        reached.sort_unstable();
        reached.dedup();
        reached.into_iter().filter(|&node| node != nodes[rank]).count() as u64
    };
    routing.tokens(rank).map(reached).sum()
}

impl Tour {
    /// Staging is small enough that every ring buffer wraps around.
    pub fn new(ranks: usize) -> Self {
        let (experts, hidden) = (4 * ranks + 1, 200);
        Self {
            layer: layer::Scenario {
                ranks,
                tokens: &[70, 0, 33, 129],
                hidden,
                experts,
                memories: &[Memory::Mixed],
                staging_bytes: (ranks * (16 << 10)).max(64 << 10),
                ..layer::BASE
            },
            step: step::Scenario { ranks, hidden, experts, ..step::BASE },
        }
    }

    pub fn options(&self) -> GroupOptions {
        self.layer.options().arena_bytes(16 << 20).low_latency(self.step.room())
    }

    /// Makes this rank's calls, and checks their results and the rows that they send between nodes.
    pub fn check_rank(&self, group: &mut Group) -> Result<()> {
        let Self { layer, step } = *self;
        let before = group.traffic()?.wire_rows;
        layer.check_rank(group)?;
        let (sent, expected) = (
            group.traffic()?.wire_rows - before,
            wire_rows(&layer.routing(0).without(&group.masked()), &group.nodes(), group.rank()),
        );
        ensure!(sent == expected, "{sent} rows crossed the wire instead of {expected}");
        step.check_rank(group)?;

        let per_expert = layer::Scenario {
            per_expert: Some(4),
            weighted: true,
            padding: Padding::ZeroAll,
            ..layer
        };
        for layer in [
            layer::Scenario {
                dispatched: DType::F8E4M3,
                scale_columns: 2,
                captured: true,
                biases: 1,
                ..per_expert
            },
            layer::Scenario { pattern: Pattern::OneRank, ..layer },
        ] {
            layer.check_rank(group).with_context(|| format!("{layer:?}"))?;
        }
        self.check_replayed_steps(group)
    }

    /// Replays one captured step with three routings. In the second, all tokens go to one rank.
    fn check_replayed_steps(&self, group: &mut Group) -> Result<()> {
        let mut slab = Slab::new(false);
        let mut step = step::Step::new(self.step, step::WAYS[1], group, &mut slab)?;
        let (graph, ()) = capture(group, |group| step.queue(group))?;
        for (seed, pattern) in
            [Pattern::Uniform, Pattern::OneRank, Pattern::Padded].into_iter().enumerate()
        {
            step.scenario.pattern = pattern;
            let before = group.traffic()?.wire_rows;
            step.check_replay(group, &mut slab, &graph, seed)
                .with_context(|| format!("a replayed step, {pattern:?}"))?;
            let sent = group.traffic()?.wire_rows - before;
            let expected = wire_rows(
                &step.scenario.routing(seed).without(&step.masked),
                &group.nodes(),
                group.rank(),
            );
            ensure!(
                sent == expected,
                "{sent} rows of a step crossed the wire instead of {expected}"
            );
        }
        Ok(())
    }
}
