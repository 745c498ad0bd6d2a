//! Reports the memory that a group holds.

use ferry_executor::{DeviceKind, WireMemory, interop};

use crate::group::Group;

/// The bytes that a rank holds for a group, by part. [`Group::memory`] returns them.
///
/// All parts but `pinned` are on the rank's device. A CPU commits a page only when it is first used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldBytes {
    /// The window's signals and tables, and what rounding to pages adds. While the group is
    /// suspended, the placeholder for them that all groups of the process share.
    pub signals: usize,
    /// Normal mode's staging.
    pub staging: usize,
    /// Normal mode's two eager buffers.
    pub eager: usize,
    /// The low-latency slots.
    pub low_latency: usize,
    /// The arena. Every group that shares it reports all of it.
    pub arena: usize,
    /// Wire memory on the device.
    pub wire: usize,
    /// What the device has allocated for layouts, plans and tensors that are not lent. Every group of
    /// the device reports all of it.
    pub heap: usize,
    /// Wire memory of a GPU's rank that is pinned on the host.
    pub pinned: usize,
}

impl HeldBytes {
    /// The sum of the parts that are on the rank's device.
    pub fn on_device(&self) -> usize {
        let Self { signals, staging, eager, low_latency, arena, wire, heap, pinned: _ } = *self;
        signals + staging + eager + low_latency + arena + wire + heap
    }
}

impl Group {
    /// The memory that this rank holds for the group now. It does not wait.
    pub fn memory(&self) -> HeldBytes {
        let (window, device) = (&self.state.window, self.device());
        let (layout, [base, arena]) = (window.layout(), window.held_bytes());
        let unless_suspended = |bytes| if window.is_suspended() { 0 } else { bytes };
        let [staging, eager, low_latency] = [&layout.staging, &layout.eager, &layout.low_latency]
            .map(|part| unless_suspended(part.len()));
        let is_pinned = device.kind() != DeviceKind::Cpu
            && self.state.wire().is_some_and(WireMemory::is_on_host);
        let wire_bytes = self.state.wire_bytes;
        HeldBytes {
            signals: base - staging - eager - low_latency,
            staging,
            eager,
            low_latency,
            arena,
            wire: if is_pinned { 0 } else { unless_suspended(wire_bytes) },
            heap: interop::heap_bytes(device),
            pinned: if is_pinned { wire_bytes } else { 0 },
        }
    }
}
