//! Placements of experts, and copies of experts for one batch.
#![forbid(unsafe_code)]

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::raise;
use crate::group::{LaunchConfig, NativeGroup};
use crate::tensors::Object;

/// Which experts each rank holds. `slots` has, for each rank, the expert in each of its slots.
///
/// An expert has at least one copy, and at most one on a rank.
#[pyclass(frozen, eq, module = "ferry_ep")]
#[derive(PartialEq)]
pub struct ExpertMap(ferry::ExpertMap);

#[pymethods]
impl ExpertMap {
    #[new]
    fn new(num_experts: usize, slots: Vec<Vec<usize>>) -> PyResult<Self> {
        ferry::ExpertMap::new(num_experts, slots).map(Self).map_err(raise)
    }

    /// The placement that a group has by default: evenly and in order, with no copies.
    #[staticmethod]
    fn in_order(num_experts: usize, ranks: usize) -> PyResult<Self> {
        ferry::ExpertMap::in_order(num_experts, ranks).map(Self).map_err(raise)
    }

    /// Evens out the nodes and then the ranks, for experts that get `load` rows each. `nodes` has
    /// the node of each rank, and each rank has `spare_slots` for further copies.
    #[staticmethod]
    fn balanced(load: Vec<f64>, nodes: Vec<usize>, spare_slots: usize) -> PyResult<Self> {
        ferry::ExpertMap::balanced(&load, &nodes, spare_slots).map(Self).map_err(raise)
    }

    /// Reads the text of a placement file, such as `ferry balance` writes.
    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Self> {
        ferry::ExpertMap::from_json(text).map(Self).map_err(raise)
    }

    /// The text of a placement file.
    fn to_json(&self) -> String {
        self.0.to_json()
    }

    #[getter]
    fn num_experts(&self) -> usize {
        self.0.experts()
    }

    #[getter]
    fn slots(&self) -> Vec<Vec<usize>> {
        self.0.slots().to_vec()
    }

    /// The slots of the rank that has the most.
    #[getter]
    fn slots_per_rank(&self) -> usize {
        self.0.slots_per_rank()
    }

    fn __getnewargs__(&self) -> (usize, Vec<Vec<usize>>) {
        (self.num_experts(), self.slots())
    }

    fn __repr__(&self) -> String {
        format!("ExpertMap({}, {:?})", self.0.experts(), self.0.slots())
    }
}

/// A [`ferry::Placement`]. It is locked only inside a call of its group, which runs without the
/// GIL.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Placement {
    placement: Mutex<ferry::Placement>,
    native: Py<NativeGroup>,
}

#[pymethods]
impl Placement {
    #[new]
    fn new(
        native: Bound<'_, NativeGroup>,
        launch: LaunchConfig,
        map: &ExpertMap,
    ) -> PyResult<Self> {
        let placement = native.get().queue(native.py(), launch, |group| group.placement(&map.0))?;
        Ok(Self { placement: Mutex::new(placement), native: native.unbind() })
    }

    fn set(&self, py: Python<'_>, launch: LaunchConfig, map: &ExpertMap) -> PyResult<()> {
        self.native.get().queue(py, launch, |_| self.placement.lock().set(&map.0))
    }

    fn place(&self, launch: LaunchConfig, topk_idx: &Object, slot_idx: &Object) -> PyResult<()> {
        let native = self.native.get();
        let ids = native.reader.read("topk_idx", topk_idx)?;
        let mut slots = native.reader.read("the output", slot_idx)?;
        native.call(topk_idx.py(), launch, |group| {
            group.place(&self.placement.lock(), &ids, &mut slots)
        })
    }
}

#[pyfunction]
pub fn move_experts(
    native: &NativeGroup,
    launch: LaunchConfig,
    old: &ExpertMap,
    new: &ExpertMap,
    weights: &Object,
    moved: &Object,
) -> PyResult<()> {
    let input = native.reader.read("the weights", weights)?;
    let mut output = native.reader.read("the output", moved)?;
    native
        .call(weights.py(), launch, |group| group.move_experts(&old.0, &new.0, &input, &mut output))
}

/// `outputs` are those of [`ferry::Group::balance`].
#[pyfunction]
pub fn balance(
    native: &NativeGroup,
    launch: LaunchConfig,
    topk_idx: &Object,
    experts: usize,
    outputs: [Object; 3],
) -> PyResult<()> {
    let ids = native.reader.read("topk_idx", topk_idx)?;
    let [slots, mapping, load] = outputs.map(|output| native.reader.read("an output", &output));
    let (mut slots, mut mapping, mut load) = (slots?, mapping?, load?);
    native.call(topk_idx.py(), launch, |group| {
        group.balance(&ids, experts, &mut slots, &mut mapping, &mut load)
    })
}

/// Fetches the weights of `originals` into `copies`, or with `is_back` adds `copies` to
/// `originals`.
#[pyfunction]
pub fn move_copies(
    native: &NativeGroup,
    launch: LaunchConfig,
    mapping: &Object,
    experts: usize,
    originals: &Object,
    copies: &Object,
    is_back: bool,
) -> PyResult<()> {
    let (py, mapping) = (mapping.py(), native.reader.read("the mapping", mapping)?);
    let mut originals = native.reader.read("the experts' tensor", originals)?;
    let mut copies = native.reader.read("the copies' tensor", copies)?;
    native.call(py, launch, |group| match is_back {
        false => group.fetch_weights(&mapping, experts, &originals, &mut copies),
        true => group.reduce_gradients(&mapping, experts, &copies, &mut originals),
    })
}
