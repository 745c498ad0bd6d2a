//! What `run` and `bench` check before they take any memory: that every process of the job can
//! start, that all were told the same, and that the job fits.
//!
//! Under a launcher the processes meet for this, so that all of them end with the same cause.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use clap::ValueEnum;
use ferry::interop::diagnostics::resolved_timeout;
use ferry::{GroupOptions, Rendezvous};
use ferry_bootstrap::Bootstrap;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::memory::{self, Footprint};
use crate::outline::Outline;
use crate::workload::Workload;

/// A process that cannot start waits this long to tell its peers, before it prints its own error.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The job as one process understands it.
pub struct Proposal {
    pub command: &'static str,
    pub machine: Machine,
    pub outline: Outline,
    pub footprint: Footprint,
    /// What must be the same on all ranks, besides the terms of the machine and the outline.
    pub terms: Vec<Term>,
}

/// A setting that must be the same on all ranks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Term {
    name: String,
    value: String,
    /// How a message gives the value.
    shown: String,
}

impl Term {
    pub fn new(name: &str, value: impl Display) -> Self {
        Self { name: name.to_owned(), value: value.to_string(), shown: value.to_string() }
    }

    pub fn switch(name: &str, is_on: bool) -> Self {
        Self::new(name, if is_on { "it on" } else { "it off" })
    }

    /// For a flag with any number of values, and so also for one that may be absent.
    pub fn list(name: &str, values: impl IntoIterator<Item = impl Display>) -> Self {
        let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
        Self::new(name, if values.is_empty() { "none".to_owned() } else { values.join(", ") })
    }

    pub fn choices(name: &str, values: impl IntoIterator<Item = impl ValueEnum>) -> Self {
        let words = values.into_iter().filter_map(|value| value.to_possible_value());
        Self::list(name, words.map(|word| word.get_name().to_owned()))
    }

    pub fn shown_as(self, shown: String) -> Self {
        Self { shown, ..self }
    }
}

/// Builds the workload of a proposal that passes. All processes of a job call this together, also
/// one whose proposal has failed.
pub fn check(proposal: Result<Proposal>) -> Result<(Machine, Workload)> {
    let Proposal { command, machine, outline, footprint, terms } = proposal.map_err(withdraw)?;
    let of_machine = machine.terms().map_err(withdraw)?;
    if machine.reports() {
        outline.warnings().for_each(warn_once);
    }
    let timeout =
        resolved_timeout(&GroupOptions::default()).map_err(|error| withdraw(error.into()))?;
    let mut peers = meet(timeout)?;
    if peers.is_some() {
        let first = [
            Term::new("the release", env!("CARGO_PKG_VERSION")),
            Term::new("the command", command),
        ];
        let own: Vec<_> =
            first.into_iter().chain(of_machine).chain(outline.terms()).chain(terms).collect();
        compare(&gather(peers.as_mut(), Ok(own))?)?;
    }

    let places = peers.as_ref().map(Bootstrap::places);
    let place = peers.as_ref().map(|peers| &peers.places()[peers.rank()]);
    let claims = (machine.topology(outline.shape.ranks, places))
        .and_then(|topology| footprint.claims(&machine, &topology, place));
    let claims = gather(peers.as_mut(), claims)?;
    memory::check("this shape", claims.into_iter().flatten())?;
    Ok((machine, outline.into_workload()))
}

/// Tells the other processes of the job, which are in [`check`], that this one has failed with
/// `error`, and returns it.
pub fn withdraw(error: Error) -> Error {
    let timeout = resolved_timeout(&GroupOptions::default()).unwrap_or(Duration::MAX);
    if let Ok(Some(mut peers)) = meet(timeout.min(WITHDRAWAL_TIMEOUT)) {
        let _ = peers.all_gather(&Err::<Vec<Term>, _>(format!("{error:#}")));
    }
    error
}

/// `None` without a launcher.
fn meet(timeout: Duration) -> Result<Option<Bootstrap>> {
    Ok(Rendezvous::from_env()?.map(|own| Bootstrap::open(own, timeout)).transpose()?)
}

/// The value of each process. If any has an error instead, all fail.
fn gather<T: Clone + Serialize + DeserializeOwned>(
    peers: Option<&mut Bootstrap>,
    own: Result<T>,
) -> Result<Vec<T>> {
    let Some(peers) = peers else { return Ok(vec![own?]) };
    let all = peers.all_gather(&own.as_ref().cloned().map_err(|error| format!("{error:#}")));
    own?;
    let outcome = |(rank, value): (usize, Result<T, String>)| {
        value.map_err(|cause| {
            anyhow!("rank {rank} on {} cannot start: {cause}", peers.places()[rank].name)
        })
    };
    all?.into_iter().enumerate().map(outcome).collect()
}

/// Names each term in which a rank differs from rank 0, with the first such rank.
fn compare(ranks: &[Vec<Term>]) -> Result<()> {
    let difference = |ours: &Term| {
        let mut others = ranks.iter().enumerate().filter_map(|(rank, terms)| {
            let theirs = terms.iter().find(|term| term.name == ours.name)?;
            (theirs.value != ours.value).then_some((rank, theirs))
        });
        let (rank, theirs) = others.next()?;
        let more = match others.count() {
            0 => String::new(),
            count => format!(" ({} ranks differ from rank 0)", count + 1),
        };
        Some(format!(
            "{}: rank 0 has {}, rank {rank} has {}{more}",
            ours.name, ours.shown, theirs.shown
        ))
    };
    let differences: Vec<_> = ranks[0].iter().filter_map(difference).collect();
    if !differences.is_empty() {
        bail!("ranks disagree on {}", differences.join("; and on "));
    }
    Ok(())
}

/// A sweep reads its file again for each point.
fn warn_once(warning: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(warning.clone()) {
        tracing::warn!("{warning}");
    }
}
