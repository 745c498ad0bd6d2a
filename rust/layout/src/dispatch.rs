//! Checks a dispatch against its plan.

use ferry_core::{Result, abi, check_hidden, check_scale_columns};
use ferry_executor::{LaunchContext, Tensor};

use crate::plan::Plan;

/// What dispatch does with output rows that hold no token, and with their scales.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Padding {
    /// It leaves them as they are.
    #[default]
    Untouched = abi::PADDING_UNTOUCHED,
    /// It zeroes the rows that pad an expert's rows to the alignment.
    ZeroGaps = abi::PADDING_ZERO_GAPS,
    /// It zeroes those rows, and also the rows from the last token up to `max_rows`.
    ZeroAll = abi::PADDING_ZERO_ALL,
}

/// The optional parts of a dispatch.
#[derive(Debug, Default)]
#[must_use]
pub struct DispatchOptions<'a> {
    scales: Option<(&'a Tensor, &'a mut Tensor)>,
    padding: Padding,
}

impl<'a> DispatchOptions<'a> {
    /// Moves the scales of quantised rows with them, from `[tokens, n]` to `[rows, n]`. They are
    /// `f32` or `i32`, with any strides. Peers write straight to the outputs only if the outputs
    /// for the rows and for the scales are both lent (zero-copy), the scales are row-major, and the
    /// batch is not small enough to be sent eagerly.
    pub fn scales(self, input: &'a Tensor, output: &'a mut Tensor) -> Self {
        Self { scales: Some((input, output)), ..self }
    }

    /// Says what to do with the rows that hold no token. By default they are left untouched.
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }
}

/// Returns the arguments of a dispatch, for a transport to size and queue.
pub fn check_dispatch(
    context: &LaunchContext,
    plan: &Plan,
    input: &Tensor,
    output: &mut Tensor,
    options: DispatchOptions,
) -> Result<abi::DispatchArgs> {
    let view = plan.view(context)?;
    let (tokens, columns, dtype) = (view.tokens as usize, input.columns(), input.dtype());
    let hidden = check_hidden(columns)?;
    let mut args = abi::DispatchArgs {
        peers: *context.window.peers(),
        plan: view,
        input: context
            .operand("the input", input)
            .shape(tokens, columns, "[tokens, hidden]")?
            .address()?,
        output: (context.operand("the output", output).dtype(&[dtype])?)
            .shape(plan.rows(), columns, "[the plan's rows, hidden]")?
            .address()?,
        row_bytes: hidden * dtype.size() as u32,
        padding: options.padding as u32,
        ..abi::zeroed()
    };
    let mut scales_offset = Some(0);
    if let Some((input, output)) = &options.scales {
        let columns = input.columns();
        args.scale_columns = check_scale_columns(columns)?;
        args.input_scales = (context.operand("the input's scales", input))
            .shape(tokens, columns, "[tokens, scales]")?
            .scales()?;
        args.output_scales =
            (context.operand("the output's scales", output).dtype(&[input.dtype()])?)
                .shape(plan.rows(), columns, "[the plan's rows, scales]")?
                .scales()?;
        scales_offset = context.window.offset_of(output);
    }
    // With a row per expert the receiver makes the copies, so that a token crosses to it only once.
    if !plan.is_per_expert() {
        let offsets = context.window.offset_of(output).zip(scales_offset);
        (args.output_offset, args.output_scales_offset) = offsets.unwrap_or_default();
    }
    args.signature = plan.signature(
        abi::OP_DISPATCH,
        &[
            (abi::FIELD_TYPE, dtype as u32),
            (abi::FIELD_HIDDEN, hidden),
            (abi::FIELD_SCALES, args.scale_columns),
        ],
    );
    Ok(args)
}
