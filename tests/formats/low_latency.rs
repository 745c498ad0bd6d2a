//! The formats in low-latency mode, and its counters.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferry::{DType, Group, ReturnPath, RowFormat, ScaleLayout};
use ferry_scenarios::step::{self, CombineIds, Form, READY, Scenario, Step, WAYS};
use ferry_test_support::{Executor, Pattern, Slab, failed_in, failure, on_every_topology};

use super::FORMATS;

const BASE: Scenario = Scenario { form: Form::Cast(RowFormat::Nvfp4), ..step::BASE };
/// With more rows for an expert than a tile has.
const MANY: Scenario = Scenario {
    ranks: 3,
    tokens: &[60],
    max_tokens: 60,
    hidden: 96,
    experts: 4,
    topk: 3,
    pattern: Pattern::Uniform,
    ..BASE
};

/// Runs each scenario whole and split.
fn each(on: Executor, scenarios: impl IntoIterator<Item = Scenario>) -> Result<()> {
    scenarios.into_iter().try_for_each(|scenario| {
        let play = |group: &mut Group| {
            (0..2).try_for_each(|way| scenario.check_way(group, WAYS[way], way))
        };
        let outcome = on.run(scenario.ranks, &scenario.options(), play);
        outcome.map(drop).map_err(failed_in(scenario))
    })
}

fn on_each_path(on: Executor, scenario: Scenario) -> Result<()> {
    let paths = [ReturnPath::Direct, ReturnPath::Rail, ReturnPath::NodeSums];
    let paths = paths.into_iter().take(if on.nodes.is_some() { 3 } else { 1 });
    each(on, paths.map(|path| Scenario { return_path: Some(path), ..scenario }))
}

fn microscaled_formats_of_every_type(on: Executor) -> Result<()> {
    let of_type = |input| {
        FORMATS[3..].iter().map(move |&to| Scenario {
            form: Form::Cast(to),
            input,
            hidden: 555,
            tokens: &[7, 2],
            ..BASE
        })
    };
    each(on, [DType::BF16, DType::F16, DType::F32].into_iter().flat_map(of_type))
}

fn each_rank_chooses_the_layout_of_its_own_scales(on: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let scale_layout = if group.rank() == 1 { ScaleLayout::Rows } else { ScaleLayout::Columns };
        let own = Scenario { scale_layout, counts_arrivals: group.rank() == 2, ..MANY };
        own.check_way(group, WAYS[0], 0)
    };
    on.run(MANY.ranks, &MANY.options(), play).map(drop)
}

fn a_counter_that_stays_low_is_named(on: Executor) -> Result<()> {
    let scenario = Scenario { ranks: 3, ready_rows: Some(48), pattern: Pattern::Uniform, ..BASE };
    // The other ranks may time out on rank 1 just before it gives up itself.
    let options =
        |rank| scenario.options().timeout(Duration::from_secs(if rank == 1 { 1 } else { 60 }));
    let outcome = on.run_threads(3, |device, rendezvous| {
        let options = on.with_link(options(rendezvous.rank()));
        let group = &mut Group::join(&device, rendezvous, &options)?;
        let mut slab = Slab::new(false);
        let mut step = Step::new(scenario, WAYS[0], group, &mut slab)?;
        step.describe(&mut slab, 0);
        if group.rank() == 1 {
            slab.start_with(&step.combine.counters, 2, &[READY - 2]);
        }
        slab.upload()?;
        // Across nodes, a rank that has no row behind that counter fails only in its next call.
        let message = failure(group, |group| step.queue(group).and_then(|()| group.barrier()))?;
        let cause = match group.rank() {
            1 => "on rank 1, counter 2 was still 3 and not 5 when low-latency combine (call 2) timed out",
            _ => "rank 1",
        };
        ensure!(message.contains(cause), "{message}");
        Ok(())
    });
    outcome.map(drop)
}

on_every_topology! {
    microscaled_formats_of_every_type,
    a_counter_that_stays_low_is_named,
    each_rank_chooses_the_layout_of_its_own_scales,
    scales_by_rows_and_in_tiles => |on| each(on, [
        Scenario { scale_layout: ScaleLayout::Rows, ..MANY },
        Scenario { scale_layout: ScaleLayout::Tiles, ..MANY },
        Scenario { scale_layout: ScaleLayout::Tiles, form: Form::Scaled(2), input: DType::U8, ..BASE },
    ]),
    a_payload_reaches_every_row => |on| each(on, [
        Scenario { payload_words: 16, form: Form::AsIs, hidden: 40, misaligned: true, ..BASE },
        Scenario { payload_words: 1, scale_layout: ScaleLayout::Tiles, ..MANY },
    ]),
    arrivals_are_counted => |on| each(on, [
        Scenario { counts_arrivals: true, experts: 37, ..BASE },
        Scenario { counts_arrivals: true, experts: 2, payload_words: 2, ..MANY },
    ]),
    rows_return_as_fp8 => |on| {
        let ids = CombineIds::Redrawn { topk: 9, fewer_tokens: 1 };
        on_each_path(on, Scenario { returns_fp8: true, hidden: 800, combine_ids: ids, ..BASE })?;
        on_each_path(on, Scenario { returns_fp8: true, hidden: 3872, combined: DType::F16, tokens: &[2, 1], ..BASE })
    },
    rows_are_sent_when_they_are_ready => |on| {
        on_each_path(on, Scenario { ready_rows: Some(3), experts: 45, ..BASE })?;
        each(on, [Scenario { ready_rows: Some(64), returns_fp8: true, hidden: 256, experts: 9, pattern: Pattern::OneRank, ..MANY }])
    },
    ready_rows_of_a_hot_rank_go_in_batches => |on| {
        each(on, [Scenario { ranks: 9, tokens: &[16], ready_rows: Some(5), experts: 36, hidden: 64, pattern: Pattern::OneRank, ..BASE }])
    },
    the_headline_shape => |on| {
        let (tokens, max_tokens): (&[usize], _) = if on.is_gpu() { (&[128], 128) } else { (&[4], 4) };
        let large = Scenario { ranks: 4, tokens, max_tokens, hidden: 7168, experts: 32, topk: 8, pattern: Pattern::Uniform, sms: 16, ..BASE };
        each(on, [Scenario { scale_layout: ScaleLayout::Tiles, returns_fp8: true, ready_rows: Some(64), counts_arrivals: true, ..large }, Scenario { returns_fp8: true, ..large }])
    },
}
