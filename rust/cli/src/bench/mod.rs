//! `ferry bench`: each call's time, against the time that a plain copy of its bytes takes, and
//! across nodes against a plain socket.

mod balanced;
mod chart;
mod footprint;
mod low_latency;
mod measurement;
mod normal;
mod played;
mod report;
mod schedule;
mod socket;
mod sweep;
mod timing;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ferry::Rendezvous;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::report::Report;
use crate::emulation::Emulation;
use crate::machine::Machine;
use crate::options::{DEFAULT_RANKS, Mode, Options, from_shell};
use crate::outline::{Defaults, Outline};
use crate::output::{print, write};
use crate::preflight::{self, Proposal, Term};
use crate::selection::Selection;
use crate::sweep::Sweep;
use crate::workload::{DECODE_TOKENS, Workload};

/// Prints each point as soon as it is measured. If one fails, the chart still shows the earlier
/// ones.
pub fn bench(
    options: &Options,
    selection: &Selection,
    sweeps: &[Sweep],
    chart: Option<&Path>,
) -> Result<()> {
    // Under a launcher the chart's path is not checked first, because a rank that gave up now would
    // leave its peers waiting.
    let rank = Rendezvous::from_env()?.map(|rendezvous| rendezvous.rank());
    if let (Some(path), None) = (chart, rank) {
        check_chart(path)?;
    }
    let mut reports = Vec::new();
    let outcome = measure_points(options, selection, sweeps, rank.unwrap_or(0) == 0, &mut reports);
    let drawn = chart.filter(|_| !reports.is_empty()).map_or(Ok(()), |path| {
        fs::write(from_shell(path), chart::draw(&reports)?).with_context(|| no_chart(path))
    });
    outcome.and(drawn)
}

/// Measures without printing. Returns `None` in a process that does not report.
pub fn measure_once(options: &Options, selection: &Selection) -> Result<Option<Report>> {
    measure(options, selection, &Term::list("--sweep", [""; 0]), &mut BTreeMap::new())
}

fn no_chart(path: &Path) -> String {
    format!("cannot write the chart to {}", path.display())
}

/// Checks that the chart's file can be written, and leaves it as it was.
pub fn check_chart(path: &Path) -> Result<()> {
    let file = from_shell(path);
    let tried = match File::create_new(&file) {
        Ok(_) => fs::remove_file(file),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::options().append(true).create(true).open(file).map(drop)
        }
        Err(error) => Err(error),
    };
    tried.with_context(|| no_chart(path))
}

fn measure_points(
    options: &Options,
    selection: &Selection,
    sweeps: &[Sweep],
    is_shown: bool,
    reports: &mut Vec<(String, Report)>,
) -> Result<()> {
    let points = sweep::points(options, sweeps).map_err(preflight::withdraw)?;
    let names = points.iter().map(|point| point.name("")).filter(|name| !name.is_empty());
    let (swept, mut copy_rates) = (Term::list("--sweep", names), BTreeMap::new());
    let progress = progress_bar(points.len(), is_shown && !sweeps.is_empty());
    for point in points {
        progress.set_message(point.name(""));
        let report =
            measure(&point.options, selection, &swept, &mut copy_rates).map_err(|error| {
                match sweeps {
                    [] => error,
                    _ => error.context(format!("at {}", point.name("--"))),
                }
            })?;
        progress.inc(1);
        let Some(report) = report else { continue };
        progress.suspend(|| match sweeps.is_empty() || options.common.json {
            true => print(&report, options.common.json),
            false => write(&point.table(&report, reports.last().map(|(_, last)| last))),
        })?;
        reports.push((point.name(""), report));
    }
    Ok(())
}

/// The bar shows only on a terminal. It has no thread of its own, which would disturb the timing.
fn progress_bar(points: usize, is_shown: bool) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}").expect("it is valid");
    let bar = if is_shown { ProgressBar::new(points as u64) } else { ProgressBar::hidden() };
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// `swept` lists all points of the sweeps.
fn propose(options: &Options, selection: &Selection, swept: &Term) -> Result<Proposal> {
    let (mut machine, emulation) = (Machine::new(options)?, Emulation::from_env());
    machine.plays_peers = machine.is_modelled();
    ensure!(
        machine.gpus > 0 || emulation.facts().next().is_none(),
        "--own-gpu and --far-data, and their variables, need a GPU"
    );
    let (ranks, tokens) = if machine.gpus > 0 { (DEFAULT_RANKS, 4096) } else { (2, 2048) };
    let tokens = if options.mode == Mode::Normal { tokens } else { DECODE_TOKENS };
    let mut outline = Outline::new(
        options,
        &Defaults { ranks: machine.default_ranks(ranks), tokens, built_in: false },
    )?;
    selection.check(&outline.shape)?;
    ensure!(
        !machine.plays_peers || options.balance.is_none(),
        "--balance needs real peers, and --link model plays them"
    );
    selection.check_for_played_peers(machine.plays_peers, options.mode == Mode::Normal)?;
    let footprint = match outline.shape.variant {
        Some(variant) => footprint::normal(&machine, &outline, variant, selection)?,
        None => {
            outline = outline.cut_to(options.tokens.unwrap_or(DECODE_TOKENS));
            footprint::low_latency(&machine, &outline, selection)?
        }
    };
    let terms =
        [swept.clone()].into_iter().chain(selection.terms()).chain(emulation.terms()).collect();
    Ok(Proposal { command: "bench", machine, outline, footprint, terms })
}

/// Measures one point. Returns `None` in a process that does not print the report. `copy_rates`
/// caches the copy bandwidth for each number of ranks.
fn measure(
    options: &Options,
    selection: &Selection,
    swept: &Term,
    copy_rates: &mut BTreeMap<usize, f64>,
) -> Result<Option<Report>> {
    let (machine, workload) = preflight::check(propose(options, selection, swept))?;
    let machine = &machine;
    let in_one_group = |workload: &Workload, selection: &Selection| match workload.shape.variant {
        Some(variant) => normal::measure(machine, workload, variant, selection),
        None => low_latency::measure(machine, workload, selection),
    };
    let (hardware, measured) = match workload.shape.balance {
        _ if machine.plays_peers => played::measure(machine, &workload, selection, in_one_group)?,
        Some(spare) => balanced::measure(machine, &workload, spare, selection, in_one_group)?,
        None => in_one_group(&workload, selection)?,
    };
    if !machine.reports() {
        return Ok(None);
    }
    let ranks = measured.len();
    let known = copy_rates.get(&ranks).copied();
    let copy_gbps = known.map_or_else(|| timing::copy_gbps(machine, &hardware, ranks), Ok)?;
    copy_rates.insert(ranks, copy_gbps);
    Ok(Some(Report::new(hardware, workload.shape, copy_gbps, &measured)))
}
