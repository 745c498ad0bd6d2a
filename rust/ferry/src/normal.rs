//! A group's calls in normal mode, for training and prefill.

use ferry_core::Result;
use ferry_executor::Tensor;
use ferry_layout::{
    CallerTables, CombineOptions, DispatchOptions, Layout, Plan, PlanOptions, PlanRequest,
    check_combine, check_dispatch,
};

use crate::Group;

impl Group {
    /// Finds where this rank's tokens go, without waiting for a peer.
    ///
    /// `topk_idx` is `[tokens, topk]` of `i32` or `i64`, and -1 is an unused slot. Any other id
    /// outside `0..experts` is not routed, and [`Group::synchronize`] reports it.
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

    /// Exchanges the ranks' layouts. Unless [`PlanOptions::max_rows`] is given, the host waits
    /// here for the number of rows.
    pub fn plan(&mut self, layout: &Layout, options: &PlanOptions) -> Result<Plan> {
        let transport = &*self.state.transport;
        self.call(|context| {
            let request = PlanRequest::new(context, layout, options)?;
            let size = match request.given_size() {
                Some(size) => size,
                None => {
                    request.queue_count(context, transport)?;
                    self.state.await_device()?;
                    self.state.check()?;
                    request.counted_size(context)
                }
            };
            request.allocate(context, size)?.queue(context, transport)
        })
    }

    /// Sends `input`, `[tokens, hidden]` of any type, to the ranks that hold the tokens' experts.
    /// `output` is `[plan.rows(), hidden]`. With a row per rank, it is fastest if that is lent.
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
    /// `output`, `[tokens, hidden]`. With a row per rank and no weights, it is fastest if `input`
    /// is lent.
    ///
    /// A token's result is the sum in `f32` of its biases and then of each holder's share in rank
    /// order, rounded once to nearest even. A share is the holder's row. With weights or a row per
    /// expert, it is the sum of `weight * row` over the holder's rows, as fused multiply-adds in
    /// slot order, rounded to the input's type. A token that went nowhere gets its biases, or 0.
    ///
    /// Across nodes, the shares of each node are first summed and rounded in that way, and those
    /// sums take the shares' place, in node order.
    pub fn combine(
        &mut self,
        plan: &Plan,
        input: &Tensor,
        output: &mut Tensor,
        options: CombineOptions,
    ) -> Result<()> {
        self.call(|context| {
            let args = check_combine(context, plan, input, output, options)?;
            self.state.transport.combine(context, args)
        })
    }

    /// Sends `[tokens, topk]` values of `f32` along a kept plan. They arrive as [`Plan::weights`]
    /// describes.
    pub fn dispatch_weights(&mut self, plan: &Plan, weights: &Tensor) -> Result<Tensor> {
        self.call(|context| {
            ferry_layout::dispatch_weights(context, &*self.state.transport, plan, weights)
        })
    }

    /// The reverse, as the weights' gradients need it: takes values in the shape of
    /// [`Plan::weights`], and returns `[tokens, topk]`.
    ///
    /// With a row per rank, a slot gets the sum of its values on the token's holders, grouped by
    /// node as in [`Group::combine`]. With a row per expert it gets the value of its expert's row, or 0.
    pub fn combine_weights(&mut self, plan: &Plan, weights: &Tensor) -> Result<Tensor> {
        self.call(|context| {
            ferry_layout::combine_weights(context, &*self.state.transport, plan, weights)
        })
    }
}
