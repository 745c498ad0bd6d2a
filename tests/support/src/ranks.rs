//! Running a group's ranks as threads.

use std::cell::RefCell;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Result, anyhow, bail};
use ferry::{DType, Device, Graph, Group, GroupOptions, Link, Rendezvous};

use crate::POISON;

/// Where a test's ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Executor {
    pub is_gpu: bool,
    /// If ranks go round several nodes: how many, and over which link.
    pub nodes: Option<(usize, Link)>,
}

/// What tests start from: a timeout that ends a broken test, and a modest arena.
pub fn options() -> GroupOptions {
    let options = GroupOptions::default().arena_bytes(256 << 20);
    if env::var_os("FERRY_TIMEOUT").is_some() {
        options
    } else {
        options.timeout(Duration::from_secs(60))
    }
}

thread_local! {
    /// The same ranks on the CPU, whose barrier leaves the GPU idle and ends if a rank fails.
    static ON_HOST: RefCell<Option<Group>> = const { RefCell::new(None) };
}

/// Captures a graph on all ranks, while no kernel of any is waiting for a peer.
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

impl Executor {
    pub const CPU: Self = Self { is_gpu: false, nodes: None };
    pub const CUDA: Self = Self { is_gpu: true, nodes: None };

    pub const fn across(self, nodes: usize, link: Link) -> Self {
        Self { nodes: Some((nodes, link)), ..self }
    }

    pub fn place(self, ticket: Rendezvous) -> Rendezvous {
        match self.nodes {
            Some((nodes, _)) => {
                let node = ticket.rank() % nodes;
                ticket.on_node(&node.to_string())
            }
            None => ticket,
        }
    }

    /// Runs `body` with the GPU to itself, or says that the test is skipped.
    pub fn with_gpu(self, name: &str, body: fn(Self) -> Result<()>) -> Result<()> {
        static GPU: Mutex<()> = Mutex::new(());
        if Device::cuda_count()? > 0 {
            let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
            return body(self);
        }
        if env::var("FERRY_TEST_GPU").is_ok_and(|value| value == "required") {
            bail!("FERRY_TEST_GPU is `required`, and there is no GPU");
        }
        // The test harness swallows `eprintln!`.
        Ok(io::stderr().write_all(format!("SKIPPED {name}: no GPU\n").as_bytes())?)
    }

    /// Ranks go round the GPUs, so that a node with several tests its links.
    pub fn device(self, rank: usize) -> Result<Device> {
        let device =
            if self.is_gpu { Device::cuda(rank % Device::cuda_count()?)? } else { Device::cpu() };
        // The tables that Ferry allocates itself will come from here.
        device.empty(2 << 20, 1, DType::U8)?.fill(POISON)?;
        Ok(device)
    }

    /// Runs `work` for each rank on a thread of its own, and reports the errors of all.
    pub fn run_threads<T: Send>(
        self,
        ranks: usize,
        work: impl Fn(Device, Rendezvous) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let work = &work;
        let outcomes: Vec<Result<T>> = thread::scope(|scope| {
            let rank = move |tickets: (Rendezvous, Rendezvous)| {
                let small = options().arena_bytes(0).staging_bytes(64 << 10);
                if self.is_gpu {
                    ON_HOST.set(Some(Group::join(&Device::cpu(), tickets.0, &small)?));
                }
                work(self.device(tickets.1.rank())?, self.place(tickets.1))
            };
            let tickets = Rendezvous::threads(ranks).into_iter().zip(Rendezvous::threads(ranks));
            let threads: Vec<_> =
                tickets.map(|tickets| scope.spawn(move || rank(tickets))).collect();
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|_| Err(anyhow!("it panicked")))
            };
            threads.into_iter().map(join).collect()
        });
        let errors: Vec<String> = (outcomes.iter().enumerate())
            .filter_map(|(rank, outcome)| {
                Some(format!("rank {rank}: {:#}", outcome.as_ref().err()?))
            })
            .collect();
        if !errors.is_empty() {
            bail!("{}", errors[..errors.len().min(16)].join("\n"));
        }
        outcomes.into_iter().collect()
    }

    /// The same, with each rank in a group.
    pub fn run<T: Send>(
        self,
        ranks: usize,
        options: &GroupOptions,
        work: impl Fn(&mut Group) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let options =
            &self.nodes.iter().fold(options.clone(), |options, &(_, link)| options.link(link));
        self.run_threads(ranks, |device, ticket| work(&mut Group::join(&device, ticket, options)?))
    }
}
