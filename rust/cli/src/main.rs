//! The `ferry` command.

mod balance;
mod bench;
mod bug_report;
mod doctor;
mod drawing;
mod emulation;
mod limits;
mod machine;
mod memory;
mod modelled;
mod models;
mod options;
mod outline;
mod output;
mod preflight;
mod processes;
mod recording;
mod run;
mod selection;
mod spreading;
mod sweep;
mod ulimit;
mod variant;
mod workload;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use ferry_bootstrap::Setting;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::MakeWriterExt;

use crate::options::{Command, CommandLine};
use crate::output::print;

fn main() -> ExitCode {
    ulimit::ignore_file_size_signal();
    if env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: no other thread has started. Ranks that share a GPU each need a hardware queue.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    if env::var_os("FERRY_DEVICE").is_some_and(|value| value.is_empty()) {
        // SAFETY: no other thread has started. The library treats an empty variable as unset, and
        // so must the parser of the flags.
        unsafe { env::remove_var("FERRY_DEVICE") };
    }
    let command = CommandLine::parse().command;
    if let Command::Bench { emulation, .. } = &command {
        // SAFETY: as above.
        unsafe { emulation.export() };
    }
    match processes::spawn(&command).unwrap_or_else(|| execute(command).map(|()| ExitCode::SUCCESS))
    {
        Ok(code) => code,
        Err(error) => {
            // Unlike `eprintln!`, this does not panic if `ulimit -f` refuses the write.
            let _ = writeln!(io::stderr(), "error: {}", ulimit::explain(format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    let filter = Setting::from_env("FERRY_LOG").map_or("warn".to_owned(), |filter| filter.value);
    let filter = EnvFilter::try_new(&filter).with_context(|| format!("FERRY_LOG is {filter:?}"))?;
    let log = tracing_subscriber::fmt().with_env_filter(filter);
    match command {
        Command::Doctor { report: Some(_), .. } => {
            log.with_writer(io::stderr.and(|| bug_report::Log)).with_ansi(false).init()
        }
        _ => log.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init(),
    }
    match command {
        Command::Bench { options, selection, sweep, chart, .. } => {
            bench::bench(&options, &selection, &sweep, chart.as_deref())
        }
        Command::Doctor { common, report: None } => doctor::doctor(&common, output::write),
        Command::Doctor { common, report: Some(path) } => bug_report::write(&common, &path),
        Command::Balance(options) => balance::balance(&options),
        Command::Run(options) => {
            let (machine, report) = run::run(&options)?;
            if machine.reports() {
                print(&report, options.common.json)?;
            }
            report.mismatch.map_or(Ok(()), |mismatch| bail!("{mismatch}"))
        }
    }
}
