//! Dense routing against the reference: from a map or ids to a plan, and its weights back.

use std::sync::Barrier;

use anyhow::{Context, Result, ensure};
use ferry::interop::dense::{self, Choices, PlanSummary, Probs};
use ferry::{DType, Group, Plan, PlanOptions, Tensor};
use ferry_reference::{ExpertPlan, Routing, Token};
use ferry_test_support::{
    Executor, Pattern, Slab, failed_in, failure, finish_calls, id_bytes, on_both_executors,
    on_every_topology, options, random_weights,
};
use googletest::prelude::{contains_substring, expect_eq, expect_that};

const ALIGNMENT: usize = 4;

/// The form in which a scenario gives its routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Map,
    /// Ids of this type, with a probability for each expert.
    Ids(DType),
    /// Ids of `i64`, with a weight for each slot.
    Weighted,
}

#[derive(Clone, Copy, Debug)]
struct Scenario {
    tokens: &'static [usize],
    experts: usize,
    topk: usize,
    pattern: Pattern,
    form: Form,
    /// The rows that a rank has room for. Without it, they are counted.
    max_rows: Option<usize>,
}

const BASE: Scenario = Scenario {
    tokens: &[70, 0, 33],
    experts: 37,
    topk: 6,
    pattern: Pattern::Messy,
    form: Form::Map,
    max_rows: None,
};

/// A token's row of a random `[tokens, columns]` table.
fn values(name: &str, token: Token, columns: usize) -> Vec<f32> {
    random_weights((name, token), columns)
}

fn whole_table(name: &str, routing: &Routing, rank: usize, columns: usize) -> Vec<f32> {
    routing.tokens(rank).flat_map(|token| values(name, token, columns)).collect()
}

/// Places the four tensors of a [`PlanSummary`].
fn place_summary(slab: &mut Slab, group: &Group, experts: usize) -> Result<[Tensor; 4]> {
    let local = group.local_experts(experts).len();
    Ok([
        slab.place(group, "the padded rows", [local, 1], DType::I64)?,
        slab.place(group, "the rows per expert", [local, 1], DType::I32)?,
        slab.place(group, "the held tokens", [1, 1], DType::I32)?,
        slab.place(group, "the flag", [1, 1], DType::I32)?,
    ])
}

fn summarize(group: &mut Group, plan: &Plan, outputs: &mut [Tensor; 4]) -> ferry::Result<()> {
    let [padded_rows, rows_per_expert, held_tokens, has_dropped] = outputs;
    let summary = PlanSummary { padded_rows, rows_per_expert, held_tokens, has_dropped };
    dense::summarize_plan(group, plan, summary)
}

impl Scenario {
    fn check(self, executor: Executor) -> Result<()> {
        let routing = self.pattern.routing(0, self.tokens, self.experts, self.topk);
        let outcome = executor.run(self.tokens.len(), &options().sms(2), |group| {
            let (ids, weights) = self.check_gathering(group, &routing)?;
            self.check_plan(group, &routing, &ids, &weights)
        });
        outcome.map(drop).map_err(failed_in(self))
    }

    /// The probability with which `token` goes to `expert`.
    fn prob(self, routing: &Routing, token: Token, expert: usize) -> f32 {
        match self.form {
            Form::Weighted => routing.row_weight(token, expert, &values("p", token, self.topk)),
            _ => values("p", token, self.experts)[expert],
        }
    }

    /// Returns copies of the ids and weights that the kernel has gathered.
    fn check_gathering(self, group: &mut Group, routing: &Routing) -> Result<(Tensor, Tensor)> {
        let (rank, mut slab) = (group.rank(), Slab::new(true));
        let Self { experts, topk, form, .. } = self;
        let (tokens, columns) =
            (routing.token_count(rank), if form == Form::Weighted { topk } else { experts });
        let (given, expected);
        let choices = if form == Form::Map {
            given = slab.place(group, "the map", [tokens, experts], DType::U8)?;
            slab.give(&given, 0, &routing.by_expert(rank, |_, expert| 1_u8 << (expert % 8)));
            expected = routing.gathered_from_map();
            Choices::Map(&given)
        } else {
            let id_type = if let Form::Ids(id_type) = form { id_type } else { DType::I64 };
            given = slab.place(group, "the given ids", [tokens, topk], id_type)?;
            slab.give(&given, 0, &id_bytes(routing.ids(rank), id_type));
            expected = routing.gathered_from_ids();
            Choices::Ids(&given, experts)
        };
        let probs = slab.place(group, "the probs", [tokens, columns], DType::F32)?;
        slab.give(&probs, 0, &whole_table("p", routing, rank, columns));
        let mut ids = slab.place(group, "the ids", [tokens, topk], DType::I32)?;
        let mut weights = slab.place(group, "the weights", [tokens, topk], DType::F32)?;
        slab.expect(&ids, 0, &id_bytes(expected.ids(rank), DType::I32));
        for token in routing.tokens(rank) {
            let weight =
                |slot| expected.expert(token, slot).map(|id| self.prob(routing, token, id));
            let row: Vec<_> = (0..topk).map(|slot| weight(slot).unwrap_or(0.0)).collect();
            slab.expect(&weights, token.index, &row);
        }
        slab.upload()?;
        let probs =
            if form == Form::Weighted { Probs::BySlot(&probs) } else { Probs::ByExpert(&probs) };
        dense::gather_routing(group, choices, &mut ids, Some((probs, &mut weights)))?;
        group.synchronize()?;
        slab.verify()?;
        let device = group.device();
        let ids = device.upload(&ids.read::<i32>()?, tokens, topk)?;
        Ok((ids, device.upload(&weights.read::<f32>()?, tokens, topk)?))
    }

    /// What `rank` receives, and whether it drops a row.
    fn expected_plan(self, routing: &Routing, rank: usize) -> (ExpertPlan, bool) {
        let mut plan = routing.expert_plan(rank, ALIGNMENT);
        let rows = self.max_rows.unwrap_or(plan.rows.len());
        let has_dropped = !plan.drop_overflow(rows).is_empty();
        (plan, has_dropped)
    }

    /// Plans, sends other probabilities along the plan, and brings those back.
    fn check_plan(
        self,
        group: &mut Group,
        routing: &Routing,
        ids: &Tensor,
        weights: &Tensor,
    ) -> Result<()> {
        let (rank, mut slab, experts) = (group.rank(), Slab::new(true), self.experts);
        let plans: Vec<_> = (0..group.ranks()).map(|at| self.expected_plan(routing, at)).collect();
        let ((expected, has_dropped), shape) = (&plans[rank], [ids.rows(), experts]);
        let mut summary = place_summary(&mut slab, group, experts)?;
        let padded = expected.expert_begin.windows(2).map(|ends| i64::from(ends[1] - ends[0]));
        slab.expect(&summary[0], 0, &padded.collect::<Vec<_>>());
        slab.expect(&summary[1], 0, &expected.rows_per_expert());
        slab.expect(&summary[2], 0, &[routing.rank_plan(rank).rows.len() as i32]);
        slab.expect(&summary[3], 0, &[i32::from(*has_dropped)]);
        let others = slab.place(group, "the other probs", shape, DType::F32)?;
        slab.give(&others, 0, &whole_table("other", routing, rank, experts));
        let mut returned = slab.place(group, "the returned probs", shape, DType::F32)?;
        let other = |token, expert: usize| values("other", token, experts)[expert];
        let if_kept = |token, expert| {
            let mut rows = plans[routing.rank_of(expert)].0.rows.iter().flatten();
            let is_kept = rows.any(|row| (row.token, row.expert) == (token, expert));
            if is_kept { other(token, expert) } else { 0.0 }
        };
        slab.expect(&returned, 0, &routing.by_expert(rank, if_kept));
        slab.upload()?;

        let options = PlanOptions::default().per_expert(ALIGNMENT).weights(weights);
        let options = self.max_rows.into_iter().fold(options, |options, rows| {
            options.max_rows(rows).max_tokens(self.tokens.iter().sum()).drop_overflow()
        });
        let layout = group.layout(ids, experts)?;
        let plan = group.plan(&layout, &options)?;
        summarize(group, &plan, &mut summary)?;
        let arrived = dense::dispatch_probs(group, &plan, &others)?;
        dense::combine_probs(group, &plan, &arrived, &mut returned)?;
        finish_calls(group, self.form != Form::Map && !routing.out_of_range(rank).is_empty())?;

        let by_row = |value: &dyn Fn(Token, usize) -> f32| {
            let rows = expected.rows.iter().map(|row| row.map(|it| value(it.token, it.expert)));
            let mut rows: Vec<_> = rows.map(Option::unwrap_or_default).collect();
            rows.resize(plan.rows(), 0.0);
            rows
        };
        let planned = plan.weights().context("the plan has no weights")?.read::<f32>()?;
        ensure!(planned == by_row(&|token, id| self.prob(routing, token, id)), "wrong weights");
        ensure!(arrived.read::<f32>()? == by_row(&other), "wrong probs along the plan");
        slab.verify()
    }
}

fn some_ranks_drop_rows(executor: Executor) -> Result<()> {
    let scenario = Scenario { pattern: Pattern::Uniform, experts: 7, topk: 2, ..BASE };
    let scenario = Scenario { max_rows: Some(72), ..scenario };
    let routing = scenario.pattern.routing(0, scenario.tokens, scenario.experts, scenario.topk);
    let drops: Vec<_> = (0..3).map(|rank| scenario.expected_plan(&routing, rank).1).collect();
    ensure!(drops.contains(&true) && drops.contains(&false), "the ranks drop alike: {drops:?}");
    scenario.check(executor)
}

fn an_id_beyond_32_bits_stays_out_of_range(executor: Executor) -> Result<()> {
    let gathered = executor.run(1, &options(), |group| {
        let given = group.device().upload(&[(1_i64 << 32) + 1, 2, -(1 << 32), 0], 1, 4)?;
        let mut ids = group.device().empty(1, 4, DType::I32)?;
        dense::gather_routing(group, Choices::Ids(&given, 4), &mut ids, None)?;
        Ok(ids.read::<i32>()?)
    })?;
    expect_eq!(gathered[0], [i32::MAX, 0, i32::MIN, 2]);
    Ok(())
}

/// Token 2 of rank 1 has 33 experts, and token 1 of every rank has 32.
fn plan_with_a_crowded_token(group: &mut Group) -> ferry::Result<Plan> {
    let mut map = vec![0_u8; 3 * 300];
    map[300 + 250..][..32].fill(1);
    map[600 + 240..][..32 + usize::from(group.rank() == 1)].fill(1);
    let map = group.device().upload(&map, 3, 300)?;
    let mut ids = group.device().empty(3, 32, DType::I32)?;
    dense::gather_routing(group, Choices::Map(&map), &mut ids, None)?;
    let layout = group.layout(&ids, 300)?;
    group.plan(&layout, &PlanOptions::default().per_expert(1).max_rows(999))
}

const CROWDED: &str =
    "routing_map: on rank 1, token 2 has 33 experts, but a token may have at most 32";

fn a_token_with_too_many_experts_is_named(executor: Executor) -> Result<()> {
    let done = Barrier::new(3);
    let errors = executor.run(3, &options().sms(1), |group| {
        let error = failure(group, plan_with_a_crowded_token);
        done.wait();
        error
    })?;
    expect_eq!(errors[1], CROWDED);
    expect_that!(errors[0], contains_substring(CROWDED));
    expect_that!(errors[2], contains_substring(CROWDED));
    Ok(())
}

/// In a graph the host cannot stop the kernels that follow the fault.
fn a_fault_in_a_graph_gives_no_rows_and_sets_the_flag(executor: Executor) -> Result<()> {
    let outcome = executor.run(1, &options().sms(1), |group| {
        let (device, mut slab) = (group.device().clone(), Slab::new(true));
        let mut summary = place_summary(&mut slab, group, 3)?;
        slab.expect(&summary[0], 0, &[0_i64; 3]);
        slab.expect(&summary[1], 0, &[0_i32; 3]);
        slab.expect(&summary[2], 0, &[0_i32]);
        slab.expect(&summary[3], 0, &[1_i32]);
        slab.upload()?;
        let mut map = device.upload(&[1_u8, 0, 1], 1, 3)?;
        let mut ids = device.empty(1, 2, DType::I32)?;
        let (graph, ()) = ferry_test_support::capture(group, |group| {
            dense::gather_routing(group, Choices::Map(&map), &mut ids, None)?;
            let layout = group.layout(&ids, 3)?;
            let plan = group.plan(&layout, &PlanOptions::default().per_expert(1).max_rows(3))?;
            summarize(group, &plan, &mut summary)
        })?;
        graph.replay()?;
        group.synchronize()?;
        ensure!(summary[0].read::<i64>()? == [1, 0, 1], "wrong counts before the fault");
        map.write(&[1_u8; 3])?;
        let error = failure(group, |_| graph.replay())?;
        slab.verify().map(|()| error)
    })?;
    expect_that!(
        outcome[0],
        contains_substring("token 0 has 3 experts, but a token may have at most 2")
    );
    Ok(())
}

on_every_topology! {
    a_map => |on| BASE.check(on),
    a_map_with_32_of_600_experts => |on| Scenario { experts: 600, topk: 32, pattern: Pattern::Uniform, tokens: &[9, 3, 5], ..BASE }.check(on),
    ids_with_a_weight_for_each_slot => |on| Scenario { form: Form::Weighted, ..BASE }.check(on),
    some_ranks_drop_rows,
    a_token_with_too_many_experts_is_named,
}

on_both_executors! {
    ids_of_16_bits => |on| Scenario { form: Form::Ids(DType::I16), topk: 32, ..BASE }.check(on),
    ids_out_of_range_keep_their_slots => |on| Scenario { form: Form::Ids(DType::I32), pattern: Pattern::OutOfRange, ..BASE }.check(on),
    ranks_without_experts => |on| Scenario { experts: 2, topk: 2, ..BASE }.check(on),
    an_id_beyond_32_bits_stays_out_of_range,
    a_fault_in_a_graph_gives_no_rows_and_sets_the_flag,
}
