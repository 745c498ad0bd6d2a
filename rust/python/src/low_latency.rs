//! The calls of low-latency mode.
//!
//! Host time counts on this path. Arguments are keywords of plain functions and methods, which
//! Python passes without building a tuple or a dictionary, as it would for a constructor.
#![forbid(unsafe_code)]

use std::sync::OnceLock;

use ferry::interop::{self, GroupExt, OwnedInFlight};
use ferry::{Error, Group, LowLatencyCombine, LowLatencyDispatch, Ready};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::formats::ScalesAndPayloadArgs;
use crate::group::{LaunchConfig, NativeGroup};
use crate::signals;
use crate::tensors::Object;

/// What a low-latency dispatch delivered, for combines to follow.
///
/// It refers to no torch tensor, so a tensor may refer to it without making a cycle.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct LowLatencyPlan {
    /// Empty until the receive half of the dispatch is queued.
    plan: OnceLock<ferry::LowLatencyPlan>,
    group: Py<NativeGroup>,
}

/// Queues a dispatch, or with `is_split` only its send half, which is then returned beside the
/// plan.
///
/// `rows_per_expert`, `source_token` and `source_range` receive the tables of
/// [`ferry::LowLatencyPlan`] with those names.
#[pyfunction]
#[pyo3(signature = (
    group, launch, input, topk_idx, *, max_tokens, experts, output, extras, rows_per_expert,
    source_token, source_range, expert_load, wait_ns, is_split, arrived=None
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn low_latency_dispatch<'py>(
    group: &Bound<'py, NativeGroup>,
    launch: LaunchConfig,
    input: &Object<'py>,
    topk_idx: &Object<'py>,
    max_tokens: usize,
    experts: usize,
    output: &Object<'py>,
    extras: Option<ScalesAndPayloadArgs<'py>>,
    rows_per_expert: &Object<'py>,
    source_token: &Object<'py>,
    source_range: &Object<'py>,
    expert_load: Option<&Object<'py>>,
    wait_ns: Option<&Object<'py>>,
    is_split: bool,
    arrived: Option<&Object<'py>>,
) -> PyResult<(Py<LowLatencyPlan>, Option<InFlight>)> {
    let (py, native) = (group.py(), group.get());
    let reader = &native.reader;
    let (x, ids) = (reader.read("x", input)?, reader.read("topk_idx", topk_idx)?);
    let tables = [
        reader.read("a table", rows_per_expert)?,
        reader.read("a table", source_token)?,
        reader.read("a table", source_range)?,
    ];
    let mut rows = reader.read("the output", output)?;
    let mut beside_rows = extras.as_ref().map(|it| it.read(reader, true)).transpose()?;
    let mut counters = reader.optional("arrived", arrived)?;
    let mut loads = reader.optional("cumulative_local_expert_recv_stats", expert_load)?;
    let mut waits = reader.optional("dispatch_wait_recv_cost_stats", wait_ns)?;

    let mut request = LowLatencyDispatch::new(&x, &ids, experts, &mut rows).max_tokens(max_tokens);
    if let Some(beside_rows) = &mut beside_rows {
        request = beside_rows.add_to_low_latency(request);
    }
    if let Some(counters) = &mut counters {
        request = request.arrived(counters);
    }
    if let Some(loads) = &mut loads {
        request = request.expert_load(loads);
    }
    if let Some(waits) = &mut waits {
        request = request.wait_ns(waits);
    }
    let request = interop::with_plan_tables(request, tables);

    let new_plan = |plan| Py::new(py, LowLatencyPlan { plan, group: group.clone().unbind() });
    if !is_split {
        let plan = native.call(py, launch, |group| group.low_latency_dispatch(request))?;
        return Ok((new_plan(plan.into())?, None));
    }
    let plan = new_plan(OnceLock::new())?;
    let call = native.call(py, launch, |group| group.send_dispatch_owned(request))?;
    let used = [output, rows_per_expert, source_token, source_range];
    let used = used.into_iter().chain(extras.iter().flat_map(ScalesAndPayloadArgs::outputs));
    let used = used.chain(expert_load).chain(wait_ns).chain(arrived);
    let in_flight = InFlight::new(plan.clone_ref(py), Sent::Dispatch(call), used);
    Ok((plan, Some(in_flight)))
}

/// `ferry_ep.Ready`.
#[derive(FromPyObject)]
pub struct ReadyArgs<'py> {
    counters: Object<'py>,
    threshold: u32,
    block_rows: Option<usize>,
    sms: Option<usize>,
}

#[pymethods]
impl LowLatencyPlan {
    /// Queues a combine, or with `is_split` only its send half, which is then returned.
    #[pyo3(signature = (
        launch, input, topk_idx, weights, *, output, wait_ns, is_split, is_fp8=false, ready=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn combine<'py>(
        this: &Bound<'py, Self>,
        launch: LaunchConfig,
        input: &Object<'py>,
        topk_idx: Option<&Object<'py>>,
        weights: &Object<'py>,
        output: &Object<'py>,
        wait_ns: Option<&Object<'py>>,
        is_split: bool,
        is_fp8: bool,
        ready: Option<ReadyArgs<'py>>,
    ) -> PyResult<Option<InFlight>> {
        let (py, Self { plan, group }) = (this.py(), this.get());
        let (native, reader) = (group.get(), &group.get().reader);
        let plan =
            plan.get().ok_or_else(|| invalid("the handle", "its dispatch's hook has not run"))?;
        let (x, mut sums) = (reader.read("x", input)?, reader.read("out", output)?);
        let factors = reader.read("topk_weights", weights)?;
        let ids = reader.optional("topk_idx", topk_idx)?;
        let counters =
            reader.optional("the ready counters", ready.as_ref().map(|it| &it.counters))?;
        let mut waits = reader.optional("combine_wait_recv_cost_stats", wait_ns)?;

        let mut request = LowLatencyCombine::new(plan, &x, &factors, &mut sums);
        request = ids
            .iter()
            .fold(if is_fp8 { request.fp8() } else { request }, LowLatencyCombine::topk_idx);
        if let Some((counters, args)) = counters.as_ref().zip(ready.as_ref()) {
            let ready = Ready::new(counters, args.threshold);
            let ready = args.block_rows.into_iter().fold(ready, Ready::block_rows);
            request = request.when_ready(args.sms.into_iter().fold(ready, Ready::sms));
        }
        if let Some(waits) = &mut waits {
            request = request.wait_ns(waits);
        }
        if !is_split {
            return native
                .call(py, launch, |group| group.low_latency_combine(request))
                .map(|()| None);
        }
        let call = native.call(py, launch, |group| group.send_combine_owned(request))?;
        // A send half that follows counters may read its input until the receive half is queued.
        let awaited = ready.iter().flat_map(|ready| [&ready.counters, input]);
        let used = [weights, output].into_iter().chain(topk_idx).chain(wait_ns).chain(awaited);
        Ok(Some(InFlight::new(this.clone().unbind(), Sent::Combine(call), used)))
    }
}

/// A low-latency call whose send half is queued. Dropping it queues the receive half.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct InFlight {
    /// `None` once received.
    unreceived: Mutex<Option<Unreceived>>,
    /// The plan that this dispatch fills, or that this combine follows.
    plan: Py<LowLatencyPlan>,
}

/// The fields are dropped in this order, so the receive half is queued before torch frees its
/// tensors.
struct Unreceived {
    call: Sent,
    /// The torch tensors whose memory the receive half uses.
    tensors: Vec<Py<PyAny>>,
}

#[allow(clippy::large_enum_variant, reason = "a box would cost host time")]
enum Sent {
    Dispatch(OwnedInFlight<ferry::LowLatencyPlan>),
    Combine(OwnedInFlight<()>),
}

impl InFlight {
    fn new<'a, 'py: 'a>(
        plan: Py<LowLatencyPlan>,
        call: Sent,
        tensors: impl Iterator<Item = &'a Object<'py>>,
    ) -> Self {
        let tensors = tensors.map(|tensor| tensor.clone().unbind()).collect();
        Self { unreceived: Mutex::new(Some(Unreceived { call, tensors })), plan }
    }
}

#[pymethods]
impl InFlight {
    /// Queues the receive half.
    fn receive(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<()> {
        let LowLatencyPlan { plan, group } = self.plan.get();
        let unreceived = self.unreceived.lock().take();
        let receive = |_: &mut Group| {
            let Unreceived { call, tensors } =
                unreceived.ok_or_else(|| Error::invalid("the hook", "it has run already"))?;
            match call {
                Sent::Dispatch(call) => _ = plan.set(call.receive()?),
                Sent::Combine(call) => call.receive()?,
            }
            // They are returned so that they are released with the GIL held.
            Ok(tensors)
        };
        group.get().call(py, launch, receive).map(drop)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.unreceived.get_mut().take().into_iter().for_each(signals::release);
    }
}
