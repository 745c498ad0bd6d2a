//! Combines in which nodes make no sums, so that rows cross the wire singly. The expected sums do not
//! depend on the nodes.

use std::sync::Barrier;

use anyhow::{Context, Result, ensure};
use ferry::interop::{self, GroupExt};
use ferry::{CombineOptions, DType, Group, GroupOptions, PlanOptions};
use ferry_reference::{Real, Routing, Token, partial_sum};
use ferry_scenarios::layer::{self, Scenario};
use ferry_test_support::{
    Executor, Memory, Pattern, Slab, id_bytes, on_both_executors, options, random_reals,
    random_weights, with_real,
};
use googletest::prelude::{expect_eq, gtest};

/// Seven ranks make three nodes of unequal size.
const BASE: Scenario =
    Scenario { ranks: 7, tokens: &[41, 0, 9], hidden: 72, topk: 6, ..layer::BASE };

/// Where the experts' rows are, in a plan with a row per expert.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rows {
    AsPlanned,
    /// Those from this row on were dropped.
    DroppedFrom(usize),
    /// In the opposite order, which the caller's own table describes.
    Reversed,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: Scenario,
    /// Whether it is `round_once` rather than `without_node_sums`.
    is_once: bool,
    rows: Rows,
}

/// A row of the combine's input: its token, its rank, and with a row per expert its expert.
type Key = (Token, usize, Option<usize>);

impl Case {
    /// Both orders and both layouts, with and without weights.
    fn all(shape: Scenario) -> impl Iterator<Item = Self> {
        (0..8).map(move |bits| Self {
            shape: Scenario {
                per_expert: (bits & 1 != 0).then_some(2),
                weighted: bits & 2 != 0,
                ..shape
            },
            is_once: bits & 4 != 0,
            rows: Rows::AsPlanned,
        })
    }

    /// One rounding with a row per expert, in which a token has the most rows.
    fn once(shape: Scenario) -> Self {
        Self {
            shape: Scenario { per_expert: Some(1), ..shape },
            is_once: true,
            rows: Rows::AsPlanned,
        }
    }

    fn keys(&self, routing: &Routing, rank: usize) -> Vec<Option<Key>> {
        let mut keys: Vec<_> = match self.shape.per_expert {
            None => routing
                .rank_plan(rank)
                .rows
                .iter()
                .map(|&token| Some((token, rank, None)))
                .collect(),
            Some(alignment) => (routing.expert_plan(rank, alignment).rows.iter())
                .map(|row| row.as_ref().map(|row| (row.token, rank, Some(row.expert))))
                .collect(),
        };
        match self.rows {
            Rows::AsPlanned => {}
            Rows::DroppedFrom(rows) => keys.resize(rows, None),
            Rows::Reversed => keys.reverse(),
        }
        keys
    }

    fn term<T: Real>(&self, key: Key) -> (f32, Vec<T>) {
        let weight = if self.shape.weighted { random_weights(key, 1)[0] } else { 1.0 };
        (weight, random_reals(key, self.shape.hidden))
    }

    /// What returns to `token`, in the order of its sum: the expert rank, the weight and the row.
    fn returned<T: Real>(&self, routing: &Routing, token: Token) -> Vec<(usize, (f32, Vec<T>))> {
        let hidden = self.shape.hidden;
        let term = |rank, expert| match self.rows {
            Rows::DroppedFrom(_)
                if !self.keys(routing, rank).contains(&Some((token, rank, expert))) =>
            {
                (1.0, vec![T::nearest(0.0); hidden])
            }
            _ => self.term((token, rank, expert)),
        };
        if self.is_once && self.shape.per_expert.is_some() {
            let of_expert =
                |expert| (routing.rank_of(expert), term(routing.rank_of(expert), Some(expert)));
            return routing.experts_of(token).into_iter().map(of_expert).collect();
        }
        let of_rank = |rank| match self.shape.per_expert {
            Some(_) => {
                let experts = routing.experts_on(token, rank).into_iter();
                (1.0, partial_sum(hidden, experts.map(|expert| term(rank, Some(expert)))))
            }
            None if self.shape.weighted && !self.is_once => {
                (1.0, partial_sum(hidden, [term(rank, None)]))
            }
            None => term(rank, None),
        };
        routing.expert_ranks_by_slot(token).into_iter().map(|rank| (rank, of_rank(rank))).collect()
    }

    /// Returns the bytes that this rank put on the wire, and those that its tokens need from there.
    fn check_as<T: Real>(&self, group: &mut Group) -> Result<[u64; 2]> {
        let (s, rank, nodes) = (&self.shape, group.rank(), group.nodes());
        let (chosen, device) = (s.routing(0), group.device().clone());
        let routing = chosen.without(&group.masked());
        let (keys, tokens) = (self.keys(&routing, rank), routing.token_count(rank));

        let mut slab = Slab::new(s.misaligned);
        let is_lent = Memory::Mixed.lends(rank, 0);
        let ids = slab.place(group, "topk_idx", [tokens, s.topk], s.id_type)?;
        let input = slab.place_in(group, is_lent, "input", [keys.len(), s.hidden], s.combined)?;
        let weights = slab.place(group, "weights", [keys.len(), 1], DType::F32)?;
        let bias = slab.place(group, "bias", [tokens, s.hidden], s.combined)?;
        let mut output = slab.place(group, "output", [tokens, s.hidden], s.combined)?;
        slab.give(&ids, 0, &id_bytes(chosen.ids(rank), s.id_type));
        for (row, key) in keys.iter().enumerate() {
            let Some((weight, values)) = key.map(|key| self.term::<T>(key)) else { continue };
            slab.give(&weights, row, &[weight]);
            slab.give(&input, row, &values);
        }
        let mut far_rows = 0;
        for token in routing.tokens(rank) {
            let (values, returned) =
                (random_reals::<T>(token, s.hidden), self.returned(&routing, token));
            slab.give(&bias, token.index, &values);
            far_rows += returned.iter().filter(|(from, _)| nodes[*from] != nodes[rank]).count();
            let terms =
                [(1.0, values)].into_iter().chain(returned.into_iter().map(|(_, term)| term));
            slab.expect(&output, token.index, &partial_sum(s.hidden, terms));
        }
        slab.upload()?;

        let mut options = PlanOptions::default();
        options = s.per_expert.map_or(options, |alignment| options.per_expert(alignment));
        if let Rows::DroppedFrom(rows) = self.rows {
            options =
                options.max_rows(rows).max_tokens(routing.all_tokens().count()).drop_overflow();
        }
        let layout = group.layout(&ids, s.experts)?;
        let plan = group.plan(&layout, &options)?;
        let mut options = CombineOptions::default().bias(&bias);
        options =
            if self.is_once { options.round_once() } else { interop::without_node_sums(options) };
        options = if s.weighted { options.weights(&weights) } else { options };
        let table;
        if self.rows == Rows::Reversed {
            let planned = interop::slot_row(&plan).context("there is a row per expert")?;
            let mut rows = planned.read::<i32>()?;
            rows.iter_mut()
                .for_each(|row| *row = if *row < 0 { -1 } else { keys.len() as i32 - 1 - *row });
            table = device.upload(&rows, planned.rows(), s.topk)?;
            options = interop::with_slot_rows(options, &table);
        }
        let written = |group: &Group| anyhow::Ok(group.traffic()?.written.iter().sum::<u64>());
        let before = written(group)?;
        group.combine(&plan, &input, &mut output, options)?;
        group.synchronize()?;
        slab.verify()?;
        Ok([written(group)? - before, (far_rows * s.hidden * s.combined.size()) as u64])
    }

    fn check_rank(&self, group: &mut Group) -> Result<[u64; 2]> {
        with_real!(self.shape.combined, T => self.check_as::<T>(group))
            .with_context(|| format!("{self:?}"))
    }
}

fn across(executor: Executor, nodes: usize) -> Executor {
    executor.spread(nodes, 17)
}

/// Checks the sums of all `cases` in one group, and that exactly their rows crossed the wire.
fn check(executor: Executor, options: &GroupOptions, cases: &[Case]) -> Result<()> {
    let bytes = executor.run(cases[0].shape.ranks, options, |group| {
        cases.iter().map(|case| case.check_rank(group)).collect::<Result<Vec<_>>>()
    })?;
    for (index, case) in cases.iter().enumerate() {
        let [sent, needed] =
            [0, 1].map(|side| bytes.iter().map(|rank| rank[index][side]).sum::<u64>());
        ensure!(sent == needed && needed > 0, "{sent} bytes crossed for {needed} in {case:?}");
    }
    Ok(())
}

/// The staging makes rounds of several words, and then rounds of less than one.
fn only_the_rows_that_exist_cross_the_wire(executor: Executor) -> Result<()> {
    let cases: Vec<Case> = Case::all(BASE).collect();
    [320 << 10, 64 << 10].into_iter().try_for_each(|bytes| {
        check(across(executor, 3), &BASE.options().staging_bytes(bytes), &cases)
    })
}

fn any_top_k_and_pattern(executor: Executor) -> Result<()> {
    let shapes = [
        Scenario { topk: 1, ..BASE },
        Scenario { topk: 32, experts: 70, tokens: &[9, 2], id_type: DType::I32, ..BASE },
        Scenario { topk: 8, experts: 64, pattern: Pattern::OneRank, weighted: true, ..BASE },
        Scenario { pattern: Pattern::OneExpert, combined: DType::F32, ..BASE },
    ];
    check(across(executor, 2), &BASE.options(), &shapes.map(Case::once))
}

fn rows_may_be_dropped_or_elsewhere(executor: Executor) -> Result<()> {
    let mut cases = Vec::new();
    for case in Case::all(BASE).filter(|case| case.shape.per_expert.is_some()) {
        cases.push(Case { rows: Rows::DroppedFrom(37), ..case });
        cases.extend((!case.shape.weighted).then_some(Case { rows: Rows::Reversed, ..case }));
    }
    check(across(executor, 3), &BASE.options(), &cases)
}

/// The staging is the least that the default order takes, and holds no token's eight whole rows.
fn wide_rows_go_in_slices_of_columns(executor: Executor) -> Result<()> {
    let shape = Scenario { ranks: 4, tokens: &[5, 2], hidden: 7168, topk: 8, ..BASE };
    let ragged = Scenario { hidden: 7163, misaligned: true, ..shape };
    let cases: Vec<Case> =
        Case::all(shape).skip(4).chain(Case::all(ragged).skip(1).step_by(3)).collect();
    check(across(executor, 2), &shape.options().staging_bytes(229_760), &cases)
}

fn too_little_staging_is_refused(executor: Executor) -> Result<()> {
    let case = Case::once(Scenario { ranks: 4, tokens: &[2], hidden: 7168, topk: 8, ..BASE });
    let errors = across(executor, 2).run(4, &BASE.options().staging_bytes(64 << 10), |group| {
        let error = case.check_rank(group).err().context("it fitted")?;
        group.barrier()?;
        Ok(error.root_cause().to_string())
    })?;
    expect_eq!(errors[0], "combine needs 131456 bytes of staging, but the group has 65536");
    Ok(())
}

/// Ranks 1 and 4 make up the second node. The last of them forwards for all others, and then is lost too.
fn masked_ranks_return_nothing(executor: Executor) -> Result<()> {
    // A rank is masked only once it has checked its sums.
    let checked = [Barrier::new(6), Barrier::new(5)];
    let play = |group: &mut Group| {
        for (lost, checked) in [1, 4].into_iter().zip(&checked) {
            if group.rank() == lost {
                break;
            }
            let outcome = group.set_masked(&[lost], true).map_err(Into::into).and_then(|()| {
                Case::all(BASE).try_for_each(|case| case.check_rank(group).map(drop))
            });
            checked.wait();
            outcome?;
        }
        Ok(group.masked())
    };
    let masked = across(executor, 3).run(BASE.ranks, &BASE.options().masking(true), play)?;
    expect_eq!(masked[0], [1, 4]);
    Ok(())
}

on_both_executors!(
    only_the_rows_that_exist_cross_the_wire,
    any_top_k_and_pattern,
    rows_may_be_dropped_or_elsewhere,
    wide_rows_go_in_slices_of_columns,
    too_little_staging_is_refused,
    masked_ranks_return_nothing,
);

/// The staging is the default's share for each rank of a group of 1024, and top-32 needs slices.
#[cfg(not(feature = "simulator"))]
#[gtest]
fn the_staging_of_the_largest_group_is_enough() -> Result<()> {
    let shape = Scenario { ranks: 40, tokens: &[1, 0], hidden: 7168, experts: 160, ..BASE };
    let cases = [8, 32].map(|topk| Case::once(Scenario { topk, ..shape }));
    let options = options().arena_bytes(16 << 20).staging_bytes(shape.ranks * (384 << 10));
    [2, 40].into_iter().try_for_each(|nodes| check(across(Executor::CPU, nodes), &options, &cases))
}
