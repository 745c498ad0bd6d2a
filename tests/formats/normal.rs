//! The formats in normal mode.

use anyhow::{Result, ensure};
use ferry::{CombineOptions, DType, DispatchOptions, Group, Padding, PlanOptions, RowFormat};
use ferry_scenarios::layer::{self, Order, Room, Scenario};
use ferry_test_support::{
    Executor, Memory, Pattern, failure, on_both_executors, on_every_topology, options,
};

use super::FORMATS;

const BASE: Scenario =
    Scenario { ranks: 3, tokens: &[37, 0, 9], memories: &[Memory::Mixed], ..layer::BASE };
const PER_EXPERT: Scenario = Scenario { per_expert: Some(4), weighted: true, ..BASE };
const NVFP4: Scenario = Scenario { cast: Some(RowFormat::Nvfp4), ..BASE };
const FP8_BACK: Scenario = Scenario { returns_fp8: true, hidden: 800, ..BASE };
const HEADLINE: Scenario = Scenario {
    ranks: 8,
    tokens: &[150],
    hidden: 7168,
    experts: 256,
    topk: 8,
    pattern: Pattern::Uniform,
    sms: 16,
    ..BASE
};

fn each(on: Executor, scenarios: impl IntoIterator<Item = Scenario>) -> Result<()> {
    scenarios.into_iter().try_for_each(|scenario| scenario.check(on))
}

fn every_format_of_every_type(on: Executor) -> Result<()> {
    let types = [DType::BF16, DType::F16, DType::F32].into_iter().cycle();
    let formats = FORMATS.into_iter().chain([RowFormat::Mxfp4, RowFormat::Mxfp8, RowFormat::Nvfp4]);
    let scenario =
        |(format, dispatched)| Scenario { cast: Some(format), dispatched, hidden: 1100, ..BASE };
    each(on, formats.zip(types).map(scenario))
}

/// A plan of `tokens` tokens, each of which goes to the other of two ranks.
fn swap(group: &mut Group, tokens: usize) -> Result<ferry::Plan> {
    let ids = group.device().upload(&vec![1 - group.rank() as i32; tokens], tokens, 1)?;
    let layout = group.layout(&ids, 2)?;
    Ok(group.plan(&layout, &PlanOptions::default())?)
}

fn the_bytes_of_a_token_on_the_link(on: Executor) -> Result<()> {
    const TOKENS: usize = 5;
    const HIDDEN: usize = 7168;
    let play = |group: &mut Group| {
        let (device, peer, plan) = (group.device().clone(), 1 - group.rank(), swap(group, TOKENS)?);
        let mut rows = device.empty(TOKENS, HIDDEN, DType::BF16)?;
        rows.fill(1)?;
        let mut before = 0;
        let mut moved = |group: &mut Group| -> Result<u64> {
            let traffic = group.traffic()?;
            let total = traffic.written[peer] + traffic.read[peer];
            Ok((total - std::mem::replace(&mut before, total)) / TOKENS as u64)
        };
        let mut sizes = Vec::new();
        for format in FORMATS {
            let mut output = device.empty(TOKENS, format.columns(HIDDEN), format.dtype())?;
            let mut scales =
                device.empty(TOKENS, format.scale_columns(HIDDEN), format.scale_dtype())?;
            group.dispatch(
                &plan,
                &rows,
                &mut output,
                DispatchOptions::default().cast(format, &mut scales),
            )?;
            sizes.push(moved(group)?);
        }
        for options in [CombineOptions::default(), CombineOptions::default().fp8()] {
            group.combine(
                &plan,
                &rows,
                &mut device.empty(TOKENS, HIDDEN, DType::BF16)?,
                options,
            )?;
            sizes.push(moved(group)?);
        }
        ensure!(sizes == [7392, 7392, 7224, 7392, 4032, 3808, 14336, 7616], "{sizes:?}");
        Ok(())
    };
    [on, on.spread(2, 1)].into_iter().try_for_each(|on| on.run(2, &options(), play).map(drop))
}

fn bad_options_are_refused_with_their_cause(on: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let (device, plan) = (group.device().clone(), swap(group, 2)?);
        let tensor = |columns, dtype| device.empty(2, columns, dtype);
        let (x, scale) = (tensor(272, DType::BF16)?, device.empty(1, 1, DType::F32)?);
        let (long, mut arrived) = (tensor(17, DType::I32)?, tensor(17, DType::I32)?);
        let (mut scales, mut output) = (tensor(1, DType::I32)?, tensor(272, DType::BF16)?);
        let plain = DispatchOptions::default;
        for (options, cause) in [
            (plain().global_scale(&scale), "the global scale: only a cast to nvfp4 takes one"),
            (plain().tiled_scales(), "tiled_scales: the rows have no scales"),
            (plain().payload(&long, &mut arrived), "payload is 68, but must be from 4 to 64"),
            (plain().cast(RowFormat::Mxfp4, &mut scales), "its dtype is bf16, but must be u8"),
        ] {
            let message = failure(group, |group| group.dispatch(&plan, &x, &mut output, options))?;
            ensure!(message.ends_with(cause), "{message}");
        }
        for (columns, dtype, cause) in [
            (
                272,
                DType::BF16,
                "the hidden size is 272, but must be at least 256 and a multiple of 32",
            ),
            (256, DType::F32, "the rows are f32, but must be bf16 or f16"),
        ] {
            let (x, mut output) = (tensor(columns, dtype)?, tensor(columns, dtype)?);
            let options = CombineOptions::default().fp8();
            let message = failure(group, |group| group.combine(&plan, &x, &mut output, options))?;
            ensure!(message.ends_with(cause), "{message}");
        }
        Ok(group.barrier()?)
    };
    on.run(2, &options(), play).map(drop)
}

fn ranks_that_differ_in_a_format_are_told_both(on: Executor) -> Result<()> {
    type Change = fn(&mut Scenario);
    let cases: [(Change, &str); 3] = [
        (|it| it.cast = Some(RowFormat::Mxfp4), "mxfp4"),
        (|it| it.payload_words = 2, "0 and a payload of 8 bytes"),
        (|it| it.returns_fp8 = true, "the format of the returning rows"),
    ];
    for (change, text) in cases {
        let play = |group: &mut Group| {
            let mut scenario = Scenario { ranks: 2, ..NVFP4 };
            if group.rank() == 1 {
                change(&mut scenario);
            }
            let message = format!("{:#}", scenario.check_rank(group).unwrap_err());
            ensure!(message.contains("ranks disagree") && message.contains(text), "{message}");
            Ok(())
        };
        on.run(2, &BASE.options(), play)?;
    }
    Ok(())
}

on_both_executors!(the_bytes_of_a_token_on_the_link, bad_options_are_refused_with_their_cause);

on_every_topology! {
    every_format_of_every_type,
    ranks_that_differ_in_a_format_are_told_both,
    partial_blocks_in_misaligned_rows => |on| each(on, [1, 17, 515].map(|hidden| Scenario { hidden, misaligned: true, ..NVFP4 })),
    long_rows_are_cast_in_chunks => |on| {
        let long = Scenario { tokens: &[5, 2], hidden: 16_900, ..BASE };
        each(on, [RowFormat::Fp8Ue8m0, RowFormat::Nvfp4].map(|format| Scenario { cast: Some(format), ..long }))
    },
    scales_in_columns_and_in_tiles => |on| {
        let many = Scenario { tokens: &[140, 9], hidden: 200, cast: Some(RowFormat::Mxfp4), ..PER_EXPERT };
        each(on, [
            Scenario { column_major_scales: true, ..NVFP4 },
            Scenario { tiled_scales: true, hidden: 64, ..NVFP4 },
            Scenario { tiled_scales: true, padding: Padding::ZeroAll, room: Room::MaxRows, ..many },
            Scenario { tiled_scales: true, scale_columns: 3, dispatched: DType::U8, cast: None, per_expert: None, ..many },
        ])
    },
    a_payload_reaches_every_row => |on| each(on, [
        Scenario { payload_words: 1, memories: &[Memory::Lent], ..BASE },
        Scenario { payload_words: 16, scale_columns: 5, padding: Padding::ZeroGaps, ..PER_EXPERT },
        Scenario { payload_words: 3, captured: true, column_major_scales: true, ..NVFP4 },
    ]),
    rows_return_as_fp8 => |on| each(on, [
        Scenario { memories: &[Memory::Lent], ..FP8_BACK },
        Scenario { biases: 2, combined: DType::F16, weighted: true, hidden: 256, ..FP8_BACK },
        Scenario { per_expert: Some(2), weighted: true, order: Order::BySlot, ..FP8_BACK },
    ]),
    single_rows_return_as_fp8 => |on| {
        let once = Scenario { order: Order::RoundOnce, weighted: true, biases: 1, ..FP8_BACK };
        each(on, [once, Scenario { per_expert: Some(1), room: Room::DropsBeyond(20), ..once }])
    },
    long_rows_return_as_fp8_through_little_staging => |on| {
        let long = Scenario { tokens: &[6, 3], hidden: 7968, per_expert: Some(1), staging_bytes: 64 << 10, ..FP8_BACK };
        each(on, [long, Scenario { order: Order::RoundOnce, topk: 12, ..long }])
    },
    the_32_rows_of_one_rank_return_as_fp8 => |on| {
        Scenario { tokens: &[3], per_expert: Some(1), experts: 99, topk: 32, pattern: Pattern::OneRank, ..FP8_BACK }.check(on)
    },
    the_headline_shape => |on| {
        let tokens: &[usize] = if on.is_gpu() { &[150] } else { &[6] };
        let narrow = Scenario { tokens, cast: Some(RowFormat::Nvfp4), returns_fp8: true, ..HEADLINE };
        each(on, [narrow, Scenario { per_expert: Some(128), tiled_scales: true, experts: 32, ..narrow }])
    },
}
