//! An array of a file, whatever the file's format, and how its elements are decoded.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferry::{bf16, f16};

use super::layers::Layer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Signed,
    Unsigned,
    /// An IEEE number of 2, 4 or 8 bytes.
    Float,
    Bf16,
    Other,
}

#[derive(Clone)]
pub struct Element {
    pub kind: Kind,
    pub bytes: usize,
    pub is_big_endian: bool,
    /// The type as the format spells it, for messages.
    pub name: String,
}

/// Gives an array's bytes. An archive's arrays are inflated only when this is called.
pub type Load<'a> = Box<dyn Fn() -> Result<Cow<'a, [u8]>> + 'a>;

pub struct Array<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub element: Element,
    pub is_column_major: bool,
    pub load: Load<'a>,
}

impl Array<'_> {
    pub fn has_integers(&self) -> bool {
        matches!(self.element.kind, Kind::Signed | Kind::Unsigned)
    }

    pub fn has_floats(&self) -> bool {
        matches!(self.element.kind, Kind::Float | Kind::Bf16)
    }

    pub fn could_be_ids(&self) -> bool {
        self.has_integers() && matches!(self.shape.len(), 2 | 3)
    }

    /// Fails unless [`Array::could_be_ids`]. The message calls the array `subject`, or else "it".
    pub fn check_ids(&self, subject: Option<&str>) -> Result<()> {
        let advice = match self.shape.len() {
            1 => "; SGLang returns a flat array, which needs .reshape(-1, layers, topk)",
            _ => "",
        };
        ensure!(
            matches!(self.shape.len(), 2 | 3),
            "{} {:?}, not [tokens, topk], [layers, tokens, topk] or [tokens, layers, topk]{advice}",
            subject.map_or("its shape is".to_owned(), |name| format!("{name} has the shape")),
            self.shape
        );
        ensure!(
            self.has_integers(),
            "{} holds {}, not integers; it must have the ids of each token's experts, rather than \
             their scores or a mask",
            subject.unwrap_or("it"),
            self.element.name
        );
        Ok(())
    }

    /// Fails if `available` bytes are too few for the array, and otherwise returns its size.
    pub fn check_size(&self, available: usize) -> Result<usize> {
        let needed =
            self.shape.iter().fold(self.element.bytes, |bytes, &size| bytes.saturating_mul(size));
        ensure!(
            needed <= available,
            "it has {available} bytes of data, and its shape needs {needed}"
        );
        Ok(needed)
    }

    /// The number of elements in `layer`, or in the whole array.
    pub fn slots(&self, layer: Option<Layer>) -> f64 {
        let all: f64 = self.shape.iter().map(|&size| size as f64).product();
        all / layer.map_or(1.0, |layer| layer.count as f64)
    }

    /// The value of an array that has a single integer.
    pub fn number(&self) -> Result<usize> {
        ensure!(
            self.has_integers() && self.shape.iter().all(|&size| size == 1),
            "{} is {:?} of {}, not one integer",
            self.name,
            self.shape,
            self.element.name
        );
        let data = (self.load)()?;
        let value = self.integer(&data[..self.check_size(data.len())?])?;
        usize::try_from(value).with_context(|| format!("{} is {value}", self.name))
    }

    pub fn append_integers(&self, layer: Option<Layer>, to: &mut Vec<i64>) -> Result<()> {
        self.append(layer, to, |bytes| self.integer(bytes))
    }

    pub fn append_floats(&self, layer: Option<Layer>, to: &mut Vec<f32>) -> Result<()> {
        let convert: fn(u64) -> f32 = match (self.element.kind, self.element.bytes) {
            (Kind::Bf16, _) => |bits| bf16::from_bits(bits as u16).to_f32(),
            (Kind::Float, 2) => |bits| f16::from_bits(bits as u16).to_f32(),
            (Kind::Float, 4) => |bits| f32::from_bits(bits as u32),
            (Kind::Float, _) => |bits| f64::from_bits(bits) as f32,
            _ => bail!("{} holds {}, not BF16, F16, F32 or F64", self.name, self.element.name),
        };
        self.append(layer, to, |bytes| Ok(convert(self.bits(bytes))))
    }

    /// Appends `[tokens, topk]` elements in row-major order. The array has three axes if there is
    /// a `layer`, and otherwise two.
    fn append<T>(
        &self,
        layer: Option<Layer>,
        to: &mut Vec<T>,
        decode: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<()> {
        let data = (self.load)()?;
        if self.check_size(data.len())? == 0 {
            return Ok(());
        }
        let stride = |axis: usize| {
            let inner =
                if self.is_column_major { &self.shape[..axis] } else { &self.shape[axis + 1..] };
            self.element.bytes * inner.iter().product::<usize>()
        };
        let (first, token_axis) =
            layer.map_or((0, 0), |layer| (layer.index * stride(layer.axis), 1 - layer.axis));
        let slot_axis = self.shape.len() - 1;
        let (token_stride, slot_stride) = (stride(token_axis), stride(slot_axis));
        to.reserve(self.shape[token_axis] * self.shape[slot_axis]);
        for token in 0..self.shape[token_axis] {
            for slot in 0..self.shape[slot_axis] {
                let offset = first + token * token_stride + slot * slot_stride;
                to.push(decode(&data[offset..][..self.element.bytes])?);
            }
        }
        Ok(())
    }

    fn bits(&self, bytes: &[u8]) -> u64 {
        let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        match self.element.is_big_endian {
            true => bytes.iter().fold(0, append),
            false => bytes.iter().rev().fold(0, append),
        }
    }

    fn integer(&self, bytes: &[u8]) -> Result<i64> {
        let (bits, unused) = (self.bits(bytes), 64 - 8 * bytes.len());
        match self.element.kind {
            Kind::Signed => Ok((bits << unused) as i64 >> unused),
            _ => i64::try_from(bits).map_err(|_| anyhow!("it names expert {bits}")),
        }
    }
}
