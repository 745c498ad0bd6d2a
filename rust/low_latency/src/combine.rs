//! Checks a low-latency combine, and turns it into a kernel.

use std::sync::Once;

use ferry_core::{
    DType, RUN_BYTES, Result, abi, check_hidden, check_limit, check_topk, chunk_bytes,
    returned_bytes,
};
use ferry_executor::rows::check_packable;
use ferry_executor::{LaunchContext, Tensor, interop};

use crate::call::{Call, Common, LARGEST_CHUNK, Launch, transport_of};
use crate::plan::LowLatencyPlan;
use crate::ready::Ready;
use crate::slots::Slots;

/// The arguments of a low-latency combine. The send half reads the input, and the receive half
/// uses the rest.
///
/// A token's result is the sum of `weight * row` over its routed slots, as fused multiply-adds in
/// `f32` in slot order, rounded once to nearest even. With
/// [`NodeSums`](crate::ReturnPath::NodeSums), each node's slots are summed and rounded so,
/// and those sums are added in the order of their first slots.
#[derive(Debug)]
#[must_use]
pub struct LowLatencyCombine<'i, 'o> {
    plan: &'o LowLatencyPlan,
    input: &'i Tensor,
    weights: &'o Tensor,
    output: &'o Tensor,
    topk_idx: Option<&'o Tensor>,
    wait_ns: Option<&'o Tensor>,
    is_fp8: bool,
    ready: Option<Ready<'i>>,
}

impl<'i, 'o> LowLatencyCombine<'i, 'o> {
    /// `input` is BF16, FP16 or FP32 in the layout that dispatch gave, of any hidden size.
    /// `weights` is `[tokens, topk]` of `f32`, and `output` is `[tokens, hidden]`.
    ///
    /// If `input` is lent (zero-copy), other ranks read it in place. That needs a call that is not
    /// split into halves and follows no counters, and an `input` that does not overlap `output`. It
    /// also needs a group that keeps to rails, or else one node and rows that do not return as FP8.
    pub fn new(
        plan: &'o LowLatencyPlan,
        input: &'i Tensor,
        weights: &'o Tensor,
        output: &'o mut Tensor,
    ) -> Self {
        Self {
            plan,
            input,
            weights,
            output,
            topk_idx: None,
            wait_ns: None,
            is_fp8: false,
            ready: None,
        }
    }

    /// Sums the rows of the experts that these `[tokens, topk]` ids name, in the order of their
    /// slots, and leaves out the slots that are negative. A token may name the experts that it was
    /// dispatched to in any order and any number of times. So `topk` may differ from the
    /// dispatch's, and `tokens` may be less, to sum only the first tokens.
    ///
    /// Any other id is a fault, with two exceptions that are left out: an expert on a masked rank,
    /// and an id out of range in a token for which the dispatch had one too.
    pub fn topk_idx(self, topk_idx: &'o Tensor) -> Self {
        Self { topk_idx: Some(topk_idx), ..self }
    }

    /// Returns rows as MXFP8, which is 53% of the bytes. Every row is cast, whichever rank it comes from,
    /// or with node sums every node's sum.
    ///
    /// The rows must be BF16 or FP16, with a hidden size from 256 that is a multiple of 32, at addresses
    /// that are multiples of 16. Either all ranks ask for it or none.
    pub fn fp8(self) -> Self {
        Self { is_fp8: true, ..self }
    }

    /// Sends each row as soon as `ready` says that it has been computed. A wait for a counter ends with
    /// an error after the group's timeout. Either all ranks give counters or none.
    pub fn when_ready(self, ready: Ready<'i>) -> Self {
        Self { ready: Some(ready), ..self }
    }

    /// Adds the nanoseconds that the receive half waits for each peer to `wait_ns`, `[ranks, 1]` of
    /// `i64`.
    pub fn wait_ns(self, wait_ns: &'o mut Tensor) -> Self {
        Self { wait_ns: Some(wait_ns), ..self }
    }
}

/// Whether [`LowLatencyCombine::fp8`] has been called. It is a function rather than a method so that it
/// stays out of the public API.
pub fn returns_fp8(request: &LowLatencyCombine) -> bool {
    request.is_fp8
}

/// Checks a combine. `split` says whether its halves will be queued apart.
pub fn combine<'o>(
    context: &LaunchContext,
    slots: &Slots,
    request: LowLatencyCombine<'_, 'o>,
    split: bool,
) -> Result<Call<'o, ()>> {
    let LowLatencyCombine { plan, input, weights, output, topk_idx, wait_ns, is_fp8, ready } =
        request;
    plan.provenance.check("the plan", context)?;
    let is_sent_apart = split || ready.is_some();
    if is_sent_apart && slots.keeps_to_rails() && context.window.peers().rank == 0 {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "with the return path {}, a split combine overlaps nothing, because its send half does \
                 the whole call once all rows are ready; only the path direct overlaps",
                slots.return_path
            )
        });
    }
    let (columns, dtype) = (input.columns(), input.dtype());
    let (tokens, terms) = match topk_idx {
        Some(ids) => (ids.rows(), check_topk(ids.columns())?),
        None => (plan.tokens(), plan.shape.topk),
    };
    check_limit("the number of dispatched tokens to combine", tokens, 0, plan.tokens() as u32)?;
    let hidden = check_hidden(columns)?;
    let row_bytes = hidden * dtype.size() as u32;
    let by_slot = |name, tensor, types| {
        let operand = context.operand(name, tensor).dtype(types)?;
        operand.shape(tokens, terms as usize, "[tokens, topk]")?.address()
    };
    let transport = transport_of(context);
    // The receive half may read the input only if that cannot have changed since the send half. The
    // caller may reuse the input of a split call, and an output that overlaps it overwrites it.
    // Nor can rows be read in place if this rank must pack them, which on rails the forwarder does.
    let is_packed_here = is_fp8 && !slots.keeps_to_rails();
    let may_lend = !is_sent_apart
        && !is_packed_here
        && transport.reads_in_place(slots)
        && !interop::overlap(input, output);
    let (ready, send_sms) = ready.map(|ready| ready.check(context, plan)).transpose()?.unzip();
    let lent = context.window.offset_of(input).filter(|offset| may_lend && offset % 16 == 0);
    let common = Common {
        operation: abi::OP_LOW_LATENCY_COMBINE,
        shape: plan.shape,
        tokens: tokens as u32,
        signature: &[
            (abi::FIELD_TYPE, dtype as u32),
            (abi::FIELD_HIDDEN, hidden),
            (abi::FIELD_SCALES, is_fp8.into()),
            (abi::FIELD_WEIGHTED, ready.is_some().into()),
            (abi::FIELD_VARIANT, split.into()),
        ],
        row_bytes,
        chunk_bytes: chunk_bytes(row_bytes, LARGEST_CHUNK).next_multiple_of(if is_fp8 {
            RUN_BYTES
        } else {
            1
        }),
        send_sms,
        vector_bytes: row_bytes,
        routers: 0,
        // A forwarder has as many rows to sum, whether or not they are lent.
        moved_rows: if lent.is_some() && !slots.keeps_to_rails() {
            0
        } else {
            plan.shape.ranks * plan.shape.max_tokens * plan.shape.topk
        },
        table_bytes: transport.combine_table_bytes(plan.shape, is_fp8, ready.is_some()),
        wait_ns,
    };
    let (call, grid) = common.prepare(context, transport, slots)?;
    let [staged_offset, _] = plan.shape.combine_offsets(row_bytes);
    let args = abi::LowLatencyCombineArgs {
        call,
        plan: plan.view(context),
        input: (context.operand("the input", input).dtype(&[
            DType::BF16,
            DType::F16,
            DType::F32,
        ])?)
        .shape(plan.packed_rows(), columns, "[local experts * ranks * max_tokens, hidden]")?
        .address()?,
        input_offset: lent.unwrap_or(0),
        weights: by_slot("the weights", weights, &[DType::F32])?,
        topk_idx: topk_idx
            .map_or(Ok(0), |ids| by_slot("topk_idx", ids, &[DType::I32, DType::I64]))?,
        output: (context.operand("the output", output).dtype(&[dtype])?)
            .shape(tokens, columns, "[tokens, hidden]")?
            .address()?,
        staged_offset,
        row_bytes,
        staged_bytes: row_bytes.next_multiple_of(16),
        element_type: dtype as u32,
        id_bytes: topk_idx.map_or(0, |ids| ids.dtype().size() as u32),
        keeps_own_rows: (may_lend && (input.as_ptr() as usize).is_multiple_of(16)).into(),
        terms,
        packs: is_fp8.into(),
        returned_bytes: returned_bytes(is_fp8, row_bytes).next_multiple_of(16),
        chunks_per_row: abi::Divisor::new(row_bytes.div_ceil(call.chunk_bytes)),
        ready: ready.unwrap_or_default(),
    };
    if is_fp8 {
        check_packable(input, &[args.input, args.output])?;
    }
    let mut launch =
        Launch::new(context, transport.combine_kernel(context, slots, plan, args)?, grid)?;
    launch.follows_counters = ready.is_some();
    let always = plan.tables().chain([weights, output]);
    Ok(Call {
        launch,
        tensors: always.chain(topk_idx).chain(wait_ns).collect(),
        result: (),
        keep_result: |(), _| {},
    })
}
