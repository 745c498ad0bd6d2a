//! Copying a row with its scales, which on a GPU is the job of `cuda/common/mover.cuh`.

use ferry_core::abi::{self, Address};

use crate::memory::Memory;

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
