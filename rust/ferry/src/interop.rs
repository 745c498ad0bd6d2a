//! What Ferry's own Python packages, command and tests need beyond the public API. Any release may
//! change it.

pub mod dense;
pub mod diagnostics;
pub mod emulation;
pub mod fault_injection;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferry_core::{DType, Kernel, Result, abi};
pub use ferry_executor::interop::{
    allocate_in_captures, capabilities, cpu_on_fabric, domain, is_idle, is_in_foreign_graph,
    move_to_stream,
};
pub use ferry_executor::simulator::{Simulation, SimulationOptions};
pub use ferry_executor::{Arena, ArenaBlock, Domain, FabricDouble, FabricHandle, Probe};
use ferry_executor::{CaptureGuard, Grid, Tensor};
pub use ferry_layout::interop::{
    PlanCopies, copy_tables, in_slot_order, keep_weights, sent_ids, slot_row, with_slot_rows,
    without_node_sums,
};
use ferry_layout::{CallerTables, DispatchOptions, Layout, Plan, PlanOptions};
pub use ferry_layout::{PlanSize, Routing};
use ferry_low_latency::{LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, dispatch};
pub use ferry_low_latency::{returns_of, with_plan_tables};
use ferry_membership::{Ranks, Request};

use crate::budget::default_low_latency_sms;
pub use crate::budget::nvlink_gbps;
use crate::group::Group;
pub use crate::in_flight::OwnedInFlight;
use crate::options::GroupOptions;

/// For a framework that makes its own tensors in [`GroupExt::arena`], and never calls [`Group::lend`].
/// All such groups of a process on one GPU then share the default arena, whatever their devices.
pub fn lent_by_framework(mut options: GroupOptions) -> GroupOptions {
    options.is_lent_by_framework = true;
    options
}

/// Says that a rank will receive at most `bytes` in a call. On one node, the default staging is then
/// smaller if that is enough for such calls. Larger calls still work.
pub fn expecting_bytes(mut options: GroupOptions, bytes: usize) -> GroupOptions {
    options.expected_bytes = Some(bytes);
    options
}

/// Keeps each node on one host, because the caller has not passed `option`. On an NVLink domain of
/// several hosts, a warning names it.
pub fn without_mnnvl(mut options: GroupOptions, option: &'static str) -> GroupOptions {
    options.mnnvl_withheld_by = Some(option);
    options
}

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

    /// The arena, unless its size is 0 or the group is suspended. It may be another after a resume.
    fn arena(&self) -> Option<Arc<Arena>>;

    /// [`Group::suspend`], for a framework that has `lent` tensors of its own in the arena.
    fn suspend_counting(&mut self, lent: usize) -> Result<()>;

    /// The size of the arena.
    fn arena_bytes(&self) -> usize;

    /// Tells the peers that this rank will not make its next call.
    fn refuse(&mut self);

    /// Whether any rank is known to have failed.
    fn has_failed(&self) -> bool;

    /// Whether a method has returned the group's failure already.
    fn has_reported(&self) -> bool;

    /// Whether a peer has begun a recovery, and is waiting for this rank to join it.
    fn is_awaited(&self) -> bool;

    /// [`Group::recover`], which also masks `ranks` or unmasks them. A rank is unmasked only if all
    /// ranks ask for that, itself included, or a new process for it is ready to be admitted.
    fn set_masked(&mut self, ranks: &[usize], is_masked: bool) -> Result<()>;

    /// Queues a kernel that writes 1 to `mask` for each masked rank, and 0 for the others. If an
    /// earlier call has failed by then, the rank at fault gets a 1 too. It needs no peer.
    fn query_mask(&mut self, mask: &mut Tensor) -> Result<()>;
}

impl GroupExt for Group {
    fn count_rows(&mut self, routing: Routing, options: &PlanOptions) -> Result<PlanSize> {
        self.call(|context| self.count(context, &self.request_plan(context, routing, options)?))
    }

    fn plan_and_dispatch_from(
        &mut self,
        (routing, plan_options): (Routing, &PlanOptions),
        size: Option<PlanSize>,
        input: &Tensor,
        output: &mut Tensor,
        options: DispatchOptions,
    ) -> Result<Plan> {
        self.call(|context| {
            let request = self.request_plan(context, routing, plan_options)?;
            request.plan_and_dispatch(context, size, input, output, options)
        })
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
        self.sms.unwrap_or_else(|| default_low_latency_sms(&self.state.charter.budget)) as usize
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
        self.send(|context, slots| self.check_combine(context, slots, request, true))
    }

    fn arena_bytes(&self) -> usize {
        self.state.window.layout().arena.len()
    }

    fn outlast_drop(&self) {
        self.state.window.let_calls_finish();
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        self.state.window.arena()
    }

    fn suspend_counting(&mut self, lent: usize) -> Result<()> {
        self.suspend_with(lent)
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
        let device = self.device().clone();
        let _guard = CaptureGuard::take(&device);
        let ranks = self.check_ranks("the rank to mask", ranks)?;
        let request = Request { step: u64::MAX, ..Request::default() };
        let request = match is_masked {
            true => Request { mask: ranks.clone(), ..request },
            // A rank stays masked if one member keeps it so. The vote then does not wait for an old
            // process that may still be alive, when a new one is ready for its place.
            false => Request {
                unmask: Some(&ranks - &self.state.threads.control.applicants()),
                ..request
            },
        };
        if self.regroup(request, &Ranks::new())?.are_all_unmasking && !self.masked().is_empty() {
            self.admit_among(&ranks, 0)?;
        }
        Ok(())
    }

    fn query_mask(&mut self, mask: &mut Tensor) -> Result<()> {
        let (context, peers) = (self.state.context(1), self.state.window.peers());
        self.state.check_awake()?;
        let mask = context.operand("the mask", mask).dtype(&[DType::I32])?;
        let args = abi::QueryMaskArgs {
            window: context.window.header(),
            status: peers.status,
            mask: mask.shape(self.ranks(), 1, "[ranks, 1]")?.address()?,
            rank: peers.rank,
            ranks: peers.ranks,
        };
        context.launch(Kernel::QueryMask(args), Grid { blocks: 1, warps: 1, shared_bytes: 0 })
    }
}
