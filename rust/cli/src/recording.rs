//! Recorded routing: safetensors or `.npy` files, and the one that is built in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferry::{bf16, f16};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::options::from_shell;

pub struct Recording {
    pub topk: usize,
    /// `[tokens, topk]`.
    pub ids: Vec<i64>,
    pub weights: Option<Vec<f32>>,
    pub experts: Option<usize>,
    pub hidden: Option<usize>,
}

impl Recording {
    pub fn built_in() -> Result<Self> {
        from_safetensors(include_bytes!("../data/granite.safetensors"))
    }

    /// The format is told by the contents, not by the name.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = fs::read(from_shell(path))?;
        if bytes.starts_with(b"\x93NUMPY") { from_npy(&bytes) } else { from_safetensors(&bytes) }
    }
}

fn from_safetensors(bytes: &[u8]) -> Result<Recording> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| anyhow!("it is neither .npy nor safetensors ({error})"))?;
    let Ok(ids) = file.tensor("topk_idx") else {
        let mut names = file.names();
        names.sort_unstable();
        bail!("it has no tensor named topk_idx, only {names:?}");
    };
    let &[_, topk] = ids.shape() else {
        bail!("topk_idx has the shape {:?}, not [tokens, topk]", ids.shape())
    };
    let signed = match ids.dtype() {
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => true,
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => false,
        other => bail!("topk_idx holds {other}, not integers"),
    };
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let number = |key: &str| {
        let text = header.metadata().as_ref().and_then(|metadata| metadata.get(key));
        text.map(|text| {
            text.parse().with_context(|| format!("its metadata gives {key} as {text:?}"))
        })
        .transpose()
    };
    Ok(Recording {
        topk,
        ids: integers(ids.data(), ids.dtype().bitsize() / 8, signed, false)?,
        weights: file
            .tensor("topk_weights")
            .ok()
            .map(|weights| floats(&weights, ids.shape()))
            .transpose()?,
        experts: number("num_experts")?,
        hidden: number("hidden")?,
    })
}

fn floats(weights: &TensorView, shape: &[usize]) -> Result<Vec<f32>> {
    ensure!(
        weights.shape() == shape,
        "topk_weights has the shape {:?}, and topk_idx {shape:?}",
        weights.shape()
    );
    fn each<const N: usize>(data: &[u8], convert: fn([u8; N]) -> f32) -> Vec<f32> {
        data.as_chunks().0.iter().copied().map(convert).collect()
    }
    Ok(match weights.dtype() {
        Dtype::BF16 => each(weights.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F16 => each(weights.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::F32 => each(weights.data(), f32::from_le_bytes),
        Dtype::F64 => each(weights.data(), |bytes| f64::from_le_bytes(bytes) as f32),
        other => bail!("topk_weights holds {other}, not BF16, F16, F32 or F64"),
    })
}

fn from_npy(mut bytes: &[u8]) -> Result<Recording> {
    let header = NpyHeader::from_reader(&mut bytes).context("its .npy header is damaged")?;
    let &[tokens, topk] = header.shape() else {
        bail!("its shape is {:?}, not [tokens, topk]", header.shape())
    };
    let element = match header.dtype() {
        npyz::DType::Plain(element)
            if matches!(element.type_char(), TypeChar::Int | TypeChar::Uint) =>
        {
            element
        }
        other => bail!("it holds {}, not integers", other.descr()),
    };
    let size = element.size_field();
    let needed = tokens.saturating_mul(topk).saturating_mul(size);
    ensure!(
        bytes.len() as u64 >= needed,
        "it has {} bytes of data, and its shape needs {needed}",
        bytes.len()
    );
    let (signed, big_endian) =
        (element.type_char() == TypeChar::Int, element.endianness() == Endianness::Big);
    let mut ids = integers(&bytes[..needed as usize], size as usize, signed, big_endian)?;
    let (tokens, topk) = (tokens as usize, topk as usize);
    if header.order() == Order::Fortran {
        ids = (0..ids.len()).map(|index| ids[index % topk * tokens + index / topk]).collect();
    }
    Ok(Recording { topk, ids, weights: None, experts: None, hidden: None })
}

fn integers(data: &[u8], size: usize, signed: bool, big_endian: bool) -> Result<Vec<i64>> {
    let integer = |bytes: &[u8]| {
        let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        let bits = if big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rev().fold(0, append)
        };
        let unused = 64 - 8 * size;
        match signed {
            true => Ok((bits << unused) as i64 >> unused),
            false => i64::try_from(bits).map_err(|_| anyhow!("it names expert {bits}")),
        }
    };
    data.chunks_exact(size).map(integer).collect()
}
