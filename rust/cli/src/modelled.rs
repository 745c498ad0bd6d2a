//! The flags of `--link model`, a link of a given rate and latency between the command's own threads.

use std::fmt;

use anyhow::{Result, ensure};
use clap::Args;
use ferry::Link;
use ferry::interop::emulation::LinkModel;
use serde::Serialize;

/// The ranks of a node, unless `--ranks` and `--nodes` say otherwise.
pub const NODE_RANKS: usize = 8;

#[derive(Clone, Copy, Debug, Args)]
pub struct ModelFlags {
    /// With --link model: the gigabits a second of each rank's port [default: 400]
    #[arg(long, value_name = "N", value_parser = within(0.001, 100_000.0))]
    link_rate: Option<f64>,

    /// With --link model: the microseconds that a put takes to arrive [default: 5]
    #[arg(long, value_name = "N", value_parser = within(0.0, 1e6))]
    link_latency: Option<f64>,
}

impl ModelFlags {
    /// `link` with these flags' values.
    pub fn apply(self, link: Option<Link>) -> Result<Option<Link>> {
        let Some(Link::Model(default)) = link else {
            let is_unused = self.link_rate.or(self.link_latency).is_none();
            ensure!(is_unused, "--link-rate and --link-latency need --link model");
            return Ok(link);
        };
        let thousandths = |value: f64| (1e3 * value).round() as u32;
        Ok(Some(Link::Model(LinkModel {
            megabits: self.link_rate.map_or(default.megabits, thousandths),
            latency_ns: self.link_latency.map_or(default.latency_ns, thousandths),
        })))
    }
}

/// The model's settings, as a report gives them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Modelled {
    pub gigabits_per_second: f64,
    latency_us: f64,
}

impl Modelled {
    pub fn of(link: Option<Link>) -> Option<Self> {
        let Some(Link::Model(LinkModel { megabits, latency_ns })) = link else { return None };
        Some(Self {
            gigabits_per_second: f64::from(megabits) / 1e3,
            latency_us: f64::from(latency_ns) / 1e3,
        })
    }
}

impl fmt::Display for Modelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a modelled link of {} Gb/s and {} µs", self.gigabits_per_second, self.latency_us)
    }
}

fn within(least: f64, most: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("it is not a number from {least} to {most}"))
    }
}
