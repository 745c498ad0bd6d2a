//! Running a group's ranks as processes, each of which is the current test started again.

use std::net::TcpListener;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, iter, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Rendezvous};

use crate::Executor;

const VARIABLE: &str = "FERRY_TEST_PROCESS";

type Variables = Vec<(String, String)>;

/// How one process ended.
#[derive(Debug)]
pub struct Process {
    pub status: ExitStatus,
    pub errors: String,
}

impl Process {
    pub fn check(&self) -> Result<()> {
        ensure!(self.status.success(), "{}: {}", self.status, self.errors);
        Ok(())
    }
}

/// A group whose ranks are threads of several processes.
pub struct Job {
    executor: Executor,
    /// By process: its ranks, and its variables.
    processes: Vec<(Vec<usize>, Variables)>,
    /// Where they meet over TCP, if they do.
    host: Option<&'static str>,
}

/// A rendezvous on `host`, below the ports that the kernel hands out.
pub fn free_address(host: &str) -> Result<String> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let port =
        || 10_000 + (200 * process::id() as usize + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000;
    let mut candidates = iter::repeat_with(|| format!("{host}:{}", port())).take(100);
    candidates.find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}

impl Job {
    /// Ranks go round the processes, which meet on this host.
    pub fn new(executor: Executor, processes: usize, threads: usize) -> Self {
        let ranks = |index| (index..processes * threads).step_by(processes).collect();
        Self {
            executor,
            processes: (0..processes).map(|index| (ranks(index), Vec::new())).collect(),
            host: None,
        }
    }

    /// Nodes of these sizes, which meet over TCP. A process has up to `threads` ranks of one node.
    pub fn of_nodes(executor: Executor, sizes: &[usize], threads: usize) -> Self {
        let (mut ranks, mut processes) = (0.., Vec::new());
        for (node, &size) in sizes.iter().enumerate() {
            let members: Vec<usize> = ranks.by_ref().take(size).collect();
            let variables = vec![("FERRY_NODE_ID".to_owned(), node.to_string())];
            processes
                .extend(members.chunks(threads).map(|ranks| (ranks.to_vec(), variables.clone())));
        }
        Self { executor, processes, host: Some("127.0.0.1") }
    }

    pub fn meeting_at(self, host: &'static str) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Sets a variable in each process, by its first rank.
    pub fn variable(mut self, name: &str, value: impl Fn(usize) -> String) -> Self {
        self.processes
            .iter_mut()
            .for_each(|(ranks, variables)| variables.push((name.to_owned(), value(ranks[0]))));
        self
    }

    /// Whether this is the test's own process, rather than one of a job's.
    pub fn is_parent() -> bool {
        env::var_os(VARIABLE).is_none()
    }

    /// In the test's own process, starts the others and waits for them. In one of those, runs `work`
    /// for each of its ranks and exits. A test may call it only once.
    pub fn run(
        self,
        work: impl Fn(Device, Rendezvous) -> Result<()> + Sync,
    ) -> Result<Vec<Process>> {
        if let Ok(assignment) = env::var(VARIABLE) {
            let (index, place) = assignment.split_once(' ').context(VARIABLE)?;
            let ranks = self.processes.iter().map(|(ranks, _)| ranks.len()).sum();
            let fails = |rank| {
                let meet =
                    if self.host.is_some() { Rendezvous::hosts } else { Rendezvous::processes };
                let ticket = self.executor.place(meet(place, "secret", rank, ranks));
                let outcome = self.executor.device(rank).and_then(|device| work(device, ticket));
                outcome.inspect_err(|error| eprintln!("rank {rank}: {error:#}")).is_err()
            };
            let own = &self.processes[index.parse::<usize>()?].0;
            let failed = thread::scope(|scope| {
                let threads: Vec<_> =
                    own.iter().map(|&rank| scope.spawn(move || fails(rank))).collect();
                threads.into_iter().any(|rank| rank.join().unwrap_or(true))
            });
            process::exit(failed.into());
        }
        let test = thread::current().name().context("a test's thread has its name")?.to_owned();
        let place = self.host.map_or_else(
            || Ok(format!("test-{}-{:x}", process::id(), fastrand::u64(..))),
            free_address,
        )?;
        let start = |(index, (_, variables))| {
            Command::new(env::current_exe()?)
                .args(["--exact", &test, "--nocapture"])
                .env(VARIABLE, format!("{index} {place}"))
                .envs::<Vec<_>, _, _>(variables)
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
        };
        let children =
            self.processes.into_iter().enumerate().map(start).collect::<Result<Vec<_>, _>>()?;
        let wait = |child: process::Child| {
            let output = child.wait_with_output()?;
            Ok(Process {
                status: output.status,
                errors: String::from_utf8_lossy(&output.stderr).into_owned(),
            })
        };
        children.into_iter().map(wait).collect()
    }

    /// The same, for work that must succeed everywhere.
    pub fn check(self, work: impl Fn(Device, Rendezvous) -> Result<()> + Sync) -> Result<()> {
        let errors: Vec<String> = self
            .run(work)?
            .iter()
            .filter_map(|process| Some(process.check().err()?.to_string()))
            .collect();
        ensure!(errors.is_empty(), "{}", errors.concat());
        Ok(())
    }
}
