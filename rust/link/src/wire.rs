//! The host's access to wire memory.

use std::ops::Range;
use std::slice;

use ferry_executor::WireMemory;

/// The kernels' protocol gives the link the bytes of a put, at both ends, until it reports them.
#[derive(Clone)]
pub struct HostWire(WireMemory);

impl HostWire {
    pub fn new(memory: WireMemory) -> Self {
        assert!(memory.is_on_host());
        Self(memory)
    }

    pub fn memory(&self) -> &WireMemory {
        &self.0
    }

    /// For a range of a put that is being sent.
    pub fn read(&self, range: Range<u64>) -> &[u8] {
        let (start, length) = self.locate(range);
        // SAFETY: the range is in the memory, and see the type.
        unsafe { slice::from_raw_parts(start, length) }
    }

    /// For a range of a put that is arriving.
    pub fn write<T>(&self, range: Range<u64>, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let (start, length) = self.locate(range);
        // SAFETY: as above.
        fill(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    fn locate(&self, range: Range<u64>) -> (*mut u8, usize) {
        assert!(range.start <= range.end && range.end <= self.0.bytes() as u64);
        ((self.0.address() + range.start) as *mut u8, (range.end - range.start) as usize)
    }
}
