//! Running a group's ranks as threads.

use std::cell::RefCell;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow, bail, ensure};
use ferry::interop::Simulation;
use ferry::{DType, Device, Graph, Group, GroupOptions, Link, Rendezvous};

use crate::POISON;
use crate::simulator::{Hosts, simulation, simulation_options};

/// What runs a test's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutorKind {
    Cpu,
    Cuda,
    /// The kernels' own source on the host, under the schedule of this seed.
    Simulator {
        seed: u64,
        hosts: Hosts,
    },
}

/// Where a test's ranks run: on which executor, and on how many nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Executor {
    pub kind: ExecutorKind,
    /// The number of nodes and the link between them, or `None` for one node.
    pub nodes: Option<(usize, Link)>,
}

/// The options that tests start from: a timeout that ends a broken test, and a modest arena. Their
/// variables override both.
pub fn options() -> GroupOptions {
    let mut options = GroupOptions::default();
    if env::var_os("FERRY_ARENA_BYTES").is_none() {
        options = options.arena_bytes(256 << 20);
    }
    if env::var_os("FERRY_TIMEOUT").is_some() {
        options
    } else {
        options.timeout(Duration::from_secs(60))
    }
}

thread_local! {
    /// When the ranks run on a GPU, a second group of the same ranks on the CPU. Its barrier
    /// leaves the GPU idle, and unlike `std`'s it ends if a rank fails.
    static ON_HOST: RefCell<Option<Group>> = const { RefCell::new(None) };
}

/// Captures a graph on all ranks. The driver may wait for the whole GPU while it builds a graph,
/// so barriers on the host ensure that no rank's kernel is waiting for a peer meanwhile.
pub fn capture<T>(
    group: &mut Group,
    work: impl FnOnce(&mut Group) -> ferry::Result<T>,
) -> ferry::Result<(Graph, T)> {
    let barrier = || ON_HOST.with_borrow_mut(|host| host.as_mut().map_or(Ok(()), Group::barrier));
    let device = group.device().clone();
    device.synchronize()?;
    barrier()?;
    let captured = device.capture(|| work(group))?;
    barrier().map(|()| captured)
}

/// Ferry's own tables will reuse this memory, so an entry that it forgets to write shows.
fn poison_heap(device: &Device) -> Result<()> {
    Ok(device.empty(2 << 20, 1, DType::U8)?.fill(POISON)?)
}

impl Executor {
    pub const CPU: Self = Self { kind: ExecutorKind::Cpu, nodes: None };
    pub const CUDA: Self = Self { kind: ExecutorKind::Cuda, nodes: None };

    pub const fn simulator(seed: u64, hosts: Hosts) -> Self {
        Self { kind: ExecutorKind::Simulator { seed, hosts }, nodes: None }
    }

    /// Whether the ranks run on a real GPU, for which tests choose other sizes.
    pub const fn is_gpu(self) -> bool {
        matches!(self.kind, ExecutorKind::Cuda)
    }

    /// The same executor, with rank `r` on node `r % nodes`.
    pub const fn across(self, nodes: usize, link: Link) -> Self {
        Self { nodes: Some((nodes, link)), ..self }
    }

    /// [`Executor::across`] over TCP on a GPU, and otherwise over the simulated link with `seed`.
    pub const fn spread(self, nodes: usize, seed: u64) -> Self {
        self.across(nodes, if self.is_gpu() { Link::Tcp } else { Link::Simulated(seed) })
    }

    /// `options` with the link between this executor's nodes, if it has several.
    pub fn with_link(self, options: GroupOptions) -> GroupOptions {
        match self.nodes {
            Some((_, link)) => options.link(link),
            None => options,
        }
    }

    /// Puts the rank of `rendezvous` on its node.
    pub fn place(self, rendezvous: Rendezvous) -> Rendezvous {
        match self.nodes {
            Some((nodes, _)) => {
                let node = rendezvous.rank() % nodes;
                rendezvous.on_node(&node.to_string())
            }
            None => rendezvous,
        }
    }

    /// Runs `body` while no other test of this process uses the GPU. It fails if there is none.
    pub fn with_gpu(self, body: fn(Self) -> Result<()>) -> Result<()> {
        static GPU: Mutex<()> = Mutex::new(());
        ensure!(Device::cuda_count()? > 0, "this case needs a GPU, and none is visible");
        let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        body(self)
    }

    /// A new device for `rank`. Ranks take the GPUs in turn, so that a machine with several
    /// exercises NVLink.
    pub fn device(self, rank: usize) -> Result<Device> {
        let device = match self.kind {
            ExecutorKind::Cpu => Device::cpu(),
            ExecutorKind::Cuda => Device::cuda(rank % Device::cuda_count()?)?,
            ExecutorKind::Simulator { .. } => bail!("simulated GPUs exist only as a whole group"),
        };
        poison_heap(&device)?;
        Ok(device)
    }

    /// Runs `work` for each rank on a thread of its own, and reports the errors of all.
    pub fn run_threads<T: Send>(
        self,
        ranks: usize,
        work: impl Fn(Device, Rendezvous) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.run_threads_on(self.simulation(ranks)?.as_ref(), ranks, work)
    }

    /// [`Executor::run_threads`], with the ranks joined in a group.
    pub fn run<T: Send>(
        self,
        ranks: usize,
        options: &GroupOptions,
        work: impl Fn(&mut Group) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.run_on(self.simulation(ranks)?.as_ref(), ranks, options, work)
    }

    /// [`Executor::run`] on the GPUs of `simulation`, for a test that looks at that afterwards.
    pub fn run_on<T: Send>(
        self,
        simulation: Option<&Simulation>,
        ranks: usize,
        options: &GroupOptions,
        work: impl Fn(&mut Group) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let options = &self.with_link(options.clone());
        self.run_threads_on(simulation, ranks, |device, rendezvous| {
            let rank = rendezvous.rank();
            // A rank that fails to join enters lockstep too, since the others wait for it there.
            let mut joined = Group::join(&device, rendezvous, options);
            let mut work = || work(joined.as_mut().map_err(|error| error.clone())?);
            match (simulation, self.kind) {
                (Some(simulation), ExecutorKind::Simulator { hosts: Hosts::InLockstep, .. }) => {
                    // The others would deadlock without this rank, which takes longer to find.
                    let work = || work().inspect_err(|_| simulation.stop());
                    // SAFETY: the group outlives the call, and no case that recovers runs in lockstep.
                    unsafe { simulation.in_lockstep(rank, work) }
                }
                _ => work(),
            }
        })
    }

    fn simulation(self, ranks: usize) -> Result<Option<Simulation>> {
        let ExecutorKind::Simulator { seed, .. } = self.kind else { return Ok(None) };
        simulation(simulation_options(seed, ranks)).map(Some)
    }

    fn run_threads_on<T: Send>(
        self,
        simulation: Option<&Simulation>,
        ranks: usize,
        work: impl Fn(Device, Rendezvous) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let device = |rank| {
            let Some(simulation) = simulation else { return self.device(rank) };
            poison_heap(simulation.device(rank)).map(|()| simulation.device(rank).clone())
        };
        let (device, work) = (&device, &work);
        let outcomes: Vec<Result<T>> = thread::scope(|scope| {
            let rank = move |(on_host, rendezvous): (Rendezvous, Rendezvous)| {
                let small = options().arena_bytes(0).staging_bytes(64 << 10);
                if self.is_gpu() {
                    ON_HOST.set(Some(Group::join(&Device::cpu(), on_host, &small)?));
                }
                work(device(rendezvous.rank())?, self.place(rendezvous))
            };
            let pairs = Rendezvous::threads(ranks).into_iter().zip(Rendezvous::threads(ranks));
            let threads: Vec<_> = pairs.map(|pair| scope.spawn(move || rank(pair))).collect();
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|_| Err(anyhow!("it panicked")))
            };
            threads.into_iter().map(join).collect()
        });
        let mut errors: Vec<String> = (outcomes.iter().enumerate())
            .filter_map(|(rank, outcome)| {
                Some(format!("rank {rank}: {:#}", outcome.as_ref().err()?))
            })
            .collect();
        // Every rank that was waiting for its GPU repeats the failure of the simulation.
        if let Some(failure) = simulation.and_then(Simulation::failure) {
            errors.retain(|error| !error.contains(&failure));
            errors.push(format!("the simulation failed: {failure}"));
        }
        if !errors.is_empty() {
            bail!("{}", errors[..errors.len().min(16)].join("\n"));
        }
        outcomes.into_iter().collect()
    }
}
