//! Choosing one layer of a recording that has three axes.
//!
//! Both orders are in use. vLLM and SGLang return `[tokens, layers, topk]` with a request. SGLang's
//! expert distribution recorder, and a stack of what each layer's hook saw, are
//! `[layers, tokens, topk]`. No file says which it is.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::PartFlags;
use super::array::Array;

/// An axis that is longer than this cannot be a model's layers.
const MOST_LAYERS: usize = 256;
/// The order of the axes, by the axis of the layers.
const ORDERS: [&str; 2] = ["[layers, tokens, topk]", "[tokens, layers, topk]"];

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Layer {
    #[serde(rename = "layer")]
    pub index: usize,
    #[serde(rename = "layers")]
    pub count: usize,
    #[serde(rename = "layer_axis")]
    pub axis: usize,
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} of {} in {}", self.index, self.count, ORDERS[self.axis])
    }
}

/// The layer to take from each of `arrays`, which all have two axes or all have three.
pub fn choose(
    arrays: &[Array],
    flags: &PartFlags,
    warnings: &mut Vec<String>,
) -> Result<Option<Layer>> {
    let shape = &arrays[0].shape;
    if shape.len() == 2 {
        let advice = match arrays.len() {
            1 => String::new(),
            count => format!("; if each of its {count} arrays is a layer, choose one with --array"),
        };
        ensure!(
            flags.layer.is_none() && flags.layer_axis.is_none(),
            "--layer and --layer-axis need three axes, and its shape is {shape:?}{advice}"
        );
        return Ok(None);
    }
    let axis = match flags.layer_axis {
        Some(axis) => usize::from(axis),
        None => infer_axis(arrays, warnings)?,
    };
    let (count, order) = (shape[axis], ORDERS[axis]);
    if let Some(other) = arrays.iter().find(|array| array.shape[axis] != count) {
        bail!(
            "as {order}, array {} has {count} layers and array {} has {}",
            arrays[0].name,
            other.name,
            other.shape[axis]
        );
    }
    let Some(index) = flags.layer.or((count == 1).then_some(0)) else {
        bail!(
            "its shape is {shape:?}, which as {order} has {count} layers; choose one with --layer, \
             and add --layer-axis {} if it is {}",
            1 - axis,
            ORDERS[1 - axis]
        );
    };
    ensure!(
        index < count,
        "--layer is {index}, counted from 0, but its shape is {shape:?}, which as {order} has \
         {count} layers"
    );
    Ok(Some(Layer { index, count, axis }))
}

/// The shorter axis is taken for the layers. That is certain if the other is too long for layers,
/// or differs between the arrays. Otherwise it is a guess, and the user is told.
fn infer_axis(arrays: &[Array], warnings: &mut Vec<String>) -> Result<usize> {
    let shape = &arrays[0].shape;
    let could_be_layers = |axis: usize| {
        shape[axis] <= MOST_LAYERS && arrays.iter().all(|array| array.shape[axis] == shape[axis])
    };
    let shorter = usize::from(shape[1] < shape[0]);
    match [0, 1].map(could_be_layers) {
        [true, false] => Ok(0),
        [false, true] => Ok(1),
        [true, true] if shape[0] != shape[1] => {
            warnings.push(format!(
                "its shape, {shape:?}, is taken to be {}; pass --layer-axis {shorter} to confirm \
                 that, or --layer-axis {} if it is {}",
                ORDERS[shorter],
                1 - shorter,
                ORDERS[1 - shorter]
            ));
            Ok(shorter)
        }
        _ => bail!(
            "its shape, {shape:?}, does not tell which axis has the layers; pass --layer-axis 0 for \
             {}, or --layer-axis 1 for {}",
            ORDERS[0],
            ORDERS[1]
        ),
    }
}

/// Engines keep a place for every layer of the model, and leave that of a dense layer as they
/// cleared it.
pub fn warn_if_dense(layer: Layer, ids: &[i64], topk: usize) -> Option<String> {
    let &first = ids.first()?;
    let is_filler = first == -1 || (first == 0 && topk > 1);
    (is_filler && ids.iter().all(|&id| id == first)).then(|| {
        format!(
            "every id of layer {} is {first}, as in a dense layer, which has no experts",
            layer.index
        )
    })
}
