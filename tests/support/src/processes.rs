//! Running a group's ranks as processes, each of which is the current test started again.

use std::process::{self, Command, ExitStatus, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Rendezvous};

use crate::Executor;

const VARIABLE: &str = "FERRY_TEST_PROCESS";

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

/// In the test's own process, starts `processes` more and waits for them. In one of those, runs
/// `work` for each of its `threads` ranks and exits. A test may call it only once.
pub fn run_processes(
    executor: Executor,
    processes: usize,
    threads: usize,
    work: impl Fn(Device, Rendezvous) -> Result<()> + Sync,
) -> Result<Vec<Process>> {
    if let Ok(assignment) = env::var(VARIABLE) {
        let (index, name) = assignment.split_once(' ').context(VARIABLE)?;
        let index: usize = index.parse()?;
        let fails = |rank| {
            let ticket = Rendezvous::processes(name, "secret", rank, processes * threads);
            let outcome = executor.device(rank).and_then(|device| work(device, ticket));
            outcome.inspect_err(|error| eprintln!("rank {rank}: {error:#}")).is_err()
        };
        let failed = thread::scope(|scope| {
            let spawn = |thread| scope.spawn(move || fails(thread * processes + index));
            let ranks: Vec<_> = (0..threads).map(spawn).collect();
            ranks.into_iter().any(|rank| rank.join().unwrap_or(true))
        });
        process::exit(failed.into());
    }
    let test = thread::current().name().context("a test's thread has its name")?.to_owned();
    let group = format!("test-{}-{:x}", process::id(), fastrand::u64(..));
    let start = |index| {
        Command::new(env::current_exe()?)
            .args(["--exact", &test, "--nocapture"])
            .env(VARIABLE, format!("{index} {group}"))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
    };
    let children = (0..processes).map(start).collect::<Result<Vec<_>, _>>()?;
    let wait = |child: process::Child| {
        let output = child.wait_with_output()?;
        Ok(Process {
            status: output.status,
            errors: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    };
    children.into_iter().map(wait).collect()
}
