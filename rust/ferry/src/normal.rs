//! A group's calls in normal mode, for training and prefill.

use ferry_core::{Error, Result};
use ferry_executor::{LaunchContext, Tensor};
use ferry_layout::{
    CallerTables, CombineOptions, DispatchOptions, Layout, Plan, PlanOptions, PlanRequest,
    PlanSize, Routing, check_dispatch,
};

use crate::group::Group;
use crate::interop::GroupExt;
use crate::options::INVARIANT;

impl Group {
    /// Finds where this rank's tokens go, without waiting for a peer.
    ///
    /// `topk_idx` is `[tokens, topk]` of `i32` or `i64`, and holds each token's choices of expert.
    /// Each choice is a *slot*, and -1 marks an unused one. Any other id outside `0..experts` is
    /// not routed, and [`Group::synchronize`] reports it.
    pub fn layout(&mut self, topk_idx: &Tensor, experts: usize) -> Result<Layout> {
        self.layout_with(topk_idx, experts, CallerTables::None)
    }

    pub(crate) fn layout_with(
        &self,
        topk_idx: &Tensor,
        experts: usize,
        caller_tables: CallerTables,
    ) -> Result<Layout> {
        self.call(|context| {
            ferry_layout::layout(context, &self.state.nodes, topk_idx, experts, caller_tables)
        })
    }

    /// Exchanges the ranks' layouts, from which each learns what it will receive. Unless
    /// [`PlanOptions::max_rows`] is given, the host waits here for the number of rows.
    pub fn plan(&mut self, layout: &Layout, options: &PlanOptions) -> Result<Plan> {
        self.call(|context| {
            let request = self.request_plan(context, Routing::Layout(layout), options)?;
            let size = request.given_size().map_or_else(|| self.count(context, &request), Ok)?;
            request.plan(context, size)
        })
    }

    /// Does the work of [`Group::layout`], [`Group::plan`] and [`Group::dispatch`] in one call, with the
    /// same results. On one node that is two kernels, and a small batch waits for the peers only once.
    ///
    /// The host does not wait. Unless [`PlanOptions::max_rows`] is given, the rows of `output` take its
    /// place. Either all ranks make this call or none.
    pub fn plan_and_dispatch(
        &mut self,
        topk_idx: &Tensor,
        experts: usize,
        plan_options: &PlanOptions,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<Plan> {
        let plan_options = ferry_layout::interop::or_max_rows(*plan_options, output.rows());
        let plan = (Routing::Ids(topk_idx, experts), &plan_options);
        self.plan_and_dispatch_from(plan, None, input, output, options)
    }

    pub(crate) fn request_plan<'a>(
        &'a self,
        context: &LaunchContext,
        routing: Routing<'a>,
        options: &PlanOptions<'a>,
    ) -> Result<PlanRequest<'a>> {
        PlanRequest::new(context, &*self.state.transport, &self.state.nodes, routing, options)
    }

    /// Counts the rows of a plan with the peers, and waits for the result.
    pub(crate) fn count(&self, context: &LaunchContext, request: &PlanRequest) -> Result<PlanSize> {
        request.queue_count(context)?;
        self.state.await_device()?;
        self.state.check()?;
        Ok(request.counted_size(context))
    }

    /// Sends `input`, `[tokens, hidden]` of any type, to the ranks that hold the tokens' experts.
    /// `output` is `[plan.rows(), hidden]`. With a row per token, the call is fastest if `output`
    /// is [lent](Group::lend).
    pub fn dispatch(
        &mut self,
        plan: &Plan,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<()> {
        self.call(|context| {
            let args = check_dispatch(context, plan, input, output, options)?;
            self.state.transport.dispatch(context, args)
        })
    }

    /// Sums each token's rows of `input`, `[plan.rows(), hidden]` of BF16, FP16 or FP32, into
    /// `output`, `[tokens, hidden]`. With a row per token and no weights, it is fastest if `input`
    /// is lent.
    ///
    /// The order of the sum is fixed, so the result depends only on the input and the topology:
    ///
    /// 1. Each rank that received the token makes one *partial sum*. With a row per token and no
    ///    weights, that is simply its row. Otherwise it is the sum of `weight * row` over that
    ///    rank's rows of the token, as fused multiply-adds in slot order, rounded to the input's
    ///    type.
    /// 2. Across nodes, each node adds its ranks' partial sums in `f32` in rank order, and rounds
    ///    them to one partial sum for the node.
    /// 3. The token's source rank adds, in `f32`, the biases and then the partial sums in the order
    ///    of their ranks or nodes. It rounds the total once, to nearest even.
    ///
    /// A token that went nowhere gets the sum of its biases, or 0.
    pub fn combine(
        &mut self,
        plan: &Plan,
        input: &Tensor,
        output: &mut Tensor,
        options: CombineOptions,
    ) -> Result<()> {
        self.call(|context| {
            let options = match self.is_invariant {
                true => ferry_layout::invariant(plan, options)
                    .map_err(|it| Error::invalid(INVARIANT, it))?,
                false => options,
            };
            ferry_layout::combine(context, &*self.state.transport, plan, input, output, options)
        })
    }

    /// Sends new weights, `[tokens, topk]` of `f32`, along an existing plan. The result has the
    /// form of [`Plan::weights`].
    pub fn dispatch_weights(&mut self, plan: &Plan, weights: &Tensor) -> Result<Tensor> {
        self.call(|context| {
            ferry_layout::dispatch_weights(context, &*self.state.transport, plan, weights)
        })
    }

    /// The reverse of [`Group::dispatch_weights`], for the weights' gradients. It takes values in
    /// the shape of [`Plan::weights`], and returns `[tokens, topk]`.
    ///
    /// With a row per token, a slot gets the sum of its values on the ranks that hold the token,
    /// grouped by node as in [`Group::combine`]. With a row per expert it gets the value of its
    /// expert's row, or 0 if it was not routed.
    pub fn combine_weights(&mut self, plan: &Plan, weights: &Tensor) -> Result<Tensor> {
        self.call(|context| {
            ferry_layout::combine_weights(context, &*self.state.transport, plan, weights)
        })
    }
}
