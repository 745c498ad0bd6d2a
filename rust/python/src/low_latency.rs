//! The calls of low-latency mode.
//!
//! Host time counts on this path. Arguments are keywords of plain functions and methods, which
//! Python passes without building a tuple or a dictionary, as it would for a constructor.
#![forbid(unsafe_code)]

use std::sync::OnceLock;

use ferry::interop::{self, GroupExt, OwnedInFlight};
use ferry::{Error, Group, LowLatencyCombine, LowLatencyDispatch};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::group::{LaunchConfig, NativeGroup};
use crate::signals;
use crate::tensors::Object;

/// [`ferry::Cast`] for Python.
#[pyclass(frozen, from_py_object, module = "ferry_ep._native")]
#[derive(Clone, Copy)]
pub enum Cast {
    #[pyo3(name = "FP8")]
    Fp8,
    #[pyo3(name = "FP8_POWER_OF_TWO")]
    Fp8PowerOfTwo,
    #[pyo3(name = "FP8_UE8M0")]
    Fp8Ue8m0,
}

impl From<Cast> for ferry::Cast {
    fn from(cast: Cast) -> Self {
        match cast {
            Cast::Fp8 => Self::Fp8,
            Cast::Fp8PowerOfTwo => Self::Fp8PowerOfTwo,
            Cast::Fp8Ue8m0 => Self::Fp8Ue8m0,
        }
    }
}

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
/// `cast` has the cast and the tensor for its scales. `rows_per_expert`, `source_token` and
/// `source_range` receive the tables of [`ferry::LowLatencyPlan`] with those names.
#[pyfunction]
#[pyo3(signature = (
    group, launch, input, topk_idx, *, max_tokens, experts, output, cast, rows_per_expert,
    source_token, source_range, expert_load, wait_ns, is_split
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
    cast: Option<(Cast, Object<'py>)>,
    rows_per_expert: &Object<'py>,
    source_token: &Object<'py>,
    source_range: &Object<'py>,
    expert_load: Option<&Object<'py>>,
    wait_ns: Option<&Object<'py>>,
    is_split: bool,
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
    let mut scaling = match &cast {
        Some((cast, scales)) => Some((*cast, reader.packed_scales("the scales", scales)?)),
        None => None,
    };
    let mut loads = reader.optional("cumulative_local_expert_recv_stats", expert_load)?;
    let mut waits = reader.optional("dispatch_wait_recv_cost_stats", wait_ns)?;

    let mut request = LowLatencyDispatch::new(&x, &ids, experts, &mut rows).max_tokens(max_tokens);
    if let Some((cast, scales)) = &mut scaling {
        request = request.cast((*cast).into(), scales);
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
    let scales = cast.as_ref().map(|(_, scales)| scales);
    let used = [output, rows_per_expert, source_token, source_range];
    let used = used.into_iter().chain(scales).chain(expert_load).chain(wait_ns);
    let in_flight = InFlight::new(plan.clone_ref(py), Sent::Dispatch(call), used);
    Ok((plan, Some(in_flight)))
}

#[pymethods]
impl LowLatencyPlan {
    /// Queues a combine, or with `is_split` only its send half, which is then returned.
    #[pyo3(signature = (launch, input, topk_idx, weights, *, output, wait_ns, is_split))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn combine<'py>(
        this: &Bound<'py, Self>,
        launch: LaunchConfig,
        input: &Object<'py>,
        topk_idx: &Object<'py>,
        weights: &Object<'py>,
        output: &Object<'py>,
        wait_ns: Option<&Object<'py>>,
        is_split: bool,
    ) -> PyResult<Option<InFlight>> {
        let (py, Self { plan, group }) = (this.py(), this.get());
        let (native, reader) = (group.get(), &group.get().reader);
        let plan =
            plan.get().ok_or_else(|| invalid("the handle", "its dispatch's hook has not run"))?;
        let (x, mut sums) = (reader.read("x", input)?, reader.read("out", output)?);
        let factors = reader.read("topk_weights", weights)?;
        let ids = reader.read("topk_idx", topk_idx)?;
        let mut waits = reader.optional("combine_wait_recv_cost_stats", wait_ns)?;

        let mut request = LowLatencyCombine::new(plan, &x, &factors, &mut sums).topk_idx(&ids);
        if let Some(waits) = &mut waits {
            request = request.wait_ns(waits);
        }
        if !is_split {
            return native
                .call(py, launch, |group| group.low_latency_combine(request))
                .map(|()| None);
        }
        let call = native.call(py, launch, |group| group.send_combine_owned(request))?;
        let used = [topk_idx, weights, output].into_iter().chain(wait_ns);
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
