//! What Ferry's other crates need of [`Device`] and [`Tensor`] beyond their public methods, mostly
//! to run inside a framework that has its own streams, graphs and signals. These are functions
//! rather than methods so that they stay out of the public API.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferry_core::{Result, interrupt};

use crate::backend::Capabilities;
use crate::cpu;
use crate::device::Device;
use crate::fabric::{Domain, FabricDouble};
pub use crate::queue::Allocator;
use crate::tensor::Tensor;

/// The hardware limits by which the kernels of `device` are sized.
pub fn capabilities(device: &Device) -> &Capabilities {
    device.capabilities()
}

/// The NVLink domain of `device`, if that may span hosts. The first call on a GPU starts NVML.
pub fn domain(device: &Device) -> Result<Option<Domain>> {
    device.virtual_memory().domain()
}

/// For tests: a CPU device that shares memory between hosts through `fabric`.
pub fn cpu_on_fabric(fabric: Arc<dyn FabricDouble>) -> Device {
    Device::new(Box::new(cpu::Cpu::on_fabric(fabric)), cpu::capabilities(), 0)
}

/// Whether the address ranges of two tensors overlap.
pub fn overlap(first: &Tensor, second: &Tensor) -> bool {
    let (first, second) = (first.extent(), second.extent());
    first.start < second.end && second.start < first.end
}

/// A second tensor over the same memory, which keeps that memory allocated as the first does.
pub fn alias(tensor: &Tensor) -> Tensor {
    tensor.alias()
}

/// The same for the bytes of some `rows` of a row-major tensor, as a matrix with `columns`, which must
/// divide them.
pub fn bytes_of_rows(tensor: &Tensor, rows: Range<usize>, columns: usize) -> Result<Tensor> {
    tensor.check_row_major("the tensor")?;
    Ok(tensor.bytes_of_rows(rows, columns))
}

/// Moves a device made by [`Device::cuda_on_stream`] to another stream. If both streams are in the
/// same capture, or neither is in one, the new stream first waits for the old.
///
/// # Safety
///
/// `stream` must meet the conditions of [`Device::cuda_on_stream`].
pub unsafe fn move_to_stream(device: &Device, stream: *mut c_void) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { device.queue().backend.move_to(stream) }
}

/// Makes `device` take its tensors from `allocator` whenever the framework captures its stream.
///
/// # Safety
///
/// The allocator's memory must be aligned to 256 bytes. In every replay of the captured graph, it
/// must stay valid until the last work that uses it has ended.
pub unsafe fn allocate_in_captures(device: &Device, allocator: Arc<Allocator>) {
    device.queue().allocator = Some(allocator);
}

/// The bytes that `device` has allocated for ordinary tensors, whether or not they are in use.
pub fn heap_bytes(device: &Device) -> usize {
    device.queue().heap_bytes()
}

/// Whether the framework has captured work of `device`, which it may replay on any stream.
pub fn is_in_foreign_graph(device: &Device) -> bool {
    device.queue().is_in_foreign_graph()
}

/// Whether all work queued on `device` has ended. During a capture the answer is no.
pub fn is_idle(device: &Device) -> bool {
    let queue = device.queue();
    !queue.backend.is_capturing() && queue.backend.is_idle()
}

/// Waits until `device` is idle or the host program is interrupted, and says whether it was
/// interrupted. If the program does not watch for interrupts, this returns `false` at once.
pub fn is_interrupted_before_idle(device: &Device) -> bool {
    if !interrupt::is_watched() || device.queue().backend.is_capturing() {
        return false;
    }
    let (start, mut due) = (Instant::now(), interrupt::INTERVAL);
    while !device.queue().backend.is_idle() {
        let waited = start.elapsed();
        if waited >= due {
            if interrupt::is_requested(waited) {
                return true;
            }
            due = waited + interrupt::INTERVAL;
        }
        if waited > 10 * interrupt::INTERVAL {
            thread::sleep(Duration::from_micros(100));
        }
    }
    false
}
