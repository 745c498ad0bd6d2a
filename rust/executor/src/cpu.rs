//! The CPU executor. Work runs at once on the calling thread, and windows are memfds.

mod memory;

use std::any::Any;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use self::memory::{HostMemory, Private};
use crate::backend::{
    Backend, Capabilities, DeviceKind, ForAdapter, Mark, Region, Replay, VirtualMemory, Work,
};
use crate::fabric::FabricDouble;

#[derive(Default)]
pub struct Cpu {
    recording: Option<Vec<Work>>,
    memory: HostMemory,
}

impl Cpu {
    pub fn on_fabric(fabric: Arc<dyn FabricDouble>) -> Self {
        Self { recording: None, memory: HostMemory(Some(fabric)) }
    }
}

pub fn capabilities() -> Capabilities {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let system = rustix::system::sysinfo();
    Capabilities {
        kind: DeviceKind::Cpu,
        name: "CPU".to_owned(),
        uuid: 0,
        pci_address: None,
        unreachable: Vec::new(),
        sms: cores,
        // An H100's. On the CPU it decides only the size of the chunks into which rows are cut.
        shared_bytes: 227 << 10,
        cache_bytes: cores * (2 << 20),
        memory_bytes: system.totalram as usize * system.mem_unit as usize,
        memory_gbps: 0.0,
        generation: 0,
        ordinal: None,
        image: None,
    }
}

/// # Safety
///
/// The memory that `work` names must be valid.
unsafe fn perform(work: &Work) {
    // SAFETY: the caller vouches for the memory, and the device's lock keeps out other work.
    unsafe { ferry_cpu_kernels::run(&work.kernel) }
}

impl Replay for Vec<Work> {
    unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.iter().for_each(|work| unsafe { perform(work) });
        Ok(())
    }
}

impl Mark for Instant {
    fn is_reached(&self) -> bool {
        true
    }

    fn time_until(&self, later: &dyn Mark) -> Result<Duration> {
        let later: &Self =
            (later as &dyn Any).downcast_ref().expect("marks of one device are alike");
        Ok(*later - *self)
    }
}

impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Private::new(bytes)?))
    }

    fn virtual_memory(&self) -> Arc<dyn VirtualMemory> {
        Arc::new(self.memory.clone())
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Private::sparse(bytes)?))
    }

    fn memory_for_adapter(&self, _: usize) -> Result<Arc<dyn ForAdapter>> {
        Err(Error::Device {
            call: "GPUDirect RDMA".to_owned(),
            cause: "there is no GPU".to_owned(),
        })
    }

    fn wakes_proxy(&self) -> bool {
        true
    }

    unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        match &mut self.recording {
            Some(recording) => recording.push(*work),
            // SAFETY: the caller vouches for the memory.
            None => unsafe { perform(work) },
        }
        Ok(())
    }

    unsafe fn transfer(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { perform(&Work::copy(to, from, bytes)) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        Ok(Box::new(Instant::now()))
    }

    fn is_capturing(&self) -> bool {
        self.recording.is_some()
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.recording = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn Replay>> {
        Ok(Box::new(self.recording.take().unwrap_or_default()))
    }
}
