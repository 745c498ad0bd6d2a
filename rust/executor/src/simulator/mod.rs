//! For Ferry's own tests: GPUs that run the kernels' source on the host.
//!
//! `cuda/simulator` is the simulator itself, a shared library that only tests build and open. To the
//! rest of Ferry its devices are CUDA devices, so calls are sized and queued as on a real GPU.

mod gpu;
mod hosts;
mod library;

use std::path::Path;
use std::sync::Arc;

use ferry_core::Result;

use self::gpu::SimulatedGpu;
use self::hosts::Hosts;
use self::library::Engine;
use crate::backend::{Capabilities, DeviceKind};
use crate::device::Device;

/// What a [`Simulation`] is made from.
#[derive(Clone, Copy, Debug)]
pub struct SimulationOptions {
    /// Decides the schedule.
    pub seed: u64,
    /// Each has a GPU of its own, and a host thread in this process.
    pub ranks: usize,
    /// The SMs of each GPU.
    pub sms: usize,
    /// The size that each GPU reports for its L2, by which rounds and rings are sized.
    pub cache_bytes: usize,
    /// Whether time passes only while something crosses from one rank to another, instead of under
    /// a hostile schedule. `cuda/simulator/schedule.h` says what counts as a crossing.
    pub counts_latencies: bool,
}

/// The simulated GPUs of one group.
pub struct Simulation {
    hosts: Arc<Hosts>,
    devices: Vec<Device>,
}

impl Simulation {
    /// Starts a simulation with the library at `library`.
    ///
    /// # Safety
    ///
    /// The library must be `//cuda/simulator`, built from the same sources as this crate.
    pub unsafe fn new(library: &Path, options: SimulationOptions) -> Result<Self> {
        let SimulationOptions { seed, ranks, sms, cache_bytes, counts_latencies } = options;
        // SAFETY: the caller's promise.
        let engine = unsafe { Engine::new(library, seed, ranks, sms, counts_latencies)? };
        let hosts = Arc::new(Hosts::new(engine, ranks));
        let device = |rank: usize| {
            // Apart from the options, these are an H100's.
            let capabilities = Capabilities {
                kind: DeviceKind::Cuda,
                name: "simulated GPU".to_owned(),
                uuid: rank as u128 + 1,
                pci_address: None,
                unreachable: Vec::new(),
                sms,
                shared_bytes: 227 << 10,
                cache_bytes,
                memory_bytes: 80 << 30,
                memory_gbps: 3352.0,
                generation: 9,
                ordinal: None,
                image: None,
            };
            Device::new(Box::new(SimulatedGpu::new(hosts.clone(), rank)), capabilities, 0)
        };
        Ok(Self { devices: (0..ranks).map(device).collect(), hosts })
    }

    /// The GPU of `rank`.
    pub fn device(&self, rank: usize) -> &Device {
        &self.devices[rank]
    }

    /// Runs `work` so that the seed alone decides the schedule, and a deadlock fails at once. Every
    /// rank's thread calls this once, after it has joined its group, and no call returns before all
    /// have finished. Meanwhile a thread may wait for other ranks only by waiting for its device.
    ///
    /// # Safety
    ///
    /// A group of several nodes must not be dropped or recover during `work`, because the simulator
    /// stands in for its link.
    pub unsafe fn in_lockstep<T>(&self, rank: usize, work: impl FnOnce() -> T) -> T {
        /// Lets the other ranks go on after a panic too.
        struct Finish<'a>(&'a Hosts, usize);

        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.finish_lockstep(self.1);
            }
        }

        self.hosts.enter_lockstep(rank);
        let _finish = Finish(&self.hosts, rank);
        work()
    }

    /// Fails the simulation, which ends every rank's wait for its device.
    pub fn stop(&self) {
        self.hosts.with_engine(|engine| engine.record_failure(c"it was stopped"));
    }

    /// Why the simulation has failed, if it has: a kernel has deadlocked, trapped or broken a rule.
    pub fn failure(&self) -> Option<String> {
        self.hosts.with_engine(|engine| engine.failure())
    }

    /// The virtual time since lockstep began. With [`SimulationOptions::counts_latencies`], it is
    /// the number of one-way latencies in series.
    pub fn now(&self) -> u64 {
        self.hosts.with_engine(|engine| engine.now())
    }

    /// A hash of the schedule so far.
    pub fn fingerprint(&self) -> u64 {
        self.hosts.with_engine(|engine| engine.fingerprint())
    }
}
