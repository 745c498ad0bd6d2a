//! Running a group's ranks as processes, each of which is the current test started again.

use std::fmt::Debug;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, iter, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Rendezvous};
use ferry_bootstrap::Bootstrap;

use crate::Executor;

/// Set in each process of a job, to its index and the job's rendezvous.
const VARIABLE: &str = "FERRY_TEST_PROCESS";
/// Set in the processes of [`Job::each`], to the index of their case.
const CASE: &str = "FERRY_TEST_CASE";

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
    /// The ranks and the environment variables of each process.
    processes: Vec<(Vec<usize>, Variables)>,
    /// The address at which the ranks meet over TCP, or `None` to meet by name on this host.
    host: Option<&'static str>,
    /// The start of each process's command line, and the rendezvous as those processes see it.
    launch: Option<(Vec<Vec<String>>, String)>,
}

/// A free `host:port` for a rendezvous. The port is below the ephemeral range, so that no outgoing
/// connection takes it first.
pub fn free_address(host: &str) -> Result<String> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let port =
        || 10_000 + (200 * process::id() as usize + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000;
    let mut candidates = iter::repeat_with(|| format!("{host}:{}", port())).take(100);
    candidates.find(|address| TcpListener::bind(address).is_ok()).context("no port is free")
}

/// Runs `work` for each index below `count`, `at_once` at a time, and reports the errors of all.
/// The threads get the test's name, from which [`Job::run`] knows which test to start again.
pub fn in_parallel<T: Send>(
    count: usize,
    at_once: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (next, name) = (AtomicUsize::new(0), thread::current().name().unwrap_or("").to_owned());
    let take = || iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
    let serve = || take().take_while(|&index| index < count).map(&work).collect::<Vec<_>>();
    let outcomes: Vec<Result<T>> = thread::scope(|scope| {
        let start =
            |_| thread::Builder::new().name(name.clone()).spawn_scoped(scope, serve).unwrap();
        let threads: Vec<_> = (0..at_once).map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let errors: Vec<String> = outcomes
        .iter()
        .filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?)))
        .collect();
    ensure!(
        errors.is_empty(),
        "{} failed:\n{}",
        errors.len(),
        errors[..errors.len().min(8)].join("\n")
    );
    outcomes.into_iter().collect()
}

impl Job {
    /// A job on one node, with `threads` ranks in each process. Rank `r` is in process `r %
    /// processes`.
    pub fn new(executor: Executor, processes: usize, threads: usize) -> Self {
        let ranks = |index| (index..processes * threads).step_by(processes).collect();
        Self {
            executor,
            processes: (0..processes).map(|index| (ranks(index), Vec::new())).collect(),
            host: None,
            launch: None,
        }
    }

    /// Nodes of these sizes, which meet over TCP. A process has up to `threads` ranks of one node.
    pub fn of_nodes(executor: Executor, sizes: &[usize], threads: usize) -> Self {
        let (mut ranks, mut processes) = (0.., Vec::new());
        for (node, &size) in sizes.iter().enumerate() {
            let node_ranks: Vec<usize> = ranks.by_ref().take(size).collect();
            let variables = vec![("FERRY_NODE_ID".to_owned(), node.to_string())];
            processes.extend(
                node_ranks.chunks(threads).map(|ranks| (ranks.to_vec(), variables.clone())),
            );
        }
        Self { executor, processes, host: Some("127.0.0.1"), launch: None }
    }

    pub fn bootstrap_at(self, host: &'static str) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Starts each process through one of `prefixes`, such as `nsenter`. They meet at `address`.
    pub fn launched_by(self, prefixes: Vec<Vec<String>>, address: String) -> Self {
        Self { launch: Some((prefixes, address)), ..self }
    }

    /// Sets an environment variable in each process, to `value` of that process's first rank.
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
                let rendezvous = self.executor.place(meet(place, "secret", rank, ranks));
                let outcome =
                    self.executor.device(rank).and_then(|device| work(device, rendezvous));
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
        let place = match (&self.launch, self.host) {
            (Some((_, address)), _) => address.clone(),
            (None, Some(host)) => free_address(host)?,
            (None, None) => format!("test-{}-{:x}", process::id(), fastrand::u64(..)),
        };
        let start = |(index, (ranks, variables)): (usize, (Vec<usize>, _))| {
            let prefix = self.launch.iter().flat_map(|(prefixes, _)| &prefixes[index]);
            let words: Vec<PathBuf> =
                prefix.map(PathBuf::from).chain([env::current_exe()?]).collect();
            Command::new(&words[0])
                .args(&words[1..])
                .args(["--exact", &test, "--include-ignored", "--nocapture"])
                .env(VARIABLE, format!("{index} {place}"))
                // Each hardware queue lengthens a process's start, and a GPU has only so many.
                .env("CUDA_DEVICE_MAX_CONNECTIONS", (2 * ranks.len() + 6).min(32).to_string())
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
        // A child whose pipe nobody reads would stop once that is full.
        thread::scope(|scope| {
            let waits: Vec<_> =
                children.into_iter().map(|child| scope.spawn(move || wait(child))).collect();
            waits.into_iter().map(|wait| wait.join().expect("it does not panic")).collect()
        })
    }

    /// Lets a test have a job for each of `cases`, of which `at_once` run at a time. In one of their
    /// processes, only its own case runs.
    pub fn each<T: Debug + Sync>(
        cases: &[T],
        at_once: usize,
        job: impl Fn(&T) -> Job + Sync,
        run: impl Fn(&T, Job) -> Result<()> + Sync,
    ) -> Result<()> {
        let run = |index: usize| {
            let job = job(&cases[index]).variable(CASE, |_| index.to_string());
            run(&cases[index], job).with_context(|| format!("{:?}", cases[index]))
        };
        match env::var(CASE) {
            Ok(index) => run(index.parse()?),
            Err(_) => in_parallel(cases.len(), at_once, run).map(drop),
        }
    }

    /// The name or address at which this process's job meets.
    pub fn place() -> Result<String> {
        Ok(env::var(VARIABLE)?.split_once(' ').context(VARIABLE)?.1.to_owned())
    }

    /// A barrier among all `ranks` of this process's job, for tests whose short timeout must not
    /// count the time that processes take to start. Returns each rank's process id.
    pub fn gather(rank: usize, ranks: usize) -> Result<Vec<u32>> {
        let place = Self::place()?;
        let rendezvous = Rendezvous::processes(&format!("{place} first"), "secret", rank, ranks);
        Ok(Bootstrap::open(rendezvous, Duration::from_secs(120))?.all_gather(&process::id())?)
    }

    /// [`Job::run`], for work that must succeed everywhere.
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
