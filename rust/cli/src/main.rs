//! The `ferry` command.

mod bench;
mod doctor;
mod machine;
mod models;
mod options;
mod processes;
mod recording;
mod run;
mod workload;

use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use serde::Serialize;
use tracing_subscriber::EnvFilter;

use crate::machine::Machine;
use crate::options::{Command, CommandLine};

fn main() -> ExitCode {
    if env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: no other thread has started. Ranks that share a GPU each need a hardware queue.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    if env::var_os("FERRY_DEVICE").is_some_and(|value| value.is_empty()) {
        // SAFETY: as above. The library too takes an empty variable for unset.
        unsafe { env::remove_var("FERRY_DEVICE") };
    }
    let command = CommandLine::parse().command;
    match processes::play(&command).unwrap_or_else(|| execute(command).map(|()| ExitCode::SUCCESS))
    {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    let filter = env::var("FERRY_LOG").unwrap_or_else(|_| "warn".to_owned());
    let filter = EnvFilter::try_new(&filter).with_context(|| format!("FERRY_LOG is {filter:?}"))?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
    match command {
        Command::Bench { options, sweep } if !sweep.is_empty() => {
            bench::sweep(&options, &sweep, write)
        }
        Command::Bench { options, .. } => {
            let report = bench::bench(&Machine::new(&options)?, &options)?;
            report.iter().try_for_each(|report| print(report, options.placement.json))
        }
        Command::Doctor(placement) => doctor::doctor(&placement),
        Command::Run(options) => {
            let machine = Machine::new(&options)?;
            let report = run::run(&machine, &options)?;
            if machine.reports() {
                print(&report, options.placement.json)?;
            }
            report.mismatch.map_or(Ok(()), |mismatch| bail!("{mismatch}"))
        }
    }
}

fn print(report: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(report)? + "\n" } else { report.to_string() };
    write(&text)
}

fn write(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the report")
        }
        _ => Ok(()),
    }
}
