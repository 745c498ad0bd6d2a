//! The calls of normal mode.

use ferry::interop::{self, GroupExt};
use ferry::{CombineOptions, DispatchOptions, Group, PlanOptions};
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::group::{LaunchConfig, NativeGroup};
use crate::tensors::Object;

/// A [`ferry::Plan`], with the calls that follow it.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Plan {
    plan: ferry::Plan,
    native: Py<NativeGroup>,
    #[pyo3(get)]
    tokens: usize,
    #[pyo3(get)]
    topk: usize,
}

/// [`ferry::Padding`] for Python.
#[pyclass(frozen, from_py_object, module = "ferry_ep._native", rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy)]
pub enum Padding {
    Untouched,
    ZeroGaps,
    ZeroAll,
}

impl From<Padding> for ferry::Padding {
    fn from(padding: Padding) -> Self {
        match padding {
            Padding::Untouched => Self::Untouched,
            Padding::ZeroGaps => Self::ZeroGaps,
            Padding::ZeroAll => Self::ZeroAll,
        }
    }
}

/// One of a plan's tables, or a view of one, which is made only if it is asked for.
enum Table<'a> {
    Whole(&'a ferry::Tensor),
    Part(ferry::Tensor),
}

#[pymethods]
impl Plan {
    /// Computes a layout and makes its plan. If the routing is to follow DeepEP's layout tensors
    /// rather than `topk_idx`, `given` has the tokens per expert and each token's ranks.
    #[new]
    #[pyo3(signature = (
        native, launch, topk_idx, experts, *, weights=None, alignment=None, max_rows=None,
        given=None, keeps_weights=false
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        native: Bound<'_, NativeGroup>,
        launch: LaunchConfig,
        topk_idx: &Object,
        experts: usize,
        weights: Option<&Object>,
        alignment: Option<usize>,
        max_rows: Option<usize>,
        given: Option<(Object, Object)>,
        keeps_weights: bool,
    ) -> PyResult<Self> {
        let reader = &native.get().reader;
        let (ids, weights) =
            (reader.read("topk_idx", topk_idx)?, reader.optional("topk_weights", weights)?);
        let given = given.map(|(counts, ranks)| {
            PyResult::Ok([
                reader.read("num_tokens_per_expert", &counts)?,
                reader.read("is_token_in_rank", &ranks)?,
            ])
        });
        let given = given.transpose()?;
        let options = interop::keep_weights(PlanOptions::default(), keeps_weights);
        let options = weights.iter().fold(options, PlanOptions::weights);
        let options = alignment.into_iter().fold(options, PlanOptions::per_expert);
        let options = max_rows.into_iter().fold(options, PlanOptions::max_rows);
        let plan = native.get().call(native.py(), launch, |group| {
            let layout = match &given {
                Some(given) => group.given_layout(&ids, given.each_ref()),
                None => group.layout(&ids, experts),
            };
            group.plan(&layout?, &options)
        })?;
        Ok(Self { plan, native: native.unbind(), tokens: ids.rows(), topk: ids.columns() })
    }

    /// Fills the tokens per rank, the tokens per expert and each token's ranks, and makes no plan.
    #[staticmethod]
    fn count(
        native: &NativeGroup,
        launch: LaunchConfig,
        topk_idx: &Object,
        outputs: [Object; 3],
    ) -> PyResult<()> {
        let ids = native.reader.read("topk_idx", topk_idx)?;
        let [by_rank, by_expert, by_token] =
            outputs.map(|output| native.reader.read("an output", &output));
        let mut outputs = [by_rank?, by_expert?, by_token?];
        native.call(topk_idx.py(), launch, |group| group.count_tokens(&ids, outputs.each_mut()))
    }

    #[getter]
    fn rows(&self) -> usize {
        self.plan.rows()
    }

    /// The rows of the tables that have one for each received token.
    #[getter]
    fn held(&self) -> usize {
        self.plan.topk_idx().rows()
    }

    #[getter]
    fn counts(&self) -> Option<Vec<u32>> {
        self.plan.counts().map(<[u32]>::to_vec)
    }

    /// Queues a copy of each named table of the plan into the tensor beside its name.
    fn copy(
        &self,
        py: Python<'_>,
        launch: LaunchConfig,
        tables: Vec<(String, Object)>,
    ) -> PyResult<()> {
        let (native, plan) = (self.native.get(), &self.plan);
        let (bounds, device) = (plan.expert_begin(), &native.reader.device);
        // SAFETY: it is that table without its last or first row, and a copy only reads it.
        let bounds_from = |row: usize| unsafe {
            let first = bounds.as_ptr().byte_add(4 * row);
            device.wrap(first, [bounds.rows() - 1, 1], [1, 1], bounds.dtype()).map_err(raise)
        };
        let pair = |(name, output): (String, Object)| {
            let table = match &*name {
                "source_end" => Some(Table::Whole(plan.source_end())),
                "source_token" => Some(Table::Whole(plan.source_token())),
                "topk_idx" => Some(Table::Whole(plan.topk_idx())),
                "rows_per_expert" => Some(Table::Whole(plan.rows_per_expert())),
                "expert_begin" => Some(Table::Part(bounds_from(0)?)),
                "expert_end" => Some(Table::Part(bounds_from(1)?)),
                "weights" => plan.weights().map(Table::Whole),
                "slot_row" => interop::slot_row(plan).map(Table::Whole),
                _ => None,
            };
            Ok((
                table.ok_or_else(|| invalid(&name, "the plan has no such table"))?,
                native.reader.table(&name, &output)?,
            ))
        };
        let pairs = tables.into_iter().map(pair).collect::<PyResult<Vec<_>>>()?;
        native.queue(py, launch, |_| {
            pairs.into_iter().try_for_each(|(table, mut output)| match table {
                Table::Whole(table) => output.copy_from(table),
                Table::Part(table) => output.copy_from(&table),
            })
        })
    }

    fn dispatch(
        &self,
        launch: LaunchConfig,
        input: &Object,
        output: &Object,
        scales: Option<(Object, Object)>,
        padding: Padding,
    ) -> PyResult<()> {
        let (py, native) = (input.py(), self.native.get());
        let read = |name, tensor: &Object| native.reader.read(name, tensor);
        let (input, mut output) = (read("x", input)?, read("the output", output)?);
        let scales = scales.map(|(input, output)| {
            PyResult::Ok((read("the scales", &input)?, read("the output's scales", &output)?))
        });
        let mut scales = scales.transpose()?;
        let options = DispatchOptions::default().padding(padding.into());
        let options = scales
            .iter_mut()
            .fold(options, |options, (input, output)| options.scales(input, output));
        native.call(py, launch, |group| group.dispatch(&self.plan, &input, &mut output, options))
    }

    fn combine(
        &self,
        launch: LaunchConfig,
        input: &Object,
        output: &Object,
        weights: Option<&Object>,
        biases: Vec<Object>,
        by_slot: bool,
    ) -> PyResult<()> {
        let (py, native) = (input.py(), self.native.get());
        let read = |name, tensor: &Object| native.reader.read(name, tensor);
        let (input, mut output) = (read("x", input)?, read("the output", output)?);
        let weights = native.reader.optional("the weights", weights)?;
        let biases =
            biases.iter().map(|bias| read("a bias", bias)).collect::<PyResult<Vec<_>>>()?;
        let options = interop::in_slot_order(CombineOptions::default(), by_slot);
        let options = biases
            .iter()
            .fold(weights.iter().fold(options, CombineOptions::weights), CombineOptions::bias);
        native.call(py, launch, |group| group.combine(&self.plan, &input, &mut output, options))
    }

    /// Sends a float for each top-k slot along the plan, or with `is_back` in the other direction.
    fn move_weights(
        &self,
        launch: LaunchConfig,
        input: &Object,
        output: &Object,
        is_back: bool,
    ) -> PyResult<()> {
        let (py, native) = (input.py(), self.native.get());
        let input = native.reader.read("topk_weights", input)?;
        let mut output = native.reader.read("the output", output)?;
        let send = if is_back { Group::combine_weights } else { Group::dispatch_weights };
        let moved = native.call(py, launch, |group| send(group, &self.plan, &input))?;
        native.queue(py, launch, |_| output.copy_from(&moved))
    }
}
