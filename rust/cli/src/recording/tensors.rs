//! Reading a safetensors file.

use std::borrow::Cow;

use anyhow::{Context, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::array::{Array, Element, Kind};
use super::{Contents, named};

/// `file` is what `bytes` deserialise to, and `name` is `--array`.
pub fn read<'a>(bytes: &[u8], file: &SafeTensors<'a>, name: Option<&str>) -> Result<Contents<'a>> {
    let mut arrays: Vec<_> = file.tensors().into_iter().map(array).collect();
    arrays.sort_by(|one, other| one.name.cmp(&other.name));
    let contents = named::pick(arrays, name.unwrap_or(named::IDS), "tensor")?;
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let number = |key: &str| {
        let text = header.metadata().as_ref().and_then(|metadata| metadata.get(key));
        text.map(|text| {
            text.parse().with_context(|| format!("its metadata gives {key} as {text:?}"))
        })
        .transpose()
    };
    Ok(Contents { experts: number("num_experts")?, hidden: number("hidden")?, ..contents })
}

fn array((name, tensor): (String, TensorView<'_>)) -> Array<'_> {
    let (dtype, data) = (tensor.dtype(), tensor.data());
    let kind = match dtype {
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Kind::Signed,
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Kind::Unsigned,
        Dtype::F16 | Dtype::F32 | Dtype::F64 => Kind::Float,
        Dtype::BF16 => Kind::Bf16,
        _ => Kind::Other,
    };
    Array {
        name,
        shape: tensor.shape().to_vec(),
        element: Element {
            kind,
            bytes: dtype.bitsize() / 8,
            is_big_endian: false,
            name: dtype.to_string(),
        },
        is_column_major: false,
        load: Box::new(move || Ok(Cow::Borrowed(data))),
    }
}
