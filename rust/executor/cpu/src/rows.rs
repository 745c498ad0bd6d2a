//! Copying a row with its scales, which on a GPU is the job of `cuda/common/mover.cuh`.

use std::cell::RefCell;

use ferry_core::abi::{self, Address};

use crate::memory::{Memory, Rows};
use crate::quantize::cast_row;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// How stores treat the caches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Non-temporal stores, which save reading each line first. [`Stores::finish`] must follow
    /// before anyone else touches the bytes.
    Streamed,
}

impl Stores {
    /// The faster kind for an output of this size.
    pub fn for_bytes(bytes: usize) -> Self {
        if bytes > 8 << 20 { Self::Streamed } else { Self::Cached }
    }

    pub fn copy(self, to: &mut [u8], from: &[u8]) {
        let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, Line>(to);
        let (before, rest) = from.split_at(head.len());
        let (middle, after) = rest.split_at(size_of_val(lines));
        head.copy_from_slice(before);
        for (to, from) in lines.iter_mut().zip(middle.as_chunks::<64>().0) {
            read_ahead(from);
            #[cfg(target_arch = "x86_64")]
            if self == Self::Streamed {
                use std::arch::x86_64::{__m128i, _mm_stream_si128};
                let to: &mut [__m128i; 4] = bytemuck::cast_mut(to);
                for (to, from) in to.iter_mut().zip(bytemuck::cast::<_, [__m128i; 4]>(*from)) {
                    // SAFETY: `to` is an aligned reference, and callers fence through `finish`.
                    unsafe { _mm_stream_si128(to, from) };
                }
                continue;
            }
            write_ahead(to);
            to.0 = *from;
        }
        tail.copy_from_slice(after);
    }

    pub fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Asks for the cache line some way past the start of `bytes`. The processor's own prefetcher stops
/// at each page, and rows are mostly read one after the other.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn read_ahead(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address is harmless, and every x86-64 processor has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(2048).cast());
    }
}

/// Like [`read_ahead`], for a line that is about to be written, and that a peer's core read last.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn write_ahead(line: &Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address is harmless, and processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{} + 1024]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Where a row, its scales and its payload are.
#[derive(Clone, Copy)]
pub struct RowPlace {
    pub row: Address,
    pub scales: Address,
    pub scale_stride: u32,
    pub payload: Address,
}

/// The size of a row and its scales, and the call's payload.
#[derive(Clone, Copy)]
pub struct RowShape {
    pub memory: Memory,
    pub bytes: u32,
    pub scale_columns: u32,
    pub payload: abi::Payload,
}

impl RowShape {
    pub fn of(memory: Memory, args: &abi::DispatchArgs) -> Self {
        Self {
            memory,
            bytes: args.row_bytes,
            scale_columns: args.scale_columns,
            payload: args.payload,
        }
    }

    /// The bytes of a token that cross a link, without padding.
    pub fn token_bytes(self) -> usize {
        (self.bytes + 4 * (self.scale_columns + self.payload.words)) as usize
    }

    /// Row `index` of an output.
    pub fn in_matrix(self, rows: Address, scales: abi::Scales, index: usize) -> RowPlace {
        let (index, stride) = (index as u64, u64::from(scales.row_stride));
        let within = if scales.is_tiled == 0 { 0 } else { index % u64::from(abi::SCALE_TILE_ROWS) };
        RowPlace {
            row: rows + index * u64::from(self.bytes),
            scales: scales.data + 4 * ((index - within) * stride + within % 32 * 4 + within / 32),
            scale_stride: scales.column_stride,
            payload: self.payload.output + 4 * index * u64::from(self.payload.words),
        }
    }

    /// The parts of a staged token.
    pub fn staged(self, token: Address) -> RowPlace {
        let scales = token + u64::from(self.bytes).next_multiple_of(16);
        RowPlace {
            row: token,
            scales,
            scale_stride: 1,
            payload: token + u64::from(self.payload.offset),
        }
    }

    pub fn copy(self, to: RowPlace, from: RowPlace, stores: Stores) {
        let (memory, bytes) = (self.memory, self.bytes as usize);
        stores.copy(memory.write(to.row, bytes), memory.read(from.row, bytes));
        for column in 0..self.scale_columns {
            self.scale(to, column).set(self.scale(from, column).get());
        }
        let words = self.payload.words as usize;
        memory.write::<u32>(to.payload, words).copy_from_slice(memory.read(from.payload, words));
    }

    pub fn zero(self, place: RowPlace) {
        self.memory.write::<u8>(place.row, self.bytes as usize).fill(0);
        self.memory.write::<u32>(place.payload, self.payload.words as usize).fill(0);
        for column in 0..self.scale_columns {
            self.scale(place, column).set(0);
        }
    }

    fn scale(self, place: RowPlace, column: u32) -> crate::memory::Place<u32> {
        self.memory.place(place.scales + 4 * u64::from(column) * u64::from(place.scale_stride))
    }
}

/// A rank's own tokens, in the form in which they travel.
pub struct Input {
    shape: RowShape,
    rows: Address,
    scales: abi::Scales,
    cast: abi::Cast,
    /// Room for one token after the cast.
    scratch: RefCell<Vec<u32>>,
}

impl Input {
    pub fn new(shape: RowShape, rows: Address, scales: abi::Scales, cast: abi::Cast) -> Self {
        let words = ferry_core::staged_bytes(shape.bytes, shape.scale_columns) / 4;
        let scratch = vec![0; if cast.format == abi::FORMAT_PLAIN { 0 } else { words as usize }];
        Self { shape, rows, scales, cast, scratch: scratch.into() }
    }

    pub fn of(memory: Memory, args: &abi::DispatchArgs) -> Self {
        Self::new(RowShape::of(memory, args), args.input, args.input_scales, args.cast)
    }

    /// Where a token is. One that had to be cast stays there until the next call of this.
    pub fn token(&self, token: usize) -> RowPlace {
        let (shape, memory) = (self.shape, self.shape.memory);
        let payload = shape.payload.input + 4 * token as u64 * u64::from(shape.payload.words);
        if self.cast.format == abi::FORMAT_PLAIN {
            return RowPlace { payload, ..shape.in_matrix(self.rows, self.scales, token) };
        }
        let place = shape.staged(self.scratch.borrow_mut().as_mut_ptr() as Address);
        let global_scale = match self.cast.global_scale {
            0 => 1.0,
            scale => memory.entry(scale, 0),
        };
        cast_row(
            &self.cast,
            global_scale,
            Rows::new(memory, self.rows, self.cast.input_bytes).row(token),
            memory.write(place.row, shape.bytes as usize),
            memory.write(place.scales, shape.scale_columns as usize),
        );
        RowPlace { payload, ..place }
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_streamed_copy_is_exact_at_every_alignment() {
        let from: Vec<u8> = (1..=200).collect();
        // Only whole cache lines are streamed, and the longest copy has one at any offset.
        let lengths = [0, 5, 16, 83, 190];
        for (offset, length) in (0..64).flat_map(|offset| lengths.map(|n| (offset, n))) {
            let mut to = vec![0; 256];
            Stores::Streamed.copy(&mut to[offset..offset + length], &from[3..3 + length]);
            Stores::Streamed.finish();
            let expected =
                [&vec![0; offset], &from[3..3 + length], &vec![0; 256 - offset - length]];
            expect_eq!(to, expected.concat());
        }
    }
}
