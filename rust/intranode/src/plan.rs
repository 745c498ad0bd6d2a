//! Making a plan, and sending weights along one.

use std::sync::Arc;

use ferry_core::abi::{self, Address};
use ferry_core::{DType, Error, EvenSplit, Kernel, Result, check_limit};
use ferry_executor::{LaunchContext, Provenance, Tensor};
use ferry_layout::Layout;

use crate::{Transport, geometry};

const NEEDS_IDS: &str = "this needs a routing that follows the ids";
const MAX_ALIGNMENT: u32 = 1 << 16;
/// Tables hold a row as an `i32`, and also as `-2 - row`.
const MAX_ROWS: u32 = i32::MAX as u32 - 1;

/// What kind of plan to make. By default it has a row per rank, exact sizes and no weights.
///
/// All ranks must choose alike, but for the values of `max_rows`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PlanOptions<'a> {
    weights: Option<&'a Tensor>,
    alignment: Option<usize>,
    max_rows: Option<usize>,
    keeps_weights: bool,
}

impl<'a> PlanOptions<'a> {
    /// Sends `[tokens, topk]` router weights of `f32` along, for [`Plan::weights`].
    pub fn weights(self, weights: &'a Tensor) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Gives a token a row with each of its experts, grouped by expert. Each expert's rows begin on
    /// a multiple of `alignment`. A token still crosses to a rank only once.
    pub fn per_expert(self, alignment: usize) -> Self {
        Self { alignment: Some(alignment), ..self }
    }

    /// Makes room for `rows` instead of waiting to learn how many arrive, so that a graph can
    /// capture the call. If more arrive, the group ends with [`Error::Overflow`].
    ///
    /// With a row per rank, the tokens of all ranks together are always enough. With a row per
    /// expert, multiply that by `min(topk, local experts)` and add `alignment - 1` for each local
    /// expert.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: Some(rows), ..self }
    }

    /// For `deep_ep`: with a row per rank, the weights of other ranks' slots are not zeroed.
    #[doc(hidden)]
    pub fn keep_weights(self, keeps_weights: bool) -> Self {
        Self { keeps_weights, ..self }
    }
}

/// Where every row of a routing goes. It serves any number of dispatches and combines, of any
/// hidden size, type and SM budget, while other plans come and go.
///
/// A rank *holds* the tokens that reach one of its experts, ordered by source rank and then by
/// source token. Tables by held token have `max_rows` rows if that was given.
#[derive(Debug)]
pub struct Plan {
    header: Tensor,
    tiles: Tensor,
    source_end: Tensor,
    source_token: Tensor,
    rows_per_expert: Tensor,
    expert_begin: Tensor,
    held_ids: Tensor,
    slot_row: Option<Tensor>,
    weights: Option<Tensor>,
    keeps_weights: bool,
    /// The layout's ids, if the routing follows them.
    sent_ids: Option<Arc<Tensor>>,
    counts: Option<Vec<u32>>,
    /// The sizes alone.
    shape: abi::PlanView,
    provenance: Provenance,
}

impl Plan {
    /// The rows of the tensors that dispatch fills and combine reads.
    pub fn rows(&self) -> usize {
        self.shape.output_rows as usize
    }

    /// `[ranks, 1]` of `i32`: the tokens held from ranks up to and including each.
    pub fn source_end(&self) -> &Tensor {
        &self.source_end
    }

    /// `[held tokens, 1]` of `i32`: each one's row on its source, and -1 past the last.
    pub fn source_token(&self) -> &Tensor {
        &self.source_token
    }

    /// `[held tokens, topk]` of the layout's id type: each slot's expert, counted from this rank's
    /// first. It is -1 where the expert is not here, and past the last held token.
    pub fn topk_idx(&self) -> &Tensor {
        &self.held_ids
    }

    /// The weights, if they were sent. With a row per rank they are `[rows, topk]`, and 0 where
    /// [`Plan::topk_idx`] is -1. With a row per expert they are `[rows, 1]`: the sum over the slots
    /// that name the row's expert, and 0 for padding.
    pub fn weights(&self) -> Option<&Tensor> {
        self.weights.as_ref()
    }

    /// `[local experts, 1]` of `i32`: the tokens that reach each, without padding.
    pub fn rows_per_expert(&self) -> &Tensor {
        &self.rows_per_expert
    }

    /// `[local experts + 1, 1]` of `i32`: the running sum of those, each rounded up to the
    /// alignment. With a row per expert, that is where each expert's rows begin.
    pub fn expert_begin(&self) -> &Tensor {
        &self.expert_begin
    }

    /// [`Plan::rows_per_expert`] on the host, for a plan with exact sizes.
    pub fn counts(&self) -> Option<&[u32]> {
        self.counts.as_deref()
    }

    /// For `deep_ep`: see `abi::PlanView::slot_row`.
    #[doc(hidden)]
    pub fn slot_row(&self) -> Option<&Tensor> {
        self.slot_row.as_ref()
    }

    pub(crate) fn sent_ids(&self) -> Result<&Tensor> {
        self.sent_ids.as_deref().ok_or_else(|| Error::invalid("the plan", NEEDS_IDS))
    }

    pub(crate) fn is_per_expert(&self) -> bool {
        self.slot_row.is_some()
    }

    pub(crate) fn view(&self, context: &LaunchContext) -> Result<abi::PlanView> {
        self.provenance.check("the plan", context)?;
        Ok(abi::PlanView {
            header: context.table(&self.header),
            tiles: context.table(&self.tiles),
            source_end: context.table(&self.source_end),
            source_token: context.table(&self.source_token),
            rows_per_expert: context.table(&self.rows_per_expert),
            expert_begin: context.table(&self.expert_begin),
            slot_row: optional(context, self.slot_row.as_ref()),
            ..self.shape
        })
    }

    /// The terms of a call that follows this plan. Its geometry fills in the channels.
    pub(crate) fn signature(
        &self,
        operation: u32,
        others: &[(abi::SignatureField, u32)],
    ) -> abi::CallSignature {
        signature(operation, &self.shape, self.is_per_expert(), others)
    }
}

fn signature(
    operation: u32,
    shape: &abi::PlanView,
    per_expert: bool,
    others: &[(abi::SignatureField, u32)],
) -> abi::CallSignature {
    let of_plan = [
        (abi::FIELD_EXPERTS, shape.experts),
        (abi::FIELD_TOPK, shape.topk),
        (abi::FIELD_ALIGNMENT, if per_expert { shape.alignment } else { 0 }),
    ];
    abi::CallSignature::new(operation, 0, &[&of_plan, others].concat())
}

fn optional(context: &LaunchContext, table: Option<&Tensor>) -> Address {
    table.map_or(0, |table| context.table(table))
}

fn check_weights(
    context: &LaunchContext,
    shape: &abi::PlanView,
    weights: &Tensor,
) -> Result<Address> {
    let operand = context.operand("the weights", weights).dtype(&[DType::F32])?;
    operand.shape(shape.tokens as usize, shape.topk as usize, "[tokens, topk]")?.address()
}

/// Queues the making of a plan. For exact sizes it first counts, and calls `wait` to learn the
/// outcome.
pub fn plan(
    context: &LaunchContext,
    transport: &dyn Transport,
    layout: &Layout,
    options: &PlanOptions,
    wait: impl FnOnce() -> Result<()>,
) -> Result<Plan> {
    let tables = ferry_layout::tables(layout);
    tables.provenance.check("the layout", context)?;
    let per_expert = options.alignment.is_some();
    if per_expert && !tables.follows_ids {
        return Err(Error::invalid("the layout", NEEDS_IDS));
    }
    let mut shape = abi::PlanView {
        tokens: tables.ids.rows() as u32,
        topk: tables.ids.columns() as u32,
        experts: layout.tokens_per_expert().rows() as u32,
        alignment: check_limit(
            "the expert alignment",
            options.alignment.unwrap_or(1),
            1,
            MAX_ALIGNMENT,
        )?,
        ..Default::default()
    };
    let weighted = [(abi::FIELD_WEIGHTED, options.weights.is_some().into())];
    let count = abi::PlanArgs {
        peers: *context.window.peers(),
        signature: signature(abi::OP_COUNT, &shape, per_expert, &weighted),
        plan: shape,
        tiles: context.table(&tables.tiles),
        ids: context.table(&tables.ids),
        tokens_per_expert: context.table(layout.tokens_per_expert()),
        weights: options
            .weights
            .map_or(Ok(0), |weights| check_weights(context, &shape, weights))?,
        id_bytes: tables.id_type.size() as u32,
        keeps_weights: options.keeps_weights.into(),
        ..abi::zeroed()
    };

    let (held, rows) = match options.max_rows {
        Some(rows) => (rows, rows),
        None if context.is_capturing() => {
            return Err(Error::invalid("max_rows", "a plan needs it while a graph is captured"));
        }
        None => {
            transport.plan(context, count)?;
            wait()?;
            let (held, expert_rows) = context.window.status().counts();
            (held as usize, if per_expert { expert_rows } else { held } as usize)
        }
    };
    shape.output_rows = check_limit("the number of rows", rows, 0, MAX_ROWS)?;
    shape.capacity = held as u32;

    let topk = shape.topk as usize;
    let experts =
        EvenSplit::new(shape.experts as usize, context.ranks()).range(context.rank()).len();
    let table = |rows, columns| context.device().empty(rows, columns, DType::I32);
    let mut plan = Plan {
        header: table(size_of::<abi::PlanHeader>() / 4, 1)?,
        tiles: context.device().empty(tables.tiles.rows(), tables.tiles.columns(), DType::I64)?,
        source_end: table(context.ranks(), 1)?,
        source_token: table(held, 1)?,
        rows_per_expert: table(experts, 1)?,
        expert_begin: table(experts + 1, 1)?,
        held_ids: context.device().empty(held, topk, tables.id_type)?,
        slot_row: per_expert.then(|| table(held, topk)).transpose()?,
        weights: None,
        keeps_weights: options.keeps_weights,
        sent_ids: tables.follows_ids.then(|| tables.ids.clone()),
        counts: options
            .max_rows
            .is_none()
            .then(|| context.window.status().rows_per_expert(experts)),
        shape,
        provenance: context.provenance(),
    };
    let weights = options.weights.map(|_| Weights::allocate(context, &plan)).transpose()?;
    let blocks = geometry::expand(&context.budget, shape.capacity, experts as u32).blocks;
    let block_counts = per_expert.then(|| table(blocks as usize, experts)).transpose()?;

    transport.plan(
        context,
        abi::PlanArgs {
            signature: plan.signature(abi::OP_PLAN, &weighted),
            plan: plan.view(context)?,
            held_ids: context.table(&plan.held_ids),
            held_weights: optional(context, weights.as_ref().map(|weights| &weights.held)),
            ..count
        },
    )?;
    if let Some(counts) = &block_counts {
        for phase in [abi::EXPAND_COUNT, abi::EXPAND_PLACE] {
            let block_counts = context.table(counts);
            expand(context, &plan, abi::ExpandArgs { phase, block_counts, ..Default::default() })?;
        }
    }
    plan.weights = weights.map(|weights| weights.finish(context, &plan)).transpose()?;
    Ok(plan)
}

/// Queues sending new weights along `plan`.
pub fn dispatch_weights(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    weights: &Tensor,
) -> Result<Tensor> {
    let view = plan.view(context)?;
    let address = check_weights(context, &view, weights)?;
    let arriving = Weights::allocate(context, plan)?;
    transport.plan(
        context,
        abi::PlanArgs {
            peers: *context.window.peers(),
            signature: plan.signature(abi::OP_DISPATCH_WEIGHTS, &[]),
            plan: view,
            tiles: view.tiles,
            weights: address,
            held_ids: context.table(&plan.held_ids),
            held_weights: context.table(&arriving.held),
            id_bytes: plan.held_ids.dtype().size() as u32,
            keeps_weights: plan.keeps_weights.into(),
            ..abi::zeroed()
        },
    )?;
    arriving.finish(context, plan)
}

/// Room for weights as they arrive, and as a plan with a row per expert gives them.
struct Weights {
    held: Tensor,
    by_row: Option<Tensor>,
}

impl Weights {
    fn allocate(context: &LaunchContext, plan: &Plan) -> Result<Self> {
        let floats = |rows, columns| context.device().empty(rows, columns, DType::F32);
        Ok(Self {
            held: floats(plan.held_ids.rows(), plan.held_ids.columns())?,
            by_row: plan.is_per_expert().then(|| floats(plan.rows(), 1)).transpose()?,
        })
    }

    fn finish(self, context: &LaunchContext, plan: &Plan) -> Result<Tensor> {
        let Some(mut by_row) = self.by_row else { return Ok(self.held) };
        by_row.fill(0)?;
        expand(
            context,
            plan,
            abi::ExpandArgs {
                phase: abi::EXPAND_WEIGHTS,
                held_weights: context.table(&self.held),
                row_weights: context.table(&by_row),
                ..Default::default()
            },
        )?;
        Ok(by_row)
    }
}

/// `phase` has the arguments that differ between phases.
fn expand(context: &LaunchContext, plan: &Plan, phase: abi::ExpandArgs) -> Result<()> {
    let args = abi::ExpandArgs {
        plan: plan.view(context)?,
        window: context.window.header(),
        held_ids: context.table(&plan.held_ids),
        id_bytes: plan.held_ids.dtype().size() as u32,
        local_experts: plan.rows_per_expert.rows() as u32,
        ..phase
    };
    let grid = geometry::expand(&context.budget, args.plan.capacity, args.local_experts);
    context.launch(Kernel::Expand(args), grid)
}
