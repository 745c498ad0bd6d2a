//! `ferry doctor`. The ranks work on threads of their own, and the main thread only collects and
//! prints, so that the command ends even if a driver never returns.

mod rank;
mod report;
mod seat;
mod text;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ferry::Rendezvous;
use ferry_link::survey::{Finding, Status};

use self::rank::News;
use self::report::Report;
use self::seat::{Seat, Wishes};
use crate::machine::Machine;
use crate::options::Placement;
use crate::output::write;

/// How much longer the main thread waits than a rank, which knows more of what is late.
const MARGIN: Duration = Duration::from_secs(10);

pub fn doctor(placement: &Placement) -> Result<()> {
    let wishes = Wishes::new(placement);
    let gpus = seat::count_gpus(placement, &wishes);
    let launched = match Rendezvous::from_env() {
        Ok(launched) => launched,
        Err(error) => {
            let seats = seat::take([(None, 0)], placement, &wishes, &gpus);
            return unmet(seats, &error.into(), placement.json);
        }
    };
    let machine = Machine::without_gpus(placement, launched)?;
    let ranks = machine.default_ranks(*gpus.as_ref().unwrap_or(&0).max(&1));
    let tickets = machine.tickets(placement.ranks.unwrap_or(ranks))?;
    let places = tickets.iter().map(|ticket| (Some(ticket.rank()), ticket.local_rank()));
    let seats = seat::take(places, placement, &wishes, &gpus);

    // The process's first rank speaks for it. The others hold the channel only until they end.
    let ((sender, news), (verdict, awaited)) = (mpsc::channel(), mpsc::channel());
    let mut awaited = Some(awaited);
    for (seat, ticket) in seats.iter().cloned().zip(tickets) {
        let (sender, awaited) = (sender.clone(), awaited.take());
        let work = move || rank::examine(seat, ticket, &sender, awaited);
        thread::Builder::new().spawn(work).context("cannot start a thread for each rank")?;
    }
    drop(sender);

    let (mut report, mut has_met) = (Report::default(), false);
    let outcome = loop {
        match next(&news, wishes.timeout) {
            Ok(News::Met(ranks)) => {
                has_met = true;
                report.add_ranks(ranks);
                // At once, since the transfers take a while and a launcher may end the job in them.
                if machine.reports() && !placement.json {
                    write(&text::inventory(&report))?;
                }
            }
            Ok(News::Update(update)) => report.update(update),
            Ok(News::Ended(outcome)) => break outcome,
            Err(error) => break Err(error),
        }
    };
    match &outcome {
        Err(error) if !has_met => return unmet(seats, error, placement.json),
        Err(error) => report.add_finding(None, interruption(error)),
        Ok(()) => {}
    }
    if machine.reports() {
        write(&if placement.json { report.json()? } else { text::results(&report) })?;
    }
    outcome?;

    // A launcher kills all ranks when one exits with an error, so none does before the report is out.
    let _ = verdict.send(report.failure());
    let verdict = next(&news, wishes.timeout);
    // The drivers must not be torn down under a rank that is still closing.
    let _ = news.recv_timeout(MARGIN);
    match verdict? {
        News::Ended(outcome) => outcome,
        _ => unreachable!("a rank's last news is its end"),
    }
}

/// A meeting opens in two steps, each of which may take one and a half timeouts.
fn next(news: &Receiver<News>, timeout: Duration) -> Result<News> {
    let patience = timeout.saturating_mul(3).saturating_add(MARGIN);
    news.recv_timeout(patience).map_err(|error| match error {
        RecvTimeoutError::Timeout => {
            anyhow!("a call into a driver has not returned in {patience:?}")
        }
        RecvTimeoutError::Disconnected => anyhow!("a rank panicked"),
    })
}

/// Each process reports on its own ranks.
fn unmet(seats: Vec<Seat>, error: &anyhow::Error, json: bool) -> Result<()> {
    let mut report = Report::default();
    let ranks = within(MARGIN, move || seats.into_iter().map(rank::alone).collect());
    report.add_ranks(ranks.unwrap_or_default());
    report.add_finding(None, interruption(error));
    write(&if json { report.json()? } else { text::inventory(&report) + &text::results(&report) })?;
    Err(anyhow!("{error:#}"))
}

fn interruption(error: &anyhow::Error) -> Finding {
    Finding::new(Status::Failed, "job", format!("the checks could not be finished: {error:#}"))
}

/// Leaves `work` behind if it takes longer.
fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
    let result = result.recv_timeout(limit);
    ensure!(
        !matches!(result, Err(RecvTimeoutError::Timeout)),
        "the driver has not answered in {limit:?}"
    );
    result.context("a thread panicked")
}
