//! The calls of low-latency mode.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ferry::{
    Cast, Error, Group, InFlight, LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, Tensor,
};
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::group::{NativeGroup, Site};
use crate::signals;
use crate::tensors::Object;

type SharedPlan = Arc<OnceLock<LowLatencyPlan>>;

#[allow(clippy::large_enum_variant, reason = "a box would cost host time")]
enum Half {
    Dispatch(InFlight<'static, LowLatencyPlan>),
    Combine(InFlight<'static, ()>),
}

/// A call that is not received yet. Its fields are dropped in this order, which receives it.
struct Unreceived {
    half: Half,
    _borrowed: (Box<Outputs>, SharedPlan),
    /// The memory behind those.
    _objects: Vec<Py<PyAny>>,
}

/// What a receive half uses.
struct Outputs {
    rows: Tensor,
    /// A dispatch's scales and each expert's load, or a combine's weights and ids.
    others: [Option<Tensor>; 2],
    wait_ns: Option<Tensor>,
}

/// A low-latency call, and the plan that it makes or follows.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Step {
    unreceived: Mutex<Option<Unreceived>>,
    plan: SharedPlan,
    native: Py<NativeGroup>,
}

/// # Safety
///
/// The result must not be used once the owner of `value` has dropped it.
unsafe fn unbounded<T>(value: *mut T) -> &'static mut T {
    // SAFETY: the caller's promise.
    unsafe { &mut *value }
}

#[pymethods]
impl Step {
    /// `shape` has the most tokens and the experts. `outputs` has the rows, their scales, and the
    /// place of a [`Cast`] among its kinds.
    #[new]
    #[allow(clippy::too_many_arguments, reason = "a class for them would cost host time")]
    fn dispatch(
        native: Bound<'_, NativeGroup>,
        site: Site,
        input: Object,
        topk_idx: Object,
        shape: (usize, usize),
        outputs: (Object, Option<Object>, u8),
        tables: (Object, Object, Object),
        statistics: (Option<Object>, Option<Object>),
        is_split: bool,
    ) -> PyResult<Self> {
        let ((max_tokens, experts), (rows, scales, cast)) = (shape, outputs);
        let ((counts, tokens, ranges), (load, wait_ns)) = (tables, statistics);
        let (py, reader) = (native.py(), &native.get().reader);
        let (x, ids) = (reader.read("x", &input)?, reader.read("topk_idx", &topk_idx)?);
        let tables = [
            reader.read("a table", &counts)?,
            reader.read("a table", &tokens)?,
            reader.read("a table", &ranges)?,
        ];
        let mut outputs = Box::new(Outputs {
            rows: reader.read("the output", &rows)?,
            others: [
                scales
                    .as_ref()
                    .map(|scales| reader.packed_scales("the scales", scales))
                    .transpose()?,
                reader.optional("cumulative_local_expert_recv_stats", load.as_ref())?,
            ],
            wait_ns: reader.optional("dispatch_wait_recv_cost_stats", wait_ns.as_ref())?,
        });
        // SAFETY: the box outlives the call, or goes into `Unreceived` behind it.
        let Outputs { rows: output, others: [output_scales, loads], wait_ns: waits } =
            unsafe { unbounded(&raw mut *outputs) };
        let cast = [Cast::Fp8, Cast::Fp8PowerOfTwo, Cast::Fp8Ue8m0][usize::from(cast.min(2))];
        let request = LowLatencyDispatch::new(&x, &ids, experts, output)
            .max_tokens(max_tokens)
            .tables(tables);
        let request =
            output_scales.iter_mut().fold(request, |request, scales| request.cast(cast, scales));
        let request = loads.iter_mut().fold(request, LowLatencyDispatch::expert_load);
        let request = waits.iter_mut().fold(request, LowLatencyDispatch::wait_ns);
        let plan = SharedPlan::default();
        let half = native.get().call(py, site, |group| match is_split {
            true => group.send_dispatch(request).map(|call| Some(Half::Dispatch(call))),
            false => group.low_latency_dispatch(request).map(|made| plan.set(made).ok().and(None)),
        })?;
        let objects = [Some(rows), scales, Some(counts), Some(tokens), Some(ranges), load, wait_ns];
        Ok(Self::new(native.unbind(), plan, half, outputs, objects))
    }

    fn combine(
        &self,
        site: Site,
        inputs: (Object, Object, Object),
        output: Object,
        wait_ns: Option<Object>,
        is_split: bool,
    ) -> PyResult<Self> {
        let (input, topk_idx, weights) = inputs;
        let (py, native) = (input.py(), self.native.get());
        let plan = self
            .plan
            .get()
            .ok_or_else(|| invalid("the handle", "its dispatch's hook has not run"))?;
        let x = native.reader.read("x", &input)?;
        let mut outputs = Box::new(Outputs {
            rows: native.reader.read("out", &output)?,
            others: [
                Some(native.reader.read("topk_weights", &weights)?),
                Some(native.reader.read("topk_idx", &topk_idx)?),
            ],
            wait_ns: native.reader.optional("combine_wait_recv_cost_stats", wait_ns.as_ref())?,
        });
        // SAFETY: the box and the shared plan outlive the call, or go into `Unreceived` behind it.
        let (borrowed, plan) =
            unsafe { (unbounded(&raw mut *outputs), &*std::ptr::from_ref(plan)) };
        let Outputs { rows, others: [Some(by_slot), Some(ids)], wait_ns: waits } = borrowed else {
            unreachable!("both are set above")
        };
        let request = LowLatencyCombine::new(plan, &x, by_slot, rows).topk_idx(ids);
        let request = waits.iter_mut().fold(request, LowLatencyCombine::wait_ns);
        let half = native.call(py, site, |group| match is_split {
            true => group.send_combine(request).map(|call| Some(Half::Combine(call))),
            false => group.low_latency_combine(request).map(|()| None),
        })?;
        let objects = [Some(topk_idx), Some(weights), Some(output), wait_ns];
        Ok(Self::new(self.native.clone_ref(py), self.plan.clone(), half, outputs, objects))
    }

    /// For the handle's tensors to hold. The call itself holds them, and would never be dropped.
    fn plan_only(&self, py: Python<'_>) -> Self {
        Self {
            unreceived: Mutex::default(),
            plan: self.plan.clone(),
            native: self.native.clone_ref(py),
        }
    }

    fn receive(&self, py: Python<'_>, site: Site) -> PyResult<()> {
        let call = self.take();
        let finish = |_: &mut Group| {
            let Unreceived { half, _borrowed, _objects } =
                call.ok_or_else(|| Error::invalid("the hook", "it has run already"))?;
            match half {
                Half::Dispatch(call) => call.receive().map(|plan| _ = self.plan.set(plan))?,
                Half::Combine(call) => call.receive()?,
            }
            Ok(_objects)
        };
        self.native.get().call(py, site, finish).map(drop)
    }
}

impl Step {
    fn new<'py>(
        native: Py<NativeGroup>,
        plan: SharedPlan,
        half: Option<Half>,
        outputs: Box<Outputs>,
        objects: impl IntoIterator<Item = Option<Object<'py>>>,
    ) -> Self {
        let unreceived = half.map(|half| Unreceived {
            half,
            _borrowed: (outputs, plan.clone()),
            _objects: objects.into_iter().flatten().map(Bound::unbind).collect(),
        });
        Self { unreceived: Mutex::new(unreceived), plan, native }
    }

    fn take(&self) -> Option<Unreceived> {
        self.unreceived.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.take().into_iter().for_each(signals::release);
    }
}
