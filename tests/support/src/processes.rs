//! Running a group's ranks as processes, each of which is the current test started again.

use std::process::{self, Command, ExitStatus, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Rendezvous};

use crate::Executor;

const VARIABLE: &str = "FERRY_TEST_PROCESS";

/// How one rank's process ended.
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

/// In the test's own process, starts the ranks and waits for them. In a rank's, runs `work` and
/// exits. A test may call it only once.
pub fn run_processes(
    executor: Executor,
    ranks: usize,
    work: impl FnOnce(Device, Rendezvous) -> Result<()>,
) -> Result<Vec<Process>> {
    if let Ok(assignment) = env::var(VARIABLE) {
        let (rank, name) = assignment.split_once(' ').context(VARIABLE)?;
        let rank = rank.parse()?;
        let outcome =
            work(executor.device(rank)?, Rendezvous::processes(name, "secret", rank, ranks));
        process::exit(
            outcome.inspect_err(|error| eprintln!("rank {rank}: {error:#}")).is_err().into(),
        );
    }
    let test = thread::current().name().context("a test's thread has its name")?.to_owned();
    let group = format!("test-{}-{:x}", process::id(), fastrand::u64(..));
    let start = |rank| {
        Command::new(env::current_exe()?)
            .args(["--exact", &test, "--nocapture"])
            .env(VARIABLE, format!("{rank} {group}"))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
    };
    let children = (0..ranks).map(start).collect::<Result<Vec<_>, _>>()?;
    let wait = |child: process::Child| {
        let output = child.wait_with_output()?;
        Ok(Process {
            status: output.status,
            errors: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    };
    children.into_iter().map(wait).collect()
}
