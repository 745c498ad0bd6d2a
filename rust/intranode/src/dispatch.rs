//! Sending rows along a plan.

use ferry_core::{Result, abi, check_hidden, check_scale_columns};
use ferry_executor::{Launcher, Tensor};

use crate::{Carrier, Plan};

/// What dispatch does with output rows that hold no token, and with their scales.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Padding {
    /// Nothing.
    #[default]
    Untouched = abi::PADDING_UNTOUCHED,
    /// It zeroes those that pad an expert's rows to the alignment.
    ZeroGaps = abi::PADDING_ZERO_GAPS,
    /// It zeroes those up to `max_rows` as well.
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
    /// Moves scales with the rows, from `[tokens, n]` to `[rows, n]`. They are `f32` or `i32`, with
    /// any strides. Peers write straight to the outputs only if both rows and scales are lent.
    pub fn scales(self, input: &'a Tensor, output: &'a mut Tensor) -> Self {
        Self { scales: Some((input, output)), ..self }
    }

    /// By default, padding is left untouched.
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }
}

/// Queues a dispatch.
pub fn dispatch(
    launcher: &Launcher,
    carrier: &dyn Carrier,
    plan: &Plan,
    input: &Tensor,
    output: &mut Tensor,
    options: DispatchOptions,
) -> Result<()> {
    let view = plan.view(launcher)?;
    let (tokens, columns, dtype) = (view.tokens as usize, input.columns(), input.dtype());
    let hidden = check_hidden(columns)?;
    let mut args = abi::DispatchArgs {
        peers: *launcher.window.peers(),
        plan: view,
        input: launcher
            .operand("the input", input)
            .shape(tokens, columns, "[tokens, hidden]")?
            .address()?,
        output: (launcher.operand("the output", output).dtype(&[dtype])?)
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
        args.input_scales = (launcher.operand("the input's scales", input))
            .shape(tokens, columns, "[tokens, scales]")?
            .scales()?;
        args.output_scales =
            (launcher.operand("the output's scales", output).dtype(&[input.dtype()])?)
                .shape(plan.rows(), columns, "[the plan's rows, scales]")?
                .scales()?;
        scales_offset = launcher.window.offset_of(output);
    }
    // With a row per expert the holder makes the copies, so that a token crosses to it only once.
    if !plan.is_per_expert() {
        let offsets = launcher.window.offset_of(output).zip(scales_offset);
        (args.output_offset, args.output_scales_offset) = offsets.unwrap_or_default();
    }
    args.terms = plan.terms(
        abi::OP_DISPATCH,
        &[
            (abi::TERM_TYPE, dtype as u32),
            (abi::TERM_HIDDEN, hidden),
            (abi::TERM_SCALES, args.scale_columns),
        ],
    );
    carrier.dispatch(launcher, args)
}
