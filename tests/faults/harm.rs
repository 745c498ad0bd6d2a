//! Faults that a rank's process inflicts on itself, and the timestamps by which the test measures
//! how soon the other ranks notice.

use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use ferry_test_support::Process;
use rustix::process::{Signal, getpid, kill_process};

/// The group's timeout in these tests. It is long enough for a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// How long after its cause, or after the timeout, an error may arrive.
pub const ALLOWANCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Kill,
    /// SIGSTOP, and SIGCONT once the peers have given up.
    Stop,
    /// The calling thread sleeps until the peers have given up.
    Delay,
}

impl Harm {
    /// Inflicts the fault now.
    pub fn strike(self) {
        self.prepare(Duration::ZERO)();
    }

    /// Inflicts the fault after `delay`, from another thread, whatever this one is doing then.
    pub fn strike_after(self, delay: Duration) -> JoinHandle<()> {
        thread::spawn(self.prepare(delay))
    }

    /// A stopped process needs a helper process to wake it. Starting that takes longer than most
    /// delays, so it is started before the delay begins.
    fn prepare(self, delay: Duration) -> impl FnOnce() {
        let pause = TIMEOUT + ALLOWANCE + Duration::from_millis(300);
        let seconds = (delay + pause).as_secs_f64();
        let wake = format!("sleep {seconds}; kill -CONT {}", std::process::id());
        let waker =
            (self == Self::Stop).then(|| Command::new("sh").args(["-c", &wake]).spawn().unwrap());
        move || {
            thread::sleep(delay);
            stamp("harmed");
            match self {
                Self::Kill => kill_process(getpid(), Signal::KILL).unwrap(),
                Self::Stop => kill_process(getpid(), Signal::STOP).unwrap(),
                Self::Delay => thread::sleep(pause),
            }
            waker.into_iter().for_each(|mut waker| _ = waker.wait());
        }
    }
}

pub fn await_stop(process: u32) -> Result<()> {
    let start = Instant::now();
    while !fs::read_to_string(format!("/proc/{process}/status"))?.contains("T (stopped)") {
        ensure!(start.elapsed() < 10 * TIMEOUT, "process {process} has not stopped");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Prints the time of `event`, for the test's own process to read with [`time_of`].
pub fn stamp(event: &str) {
    eprintln!("{event} at {}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros());
}

pub fn time_of(event: &str, process: &Process) -> Result<Duration> {
    let prefix = format!("{event} at ");
    let line = process.errors.lines().find_map(|line| line.strip_prefix(&prefix));
    Ok(Duration::from_micros(
        line.with_context(|| format!("no {event:?} in {process:?}"))?.parse()?,
    ))
}

pub fn print_warnings() {
    let _ = tracing_subscriber::fmt().with_env_filter("warn").with_writer(io::stderr).try_init();
}
