//! Checks a low-latency dispatch, and turns it into a kernel.

use ferry_core::{
    DType, Error, EvenSplit, Result, abi, check_experts, check_hidden, check_limit,
    check_scale_columns, check_topk, staged_bytes,
};
use ferry_executor::{LaunchContext, Tensor};

use crate::call::{Call, Common, Launch, transport_of};
use crate::plan::LowLatencyPlan;
use crate::shape::{Shape, check_max_tokens};
use crate::slots::Slots;

/// How dispatch casts rows to FP8 (E4M3), with one scale for each block of 128 channels. The last
/// block may be shorter.
///
/// All arithmetic is in `f32`. A block's `amax` is its largest finite magnitude, and at least 1e-4.
/// A finite `x` becomes `e4m3(x * m)`, rounded to nearest even and saturating. NaN and Inf become
/// NaN, `0x7f`. The value is recovered as the FP8 value times the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Cast {
    /// `m = 448 / amax`, and the scale is the `f32` product `amax * (1 / 448)`.
    Fp8 = abi::CAST_FP8,
    /// The scale of [`Cast::Fp8`] is rounded up to `2^p`, and `m = 2^-p`.
    Fp8PowerOfTwo = abi::CAST_FP8_POWER_OF_TWO,
    /// As [`Cast::Fp8PowerOfTwo`], but each scale is stored as the byte `p + 127`. Four are packed
    /// into an `i32`, from its low end, and spare bytes are 0.
    Fp8Ue8m0 = abi::CAST_FP8_UE8M0,
}

/// Where the output's scales come from.
#[derive(Debug)]
enum Scaling<'i> {
    Cast(Cast),
    Given(&'i Tensor),
}

/// The arguments of a low-latency dispatch. The send half reads the inputs, and the receive half
/// writes the outputs.
///
/// The output gives each local expert `capacity = ranks * max_tokens` rows. The expert's tokens
/// fill the first of them, ordered by source rank and then by source token. The rest are left
/// untouched.
#[derive(Debug)]
#[must_use]
pub struct LowLatencyDispatch<'i, 'o> {
    input: &'i Tensor,
    topk_idx: &'i Tensor,
    experts: usize,
    max_tokens: Option<usize>,
    output: &'o Tensor,
    scales: Option<(Scaling<'i>, &'o Tensor)>,
    expert_load: Option<&'o Tensor>,
    wait_ns: Option<&'o Tensor>,
    tables: Option<[Tensor; 3]>,
}

impl<'i, 'o> LowLatencyDispatch<'i, 'o> {
    /// Sends the `[tokens, hidden]` rows of `input`, of any type, to the experts in `topk_idx`.
    /// `output` is `[local experts * capacity, hidden]`.
    pub fn new(
        input: &'i Tensor,
        topk_idx: &'i Tensor,
        experts: usize,
        output: &'o mut Tensor,
    ) -> Self {
        Self {
            input,
            topk_idx,
            experts,
            max_tokens: None,
            output,
            scales: None,
            expert_load: None,
            wait_ns: None,
            tables: None,
        }
    }

    /// The most tokens that any rank has in this call. All ranks must give the same number. By
    /// default it is that of the group's [`LowLatencyOptions`](crate::LowLatencyOptions).
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..self }
    }

    /// Casts BF16, FP16 or FP32 rows to an output of [`DType::F8E4M3`].
    ///
    /// `scales` is `[local experts * n, capacity]`, so that each expert's scales are column-major.
    /// It is of `f32` with `n = ceil(hidden / 128)`, or for [`Cast::Fp8Ue8m0`] of `i32` with
    /// `n = ceil(hidden / 512)`.
    pub fn cast(self, cast: Cast, scales: &'o mut Tensor) -> Self {
        Self { scales: Some((Scaling::Cast(cast), scales)), ..self }
    }

    /// Instead of a cast, moves the scales of rows that are quantised already: from `[tokens, n]`
    /// of `f32` or `i32`, with any strides, to `[local experts * n, capacity]`.
    pub fn scales(self, input: &'i Tensor, output: &'o mut Tensor) -> Self {
        Self { scales: Some((Scaling::Given(input), output)), ..self }
    }

    /// Adds the number of tokens that each local expert receives to `load`, `[local experts, 1]` of
    /// `i32`.
    pub fn expert_load(self, load: &'o mut Tensor) -> Self {
        Self { expert_load: Some(load), ..self }
    }

    /// Adds the nanoseconds that the receive half waits for each peer to `wait_ns`, `[ranks, 1]` of
    /// `i64`.
    pub fn wait_ns(self, wait_ns: &'o mut Tensor) -> Self {
        Self { wait_ns: Some(wait_ns), ..self }
    }
}

/// Makes a dispatch write its plan's `rows_per_expert`, `source_token` and `source_range` to these
/// tensors, which `deep_ep` returns to its caller. No kernel reads them, so the caller may edit
/// them.
///
/// It is a function rather than a method so that it stays out of the public API.
pub fn with_plan_tables<'i, 'o>(
    request: LowLatencyDispatch<'i, 'o>,
    tables: [Tensor; 3],
) -> LowLatencyDispatch<'i, 'o> {
    LowLatencyDispatch { tables: Some(tables), ..request }
}

/// Checks a dispatch, and allocates its plan. Nothing is queued yet.
pub fn dispatch<'o>(
    context: &LaunchContext,
    slots: &Slots,
    request: LowLatencyDispatch<'_, 'o>,
) -> Result<Call<'o, LowLatencyPlan>> {
    let LowLatencyDispatch { input, topk_idx, output, .. } = request;
    let (tokens, columns, topk) = (input.rows(), input.columns(), topk_idx.columns());
    let shape = Shape {
        ranks: context.ranks() as u32,
        max_tokens: request.max_tokens.map_or(Ok(slots.max_tokens), check_max_tokens)?,
        experts: check_experts(request.experts)?,
        topk: check_topk(topk)?,
    };
    check_limit("the number of tokens in a low-latency call", tokens, 0, shape.max_tokens)?;
    let experts = EvenSplit::new(request.experts, context.ranks()).range(context.rank()).len();
    let capacity = context.ranks() * shape.max_tokens as usize;

    let mut args = abi::LowLatencyDispatchArgs {
        input: context.operand("the input", input).address()?,
        topk_idx: (context.operand("topk_idx", topk_idx).dtype(&[DType::I32, DType::I64])?)
            .shape(tokens, topk, "[tokens, topk]")?
            .address()?,
        hidden: check_hidden(columns)?,
        input_type: input.dtype() as u32,
        id_bytes: topk_idx.dtype().size() as u32,
        ..abi::zeroed()
    };
    let mut output_type = input.dtype();
    if let Some((scaling, scales)) = &request.scales {
        let scale_type = describe_scaling(context, input, scaling, &mut args)?;
        args.output_scales =
            (context.operand("the output's scales", scales).dtype(&[scale_type])?)
                .shape(
                    experts * args.scale_columns as usize,
                    capacity,
                    "[local experts * scales, ranks * max_tokens]",
                )?
                .address()?;
        if args.cast != abi::CAST_NONE {
            output_type = DType::F8E4M3;
        }
    }
    args.row_bytes = args.hidden * output_type.size() as u32;
    args.staged_bytes = staged_bytes(args.row_bytes, args.scale_columns);
    let transport = transport_of(context);
    let table_bytes = transport.fit_dispatch(slots, shape, tokens as u32, &mut args)?;
    args.output = (context.operand("the output", output).dtype(&[output_type])?)
        .shape(experts * capacity, columns, "[local experts * ranks * max_tokens, hidden]")?
        .address()?;
    if let Some(load) = request.expert_load {
        let operand = context.operand("expert_load", load).dtype(&[DType::I32])?;
        args.expert_load = operand.shape(experts, 1, "[local experts, 1]")?.address()?;
    }

    let vector_bytes = args.hidden * input.dtype().size() as u32;
    let common = Common {
        operation: abi::OP_LOW_LATENCY_DISPATCH,
        shape,
        tokens: tokens as u32,
        signature: &[
            (abi::FIELD_TYPE, args.input_type),
            (abi::FIELD_HIDDEN, args.hidden),
            // A cast decides the number of scales, so ranks that differ in it should be told of the
            // cast rather than of the scales.
            (abi::FIELD_SCALES, if args.cast == abi::CAST_NONE { args.scale_columns } else { 0 }),
            (abi::FIELD_VARIANT, args.cast),
        ],
        row_bytes: args.row_bytes,
        scale_columns: args.scale_columns,
        moved_rows: capacity as u32,
        vector_bytes,
        routers: args.routers,
        table_bytes,
        wait_ns: request.wait_ns,
    };
    let (call, grid) = common.prepare(context, transport, slots)?;
    let empty = |rows, columns, dtype| context.device().empty(rows, columns, dtype);
    let mut given = request.tables.into_iter().flatten();
    let mut table = |columns, dtype| match given.next() {
        Some(table) => {
            let operand = context.operand("a table", &table).dtype(&[dtype])?;
            operand.shape(experts, columns, "the plan's")?.address().map(|_| table)
        }
        None => empty(experts, columns, dtype),
    };
    let plan = LowLatencyPlan {
        rows_per_expert: table(1, DType::I32)?,
        source_token: table(capacity, DType::I32)?,
        source_range: table(context.ranks(), DType::I64)?,
        slot_source: empty(tokens, topk, DType::I32)?,
        header: empty(size_of::<abi::PlanHeader>(), 1, DType::U8)?,
        returns: empty(capacity * topk.min(experts), 2, DType::I32)?,
        internode_tables: transport
            .plan_words(shape)
            .map(|words| empty(words, 1, DType::I32))
            .transpose()?,
        shape,
        provenance: context.provenance(),
    };
    let [rows_per_expert, source_token, source_range] = plan.outputs(context);
    let args = abi::LowLatencyDispatchArgs {
        call,
        plan: plan.view(context),
        rows_per_expert,
        source_token,
        source_range,
        experts_each: shape.experts / shape.ranks,
        ranks: abi::Divisor::new(shape.ranks),
        ..args
    };
    let optional = [request.scales.map(|(_, scales)| scales), request.expert_load, request.wait_ns];
    let kernel = transport.dispatch_kernel(context, &plan, args);
    Ok(Call {
        launch: Launch::new(context, kernel, grid)?,
        tensors: optional.into_iter().flatten().chain([output]).collect(),
        result: plan,
        keep_result: |plan, context| {
            plan.tables().for_each(|table| _ = context.table(table));
            plan.outputs(context);
        },
    })
}

/// Describes the cast or the input's scales in `args`, and returns the type of the output's scales.
fn describe_scaling(
    context: &LaunchContext,
    input: &Tensor,
    scaling: &Scaling,
    args: &mut abi::LowLatencyDispatchArgs,
) -> Result<DType> {
    match *scaling {
        Scaling::Given(scales) => {
            args.scale_columns = check_scale_columns(scales.columns())?;
            args.input_scales = (context.operand("the input's scales", scales))
                .shape(input.rows(), scales.columns(), "[tokens, scales]")?
                .scales()?;
            Ok(scales.dtype())
        }
        Scaling::Cast(_) if ![DType::BF16, DType::F16, DType::F32].contains(&input.dtype()) => {
            let problem =
                format!("its dtype is {}, but a cast takes bf16, f16 or f32", input.dtype());
            Err(Error::invalid("the input", problem))
        }
        Scaling::Cast(cast) => {
            let (per_word, dtype) =
                if cast == Cast::Fp8Ue8m0 { (4, DType::I32) } else { (1, DType::F32) };
            args.cast = cast as u32;
            args.scale_columns = args.hidden.div_ceil(per_word * abi::SCALE_BLOCK);
            Ok(dtype)
        }
    }
}
