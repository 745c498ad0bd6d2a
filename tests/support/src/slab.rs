//! Tensors with poison in and between them, and a copy on the host of what every byte should be.
//!
//! One comparison then finds a wrong value, an output left unwritten, a changed input and a store
//! past a tensor's end.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, cast_slice};
use ferry::interop::GroupExt;
use ferry::{DType, Group, Tensor};

pub const POISON: u8 = 0xa5;
const GUARD_BYTES: usize = 128;
const CHUNK_BYTES: usize = 16 << 20;

/// Whose memory a call's large tensor is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Lent,
    Caller,
    /// Lent on every other rank.
    Mixed,
}

impl Memory {
    pub const ALL: [Self; 3] = [Self::Lent, Self::Caller, Self::Mixed];

    /// `turn` shifts which ranks of a mixed call lend.
    pub fn lends(self, rank: usize, turn: usize) -> bool {
        self == Self::Lent || self == Self::Mixed && (rank + turn).is_multiple_of(2)
    }
}

struct Chunk {
    memory: Tensor,
    is_lent: bool,
    before: Vec<u8>,
    after: Vec<u8>,
    unspecified: Vec<Range<usize>>,
    /// Each tensor's offset, name and bytes per row.
    tensors: Vec<(usize, &'static str, usize)>,
}

/// It must outlive the tensors that it places.
pub struct Slab {
    chunks: Vec<Chunk>,
    /// Whether tensors are aligned only to their elements.
    misaligned: bool,
}

impl Slab {
    pub fn new(misaligned: bool) -> Self {
        Self { chunks: Vec::new(), misaligned }
    }

    /// A row-major tensor in the caller's memory.
    pub fn place(
        &mut self,
        group: &Group,
        name: &'static str,
        shape: [usize; 2],
        dtype: DType,
    ) -> Result<Tensor> {
        self.place_in(group, false, name, shape, dtype)
    }

    pub fn place_in(
        &mut self,
        group: &Group,
        lent: bool,
        name: &'static str,
        shape: [usize; 2],
        dtype: DType,
    ) -> Result<Tensor> {
        let row_bytes = shape[1] * dtype.size();
        let room = shape[0] * row_bytes + 4 * GUARD_BYTES;
        let fits = |chunk: &Chunk| {
            chunk.is_lent == lent && chunk.before.len() + room <= chunk.memory.rows()
        };
        let index = self.chunks.iter().position(fits).unwrap_or(self.chunks.len());
        if index == self.chunks.len() {
            let bytes = room.max(CHUNK_BYTES);
            let memory = if lent {
                group.lend(bytes, 1, DType::U8)
            } else {
                group.device().empty(bytes, 1, DType::U8)
            }?;
            let can_lend = lent && group.arena_bytes() > 0;
            // A group that has failed lends nothing.
            if can_lend && !group.is_lent(&memory) {
                group.check()?;
            }
            ensure!(group.is_lent(&memory) == can_lend, "the arena is too small for this test");
            let (before, after, unspecified, tensors) = Default::default();
            self.chunks.push(Chunk { memory, is_lent: lent, before, after, unspecified, tensors });
        }
        let chunk = &mut self.chunks[index];
        let offset = (chunk.before.len() + 1).next_multiple_of(GUARD_BYTES)
            + usize::from(self.misaligned) * dtype.size();
        let end = offset + shape[0] * row_bytes + GUARD_BYTES;
        chunk.before.resize(end, POISON);
        chunk.after.resize(end, POISON);
        chunk.tensors.push((offset, name, row_bytes));
        let start = chunk.memory.as_ptr().wrapping_byte_add(offset);
        // SAFETY: the range lies in the chunk, apart from all others, and the slab outlives it.
        Ok(unsafe { group.device().wrap(start, shape, [shape[1], 1], dtype) }?)
    }

    /// Forgets all inputs and expectations.
    pub fn poison(&mut self) {
        for chunk in &mut self.chunks {
            chunk.before.fill(POISON);
            chunk.after.fill(POISON);
            chunk.unspecified.clear();
        }
    }

    /// Makes `values` an input that must not change. They begin at `row`, in row-major order.
    pub fn give<T: Pod>(&mut self, tensor: &Tensor, row: usize, values: &[T]) {
        self.start_with(tensor, row, values);
        self.expect(tensor, row, values);
    }

    pub fn start_with<T: Pod>(&mut self, tensor: &Tensor, row: usize, values: &[T]) {
        let (chunk, offset) = self.find(tensor);
        store(&mut chunk.before[offset..], tensor, row, cast_slice(values));
    }

    pub fn expect<T: Pod>(&mut self, tensor: &Tensor, row: usize, values: &[T]) {
        let (chunk, offset) = self.find(tensor);
        store(&mut chunk.after[offset..], tensor, row, cast_slice(values));
    }

    /// Lets these elements of a row-major tensor have any value.
    pub fn ignore(&mut self, tensor: &Tensor, elements: Range<usize>) {
        let ((chunk, offset), size) = (self.find(tensor), tensor.dtype().size());
        chunk.unspecified.push(offset + elements.start * size..offset + elements.end * size);
    }

    /// Sends the inputs and the poison to the device.
    pub fn upload(&mut self) -> Result<()> {
        for chunk in &mut self.chunks {
            chunk.memory.write_rows(0..chunk.before.len(), &chunk.before)?;
        }
        Ok(())
    }

    pub fn verify(&self) -> Result<()> {
        let mut faults = Vec::new();
        for chunk in &self.chunks {
            let mut actual = chunk.memory.read_rows::<u8>(0..chunk.after.len())?;
            for range in &chunk.unspecified {
                actual[range.clone()].copy_from_slice(&chunk.after[range.clone()]);
            }
            if actual != chunk.after {
                faults.extend(chunk.describe(&actual));
            }
        }
        if !faults.is_empty() {
            bail!("{}", faults[..faults.len().min(4)].join("; "));
        }
        Ok(())
    }

    fn find(&mut self, tensor: &Tensor) -> (&mut Chunk, usize) {
        let offset_in =
            |chunk: &Chunk| (tensor.as_ptr() as usize).wrapping_sub(chunk.memory.as_ptr() as usize);
        let chunk = self.chunks.iter_mut().find(|chunk| offset_in(chunk) < chunk.before.len());
        let chunk = chunk.expect("the tensor is in this slab");
        let offset = offset_in(chunk);
        (chunk, offset)
    }
}

/// `memory` begins where `tensor` does.
fn store(memory: &mut [u8], tensor: &Tensor, row: usize, bytes: &[u8]) {
    let ([row_stride, column_stride], size, columns) =
        (tensor.strides(), tensor.dtype().size(), tensor.columns());
    assert!(
        row * columns * size + bytes.len() <= tensor.rows() * columns * size,
        "too many values for {tensor:?}"
    );
    if [row_stride, column_stride] == [columns, 1] {
        return memory[row * columns * size..][..bytes.len()].copy_from_slice(bytes);
    }
    for (index, element) in bytes.chunks(size).enumerate() {
        let place = (row + index / columns) * row_stride + index % columns * column_stride;
        memory[place * size..][..size].copy_from_slice(element);
    }
}

impl Chunk {
    /// The first wrong byte in or after each tensor.
    fn describe(&self, actual: &[u8]) -> Vec<String> {
        let mut faults = Vec::new();
        for (index, &(start, name, row_bytes)) in self.tensors.iter().enumerate() {
            let end = self.tensors.get(index + 1).map_or(actual.len(), |next| next.0);
            let mut wrong = (if index == 0 { 0 } else { start }..end)
                .filter(|&at| actual[at] != self.after[at]);
            let Some(at) = wrong.next() else { continue };
            let (offset, shown) = (at.saturating_sub(start), at..end.min(at + 8));
            faults.push(format!(
                "{name} has {} wrong bytes, from row {} byte {}: {:02x?} instead of {:02x?}",
                wrong.count() + 1,
                offset / row_bytes.max(1),
                offset % row_bytes.max(1),
                &actual[shown.clone()],
                &self.after[shown],
            ));
        }
        faults
    }
}
