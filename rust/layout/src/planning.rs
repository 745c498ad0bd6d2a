//! Making a plan, in steps that a caller can interleave with other work:
//!
//! 1. [`PlanRequest::new`] checks the options against the routing.
//! 2. The plan's size is known from `max_rows`, or else is counted with the peers.
//! 3. [`PlanRequest::plan`] allocates the tables, and queues the kernels that fill them.
//!    [`PlanRequest::plan_and_dispatch`] also queues a dispatch along the plan.
//!
//! No step waits for the device. After a count, that wait is the caller's.

use std::sync::Arc;

use ferry_core::{DType, Error, EvenSplit, Result, abi, check_limit};
use ferry_executor::{LaunchContext, Tensor, interop};

use crate::dispatch::{DispatchOptions, check_dispatch};
use crate::expand::Expansion;
use crate::layout::{self, CallerTables, Layout, NodeMap};
use crate::plan::{self, MAX_ALIGNMENT, NEEDS_IDS, Plan};
use crate::plan_options::PlanOptions;
use crate::transport::Transport;
use crate::weights::{ArrivingWeights, check_weights};

/// Tables hold a row as an `i32`, and also as `-2 - row`.
const MAX_ROWS: u32 = i32::MAX as u32 - 1;

/// What a plan is made from.
#[derive(Clone, Copy, Debug)]
pub enum Routing<'a> {
    /// A layout that was computed before.
    Layout(&'a Layout),
    /// The router's `[tokens, topk]` ids, and the number of experts.
    Ids(&'a Tensor, usize),
}

/// A plan that has been asked for and checked, and whose size may not be known yet.
pub struct PlanRequest<'a> {
    transport: &'a dyn Transport,
    options: PlanOptions<'a>,
    topk_idx: Option<&'a Tensor>,
    /// The layout of `topk_idx`, if the transport needs one.
    own_layout: Option<Layout>,
    sent_ids: Arc<Tensor>,
    id_type: DType,
    /// The arguments of `OP_COUNT`. `OP_PLAN` adds the plan's tables to them.
    count: abi::PlanArgs,
}

/// How much room a plan's tables need.
#[derive(Clone, Debug)]
pub struct PlanSize {
    /// The rows of the tables by held token.
    pub held_tokens: usize,
    /// The rows of the tensors that dispatch fills.
    pub rows: usize,
    /// The rows of each local expert, if they were counted.
    pub counts: Option<Vec<u32>>,
}

/// A plan whose tables are allocated, but not filled yet.
struct PendingPlan<'a> {
    request: PlanRequest<'a>,
    plan: Plan,
    args: abi::PlanArgs,
    expansion: Option<Expansion>,
    weights: Option<ArrivingWeights>,
}

impl<'a> PlanRequest<'a> {
    /// Checks that `routing` and `options` can make a plan. If the transport cannot plan from the
    /// router's ids, this queues their layout.
    pub fn new(
        context: &LaunchContext,
        transport: &'a dyn Transport,
        nodes: &NodeMap,
        routing: Routing<'a>,
        options: &PlanOptions<'a>,
    ) -> Result<Self> {
        options.check()?;
        let mut count: abi::PlanArgs = abi::zeroed();
        let (mut topk_idx, mut own_layout) = (None, None);
        let (sent_ids, id_type, experts) = match routing {
            Routing::Layout(layout) => follow_layout(context, layout, &mut count)?,
            Routing::Ids(ids, experts) if transport.plans_in_one_kernel() => {
                topk_idx = Some(ids);
                count.topk_idx = layout::check_ids(context, ids, experts)?.topk_idx;
                count.follows_ids = 1;
                let sent_ids = context.device().empty(ids.rows(), ids.columns(), DType::I16)?;
                (Arc::new(sent_ids), ids.dtype(), experts)
            }
            Routing::Ids(ids, experts) => {
                topk_idx = Some(ids);
                let layout = layout::layout(context, nodes, ids, experts, CallerTables::None)?;
                follow_layout(context, own_layout.insert(layout), &mut count)?
            }
        };
        let per_expert = options.alignment.is_some();
        if per_expert && count.follows_ids == 0 {
            return Err(Error::invalid("the layout", NEEDS_IDS));
        }
        let alignment = options.alignment.unwrap_or(1);
        let shape = abi::PlanView {
            tokens: sent_ids.rows() as u32,
            topk: sent_ids.columns() as u32,
            experts: experts as u32,
            alignment: check_limit("the expert alignment", alignment, 1, MAX_ALIGNMENT)?,
            ..Default::default()
        };
        let weighted = [(abi::FIELD_WEIGHTED, options.weights.is_some().into())];
        let count = abi::PlanArgs {
            peers: *context.window.peers(),
            signature: plan::signature(abi::OP_COUNT, &shape, per_expert, &weighted),
            plan: shape,
            ids: context.table(&sent_ids),
            weights: options
                .weights
                .map_or(Ok(0), |weights| check_weights(context, &shape, weights))?,
            id_bytes: id_type.size() as u32,
            keeps_weights: options.keeps_weights.into(),
            ..count
        };
        Ok(Self { transport, options: *options, topk_idx, own_layout, sent_ids, id_type, count })
    }

    /// Sets fields of the plan's call signature, so that the ranks fail unless they agree on them.
    #[must_use]
    pub fn comparing(mut self, fields: &[(abi::SignatureField, u32)]) -> Self {
        for &(field, value) in fields {
            self.count.signature.values[field as usize] = value;
        }
        self
    }

    /// The size that `max_rows` gives. Without it the rows must be counted.
    pub fn given_size(&self) -> Option<PlanSize> {
        let rows = self.options.max_rows?;
        Some(PlanSize { held_tokens: self.options.max_tokens.unwrap_or(rows), rows, counts: None })
    }

    /// Queues a call in which the ranks count the rows that each will receive.
    pub fn queue_count(&self, context: &LaunchContext) -> Result<()> {
        if context.is_capturing() {
            return Err(Error::invalid("max_rows", "a plan needs it while a graph is captured"));
        }
        self.transport.plan(context, self.count)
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

    /// Queues the kernels that make the plan.
    pub fn plan(self, context: &LaunchContext, size: PlanSize) -> Result<Plan> {
        self.allocate(context, size)?.queue(context, None)
    }

    /// Checks a dispatch against the plan, and then queues both. `size` is the result of a count.
    /// Without it the plan's options must have `max_rows`.
    pub fn plan_and_dispatch(
        self,
        context: &LaunchContext,
        size: Option<PlanSize>,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<Plan> {
        let missing = || Error::invalid("max_rows", "it is needed unless the rows were counted");
        let size = size.or_else(|| self.given_size()).ok_or_else(missing)?;
        let pending = self.allocate(context, size)?;
        let dispatch = check_dispatch(context, &pending.plan, input, output, options)?;
        pending.queue(context, Some(dispatch))
    }

    /// Allocates all that the plan needs, so that no later step can run out of memory.
    fn allocate(self, context: &LaunchContext, size: PlanSize) -> Result<PendingPlan<'a>> {
        let (options, per_expert) = (&self.options, self.options.alignment.is_some());
        let shape = abi::PlanView {
            output_rows: check_limit("the number of rows", size.rows, 0, MAX_ROWS)?,
            capacity: check_limit("the number of held tokens", size.held_tokens, 0, MAX_ROWS)?,
            ..self.count.plan
        };
        let (held, topk) = (size.held_tokens, shape.topk as usize);
        let (device, experts) = (context.device(), self.local_experts(context));
        let is_one_kernel = self.transport.plans_in_one_kernel();
        let table = |rows, columns| device.empty(rows, columns, DType::I32);
        let tile_rows = (shape.tokens / abi::TILE_TOKENS) as usize + 1;
        // The caller's layout may be in a graph, whose next replay rewrites its ids.
        let copies_ids = self.topk_idx.is_none();
        let own_ids = || device.empty(self.sent_ids.rows(), topk, DType::I16).map(Arc::new);
        let plan = Plan {
            header: table(size_of::<abi::PlanHeader>() / 4, 1)?,
            tiles: device.empty(tile_rows, context.ranks(), DType::I64)?,
            source_end: table(context.ranks(), 1)?,
            source_token: table(held, 1)?,
            rows_per_expert: table(experts, 1)?,
            expert_begin: table(experts + 1, 1)?,
            held_ids: device.empty(held, topk, self.id_type)?,
            slot_row: per_expert.then(|| table(held, topk)).transpose()?,
            row_token: (per_expert && is_one_kernel).then(|| table(size.rows, 1)).transpose()?,
            dropped: options.drops_overflow.then(|| table(1, 1)).transpose()?,
            weights: None,
            keeps_weights: options.keeps_weights,
            sent_ids: if copies_ids { own_ids()? } else { self.sent_ids.clone() },
            follows_ids: self.count.follows_ids != 0,
            counts: size.counts,
            shape,
            provenance: context.provenance(),
        };
        let given = options.copies.for_weights(context, plan.weights_shape())?;
        if given.is_some() && options.weights.is_none() {
            return Err(Error::invalid("the received weights", "no weights are sent"));
        }
        let weights = options
            .weights
            .map(|_| ArrivingWeights::allocate(context, self.transport, &plan, given))
            .transpose()?;
        let expansion = (per_expert && !is_one_kernel)
            .then(|| Expansion::allocate(context, &plan))
            .transpose()?;
        let token_copies = options.copies.of_tokens(context, &plan, self.topk_idx)?;
        let mut args = abi::PlanArgs {
            plan: plan.view(context)?,
            kept_ids: plan::optional(
                context,
                (copies_ids && is_one_kernel).then_some(&plan.sent_ids),
            ),
            held_ids: context.table(&plan.held_ids),
            expert_copies: options.copies.of_experts(context, &plan)?,
            token_copies: if is_one_kernel { token_copies } else { abi::zeroed() },
            ..self.count
        };
        args.signature.values[abi::FIELD_OPERATION as usize] = abi::OP_PLAN;
        if let Some(weights) = &weights {
            weights.describe(context, &mut args);
        }
        Ok(PendingPlan { request: self, plan, args, expansion, weights })
    }

    fn local_experts(&self, context: &LaunchContext) -> usize {
        EvenSplit::new(self.count.plan.experts as usize, context.ranks())
            .range(context.rank())
            .len()
    }
}

/// Enters a layout's tables in `args`. Returns its 16-bit ids, the router's id type and the experts.
fn follow_layout(
    context: &LaunchContext,
    layout: &Layout,
    args: &mut abi::PlanArgs,
) -> Result<(Arc<Tensor>, DType, usize)> {
    let tables = &layout.tables;
    tables.provenance.check("the layout", context)?;
    args.tiles = context.table(&tables.tiles);
    args.tokens_per_expert = context.table(layout.tokens_per_expert());
    args.follows_ids = tables.follows_ids.into();
    Ok((tables.ids.clone(), tables.id_type, layout.tokens_per_expert().rows()))
}

impl PendingPlan<'_> {
    /// Queues the kernels that fill the tables, and with them a dispatch along the plan.
    fn queue(self, context: &LaunchContext, dispatch: Option<abi::DispatchArgs>) -> Result<Plan> {
        let Self { request, mut plan, args, expansion, weights } = self;
        let PlanRequest { transport, options, topk_idx, own_layout, sent_ids, .. } = request;
        let is_one_kernel = transport.plans_in_one_kernel();
        match dispatch.filter(|_| is_one_kernel) {
            Some(dispatch) => transport.plan_and_dispatch(context, args, dispatch)?,
            None => transport.plan(context, args)?,
        }
        drop(own_layout);
        if !is_one_kernel {
            expansion.map_or(Ok(()), |expansion| expansion.queue(context, &plan))?;
            dispatch.map_or(Ok(()), |dispatch| transport.dispatch(context, dispatch))?;
            if topk_idx.is_none() {
                interop::alias(&plan.sent_ids).copy_from(&sent_ids)?;
            }
            options.copies.queue_token_copies(&plan, topk_idx)?;
        }
        let weights = weights.map(|weights| weights.finish(context, &plan)).transpose()?;
        plan.weights = weights.filter(|_| options.copies.weights.is_none());
        Ok(plan)
    }
}
