//! What a fresh dispatch is planned from, and the count of its rows.

use ferry::interop::{self, GroupExt, PlanSize, Routing};
use ferry::{Group, Layout, PlanOptions, Tensor};
use pyo3::prelude::*;

use crate::group::{LaunchConfig, NativeGroup};
use crate::tensors::{Object, Reader};

/// `ferry_ep._rank.PlanRequest`, with its tensors read.
pub struct Request {
    pub ids: Tensor,
    experts: usize,
    weights: Option<Tensor>,
    alignment: Option<usize>,
    max_rows: Option<usize>,
    max_tokens: Option<usize>,
    drops_overflow: bool,
    keeps_weights: bool,
    given: Option<[Tensor; 2]>,
}

impl Request {
    pub fn read(reader: &Reader, request: &Object) -> PyResult<Self> {
        let (ids, experts, weights, alignment, max_rows, max_tokens, drops, keeps, given): (
            Object,
            _,
            Option<Object>,
            _,
            _,
            _,
            _,
            _,
            Option<(Object, Object)>,
        ) = request.extract()?;
        let given = given.map(|(counts, ranks)| {
            PyResult::Ok([
                reader.read("num_tokens_per_expert", &counts)?,
                reader.read("is_token_in_rank", &ranks)?,
            ])
        });
        Ok(Self {
            ids: reader.read("topk_idx", &ids)?,
            experts,
            weights: reader.optional("topk_weights", weights.as_ref())?,
            alignment,
            max_rows,
            max_tokens,
            drops_overflow: drops,
            keeps_weights: keeps,
            given: given.transpose()?,
        })
    }

    pub fn options(&self) -> PlanOptions<'_> {
        let options = interop::keep_weights(PlanOptions::default(), self.keeps_weights);
        let options = self.weights.iter().fold(options, PlanOptions::weights);
        let options = self.alignment.into_iter().fold(options, PlanOptions::per_expert);
        let options = self.max_rows.into_iter().fold(options, PlanOptions::max_rows);
        let options = self.max_tokens.into_iter().fold(options, PlanOptions::max_tokens);
        if self.drops_overflow { options.drop_overflow() } else { options }
    }

    /// Queues a layout, if the routing is to follow DeepEP's layout tensors rather than the ids.
    pub fn layout(&self, group: &mut Group) -> ferry::Result<Option<Layout>> {
        self.given.as_ref().map(|given| group.given_layout(&self.ids, given.each_ref())).transpose()
    }

    /// `layout` is the result of [`Request::layout`].
    pub fn routing<'a>(&'a self, layout: Option<&'a Layout>) -> Routing<'a> {
        layout.map_or(Routing::Ids(&self.ids, self.experts), Routing::Layout)
    }
}

/// The exact sizes of a plan that is not made yet, from which Python allocates the outputs.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Counted {
    pub size: PlanSize,
    pub layout: Option<Layout>,
}

#[pymethods]
impl Counted {
    /// Counts the rows with the peers, and waits.
    #[new]
    fn new(native: &NativeGroup, launch: LaunchConfig, request: &Object) -> PyResult<Self> {
        let (py, request) = (request.py(), Request::read(&native.reader, request)?);
        native.call(py, launch, |group| {
            let layout = request.layout(group)?;
            let size = group.count_rows(request.routing(layout.as_ref()), &request.options())?;
            Ok(Self { size, layout })
        })
    }

    #[getter]
    fn rows(&self) -> usize {
        self.size.rows
    }
}
