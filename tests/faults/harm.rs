//! What a test's process does to itself, and the times that it leaves in its error output.

use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{io, thread};

use anyhow::{Context, Result};
use ferry_test_support::Process;
use rustix::process::{Signal, getpid, kill_process};

/// Long enough for a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// What an error may take beyond its cause or the timeout.
pub const ALLOWANCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Kill,
    /// SIGSTOP, and SIGCONT once the peers have given up.
    Stop,
    /// The thread sleeps for as long.
    Delay,
}

impl Harm {
    pub fn strike(self) {
        let pause = TIMEOUT + ALLOWANCE + Duration::from_millis(300);
        let wake = format!("sleep {}; kill -CONT {}", pause.as_secs_f64(), std::process::id());
        let waker =
            (self == Self::Stop).then(|| Command::new("sh").args(["-c", &wake]).spawn().unwrap());
        stamp("harmed");
        match self {
            Self::Kill => kill_process(getpid(), Signal::KILL).unwrap(),
            Self::Stop => kill_process(getpid(), Signal::STOP).unwrap(),
            Self::Delay => thread::sleep(pause),
        }
        waker.into_iter().for_each(|mut waker| _ = waker.wait());
    }

    /// From another thread, whatever this one is doing then.
    pub fn strike_after(self, delay: Duration) {
        thread::spawn(move || {
            thread::sleep(delay);
            self.strike();
        });
    }
}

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
