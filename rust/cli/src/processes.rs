//! Running each rank as a child process, because the NVSHMEM link allows only one rank in a
//! process.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Link, Rendezvous};
use parking_lot::Mutex;

use crate::bench;
use crate::options::{self, DEFAULT_RANKS};
use crate::sweep::Sweep;

/// Once a child has failed, the others get this long to print their own errors. They are then
/// killed, because they may be waiting for it.
const FAILURE_GRACE: Duration = Duration::from_secs(10);
const INTERFACE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";

/// Runs `command` in child processes if it needs them. Returns `None` if this process is to execute
/// the command itself, as it is when a launcher or this function has started it.
pub fn spawn(command: &options::Command) -> Option<Result<ExitCode>> {
    let (options::Command::Run(options) | options::Command::Bench { options, .. }) = command else {
        return None;
    };
    let common = &options.common;
    let link = common.link.or_else(|| env::var("FERRY_LINK").ok()?.trim().parse().ok())?;
    let nodes = common.nodes.filter(|&nodes| nodes > 1 && link == Link::Nvshmem)?;
    let ranks = common.ranks.unwrap_or(DEFAULT_RANKS.max(nodes));
    Rendezvous::from_env().ok()?.is_none().then(|| check(command).and_then(|()| launch(ranks)))
}

/// Checks what the children would report badly. They would blame `--sweep ranks` on a launcher, and
/// would find a chart's path unwritable only after measuring.
fn check(command: &options::Command) -> Result<()> {
    let options::Command::Bench { sweep, chart, .. } = command else { return Ok(()) };
    ensure!(
        !sweep.iter().any(Sweep::is_of_ranks),
        "--sweep ranks does not work with --link nvshmem, whose ranks are processes"
    );
    chart.as_deref().map_or(Ok(()), bench::check_chart)
}

/// Starts this command again for each rank, as a launcher would. A line that several children write
/// to standard error is printed once.
fn launch(ranks: usize) -> Result<ExitCode> {
    let said = Mutex::new(HashSet::new());
    let is_new = |line: &Vec<u8>| said.lock().insert(line.clone());
    thread::scope(|scope| {
        let mut children = Children(Vec::new());
        for rank in 0..ranks {
            let mut child =
                start(rank, ranks).with_context(|| format!("cannot start rank {rank}"))?;
            let lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
            children.0.push(child);
            let relay = move || {
                for line in lines.map_while(Result::ok).filter(is_new) {
                    let _ = io::stderr().write_all(&[&line[..], b"\n"].concat());
                }
            };
            thread::Builder::new()
                .spawn_scoped(scope, relay)
                .with_context(|| format!("cannot start a thread for rank {rank}"))?;
        }
        children.wait()
    })
}

fn start(rank: usize, ranks: usize) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).stderr(Stdio::piped());
    command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
    command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())));
    // With a run id and no address, the ranks find each other through Unix sockets on this host.
    command.env("TORCHELASTIC_RUN_ID", format!("ferry-{}", std::process::id()));
    command.env_remove("FERRY_RENDEZVOUS");
    command.env(INTERFACE, env::var_os(INTERFACE).unwrap_or("lo".into())).spawn()
}

/// The ranks' processes. Dropping it kills those that are still running.
struct Children(Vec<Child>);

impl Children {
    fn wait(&mut self) -> Result<ExitCode> {
        let mut failed_at: Option<Instant> = None;
        loop {
            let statuses: Vec<_> =
                self.0.iter_mut().map(Child::try_wait).collect::<io::Result<_>>()?;
            if statuses.iter().flatten().any(|status| !status.success()) {
                failed_at.get_or_insert_with(Instant::now);
            }
            if statuses.iter().all(Option::is_some)
                || failed_at.is_some_and(|at| at.elapsed() > FAILURE_GRACE)
            {
                for (rank, status) in statuses.iter().enumerate() {
                    // A rank that ends by a signal has not said why.
                    if let Some(status) = status.filter(|status| status.code().is_none()) {
                        eprintln!("error: rank {rank} has ended by {status}");
                    }
                }
                return Ok(failed_at.map_or(ExitCode::SUCCESS, |_| ExitCode::FAILURE));
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
