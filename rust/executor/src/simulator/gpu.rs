//! The backend of one simulated GPU. Its memory is the CPU executor's.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use super::hosts::Hosts;
use crate::backend::{Backend, ForAdapter, Mark, Region, Replay, VirtualMemory, Work};
use crate::cpu::Cpu;

pub struct SimulatedGpu {
    hosts: Arc<Hosts>,
    rank: usize,
    memory: Cpu,
    recording: Option<Vec<Work>>,
}

impl SimulatedGpu {
    pub fn new(hosts: Arc<Hosts>, rank: usize) -> Self {
        Self { hosts, rank, memory: Cpu::default(), recording: None }
    }
}

struct Recording {
    hosts: Arc<Hosts>,
    rank: usize,
    work: Vec<Work>,
}

impl Replay for Recording {
    unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.work.iter().try_for_each(|work| unsafe { self.hosts.launch(self.rank, work) })
    }
}

/// The end of a rank's first so many launches.
struct Launches {
    hosts: Arc<Hosts>,
    rank: usize,
    count: u64,
}

impl Mark for Launches {
    fn is_reached(&self) -> bool {
        self.hosts.poll(self.rank, self.count)
    }

    fn time_until(&self, _: &dyn Mark) -> Result<Duration> {
        Err(Error::invalid("time", "a simulated GPU has no speed"))
    }
}

impl Backend for SimulatedGpu {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Region>> {
        self.memory.allocate(bytes)
    }

    fn virtual_memory(&self) -> Arc<dyn VirtualMemory> {
        self.memory.virtual_memory()
    }

    fn note_window(&self, Range { start, end }: Range<Address>) {
        self.hosts
            .with_engine(|engine| engine.set_window(self.rank, start, (end - start) as usize));
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn Region>> {
        self.memory.host_memory(bytes)
    }

    fn memory_for_adapter(&self, bytes: usize) -> Result<Arc<dyn ForAdapter>> {
        self.memory.memory_for_adapter(bytes)
    }

    fn wakes_proxy(&self) -> bool {
        true
    }

    unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        match &mut self.recording {
            Some(recording) => recording.push(*work),
            // SAFETY: the caller vouches for the memory.
            None => unsafe { self.hosts.launch(self.rank, work)? },
        }
        Ok(())
    }

    unsafe fn transfer(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        self.hosts.synchronize(self.rank)
    }

    fn is_idle(&self) -> bool {
        self.hosts.poll(self.rank, self.hosts.launched(self.rank))
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        let (hosts, rank) = (self.hosts.clone(), self.rank);
        Ok(Box::new(Launches { count: hosts.launched(rank), hosts, rank }))
    }

    fn is_capturing(&self) -> bool {
        self.recording.is_some()
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.recording = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn Replay>> {
        let work = self.recording.take().unwrap_or_default();
        Ok(Box::new(Recording { hosts: self.hosts.clone(), rank: self.rank, work }))
    }
}
