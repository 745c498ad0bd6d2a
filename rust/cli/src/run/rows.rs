//! The tokens' rows, and the stand-in experts.

use anyhow::Result;
use bytemuck::cast_slice;
use fastrand::Rng;
use ferry::bf16;
use ferry_reference::{Real, SCALE_BLOCK, ScaleFormat, Token, from_e4m3, quantize};
use multiversion::multiversion;

use crate::machine::in_parallel;
use crate::options::Precision;
use crate::workload::Workload;

/// A row as dispatch delivers it. BF16 rows have no scales.
#[derive(Clone, Copy, PartialEq)]
pub struct Delivered<'a> {
    pub bytes: &'a [u8],
    pub scales: &'a [f32],
}

/// One rank's tokens.
#[derive(Default)]
pub struct RankRows {
    pub values: Vec<bf16>,
    pub fp8: Vec<u8>,
    pub scales: Vec<f32>,
}

/// Every rank's tokens. Their values are random, and each token has its own magnitude.
pub struct Rows {
    pub ranks: Vec<RankRows>,
    pub scale_columns: usize,
    /// The bytes of a dispatched row, without its scales.
    pub row_bytes: usize,
    hidden: usize,
}

impl Rows {
    pub fn new(workload: &Workload) -> Result<Self> {
        let (hidden, is_fp8) = (workload.shape.hidden, workload.shape.dtype == Precision::Fp8);
        let ranks = in_parallel(0..workload.shape.ranks, |rank| {
            let (mut rows, mut random) = (RankRows::default(), Rng::with_seed(rank as u64));
            rows.values.reserve_exact(workload.routing.token_count(rank) * hidden);
            for token in 0..workload.routing.token_count(rank) {
                let lowest = random.u16(118..126) << 7;
                rows.values.extend(
                    (0..hidden).map(|_| bf16::from_bits((random.u16(..) & 0x81ff) + lowest)),
                );
                if is_fp8 {
                    let cast = quantize(&rows.values[token * hidden..], ScaleFormat::Plain);
                    rows.fp8.extend(cast.values);
                    rows.scales.extend(cast.scales);
                }
            }
            Ok(rows)
        })?;
        let (dtype, scale_columns) = workload.shape.dispatched();
        let row_bytes = hidden * dtype.size();
        Ok(Self { ranks, scale_columns, row_bytes, hidden })
    }

    pub fn delivered(&self, token: Token) -> Delivered<'_> {
        let rows = &self.ranks[token.rank];
        let bytes = if self.scale_columns > 0 { &rows.fp8 } else { cast_slice(&rows.values) };
        Delivered {
            bytes: &bytes[token.index * self.row_bytes..][..self.row_bytes],
            scales: &rows.scales[token.index * self.scale_columns..][..self.scale_columns],
        }
    }

    /// `factor` times the values that `row` stands for.
    pub fn scaled(&self, row: Delivered, factor: f32) -> Vec<bf16> {
        let mut result = vec![bf16::ZERO; self.hidden];
        scale(row.bytes, row.scales, factor, &mut result);
        result
    }
}

/// A stand-in expert multiplies a row by this.
pub fn gain(expert: usize) -> f32 {
    1.0 + (expert * 1237 % 4096) as f32 / 1024.0
}

#[multiversion(targets("x86_64+avx2"))]
fn scale(bytes: &[u8], scales: &[f32], factor: f32, result: &mut [bf16]) {
    static FP8: std::sync::LazyLock<[f32; 256]> =
        std::sync::LazyLock::new(|| std::array::from_fn(|byte| from_e4m3(byte as u8)));
    if scales.is_empty() {
        for (to, &from) in result.iter_mut().zip(bytes.as_chunks().0) {
            *to = bf16::round(bf16::from_le_bytes(from).widen() * factor);
        }
    }
    let fp8 = &*FP8;
    for ((to, from), scale) in
        result.chunks_mut(SCALE_BLOCK).zip(bytes.chunks(SCALE_BLOCK)).zip(scales)
    {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = bf16::round(fp8[usize::from(from)] * scale * factor);
        }
    }
}

pub fn same_bits(actual: &[bf16], expected: &[bf16]) -> bool {
    cast_slice::<_, u16>(actual) == cast_slice::<_, u16>(expected)
}
