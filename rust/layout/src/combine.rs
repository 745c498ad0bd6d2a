//! Checks a combine against its plan.

use ferry_core::{DType, Result, abi, check_hidden, check_limit};
use ferry_executor::{LaunchContext, Tensor};

use crate::plan::Plan;

/// The optional parts of a combine.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CombineOptions<'a> {
    weights: Option<&'a Tensor>,
    biases: Vec<&'a Tensor>,
    /// Set by [`interop::in_slot_order`](crate::interop::in_slot_order).
    pub(crate) by_slot: bool,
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
}

/// Returns the arguments of a combine, for a transport to size and queue.
pub fn check_combine(
    context: &LaunchContext,
    plan: &Plan,
    input: &Tensor,
    output: &mut Tensor,
    options: CombineOptions,
) -> Result<abi::CombineArgs> {
    let view = plan.view(context)?;
    let (columns, dtype) = (input.columns(), input.dtype());
    let hidden = check_hidden(columns)?;
    let by_token = |name, tensor| {
        let operand = context.operand(name, tensor).dtype(&[dtype])?;
        operand.shape(view.tokens as usize, columns, "[tokens, hidden]")?.address()
    };
    let has_partial_sums = plan.is_per_expert() || options.weights.is_some();
    let mut args = abi::CombineArgs {
        peers: *context.window.peers(),
        signature: plan.signature(
            abi::OP_COMBINE,
            &[
                (abi::FIELD_TYPE, dtype as u32),
                (abi::FIELD_HIDDEN, hidden),
                (abi::FIELD_WEIGHTED, options.weights.is_some().into()),
                (abi::FIELD_VARIANT, options.by_slot.into()),
            ],
        ),
        plan: view,
        input: (context.operand("the input", input).dtype(&[
            DType::BF16,
            DType::F16,
            DType::F32,
        ])?)
        .shape(plan.rows(), columns, "[the plan's rows, hidden]")?
        .address()?,
        output: by_token("the output", output)?,
        // The expert's rank makes a partial sum itself, so that it travels as one row. Peers can
        // read a lent input in place only if there is no such sum to make.
        input_offset: context.window.offset_of(input).filter(|_| !has_partial_sums).unwrap_or(0),
        row_bytes: hidden * dtype.size() as u32,
        element_type: dtype as u32,
        ..abi::zeroed()
    };
    if let Some(weights) = options.weights {
        let operand = context.operand("the weights", weights).dtype(&[DType::F32])?;
        args.weights = operand.shape(plan.rows(), 1, "[the plan's rows, 1]")?.address()?;
    }
    if options.by_slot {
        args.sent_ids = context.table(plan.sent_ids()?);
        args.held_ids = context.table(plan.topk_idx());
        args.id_bytes = plan.topk_idx().dtype().size() as u32;
    }
    check_limit("the number of biases", options.biases.len(), 0, args.bias.len() as u32)?;
    for (address, bias) in args.bias.iter_mut().zip(options.biases) {
        *address = by_token("a bias", bias)?;
    }
    Ok(args)
}
