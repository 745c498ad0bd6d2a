//! `ferry bench`: each call's time, against the time that a plain copy of its bytes takes.

mod low_latency;
mod normal;
mod timing;

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::machine::{Hardware, Machine};
use crate::options::{Mode, Options};
use crate::workload::{DECODE_TOKENS, Defaults, Shape, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Layout,
    Dispatch,
    Combine,
    /// A low-latency dispatch and its combine, in turn.
    Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Memory {
    Lent,
    Caller,
}

/// One rank's part in one result.
struct Measurement {
    op: Operation,
    memory: Memory,
    /// Microseconds per call, for each sample.
    samples: Vec<f64>,
    /// On the tokens' side, and on the experts'.
    token_bytes: usize,
    row_bytes: usize,
}

#[derive(Serialize)]
struct Line {
    op: Operation,
    memory: Memory,
    us: f64,
    /// The mean rank's bytes on the experts' side, over the time.
    gbps: f64,
    /// In percent.
    roofline: f64,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    hardware: Hardware,
    #[serde(flatten)]
    shape: Shape,
    /// Bytes read and written, by all devices together.
    copy_gbps: f64,
    results: Vec<Line>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    steps: Vec<Line>,
}

pub fn bench(options: &Options) -> Result<Report> {
    let machine = Machine::new(options)?;
    let (ranks, tokens) = if machine.gpus > 0 { (8, 4096) } else { (2, 2048) };
    let tokens = if options.mode == Mode::Normal { tokens } else { DECODE_TOKENS };
    let mut workload = Workload::new(options, &Defaults { ranks, tokens, built_in: false })?;
    let (hardware, measured) = match options.mode {
        Mode::Normal => normal::measure(&machine, &workload)?,
        Mode::LowLatency => {
            workload = workload.slice(0..options.tokens.unwrap_or(DECODE_TOKENS));
            low_latency::measure(&machine, &workload)?
        }
    };
    let copy_gbps = timing::copy_gbps(&machine, workload.shape.ranks)?;

    let line = |index: usize| {
        let parts = || measured.iter().map(|rank| &rank[index]);
        let first = &measured[0][index];
        let slowest = |sample: usize| parts().map(|part| part.samples[sample]).fold(0.0, f64::max);
        let us = timing::median((0..first.samples.len()).map(slowest).collect());
        let gbps = |bytes: usize| bytes as f64 / us / 1e3;
        // Layouts are timed one at a time, so each has a device to itself.
        let at_once = if first.op == Operation::Layout {
            measured.len() as f64 / machine.gpus.clamp(1, measured.len()) as f64
        } else {
            1.0
        };
        Line {
            op: first.op,
            memory: first.memory,
            us,
            gbps: gbps(parts().map(|part| part.row_bytes).sum()) / measured.len() as f64,
            roofline: 100.0 * gbps(parts().map(|part| part.token_bytes + part.row_bytes).sum())
                / at_once
                / copy_gbps,
        }
    };
    let (steps, results) =
        (0..measured[0].len()).map(line).partition(|line| line.op == Operation::Step);
    Ok(Report { hardware, shape: workload.shape, copy_gbps, results, steps })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.hardware, self.shape)?;
        writeln!(f, "copy      {:.0} GB/s, read plus written\n", self.copy_gbps)?;
        writeln!(
            f,
            "{:10}{:8}{:>10}{:>16}{:>10}",
            "call", "memory", "µs", "GB/s per rank", "roofline"
        )?;
        for Line { op, memory, us, gbps, roofline } in self.results.iter().chain(&self.steps) {
            let [op, memory] =
                [format!("{op:?}"), format!("{memory:?}")].map(|name| name.to_lowercase());
            writeln!(f, "{op:10}{memory:8}{us:10.1}{gbps:16.1}{roofline:9.0}%")?;
        }
        Ok(())
    }
}
