//! The calls of [`ferry::interop::dense`], which `deep_ep.HybridEPBuffer` makes around a plan.

use ferry::interop::dense::{self, Choices, PlanSummary, Probs};
use pyo3::prelude::*;

use crate::group::{LaunchConfig, NativeGroup};
use crate::normal::Plan;
use crate::tensors::Object;

/// `choices` is top-k ids if `experts` is given, and else a map. `weights` has the probabilities,
/// whether they are by slot rather than by expert, and the tensor that gets them.
#[pyfunction]
pub fn gather_routing(
    native: &NativeGroup,
    launch: LaunchConfig,
    choices: &Object,
    experts: Option<usize>,
    ids: &Object,
    weights: Option<(Object, bool, Object)>,
) -> PyResult<()> {
    let (py, reader) = (ids.py(), &native.reader);
    let given = reader.read(experts.map_or("routing_map", |_| "topk_idx"), choices)?;
    let choices = experts.map_or(Choices::Map(&given), |experts| Choices::Ids(&given, experts));
    let mut ids = reader.read("an output", ids)?;
    let weights = weights.map(|(probs, is_by_slot, output)| {
        let probs = reader.read(if is_by_slot { "topk_weights" } else { "probs" }, &probs)?;
        PyResult::Ok((probs, is_by_slot, reader.read("an output", &output)?))
    });
    let mut weights = weights.transpose()?;
    let weights = weights.as_mut().map(|(probs, is_by_slot, output)| {
        (if *is_by_slot { Probs::BySlot(probs) } else { Probs::ByExpert(probs) }, output)
    });
    native.call(py, launch, |group| dense::gather_routing(group, choices, &mut ids, weights))
}

#[pyfunction]
pub fn dispatch_probs(
    plan: &Plan,
    launch: LaunchConfig,
    probs: &Object,
    by_row: &Object,
) -> PyResult<()> {
    let (py, native) = (probs.py(), plan.native.get());
    let probs = native.reader.read("probs", probs)?;
    let mut by_row = native.reader.read("an output", by_row)?;
    let moved =
        native.call(py, launch, |group| dense::dispatch_probs(group, &plan.plan, &probs))?;
    native.queue(py, launch, |_| by_row.copy_from(&moved))
}

#[pyfunction]
pub fn combine_probs(
    plan: &Plan,
    launch: LaunchConfig,
    by_row: &Object,
    probs: &Object,
) -> PyResult<()> {
    let (py, native) = (probs.py(), plan.native.get());
    let by_row = native.reader.read("probs", by_row)?;
    let mut probs = native.reader.read("an output", probs)?;
    native.call(py, launch, |group| dense::combine_probs(group, &plan.plan, &by_row, &mut probs))
}

/// `outputs` are the fields of [`PlanSummary`], in their order.
#[pyfunction]
pub fn summarize_plan(plan: &Plan, launch: LaunchConfig, outputs: [Object; 4]) -> PyResult<()> {
    let (py, native) = (outputs[0].py(), plan.native.get());
    let [padded_rows, rows_per_expert, held_tokens, has_dropped] =
        outputs.map(|output| native.reader.read("an output", &output));
    let summary = PlanSummary {
        padded_rows: &mut padded_rows?,
        rows_per_expert: &mut rows_per_expert?,
        held_tokens: &mut held_tokens?,
        has_dropped: &mut has_dropped?,
    };
    native.call(py, launch, |group| dense::summarize_plan(group, &plan.plan, summary))
}
