//! Starting the command.

use std::env;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Result, ensure};
use serde_json::Value;

/// Runs it as `bazel run` does, away from the folder that paths are relative to.
pub fn command(folder: &Path, arguments: &str) -> Result<Command> {
    let mut command = Command::new(env::var("FERRY_PROGRAM")?);
    command.env("FERRY_DEVICE", "cpu").env("BUILD_WORKING_DIRECTORY", folder);
    command.args(arguments.split_whitespace());
    Ok(command)
}

pub fn ferry(folder: &Path, variables: &[(&str, &str)], arguments: &str) -> Result<Output> {
    Ok(command(folder, arguments)?.envs(variables.iter().copied()).output()?)
}

pub fn report(folder: &Path, arguments: &str) -> Result<Value> {
    let output = ferry(folder, &[], &format!("{arguments} --json"))?;
    ensure!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Every call that a report of `ferry bench` has timed.
pub fn lines(report: &Value) -> impl Iterator<Item = &Value> {
    ["results", "steps"].into_iter().filter_map(|key| report[key].as_array()).flatten()
}

pub fn refusal(folder: &Path, variables: &[(&str, &str)], arguments: &str) -> Result<String> {
    let output = ferry(folder, variables, arguments)?;
    ensure!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?.trim_end().to_owned())
}
