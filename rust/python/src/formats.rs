//! What a dispatch of either mode makes or moves beside its rows: scales and a payload.

use ferry::{DispatchOptions, LowLatencyDispatch, RowFormat, Tensor};
use pyo3::prelude::*;

use crate::tensors::{Object, Reader};

/// [`RowFormat`] for Python.
#[pyclass(frozen, from_py_object, module = "ferry_ep._native")]
#[derive(Clone, Copy)]
pub enum Cast {
    #[pyo3(name = "FP8")]
    Fp8,
    #[pyo3(name = "FP8_POWER_OF_TWO")]
    Fp8PowerOfTwo,
    #[pyo3(name = "FP8_UE8M0")]
    Fp8Ue8m0,
    #[pyo3(name = "MXFP8")]
    Mxfp8,
    #[pyo3(name = "NVFP4")]
    Nvfp4,
    #[pyo3(name = "MXFP4")]
    Mxfp4,
}

impl From<Cast> for RowFormat {
    fn from(cast: Cast) -> Self {
        match cast {
            Cast::Fp8 => Self::Fp8,
            Cast::Fp8PowerOfTwo => Self::Fp8PowerOfTwo,
            Cast::Fp8Ue8m0 => Self::Fp8Ue8m0,
            Cast::Mxfp8 => Self::Mxfp8,
            Cast::Nvfp4 => Self::Nvfp4,
            Cast::Mxfp4 => Self::Mxfp4,
        }
    }
}

/// [`ferry::ScaleLayout`] for Python.
#[pyclass(frozen, from_py_object, module = "ferry_ep._native", rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq)]
pub enum ScaleLayout {
    Rows,
    Columns,
    Tiles,
}

/// `ferry_ep._formats.ScalesAndPayload`, with torch's tensors.
#[derive(FromPyObject)]
pub struct ScalesAndPayloadArgs<'py> {
    cast: Option<Cast>,
    global_scale: Option<Object<'py>>,
    sent_scales: Option<Object<'py>>,
    scales: Option<Object<'py>>,
    layout: ScaleLayout,
    sent_payload: Option<Object<'py>>,
    payload: Option<Object<'py>>,
}

/// [`ScalesAndPayloadArgs`] with its tensors read.
pub struct ScalesAndPayload {
    cast: Option<RowFormat>,
    global_scale: Option<Tensor>,
    sent_scales: Option<Tensor>,
    scales: Option<Tensor>,
    layout: ScaleLayout,
    payload: Option<(Tensor, Tensor)>,
}

impl<'py> ScalesAndPayloadArgs<'py> {
    /// `is_packed` says that the outputs have a dimension for the experts, as in low-latency mode.
    pub fn read(&self, reader: &Reader, is_packed: bool) -> PyResult<ScalesAndPayload> {
        let read_scales = match is_packed && self.layout == ScaleLayout::Columns {
            true => Reader::packed_scales,
            false => Reader::read,
        };
        let scales = self.scales.as_ref().map(|it| read_scales(reader, "the output's scales", it));
        let sent_payload = reader.optional("payload", self.sent_payload.as_ref())?;
        Ok(ScalesAndPayload {
            cast: self.cast.map(RowFormat::from),
            global_scale: reader.optional("the global scale", self.global_scale.as_ref())?,
            sent_scales: reader.optional("the scales", self.sent_scales.as_ref())?,
            scales: scales.transpose()?,
            layout: self.layout,
            payload: sent_payload
                .zip(reader.optional("the output's payload", self.payload.as_ref())?),
        })
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Object<'py>> {
        self.scales.iter().chain(&self.payload)
    }
}

impl ScalesAndPayload {
    pub fn add_to<'a>(&'a mut self, options: DispatchOptions<'a>) -> DispatchOptions<'a> {
        let options = match (&mut self.scales, self.cast, &self.sent_scales) {
            (Some(scales), Some(format), _) => options.cast(format, scales),
            (Some(scales), None, Some(sent)) => options.scales(sent, scales),
            _ => options,
        };
        let options = self.global_scale.iter().fold(options, DispatchOptions::global_scale);
        let options =
            if self.layout == ScaleLayout::Tiles { options.tiled_scales() } else { options };
        self.payload
            .iter_mut()
            .fold(options, |options, (sent, output)| options.payload(sent, output))
    }

    pub fn add_to_low_latency<'a>(
        &'a mut self,
        request: LowLatencyDispatch<'a, 'a>,
    ) -> LowLatencyDispatch<'a, 'a> {
        let layout = match self.layout {
            ScaleLayout::Rows => ferry::ScaleLayout::Rows,
            ScaleLayout::Columns => ferry::ScaleLayout::Columns,
            ScaleLayout::Tiles => ferry::ScaleLayout::Tiles,
        };
        let request = match (&mut self.scales, self.cast, &self.sent_scales) {
            (Some(scales), Some(format), _) => request.cast(format, scales).scale_layout(layout),
            (Some(scales), None, Some(sent)) => request.scales(sent, scales).scale_layout(layout),
            _ => request,
        };
        let request = self.global_scale.iter().fold(request, LowLatencyDispatch::global_scale);
        self.payload
            .iter_mut()
            .fold(request, |request, (sent, output)| request.payload(sent, output))
    }
}
