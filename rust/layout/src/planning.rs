//! Making a plan, in steps that a caller can interleave with other work:
//!
//! 1. [`PlanRequest::new`] checks the options against the layout.
//! 2. The plan's size is known from `max_rows`, or else is counted with the peers.
//! 3. [`PlanRequest::allocate`] makes room for the tables. The [`PendingPlan`] can already be used
//!    to check a dispatch, so one kernel may fill the tables and move the rows.
//! 4. [`PendingPlan::queue`] queues the kernels that fill the tables.
//!
//! No step waits for the device. After a count, that wait is the caller's.

use ferry_core::{DType, Error, EvenSplit, Result, abi, check_limit};
use ferry_executor::{LaunchContext, Tensor};

use crate::expand::Expansion;
use crate::layout::Layout;
use crate::plan::{self, NEEDS_IDS, Plan};
use crate::transport::Transport;
use crate::weights::{ArrivingWeights, check_weights};

const MAX_ALIGNMENT: u32 = 1 << 16;
/// Tables hold a row as an `i32`, and also as `-2 - row`.
const MAX_ROWS: u32 = i32::MAX as u32 - 1;

/// What kind of plan to make. By default it has a row per token, exact sizes and no weights.
///
/// All ranks must choose the same options, except that their values of `max_rows` may differ.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PlanOptions<'a> {
    weights: Option<&'a Tensor>,
    alignment: Option<usize>,
    max_rows: Option<usize>,
    /// Set by [`interop::keep_weights`](crate::interop::keep_weights).
    pub(crate) keeps_weights: bool,
}

impl<'a> PlanOptions<'a> {
    /// Sends the router's weights, `[tokens, topk]` of `f32`, to the experts' ranks. They arrive in
    /// [`Plan::weights`].
    pub fn weights(self, weights: &'a Tensor) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Gives a token one row for each of its local experts, and groups the rows by expert, as a
    /// grouped GEMM needs them. Each expert's rows begin on a multiple of `alignment`. A token is
    /// still sent to a rank only once.
    pub fn per_expert(self, alignment: usize) -> Self {
        Self { alignment: Some(alignment), ..self }
    }

    /// Makes room for `rows` instead of waiting to learn how many arrive, so that a graph can
    /// capture the call. If more arrive, the group ends with [`Error::Overflow`].
    ///
    /// With a row per token, the tokens of all ranks together are always enough. With a row per
    /// expert, multiply that by `min(topk, local experts)` and add `alignment - 1` for each local
    /// expert.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: Some(rows), ..self }
    }
}

/// A plan that has been asked for and checked, and whose size may not be known yet.
pub struct PlanRequest<'a> {
    layout: &'a Layout,
    options: PlanOptions<'a>,
    /// The arguments of `OP_COUNT`. `OP_PLAN` adds the plan's tables to them.
    count: abi::PlanArgs,
}

/// How much room a plan's tables need.
pub struct PlanSize {
    held_tokens: usize,
    rows: usize,
    /// The rows of each local expert, if they were counted.
    counts: Option<Vec<u32>>,
}

/// A plan whose tables are allocated, but not filled yet.
pub struct PendingPlan {
    plan: Plan,
    args: abi::PlanArgs,
    expansion: Option<Expansion>,
    weights: Option<ArrivingWeights>,
}

impl<'a> PlanRequest<'a> {
    /// Checks that `layout` and `options` can make a plan.
    pub fn new(
        context: &LaunchContext,
        layout: &'a Layout,
        options: &PlanOptions<'a>,
    ) -> Result<Self> {
        let tables = &layout.tables;
        tables.provenance.check("the layout", context)?;
        let per_expert = options.alignment.is_some();
        if per_expert && !tables.follows_ids {
            return Err(Error::invalid("the layout", NEEDS_IDS));
        }
        let alignment = options.alignment.unwrap_or(1);
        let shape = abi::PlanView {
            tokens: tables.ids.rows() as u32,
            topk: tables.ids.columns() as u32,
            experts: layout.tokens_per_expert().rows() as u32,
            alignment: check_limit("the expert alignment", alignment, 1, MAX_ALIGNMENT)?,
            ..Default::default()
        };
        let weighted = [(abi::FIELD_WEIGHTED, options.weights.is_some().into())];
        let count = abi::PlanArgs {
            peers: *context.window.peers(),
            signature: plan::signature(abi::OP_COUNT, &shape, per_expert, &weighted),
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
        Ok(Self { layout, options: *options, count })
    }

    /// The size that `max_rows` gives. Without it the rows must be counted.
    pub fn given_size(&self) -> Option<PlanSize> {
        self.options.max_rows.map(|rows| PlanSize { held_tokens: rows, rows, counts: None })
    }

    /// Queues a call in which the ranks count the rows that each will receive.
    pub fn queue_count(&self, context: &LaunchContext, transport: &dyn Transport) -> Result<()> {
        if context.is_capturing() {
            return Err(Error::invalid("max_rows", "a plan needs it while a graph is captured"));
        }
        transport.plan(context, self.count)
    }

    /// The size that the count found. The device must have finished that call without a fault.
    pub fn counted_size(&self, context: &LaunchContext) -> PlanSize {
        let status = context.window.status();
        let (held_tokens, expert_rows) = status.counts();
        let rows = if self.options.alignment.is_some() { expert_rows } else { held_tokens };
        PlanSize {
            held_tokens: held_tokens as usize,
            rows: rows as usize,
            counts: Some(status.rows_per_expert(self.local_experts(context))),
        }
    }

    /// Allocates all that the plan needs, so that no later step can run out of memory.
    pub fn allocate(self, context: &LaunchContext, size: PlanSize) -> Result<PendingPlan> {
        let (tables, per_expert) = (&self.layout.tables, self.options.alignment.is_some());
        let shape = abi::PlanView {
            output_rows: check_limit("the number of rows", size.rows, 0, MAX_ROWS)?,
            capacity: size.held_tokens as u32,
            ..self.count.plan
        };
        let (held, topk) = (size.held_tokens, shape.topk as usize);
        let (device, experts) = (context.device(), self.local_experts(context));
        let table = |rows, columns| device.empty(rows, columns, DType::I32);
        let plan = Plan {
            header: table(size_of::<abi::PlanHeader>() / 4, 1)?,
            tiles: device.empty(tables.tiles.rows(), tables.tiles.columns(), DType::I64)?,
            source_end: table(context.ranks(), 1)?,
            source_token: table(held, 1)?,
            rows_per_expert: table(experts, 1)?,
            expert_begin: table(experts + 1, 1)?,
            held_ids: device.empty(held, topk, tables.id_type)?,
            slot_row: per_expert.then(|| table(held, topk)).transpose()?,
            weights: None,
            keeps_weights: self.options.keeps_weights,
            sent_ids: tables.follows_ids.then(|| tables.ids.clone()),
            counts: size.counts,
            shape,
            provenance: context.provenance(),
        };
        let weights =
            self.options.weights.map(|_| ArrivingWeights::allocate(context, &plan)).transpose()?;
        let expansion = per_expert.then(|| Expansion::allocate(context, &plan)).transpose()?;
        let weighted = [(abi::FIELD_WEIGHTED, weights.is_some().into())];
        let args = abi::PlanArgs {
            signature: plan.signature(abi::OP_PLAN, &weighted),
            plan: plan.view(context)?,
            held_ids: context.table(&plan.held_ids),
            held_weights: plan::optional(context, weights.as_ref().map(|weights| &weights.held)),
            ..self.count
        };
        Ok(PendingPlan { plan, args, expansion, weights })
    }

    fn local_experts(&self, context: &LaunchContext) -> usize {
        EvenSplit::new(self.count.plan.experts as usize, context.ranks())
            .range(context.rank())
            .len()
    }
}

impl PendingPlan {
    /// The plan, to check a call against. No kernel may read its tables before they are filled.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Queues the call that fills the tables.
    pub fn queue(self, context: &LaunchContext, transport: &dyn Transport) -> Result<Plan> {
        let Self { mut plan, args, expansion, weights } = self;
        transport.plan(context, args)?;
        expansion.map_or(Ok(()), |expansion| expansion.queue(context, &plan))?;
        plan.weights = weights.map(|weights| weights.finish(context, &plan)).transpose()?;
        Ok(plan)
    }
}
