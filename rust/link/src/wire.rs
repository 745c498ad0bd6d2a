//! The host's access to wire memory.

use std::ops::Range;
use std::slice;

use ferry_core::{DType, Result};
use ferry_executor::{Device, Tensor, WireMemory};

/// Stores `bytes` at the start of wire memory, wherever that is. No put may be under way there.
pub fn store(device: &Device, memory: &WireMemory, bytes: &[u8]) -> Result<()> {
    if !memory.is_on_host() {
        return on_gpu(device, memory, 0, bytes.len())?.write(bytes);
    }
    HostWire::new(memory.clone()).write(0..bytes.len() as u64, |to| to.copy_from_slice(bytes));
    Ok(())
}

/// Copies out a range of wire memory in which puts have arrived.
pub fn load(device: &Device, memory: &WireMemory, offset: u64, bytes: usize) -> Result<Vec<u8>> {
    if memory.is_on_host() {
        return Ok(HostWire::new(memory.clone()).read(offset..offset + bytes as u64).to_vec());
    }
    memory.make_visible()?;
    on_gpu(device, memory, offset, bytes)?.read()
}

/// Copies between two wire memories of this process, each with an offset, and waits for the copy. `gpu`
/// is needed if either is on a GPU.
pub fn copy(
    gpu: Option<&Device>,
    (to, to_offset): (&WireMemory, u64),
    (from, from_offset): (&WireMemory, u64),
    bytes: u64,
) -> Result<()> {
    let gpu = || gpu.expect("wire memory on a GPU comes with one");
    let tensor = |memory, offset| on_gpu(gpu(), memory, offset, bytes as usize);
    let on_host = |memory: &WireMemory| memory.is_on_host().then(|| HostWire::new(memory.clone()));
    let (read, written) = (from_offset..from_offset + bytes, to_offset..to_offset + bytes);
    match (on_host(to), on_host(from)) {
        _ if bytes == 0 => {}
        (Some(to), Some(from)) => to.write(written, |to| to.copy_from_slice(from.read(read))),
        (Some(to), None) => to.write(written, |to| from.read(gpu(), from_offset as usize, to))?,
        (None, Some(from)) => tensor(to, to_offset)?.write(from.read(read))?,
        (None, None) => {
            tensor(to, to_offset)?.copy_from(&tensor(from, from_offset)?)?;
            gpu().synchronize()?;
        }
    }
    Ok(())
}

fn on_gpu(device: &Device, memory: &WireMemory, offset: u64, bytes: usize) -> Result<Tensor> {
    assert!(offset as usize + bytes <= memory.bytes());
    let address = (memory.address() + offset) as *mut _;
    // SAFETY: the range is in wire memory, and each caller drops the tensor after one copy, which
    // has ended when it returns.
    unsafe { device.wrap(address, [1, bytes], [bytes, 1], DType::U8) }
}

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
