//! What the command line and the variables ask of the doctor.

use std::time::Duration;

use anyhow::Result;
use ferry::interop::diagnostics::{resolved_link, resolved_timeout};
use ferry::{Device, GroupOptions, Link};
use ferry_bootstrap::Setting;
use ferry_link::probe::{Finding, Status};

/// Shorter than a group's default, because a person is waiting for the answer.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// The doctor's flags, and what it shares with the other commands.
#[derive(Clone, Copy)]
pub struct Options {
    /// `--link`.
    pub link: Option<Link>,
    /// Whether `--device cpu` or `FERRY_DEVICE=cpu` rules out the GPUs.
    pub is_cpu_only: bool,
    /// `--nodes`, which divides a host into several nodes.
    pub nodes: Option<usize>,
    /// `--json`.
    pub json: bool,
    /// Opens a rank's device, given the number of GPUs and the local rank.
    pub open_device: fn(usize, usize) -> ferry::Result<Device>,
    /// Prints a part of the report.
    pub print: fn(&str) -> Result<()>,
}

/// The options combined with the process's variables. A variable that a group would refuse is
/// recorded, and replaced by its default.
#[derive(Clone)]
pub struct Config {
    pub options: Options,
    pub link: Link,
    /// The flag or the variable that `link` comes from.
    pub link_source: String,
    pub timeout: Duration,
    /// The variables that were refused.
    pub refusals: Vec<Finding>,
}

impl Config {
    pub fn new(options: Options) -> Self {
        let asked = options.link.into_iter().fold(GroupOptions::default(), GroupOptions::link);
        let link = resolved_link(&asked);
        let timeout = match Setting::from_env("FERRY_TIMEOUT") {
            Some(_) => resolved_timeout(&asked),
            None => Ok(DEFAULT_TIMEOUT),
        };
        let source = options.link.map(|link| format!("--link {link}"));
        let source = source.or(Setting::from_env("FERRY_LINK")
            .filter(|_| link.is_ok())
            .map(|set| set.to_string()));
        let refusals = [link.as_ref().err(), timeout.as_ref().err()].into_iter().flatten();
        Self {
            options,
            refusals: refusals
                .map(|error| Finding::new(Status::Failed, "settings", error))
                .collect(),
            link: link.unwrap_or_default(),
            link_source: source.unwrap_or_else(|| "the default is auto".to_owned()),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        }
    }

    /// The limit on counting the GPUs, and again on opening one. The two together stay below the
    /// time for which the peers wait by default. A shorter timeout does not lower the limit,
    /// because a cold driver would then count as stuck.
    pub fn driver_timeout(&self) -> Duration {
        self.timeout.max(DEFAULT_TIMEOUT) / 5 * 2
    }
}
