//! The calls of normal mode.

use ferry::interop::{self, GroupExt, PlanCopies};
use ferry::{CombineOptions, DispatchOptions, Group, Tensor};
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::formats::{ScalesAndPayload, ScalesAndPayloadArgs};
use crate::group::{LaunchConfig, NativeGroup};
use crate::request::{Counted, Request};
use crate::tensors::{Object, Reader};

/// A [`ferry::Plan`], with the calls that follow it.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Plan {
    pub plan: ferry::Plan,
    pub native: Py<NativeGroup>,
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

/// How a combine groups and orders its sums, as `abi::SumOrder` describes.
#[pyclass(frozen, from_py_object, module = "ferry_ep._native", rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy)]
pub enum SumOrder {
    ByRank,
    BySlot,
    WithoutNodes,
    Once,
}

impl SumOrder {
    fn options<'a>(self) -> CombineOptions<'a> {
        let options = CombineOptions::default();
        match self {
            Self::ByRank => options,
            Self::BySlot => interop::in_slot_order(options, true),
            Self::WithoutNodes => interop::without_node_sums(options),
            Self::Once => options.round_once(),
        }
    }
}

/// The rows that a dispatch sends, the tensor that receives them, and the same for their scales.
#[derive(FromPyObject)]
pub struct Rows<'py>(Object<'py>, Object<'py>, Option<(Object<'py>, Object<'py>)>);

/// The scales that a dispatch sends, and the tensor that receives them.
type Scales = Option<(Tensor, Tensor)>;

impl Rows<'_> {
    fn read(&self, reader: &Reader) -> PyResult<(Tensor, Tensor, Scales)> {
        let Self(input, output, scales) = self;
        let (input, output) = (reader.read("x", input)?, reader.read("the output", output)?);
        let scales = scales.as_ref().map(|(input, output)| {
            let input = reader.read("the scales", input)?;
            PyResult::Ok((input, reader.read("the output's scales", output)?))
        });
        Ok((input, output, scales.transpose()?))
    }
}

fn dispatch_options<'a>(
    scales: &'a mut Scales,
    extras: Option<&'a mut ScalesAndPayload>,
    padding: Padding,
) -> DispatchOptions<'a> {
    let options = DispatchOptions::default().padding(padding.into());
    let options = extras.into_iter().fold(options, |options, extras| extras.add_to(options));
    scales.iter_mut().fold(options, |options, (input, output)| options.scales(input, output))
}

#[pymethods]
impl Plan {
    /// Makes a plan and dispatches along it. `counted` is the count of the same request, and is
    /// `None` if the request has `max_rows`. The keywords but `extras` are the fields of
    /// [`PlanCopies`].
    #[new]
    #[pyo3(signature = (
        native, launch, request, counted, rows, padding, *, source_end=None, topk_idx=None,
        rows_per_expert=None, weights=None, expert_end=None, expert_load=None, sent_idx=None,
        extras=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        native: Bound<'_, NativeGroup>,
        launch: LaunchConfig,
        request: &Object,
        counted: Option<&Counted>,
        rows: Rows,
        padding: Padding,
        source_end: Option<&Object>,
        topk_idx: Option<&Object>,
        rows_per_expert: Option<&Object>,
        weights: Option<&Object>,
        expert_end: Option<(Object, usize)>,
        expert_load: Option<&Object>,
        sent_idx: Option<&Object>,
        extras: Option<ScalesAndPayloadArgs>,
    ) -> PyResult<Self> {
        let reader = &native.get().reader;
        let request = Request::read(reader, request)?;
        let (input, mut output, mut scales) = rows.read(reader)?;
        let table =
            |tensor: Option<&Object>| tensor.map(|it| reader.table("an output", it)).transpose();
        let (source_end, topk_idx) = (table(source_end)?, table(topk_idx)?);
        let (rows_per_expert, weights) = (table(rows_per_expert)?, table(weights)?);
        let (expert_end, alignment) = expert_end.unzip();
        let (expert_end, sent_idx) = (table(expert_end.as_ref())?, table(sent_idx)?);
        let expert_load = reader.optional("the experts' load", expert_load)?;
        let copies = PlanCopies {
            source_end: source_end.as_ref(),
            source_token: None,
            topk_idx: topk_idx.as_ref(),
            rows_per_expert: rows_per_expert.as_ref(),
            weights: weights.as_ref(),
            expert_end: expert_end.as_ref().zip(alignment),
            expert_load: expert_load.as_ref(),
            sent_idx: sent_idx.as_ref(),
        };
        let plan_options = interop::copy_tables(request.options(), copies);
        let mut extras = extras.map(|extras| extras.read(reader, false)).transpose()?;
        let options = dispatch_options(&mut scales, extras.as_mut(), padding);
        let plan = native.get().call(native.py(), launch, |group| {
            let own_layout = if counted.is_none() { request.layout(group)? } else { None };
            let layout = counted.map_or(&own_layout, |counted| &counted.layout);
            let plan = (request.routing(layout.as_ref()), &plan_options);
            let size = counted.map(|counted| counted.size.clone());
            group.plan_and_dispatch_from(plan, size, &input, &mut output, options)
        })?;
        let (tokens, topk) = (request.ids.rows(), request.ids.columns());
        Ok(Self { plan, native: native.unbind(), tokens, topk })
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
        let pair = |(name, output): (String, Object)| {
            let table = match &*name {
                "source_end" => Some(plan.source_end()),
                "source_token" => Some(plan.source_token()),
                "topk_idx" => Some(plan.topk_idx()),
                "expert_begin" => Some(plan.expert_begin()),
                "dropped_rows" => plan.dropped_rows(),
                "slot_row" => interop::slot_row(plan),
                "sent_idx" => Some(interop::sent_ids(plan)),
                _ => None,
            };
            Ok((
                table.ok_or_else(|| invalid(&name, "the plan has no such table"))?,
                native.reader.table(&name, &output)?,
            ))
        };
        let pairs = tables.into_iter().map(pair).collect::<PyResult<Vec<_>>>()?;
        native.queue(py, launch, |_| {
            pairs.into_iter().try_for_each(|(table, mut output)| output.copy_from(table))
        })
    }

    fn dispatch(
        &self,
        py: Python<'_>,
        launch: LaunchConfig,
        rows: Rows,
        padding: Padding,
    ) -> PyResult<()> {
        let native = self.native.get();
        let (input, mut output, mut scales) = rows.read(&native.reader)?;
        let options = dispatch_options(&mut scales, None, padding);
        native.call(py, launch, |group| group.dispatch(&self.plan, &input, &mut output, options))
    }

    /// `slot_rows` is the table of [`interop::with_slot_rows`], which the caller must have checked.
    #[pyo3(signature = (
        launch, input, output, weights, biases, order, slot_rows=None, is_fp8=false
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's arguments")]
    fn combine(
        &self,
        launch: LaunchConfig,
        input: &Object,
        output: &Object,
        weights: Option<&Object>,
        biases: Vec<Object>,
        order: SumOrder,
        slot_rows: Option<&Object>,
        is_fp8: bool,
    ) -> PyResult<()> {
        let (py, native) = (input.py(), self.native.get());
        let read = |name, tensor: &Object| native.reader.read(name, tensor);
        let (input, mut output) = (read("x", input)?, read("the output", output)?);
        let weights = native.reader.optional("the weights", weights)?;
        let biases =
            biases.iter().map(|bias| read("a bias", bias)).collect::<PyResult<Vec<_>>>()?;
        let slot_rows = native.reader.optional("the slots' rows", slot_rows)?;
        let options = slot_rows.iter().fold(order.options(), interop::with_slot_rows);
        let options = if is_fp8 { options.fp8() } else { options };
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
