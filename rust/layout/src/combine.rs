//! Checks a combine against its plan, and queues it.

use ferry_core::{DType, Error, Result, abi, check_hidden, check_limit};
use ferry_executor::rows::check_packable;
use ferry_executor::{LaunchContext, Tensor};

use crate::plan::{self, Plan};
use crate::transport::Transport;
use crate::weights;

/// The optional parts of a combine.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CombineOptions<'a> {
    weights: Option<&'a Tensor>,
    biases: Vec<&'a Tensor>,
    is_fp8: bool,
    /// An `abi::SumOrder`.
    pub(crate) order: u32,
    /// Stands in for the plan's `slot_row`.
    pub(crate) slot_rows: Option<&'a Tensor>,
}

impl<'a> CombineOptions<'a> {
    /// Multiplies each row by its weight. `weights` is `[rows, 1]` of `f32`, the shape that
    /// [`Plan::weights`] has with a row per expert. If one rank gives weights, all must.
    pub fn weights(self, weights: &'a Tensor) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Adds a tensor of the output's shape and type to the sums. A combine may have two biases.
    pub fn bias(mut self, bias: &'a Tensor) -> Self {
        self.biases.push(bias);
        self
    }

    /// Rounds only the result. Rows then return to their tokens singly, and are summed there in `f32`:
    /// first the biases, then `weight * row` as fused multiply-adds in top-k slot order. With a row per
    /// expert, a row takes the first slot that names its expert, and the result does not depend on
    /// where the experts are. With a row per token, a row takes the last slot that it serves.
    ///
    /// More rows cross the links this way. Either all ranks ask for it or none.
    pub fn round_once(self) -> Self {
        Self { order: abi::SUM_ONCE, ..self }
    }

    /// Returns rows as MXFP8, which is 53% of the bytes. Every term that a token's source rank adds is
    /// cast on its way, whichever rank it comes from, and only the biases are not. Across nodes those
    /// terms are the nodes' sums.
    ///
    /// The rows must be BF16 or FP16, with a hidden size from 256 that is a multiple of 32, at addresses
    /// that are multiples of 16. Either all ranks ask for it or none.
    pub fn fp8(self) -> Self {
        Self { is_fp8: true, ..self }
    }
}

/// The options with which a group with invariant results makes a combine, or why it cannot.
pub fn invariant<'a>(
    plan: &Plan,
    options: CombineOptions<'a>,
) -> std::result::Result<CombineOptions<'a>, &'static str> {
    match (plan.is_per_expert(), options.is_fp8) {
        (true, false) => Ok(options.round_once()),
        (false, _) => Err("its combines need a plan with a row per expert"),
        (_, true) => Err("its combines cannot return FP8"),
    }
}

/// Checks a combine, and queues it.
pub fn combine(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    input: &Tensor,
    output: &mut Tensor,
    options: CombineOptions,
) -> Result<()> {
    let mut view = plan.view(context)?;
    if let Some(table) = options.slot_rows {
        if !plan.is_per_expert() {
            return Err(Error::invalid(
                "the slots' rows",
                "they need a plan with a row per expert",
            ));
        }
        let operand = context.operand("the slots' rows", table).dtype(&[DType::I32])?;
        let (held, topk) = (view.capacity as usize, view.topk as usize);
        view.slot_row = operand.shape(held, topk, "[held tokens, topk]")?.address()?;
        view.output_rows = check_limit("the number of rows", input.rows(), 0, i32::MAX as u32)?;
    }
    let (rows, is_once) = (view.output_rows as usize, options.order == abi::SUM_ONCE);
    let (columns, dtype) = (input.columns(), input.dtype());
    let hidden = check_hidden(columns)?;
    let by_token = |name, tensor| {
        let operand = context.operand(name, tensor).dtype(&[dtype])?;
        operand.shape(view.tokens as usize, columns, "[tokens, hidden]")?.address()
    };
    let has_partial_sums = plan.is_per_expert() || (options.weights.is_some() && !is_once);
    let mut args = abi::CombineArgs {
        peers: *context.window.peers(),
        signature: plan.signature(
            abi::OP_COMBINE,
            &[
                (abi::FIELD_TYPE, dtype as u32),
                (abi::FIELD_HIDDEN, hidden),
                (abi::FIELD_SCALES, options.is_fp8.into()),
                (abi::FIELD_WEIGHTED, options.weights.is_some().into()),
                (abi::FIELD_VARIANT, options.order),
            ],
        ),
        plan: view,
        input: (context.operand("the input", input).dtype(&[
            DType::BF16,
            DType::F16,
            DType::F32,
        ])?)
        .shape(rows, columns, "[the plan's rows, hidden]")?
        .address()?,
        output: by_token("the output", output)?,
        // The expert's rank makes a partial sum itself, so that it travels as one row. Peers can
        // read a lent input in place only if there is no such sum to make.
        input_offset: context.window.offset_of(input).filter(|_| !has_partial_sums).unwrap_or(0),
        row_bytes: hidden * dtype.size() as u32,
        element_type: dtype as u32,
        sum_order: options.order,
        packs: options.is_fp8.into(),
        ..abi::zeroed()
    };
    if let Some(weights) = options.weights {
        let operand = context.operand("the weights", weights).dtype(&[DType::F32])?;
        args.weights = operand.shape(rows, 1, "[the plan's rows, 1]")?.address()?;
    }
    if options.order != abi::SUM_BY_RANK {
        args.sent_ids = context.table(plan.sent_ids()?);
        args.held_ids = context.table(plan.topk_idx());
        args.id_bytes = plan.topk_idx().dtype().size() as u32;
    }
    check_limit("the number of biases", options.biases.len(), 0, args.bias.len() as u32)?;
    for (address, bias) in args.bias.iter_mut().zip(options.biases) {
        *address = by_token("a bias", bias)?;
    }
    if options.is_fp8 {
        check_packable(input, &[args.input, args.output, args.bias[0], args.bias[1]])?;
    }
    // Rows that return singly are weighted by their source ranks, so their weights return first.
    let mut slot_weights = None;
    if is_once && args.weights != 0 {
        if options.slot_rows.is_some() {
            return Err(Error::invalid(
                "the slots' rows",
                "one rounding takes no weights with them",
            ));
        }
        let by_row = abi::CombineWeightsArgs {
            input: std::mem::take(&mut args.weights),
            held_ids: if plan.is_per_expert() { 0 } else { args.held_ids },
            id_bytes: args.id_bytes,
            ..abi::zeroed()
        };
        slot_weights = Some(weights::bring_back(context, transport, plan, by_row)?);
    }
    args.slot_weights = plan::optional(context, slot_weights.as_ref());
    transport.combine(context, args)
}
