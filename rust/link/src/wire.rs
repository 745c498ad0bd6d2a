//! The host's access to wire memory.

use std::ops::Range;
use std::slice;

use ferry_executor::WireMemory;

/// Wire memory on the host, for a driver that copies the bytes itself.
///
/// It takes no lock. The kernels' protocol leaves both ranges of a put to the driver, until the
/// driver reports the put as sent at one end and as arrived at the other.
#[derive(Clone)]
pub struct HostWire(WireMemory);

impl HostWire {
    /// Panics if `memory` is on a GPU.
    pub fn new(memory: WireMemory) -> Self {
        assert!(memory.is_on_host());
        Self(memory)
    }

    /// The memory that it wraps.
    pub fn memory(&self) -> &WireMemory {
        &self.0
    }

    /// The bytes of a put that is being sent.
    pub fn read(&self, range: Range<u64>) -> &[u8] {
        let (start, length) = self.locate(range);
        // SAFETY: `locate` has checked the range, and no kernel writes it while the put is under
        // way.
        unsafe { slice::from_raw_parts(start, length) }
    }

    /// Lets `fill` store the bytes of a put that is arriving.
    pub fn write<T>(&self, range: Range<u64>, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let (start, length) = self.locate(range);
        // SAFETY: `locate` has checked the range, and no kernel touches it before the put's signal.
        fill(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    fn locate(&self, range: Range<u64>) -> (*mut u8, usize) {
        assert!(range.start <= range.end && range.end <= self.0.bytes() as u64);
        ((self.0.address() + range.start) as *mut u8, (range.end - range.start) as usize)
    }
}
