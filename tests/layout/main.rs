//! Layout against the reference, on both executors.

pub mod dense;

use anyhow::{Context, Result, ensure};
use ferry::{DType, Error, Group};
use ferry_reference::Routing;
use ferry_test_support::{
    Executor, Pattern, Slab, check_property, failed_in, id_bytes, on_both_executors, options,
};
use proptest::sample::select;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    ranks: usize,
    tokens: usize,
    experts: usize,
    topk: usize,
    pattern: Pattern,
    id_type: DType,
}

const BASE: Scenario = Scenario {
    ranks: 8,
    tokens: 300,
    experts: 256,
    topk: 8,
    pattern: Pattern::Messy,
    id_type: DType::I64,
};

impl Scenario {
    fn check(self, executor: Executor) -> Result<()> {
        executor
            .run(self.ranks, &options(), |group| {
                // The second call would be wrong if the first had left its scratch memory dirty.
                (0..2).try_for_each(|turn| {
                    let tokens = vec![self.tokens; self.ranks];
                    check_rank(
                        group,
                        &self.pattern.routing(turn, &tokens, self.experts, self.topk),
                        self.id_type,
                    )
                })
            })
            .map(drop)
            .map_err(failed_in(self))
    }
}

fn check_rank(group: &mut Group, routing: &Routing, id_type: DType) -> Result<()> {
    let (rank, mut slab) = (group.rank(), Slab::new(true));
    let ids =
        slab.place(group, "topk_idx", [routing.token_count(rank), routing.topk()], id_type)?;
    slab.give(&ids, 0, &id_bytes(routing.ids(rank), id_type));
    slab.upload()?;
    let layout = group.layout(&ids, routing.experts())?;

    let first = routing.out_of_range(rank).into_iter().next();
    let report = first.map(|(token, slot, value)| Error::ExpertOutOfRange {
        rank,
        token,
        slot,
        value,
        experts: routing.experts(),
    });
    let outcome = group.synchronize().err();
    ensure!(outcome == report, "{outcome:?} instead of {report:?}");
    let actual = ferry_reference::Layout {
        tokens_per_rank: layout.tokens_per_rank().read()?,
        tokens_per_node: layout.tokens_per_node().read()?,
        tokens_per_expert: layout.tokens_per_expert().read()?,
        token_in_rank: layout.token_in_rank().read()?,
    };
    let expected = routing.layout(rank, &vec![0; group.ranks()]);
    ensure!(
        actual == expected,
        "{:.600} instead of {:.600}",
        format!("{actual:?}"),
        format!("{expected:?}")
    );
    slab.verify()
}

fn token_counts_around_every_boundary(executor: Executor) -> Result<()> {
    [0, 1, 31, 32, 33, 127, 128, 129, 4095, 4096, 4224, 8192, 20_011]
        .into_iter()
        .try_for_each(|tokens| Scenario { ranks: 3, tokens, ..BASE }.check(executor))
}

fn an_id_beyond_32_bits_is_not_taken_for_its_low_half(executor: Executor) -> Result<()> {
    let routing = Routing::new(4, 2, vec![vec![0, 1, 2, (1 << 32) + 3]]);
    executor.run(1, &options(), |group| check_rank(group, &routing, DType::I64)).map(drop)
}

fn limits_are_stated(executor: Executor) -> Result<()> {
    let refusals = executor.run(1, &options(), |group| {
        let mut refusal = |tokens, topk, dtype, experts| -> Result<String> {
            let ids = group.device().empty(tokens, topk, dtype)?;
            Ok(group.layout(&ids, experts).err().context("it was accepted")?.to_string())
        };
        Ok([
            refusal(1, 33, DType::I32, 64)?,
            refusal(1, 0, DType::I32, 64)?,
            refusal(1, 8, DType::I32, 4097)?,
            refusal(1, 8, DType::I32, 0)?,
            refusal((1 << 23) + 1, 1, DType::I32, 64)?,
            refusal(1, 8, DType::F32, 64)?,
        ])
    })?;
    googletest::expect_eq!(
        refusals[0],
        [
            "top-k is 33, but must be from 1 to 32",
            "top-k is 0, but must be from 1 to 32",
            "the number of experts is 4097, but must be from 1 to 4096",
            "the number of experts is 0, but must be from 1 to 4096",
            "the number of tokens is 8388609, but must be from 0 to 8388608",
            "topk_idx: its dtype is f32, but must be i32 or i64",
        ]
    );
    Ok(())
}

fn any_shape(executor: Executor) -> Result<()> {
    let patterns = select([&Pattern::VALID[..], &[Pattern::OutOfRange]].concat());
    let shapes = (
        1..=9_usize,
        0..700_usize,
        1..=600_usize,
        1..=32_usize,
        patterns,
        select(vec![DType::I32, DType::I64]),
    );
    check_property(24, shapes, |(ranks, tokens, experts, topk, pattern, id_type)| {
        Scenario { ranks, tokens, experts, topk, pattern, id_type }.check(executor)
    })
}

on_both_executors! {
    the_headline_shape => |on| Scenario { tokens: 4096, pattern: Pattern::Uniform, ..BASE }.check(on),
    int32_ids => |on| Scenario { id_type: DType::I32, ..BASE }.check(on),
    padding_goes_nowhere => |on| Scenario { pattern: Pattern::Padded, ..BASE }.check(on),
    a_repeated_expert_counts_once => |on| Scenario { pattern: Pattern::OneExpert, ..BASE }.check(on),
    the_first_id_out_of_range_is_reported => |on| Scenario { pattern: Pattern::OutOfRange, ..BASE }.check(on),
    the_most_experts_and_slots => |on| Scenario { ranks: 16, experts: 4096, topk: 32, ..BASE }.check(on),
    fewer_experts_than_ranks => |on| Scenario { experts: 3, topk: 2, ..BASE }.check(on),
    token_counts_around_every_boundary,
    an_id_beyond_32_bits_is_not_taken_for_its_low_half,
    limits_are_stated,
    any_shape,
}
