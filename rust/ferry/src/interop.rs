//! What Ferry's own Python packages, command and tests need beyond the public API. Any release may
//! change it.

pub mod dense;
pub mod diagnostics;
pub mod emulation;
pub mod fault_injection;

use std::sync::atomic::Ordering;

use ferry_core::{DType, Result, check_limit};
pub use ferry_executor::interop::{allocate_in_captures, capabilities, is_idle, move_to_stream};
pub use ferry_executor::simulator::{Simulation, SimulationOptions};
use ferry_executor::{CaptureGuard, Tensor};
pub use ferry_layout::interop::{
    PlanCopies, copy_tables, in_slot_order, keep_weights, sent_ids, slot_row, with_slot_rows,
    without_node_sums,
};
use ferry_layout::{CallerTables, DispatchOptions, Layout, Plan, PlanOptions};
pub use ferry_layout::{PlanSize, Routing};
use ferry_low_latency::{LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, combine, dispatch};
pub use ferry_low_latency::{returns_of, with_plan_tables};
use ferry_membership::Request;

use crate::budget::default_low_latency_sms;
use crate::group::Group;
pub use crate::in_flight::OwnedInFlight;

/// More methods of [`Group`].
pub trait GroupExt {
    /// Computes a layout into the caller's tensors, which have the shapes of a [`Layout`]'s: the
    /// tokens per rank, the tokens per expert, and each token's ranks.
    fn count_tokens(&mut self, topk_idx: &Tensor, outputs: [&mut Tensor; 3]) -> Result<()>;

    /// A layout that routes by the caller's tokens per expert and each token's ranks. `topk_idx`
    /// travels with the tokens, but does not decide where they go.
    fn given_layout(&mut self, topk_idx: &Tensor, given: [&Tensor; 2]) -> Result<Layout>;

    /// The first half of a [`Group::plan`] with exact sizes: counts the rows with the peers, and waits.
    fn count_rows(&mut self, routing: Routing, options: &PlanOptions) -> Result<PlanSize>;

    /// [`Group::plan_and_dispatch`] from ids or from a layout. `size` is what [`GroupExt::count_rows`]
    /// found for the same routing and options. Without it the options must have `max_rows`.
    fn plan_and_dispatch_from(
        &mut self,
        plan: (Routing, &PlanOptions),
        size: Option<PlanSize>,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<Plan>;

    /// Whether later calls send small batches eagerly, as they do by default. All ranks must choose
    /// alike. Tests turn it off to reach the protocols for large batches with small ones.
    fn set_eager(&mut self, is_eager: bool);

    /// The SM budget, if the caller has set one.
    fn chosen_sms(&self) -> Option<usize>;

    /// Undoes [`Group::set_sms`] and the option of that name, so that later calls get the defaults.
    fn unset_sms(&mut self);

    /// The most SMs that a low-latency call now takes.
    fn low_latency_sms(&self) -> usize;

    /// [`Group::send_dispatch`], with a result that borrows nothing.
    fn send_dispatch_owned(
        &mut self,
        request: LowLatencyDispatch,
    ) -> Result<OwnedInFlight<LowLatencyPlan>>;

    /// [`Group::send_combine`], with a result that borrows nothing.
    fn send_combine_owned(&mut self, request: LowLatencyCombine) -> Result<OwnedInFlight<()>>;

    /// Lets queued calls run on after the group is dropped, instead of aborting them. A garbage
    /// collector may drop a group while their results are still wanted.
    fn outlast_drop(&self);

    /// The size of the arena.
    fn arena_bytes(&self) -> usize;

    /// [`Group::lend`], but `None` where that would return an ordinary tensor.
    fn try_lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Option<Tensor>>;

    /// Tells the peers that this rank will not make its next call.
    fn refuse(&mut self);

    /// Whether any rank is known to have failed.
    fn has_failed(&self) -> bool;

    /// Whether a method has returned the group's failure already.
    fn has_reported(&self) -> bool;

    /// Whether a peer has begun a recovery, and is waiting for this rank to join it.
    fn is_awaited(&self) -> bool;

    /// [`Group::recover`], which also masks `ranks` or unmasks them. A rank is unmasked only if all
    /// ranks ask for that, itself included.
    fn set_masked(&mut self, ranks: &[usize], is_masked: bool) -> Result<()>;
}

impl GroupExt for Group {
    fn count_rows(&mut self, routing: Routing, options: &PlanOptions) -> Result<PlanSize> {
        self.call(|context| self.count(context, &self.request_plan(context, routing, options)?))
    }

    fn plan_and_dispatch_from(
        &mut self,
        plan: (Routing, &PlanOptions),
        size: Option<PlanSize>,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<Plan> {
        self.plan_and_dispatch_with(plan, size, input, output, options)
    }

    fn set_eager(&mut self, is_eager: bool) {
        self.is_eager = is_eager;
    }

    fn chosen_sms(&self) -> Option<usize> {
        self.sms.map(|sms| sms as usize)
    }

    fn unset_sms(&mut self) {
        self.sms = None;
    }

    fn low_latency_sms(&self) -> usize {
        self.sms.unwrap_or_else(|| default_low_latency_sms(&self.state.budget)) as usize
    }

    fn count_tokens(&mut self, topk_idx: &Tensor, outputs: [&mut Tensor; 3]) -> Result<()> {
        let outputs = outputs.map(|output| &*output);
        self.layout_with(topk_idx, outputs[1].rows(), CallerTables::Written(outputs)).map(drop)
    }

    fn given_layout(&mut self, topk_idx: &Tensor, given: [&Tensor; 2]) -> Result<Layout> {
        self.layout_with(topk_idx, given[0].rows(), CallerTables::Given(given))
    }

    fn send_dispatch_owned(
        &mut self,
        request: LowLatencyDispatch,
    ) -> Result<OwnedInFlight<LowLatencyPlan>> {
        self.send(|context, slots| dispatch(context, slots, request))
    }

    fn send_combine_owned(&mut self, request: LowLatencyCombine) -> Result<OwnedInFlight<()>> {
        self.send(|context, slots| combine(context, slots, request, true))
    }

    fn try_lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Option<Tensor>> {
        self.state.try_lend(rows, columns, dtype)
    }

    fn outlast_drop(&self) {
        self.state.window.let_calls_finish();
    }

    fn arena_bytes(&self) -> usize {
        self.state.window.layout().arena.len()
    }

    fn refuse(&mut self) {
        let _guard = CaptureGuard::take(self.device());
        // A recovery that fails leaves its error for the next call.
        let _ = self.recover_if_due();
        self.state.refuse();
    }

    fn has_failed(&self) -> bool {
        self.state.health.has_failed() || self.state.health.has_peer_failed()
    }

    fn has_reported(&self) -> bool {
        self.state.is_reported.load(Ordering::Relaxed)
    }

    fn is_awaited(&self) -> bool {
        self.state.threads.control.is_recovery_due()
    }

    fn set_masked(&mut self, ranks: &[usize], is_masked: bool) -> Result<()> {
        for &rank in ranks {
            check_limit("the rank to mask", rank, 0, self.ranks() as u32 - 1)?;
        }
        let (ranks, request) =
            (ranks.iter().copied().collect(), Request { step: u64::MAX, ..Request::default() });
        let request = match is_masked {
            true => Request { mask: ranks, ..request },
            false => Request { unmask: Some(ranks), ..request },
        };
        self.regroup(request).map(drop)
    }
}
