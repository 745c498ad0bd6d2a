//! Dense routing, which DeepEP's `HybridEPBuffer` takes: a token has a flag and a probability for
//! every expert. Local kernels convert between that and the top-k ids and weights of a plan.

use ferry_core::{DType, Error, Kernel, Result, abi, check_experts, check_limit, check_topk};
use ferry_executor::{Grid, LaunchContext, Tensor};

use crate::plan::Plan;
use crate::transport::Transport;
use crate::weights;

const WARPS: u32 = 32;

/// Which experts each token goes to.
#[derive(Clone, Copy, Debug)]
pub enum Choices<'a> {
    /// `[tokens, experts]` of `u8`, in which any byte but 0 chooses its expert.
    Map(&'a Tensor),
    /// `[tokens, topk]` ids of `i16`, `i32` or `i64`, and the number of experts.
    Ids(&'a Tensor, usize),
}

/// The router's probabilities, of `f32`.
#[derive(Clone, Copy, Debug)]
pub enum Probs<'a> {
    /// `[tokens, experts]`. Only those of a token's own experts are read.
    ByExpert(&'a Tensor),
    /// `[tokens, topk]`, beside [`Choices::Ids`]. An expert gets the sum of the slots that name it.
    BySlot(&'a Tensor),
}

/// The tensors that get the counts of a plan with a row per expert.
#[derive(Debug)]
pub struct PlanSummary<'a> {
    /// `[local experts, 1]` of `i64`: each expert's rows with their padding.
    pub padded_rows: &'a mut Tensor,
    /// `[local experts, 1]` of `i32`: the same without the padding.
    pub rows_per_expert: &'a mut Tensor,
    /// `[1, 1]` of `i32`: the number of tokens that have reached this rank.
    pub held_tokens: &'a mut Tensor,
    /// `[1, 1]` of `i32`: 1 if the plan has dropped a row, and else 0.
    pub has_dropped: &'a mut Tensor,
}

/// Queues the kernel that fills `ids`, and the weights if there are probabilities.
pub fn gather_routing(
    context: &LaunchContext,
    choices: Choices,
    ids: &mut Tensor,
    weights: Option<(Probs, &mut Tensor)>,
) -> Result<()> {
    let (given, experts) = match choices {
        Choices::Map(map) => (map, map.columns()),
        Choices::Ids(ids, experts) => (ids, experts),
    };
    let mut args = abi::GatherRoutingArgs {
        peers: *context.window.peers(),
        signature: abi::CallSignature::new(abi::OP_PLAN, 0, &[]),
        tokens: check_limit("the number of tokens", given.rows(), 0, abi::MAX_TOKENS)?,
        experts: check_experts(experts)?,
        topk: check_topk(ids.columns())?,
        ..abi::zeroed()
    };
    let by_slot = [given.rows(), ids.columns()];
    args.ids = table(context, "the ids", ids, &[DType::I32], by_slot, "[tokens, topk]")?;
    if let Choices::Map(map) = choices {
        args.map = context.operand("routing_map", map).dtype(&[DType::U8])?.address()?;
    } else {
        let types = [DType::I16, DType::I32, DType::I64];
        args.given_ids = table(context, "topk_idx", given, &types, by_slot, "[tokens, topk]")?;
        args.id_bytes = given.dtype().size() as u32;
    }
    launch_gather(context, args, weights)
}

/// Queues sending `probs` along `plan`, and returns them with one for each row.
pub fn dispatch_probs(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    probs: &Tensor,
) -> Result<Tensor> {
    let abi::PlanView { tokens, topk, experts, .. } = per_expert_view(context, plan)?;
    let mut by_slot = context.device().empty(tokens as usize, topk as usize, DType::F32)?;
    let args = abi::GatherRoutingArgs {
        given_ids: context.table(plan.sent_ids()?),
        id_bytes: DType::I16.size() as u32,
        tokens,
        topk,
        experts,
        ..abi::zeroed()
    };
    launch_gather(context, args, Some((Probs::ByExpert(probs), &mut by_slot)))?;
    weights::dispatch_weights(context, transport, plan, &by_slot)
}

/// Queues bringing back a value for each row of `plan`, into the dense `probs`.
pub fn combine_probs(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    by_row: &Tensor,
    probs: &mut Tensor,
) -> Result<()> {
    let abi::PlanView { tokens, topk, experts, .. } = per_expert_view(context, plan)?;
    let ids = context.table(plan.sent_ids()?);
    let probs = dense_probs(context, probs, tokens, experts)?;
    let by_slot = weights::combine_weights(context, transport, plan, by_row)?;
    let weights = context.table(&by_slot);
    let args = abi::ScatterWeightsArgs { ids, weights, probs, tokens, topk, experts, reserved: 0 };
    context.launch(Kernel::ScatterWeights(args), warp_per_token(context, tokens))
}

/// Queues the kernel that fills `summary`.
pub fn summarize_plan(context: &LaunchContext, plan: &Plan, summary: PlanSummary) -> Result<()> {
    let experts = plan.rows_per_expert.rows();
    let by_expert = |name, tensor, dtype| {
        table(context, name, tensor, &[dtype], [experts, 1], "[local experts, 1]")
    };
    let number = |name, tensor| table(context, name, tensor, &[DType::I32], [1, 1], "a number");
    let args = abi::SummarizePlanArgs {
        plan: per_expert_view(context, plan)?,
        window: context.window.header(),
        padded_rows: by_expert("the padded rows", summary.padded_rows, DType::I64)?,
        rows_per_expert: by_expert("the rows per expert", summary.rows_per_expert, DType::I32)?,
        held_tokens: number("the number of held tokens", summary.held_tokens)?,
        has_dropped: number("the overflow flag", summary.has_dropped)?,
        local_experts: experts as u32,
        reserved: 0,
    };
    let warps = args.local_experts.div_ceil(32).clamp(1, WARPS);
    context.launch(Kernel::SummarizePlan(args), Grid { blocks: 1, warps, shared_bytes: 0 })
}

/// Adds the weights to `args`, which has everything else, and queues the kernel.
fn launch_gather(
    context: &LaunchContext,
    mut args: abi::GatherRoutingArgs,
    weights: Option<(Probs, &mut Tensor)>,
) -> Result<()> {
    let shape = [args.tokens as usize, args.topk as usize];
    let by_slot = |name, tensor: &Tensor| {
        table(context, name, tensor, &[DType::F32], shape, "[tokens, topk]")
    };
    if let Some((probs, weights)) = weights {
        match probs {
            Probs::ByExpert(probs) => {
                args.probs = dense_probs(context, probs, args.tokens, args.experts)?;
            }
            Probs::BySlot(_) if args.given_ids == 0 => {
                return Err(Error::invalid("topk_weights", "they need topk_idx, not a map"));
            }
            Probs::BySlot(given) => args.given_weights = by_slot("topk_weights", given)?,
        }
        args.weights = by_slot("the weights", weights)?;
    }
    context.launch(Kernel::GatherRouting(args), warp_per_token(context, args.tokens))
}

fn per_expert_view(context: &LaunchContext, plan: &Plan) -> Result<abi::PlanView> {
    if !plan.is_per_expert() {
        return Err(Error::invalid("the plan", "dense routing needs one with a row per expert"));
    }
    plan.view(context)
}

fn dense_probs(
    context: &LaunchContext,
    probs: &Tensor,
    tokens: u32,
    experts: u32,
) -> Result<abi::Address> {
    let shape = [tokens as usize, experts as usize];
    table(context, "probs", probs, &[DType::F32], shape, "[tokens, experts]")
}

/// The address of a row-major tensor of one of `types`, whose shape `why` names.
fn table(
    context: &LaunchContext,
    name: &str,
    tensor: &Tensor,
    types: &[DType],
    [rows, columns]: [usize; 2],
    why: &str,
) -> Result<abi::Address> {
    context.operand(name, tensor).dtype(types)?.shape(rows, columns, why)?.address()
}

fn warp_per_token(context: &LaunchContext, tokens: u32) -> Grid {
    let blocks = tokens.div_ceil(WARPS).clamp(1, context.budget.sms);
    Grid { blocks, warps: WARPS, shared_bytes: 0 }
}
