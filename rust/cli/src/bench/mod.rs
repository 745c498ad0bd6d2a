//! `ferry bench`: each call's time, against the time that a plain copy of its bytes takes, and across
//! nodes against a plain socket.

mod low_latency;
mod normal;
mod report;
mod socket;
mod sweep;
mod timing;

use anyhow::Result;
use ferry::Link;

use self::report::{Measured, Report};
pub use self::sweep::{Sweep, sweep};
use crate::machine::{Machine, Rank};
use crate::options::{Mode, Options};
use crate::workload::{DECODE_TOKENS, Defaults, Shape, Workload};

/// `None` in a process that does not print.
pub fn bench(machine: &Machine, options: &Options) -> Result<Option<Report>> {
    let (ranks, tokens) = if machine.gpus > 0 { (8, 4096) } else { (2, 2048) };
    let tokens = if options.mode == Mode::Normal { tokens } else { DECODE_TOKENS };
    let mut workload = Workload::new(
        options,
        &Defaults { ranks: machine.default_ranks(ranks), tokens, built_in: false },
    )?;
    let (hardware, measured) = match options.mode {
        Mode::Normal => normal::measure(machine, &workload)?,
        Mode::LowLatency => {
            workload = workload.slice(0..options.tokens.unwrap_or(DECODE_TOKENS));
            low_latency::measure(machine, &workload)?
        }
    };
    if !machine.reports() {
        return Ok(None);
    }
    let copy_gbps = timing::copy_gbps(machine, &hardware, workload.shape.ranks)?;
    Ok(Some(Report::new(hardware, workload.shape, copy_gbps, &measured)))
}

/// Adds the baseline of the link, where it has one.
fn with_baseline(rank: &mut Rank, shape: &Shape, measured: Measured) -> Result<Measured> {
    let is_tcp = rank.group.link() == Some(Link::Tcp);
    Ok(Measured {
        socket: is_tcp.then(|| socket::measure(rank, shape.dispatched_bytes())).transpose()?,
        ..measured
    })
}
