//! Pinned host memory. Giving it back to the driver would wait for the whole GPU, so it is reused.

use std::ops::Range;

use cudarc::driver::sys;
use ferry_core::Result;
use ferry_core::abi::Address;
use parking_lot::Mutex;

use super::context::Context;
use super::driver::{cuda, output};
use crate::backend::Region;

/// The size and address of each block that is free.
static SPARE: Mutex<Vec<(usize, Address)>> = Mutex::new(Vec::new());

pub struct Pinned {
    address: Address,
    bytes: usize,
}

impl Pinned {
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        // Round up to one of four sizes between two powers of two, so that groups of many different
        // sizes leave few spare blocks behind.
        let bytes = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(4096));
        if let Some((_, address)) = SPARE.lock().extract_if(.., |spare| spare.0 == bytes).next() {
            return Ok(Self { address, bytes });
        }
        let _entered = context.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the call writes through its pointer. With unified addressing, which every
        // supported GPU has, kernels use the host's address.
        let memory = unsafe { output(|memory| cuda!(cuMemHostAlloc(memory, bytes, flags)))? };
        Ok(Self { address: memory as Address, bytes })
    }
}

impl Region for Pinned {
    fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        SPARE.lock().push((self.bytes, self.address));
    }
}
