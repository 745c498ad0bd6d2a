//! The row movers: copying a row with its scales, and summing rows. SIMD is chosen at run time.

use bytemuck::{cast_slice, cast_slice_mut};
use ferry_core::abi::{self, Address};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use crate::memory::Memory;

/// Elements that are summed at a time. Their sums stay in registers.
const CHUNK: usize = 64;

/// How stores treat the caches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Past the caches, which saves reading each line first. [`Stores::finish`] must follow
    /// before anyone else touches the bytes.
    Streamed,
}

impl Stores {
    /// For an output of this size.
    pub fn for_bytes(bytes: usize) -> Self {
        if bytes > 8 << 20 { Self::Streamed } else { Self::Cached }
    }

    #[inline(always)]
    pub fn copy(self, to: &mut [u8], from: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed {
            use std::arch::x86_64::{__m128i, _mm_stream_si128};

            let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
            let (before, rest) = from.split_at(head.len());
            let (vectors, after) = rest.split_at(size_of_val(body));
            head.copy_from_slice(before);
            for (to, from) in body.iter_mut().zip(vectors.as_chunks::<16>().0) {
                // SAFETY: `to` is an aligned reference, and callers fence through `finish`.
                unsafe { _mm_stream_si128(to, bytemuck::cast(*from)) };
            }
            return tail.copy_from_slice(after);
        }
        to.copy_from_slice(from);
    }

    pub fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Where a row and its scales are.
#[derive(Clone, Copy)]
pub struct RowPlace {
    pub row: Address,
    pub scales: Address,
    pub scale_stride: u32,
}

/// The size of a row and its scales.
#[derive(Clone, Copy)]
pub struct RowShape {
    pub memory: Memory,
    pub bytes: u32,
    pub scale_columns: u32,
}

impl RowShape {
    pub fn in_matrix(self, rows: Address, scales: abi::Scales, index: usize) -> RowPlace {
        RowPlace {
            row: rows + index as u64 * u64::from(self.bytes),
            scales: scales.data + 4 * index as u64 * u64::from(scales.row_stride),
            scale_stride: scales.column_stride,
        }
    }

    /// A staged token: its row, padded to 16 bytes, then its scales.
    pub fn staged(self, token: Address) -> RowPlace {
        let scales = token + u64::from(self.bytes).next_multiple_of(16);
        RowPlace { row: token, scales, scale_stride: 1 }
    }

    pub fn copy(self, to: RowPlace, from: RowPlace, stores: Stores) {
        let (memory, bytes) = (self.memory, self.bytes as usize);
        stores.copy(memory.write(to.row, bytes), memory.read(from.row, bytes));
        for column in 0..self.scale_columns {
            self.scale(to, column).set(self.scale(from, column).get());
        }
    }

    pub fn zero(self, place: RowPlace) {
        self.memory.write::<u8>(place.row, self.bytes as usize).fill(0);
        for column in 0..self.scale_columns {
            self.scale(place, column).set(0);
        }
    }

    fn scale(self, place: RowPlace, column: u32) -> crate::memory::Place<u32> {
        self.memory.place(place.scales + 4 * u64::from(column) * u64::from(place.scale_stride))
    }
}

/// A GPU's arithmetic gives only this NaN.
pub fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value }
}

/// Converts elements of an `abi::ElementType` to float32.
#[inline(always)]
pub fn widen(element_type: u32, from: &[u8], to: &mut [f32]) {
    match element_type {
        abi::TYPE_BF16 => {
            for (to, &from) in to.iter_mut().zip(cast_slice::<u8, u16>(from)) {
                *to = f32::from_bits(u32::from(from) << 16);
            }
        }
        abi::TYPE_F16 => cast_slice::<u8, f16>(from).convert_to_f32_slice(to),
        _ => to.copy_from_slice(cast_slice(from)),
    }
}

/// The reverse, to nearest even. `from` must have only canonical NaNs.
#[inline(always)]
fn narrow(element_type: u32, from: &[f32], to: &mut [u8]) {
    match element_type {
        abi::TYPE_BF16 => {
            for (to, from) in cast_slice_mut::<u8, u16>(to).iter_mut().zip(from) {
                let bits = from.to_bits();
                let rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
                *to = if from.is_nan() { 0x7fff } else { rounded as u16 };
            }
        }
        abi::TYPE_F16 => cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(from),
        _ => to.copy_from_slice(cast_slice(from)),
    }
}

pub fn element_bytes(element_type: u32) -> usize {
    if element_type == abi::TYPE_F32 { 4 } else { 2 }
}

/// `output = round(0 + fma(weight, row) over the terms in order)`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx2+fma", "x86_64+avx2+fma"))]
pub fn sum(element_type: u32, terms: &[(f32, &[u8])], output: &mut [u8], stores: Stores) {
    match element_type {
        abi::TYPE_BF16 => sum_as::<{ abi::TYPE_BF16 }>(terms, output, stores),
        abi::TYPE_F16 => sum_as::<{ abi::TYPE_F16 }>(terms, output, stores),
        _ => sum_as::<{ abi::TYPE_F32 }>(terms, output, stores),
    }
}

#[inline(always)]
fn sum_as<const TYPE: u32>(terms: &[(f32, &[u8])], output: &mut [u8], stores: Stores) {
    let (bytes, mut begin) = (CHUNK * element_bytes(TYPE), 0);
    let mut chunks = output.chunks_exact_mut(bytes);
    // Apart from the last, so that the compiler knows their length.
    for chunk in &mut chunks {
        sum_chunk::<TYPE>(terms, begin, &mut chunk[..bytes], stores);
        begin += bytes;
    }
    sum_chunk::<TYPE>(terms, begin, chunks.into_remainder(), stores);
}

#[inline(always)]
fn sum_chunk<const TYPE: u32>(
    terms: &[(f32, &[u8])],
    begin: usize,
    output: &mut [u8],
    stores: Stores,
) {
    let count = output.len() / element_bytes(TYPE);
    let mut sums = [0.0; CHUNK];
    for (weight, row) in terms {
        let mut values = [0.0; CHUNK];
        widen(TYPE, &row[begin..begin + output.len()], &mut values[..count]);
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum = weight.mul_add(value, *sum);
        }
    }
    for sum in &mut sums {
        *sum = canonical(*sum);
    }
    let mut rounded = [0_u32; CHUNK];
    let rounded = &mut cast_slice_mut(&mut rounded)[..output.len()];
    narrow(TYPE, &sums[..count], rounded);
    stores.copy(output, rounded);
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_streamed_copy_is_exact_at_every_alignment() {
        let from: Vec<u8> = (1..=100).collect();
        for (offset, length) in (0..17).flat_map(|offset| [0, 5, 16, 83].map(|n| (offset, n))) {
            let mut to = vec![0; 120];
            Stores::Streamed.copy(&mut to[offset..offset + length], &from[3..3 + length]);
            Stores::Streamed.finish();
            let expected =
                [&vec![0; offset], &from[3..3 + length], &vec![0; 120 - offset - length]];
            expect_eq!(to, expected.concat());
        }
    }
}
