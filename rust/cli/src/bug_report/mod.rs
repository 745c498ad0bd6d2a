//! `ferry doctor --report`: the doctor's checks, then a verified run and a short benchmark of each
//! mode, all in one JSON file.

mod rates;
mod system;

use std::path::Path;
use std::time::Duration;
use std::{fs, io, mem, thread};

use anyhow::{Context, Result, bail};
use clap::Parser;
use ferry::Rendezvous;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use self::rates::Rate;
use self::system::System;
use crate::options::{Command, CommandLine, CommonFlags, from_shell};
use crate::{bench, doctor, output, run};

const FORMAT: u32 = 1;
/// In order. The first is `doctor`, which tells the others how many ranks there are.
const STEPS: [&str; 5] = [
    "doctor",
    "run --tokens 64 --hidden 1024",
    "run --tokens 64 --hidden 1024 --mode low-latency",
    "bench --only dispatch,combine --memory caller --tokens 1024",
    "bench --only dispatch,combine --memory caller --mode low-latency",
];
/// A launcher kills all ranks when one fails, so the others leave rank 0 this long to write the file.
const TIME_TO_WRITE: Duration = Duration::from_secs(2);

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static DOCTORS_JSON: Mutex<String> = Mutex::new(String::new());

/// Keeps what the process logs, for the step that is under way.
pub struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Serialize)]
struct File {
    format: u32,
    #[serde(flatten)]
    system: System,
    steps: Vec<Step>,
}

#[derive(Default, Serialize)]
struct Step {
    command: &'static str,
    /// It stays false if the process has crashed or was killed in this step.
    ended: bool,
    error: Option<String>,
    log: String,
    /// What the command prints with `--json`.
    result: Value,
    rates: Vec<Rate>,
}

/// Takes the steps until one fails. Under a launcher every process calls it, and rank 0 writes.
pub fn write(common: &CommonFlags, path: &Path) -> Result<()> {
    // If the launcher's variables are refused, the doctor says so.
    let launched = Rendezvous::from_env().ok().flatten().map(|rendezvous| rendezvous.rank());
    let is_writer = launched.is_none_or(|rank| rank == 0);
    let save = |file: &File| -> Result<()> {
        let text = serde_json::to_string_pretty(file)? + "\n";
        let written = if is_writer { fs::write(from_shell(path), text) } else { Ok(()) };
        written.with_context(|| format!("cannot write the report to {}", path.display()))
    };
    let mut file = File { format: FORMAT, system: System::here(), steps: Vec::new() };
    let (mut quiet, mut outcome) = (CommonFlags { json: true, ..common.clone() }, Ok(()));
    for command in STEPS {
        file.steps.push(Step { command, ..Step::default() });
        // A rank that gave up now would leave its peers waiting. The last write fails again.
        if let (Err(error), None) = (save(&file), launched) {
            return Err(error);
        }
        let mut result = Value::Null;
        outcome = take(command, &quiet, &mut result);
        if let (Some(ranks), None) = (result["ranks"].as_array(), launched) {
            // The doctor takes a rank for each GPU, and a lone rank would have no peer.
            quiet.ranks.get_or_insert(ranks.len().max(2));
        }
        let step = Step {
            command,
            ended: true,
            error: outcome.as_ref().err().map(|error| format!("{error:#}")),
            log: String::from_utf8_lossy(&mem::take(&mut *LOG.lock())).into_owned(),
            rates: rates::judge(&result, &file.steps[0].result),
            result,
        };
        if is_writer && !common.json {
            output::write(&step.summary())?;
        }
        *file.steps.last_mut().expect("it was pushed") = step;
        if outcome.is_err() {
            break;
        }
    }
    save(&file)?;
    match (is_writer, common.json) {
        (true, true) => output::write(&(serde_json::to_string(&file)? + "\n"))?,
        (true, false) => output::write(&format!("The report is in {}.\n", path.display()))?,
        (false, _) if outcome.is_err() => thread::sleep(TIME_TO_WRITE),
        (false, _) => {}
    }
    outcome
}

/// Executes `command` with the `common` flags. A step that fails may have a `result` too.
fn take(command: &str, common: &CommonFlags, result: &mut Value) -> Result<()> {
    let mut parsed = CommandLine::try_parse_from(["ferry"].into_iter().chain(command.split(' ')))?;
    match &mut parsed.command {
        Command::Balance(_) => unreachable!("it is no step of a report"),
        Command::Doctor { .. } => {
            let outcome = doctor::doctor(common, |text| {
                DOCTORS_JSON.lock().push_str(text);
                Ok(())
            });
            *result = serde_json::from_str(&DOCTORS_JSON.lock()).unwrap_or_default();
            outcome
        }
        Command::Run(options) => {
            options.common = common.clone();
            let report = run::run(options)?.1;
            *result = serde_json::to_value(&report)?;
            report.mismatch.map_or(Ok(()), |mismatch| bail!("{mismatch}"))
        }
        Command::Bench { options, selection, .. } => {
            options.common = common.clone();
            *result = serde_json::to_value(bench::measure_once(options, selection)?)?;
            Ok(())
        }
    }
}

impl Step {
    fn summary(&self) -> String {
        let status = match self.error {
            Some(_) => "FAILED",
            None => self.result["status"].as_str().unwrap_or("ok"),
        };
        let rates: String = self.rates.iter().map(|rate| format!("{:10}{rate}\n", "")).collect();
        format!("{status:10}ferry {}\n{rates}", self.command)
    }
}
