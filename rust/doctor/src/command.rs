//! The doctor's main thread. Each rank works on a thread of its own, and the main thread only
//! collects and prints, so that the command ends even if a call into a driver never returns.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ferry::Rendezvous;
use ferry_link::probe::{Finding, Status};

use crate::options::{Config, Options};
use crate::participant::{Participant, open_all};
use crate::rank::{self, Message};
use crate::report::Report;
use crate::text;
use crate::watchdog::within;

/// The main thread waits this much longer than a rank does, because the rank can say what is late.
const MARGIN: Duration = Duration::from_secs(10);

/// One process's part in `ferry doctor`.
pub struct Doctor {
    config: Config,
    gpus: Result<usize>,
}

impl Doctor {
    /// Reads the variables, and calls `count_gpus` under a deadline unless the options rule out the
    /// GPUs. What fails here appears in the report.
    pub fn new(
        options: Options,
        count_gpus: impl FnOnce() -> Result<usize> + Send + 'static,
    ) -> Self {
        let config = Config::new(options);
        let gpus = match options.is_cpu_only {
            true => Ok(0),
            false => within(config.driver_timeout(), count_gpus).flatten(),
        };
        Self { config, gpus }
    }

    /// The number of GPUs that were found.
    pub fn gpus(&self) -> usize {
        *self.gpus.as_ref().unwrap_or(&0)
    }

    /// Examines this process's ranks together with their peers. The process that has rank 0 prints
    /// the report, and every process returns an error if anything in it has failed.
    pub fn examine(&self, ranks: Vec<Rendezvous>) -> Result<()> {
        let Config { options: Options { json, print, .. }, timeout, .. } = self.config;
        let prints = ranks.iter().any(|rendezvous| rendezvous.rank() == 0);
        let places =
            ranks.iter().map(|rendezvous| (Some(rendezvous.rank()), rendezvous.local_rank()));
        let participants = open_all(places, &self.config, &self.gpus);

        // Only the process's first rank sends messages. The others hold a sender too, so that the
        // channel closes when the last rank has ended.
        let ((sender, messages), (summary, awaited)) = (mpsc::channel(), mpsc::channel());
        let mut first = Some(rank::FirstRank { report_failure: awaited });
        for (participant, rendezvous) in participants.iter().cloned().zip(ranks) {
            let (sender, first) = (sender.clone(), first.take());
            let work = move || rank::examine(participant, rendezvous, &sender, first);
            thread::Builder::new().spawn(work).context("cannot start a thread for each rank")?;
        }
        drop(sender);

        let (mut report, mut has_inventory) = (Report::default(), false);
        let outcome = loop {
            match next(&messages, timeout) {
                Ok(Message::Inventory(ranks)) => {
                    has_inventory = true;
                    report.add_ranks(ranks);
                    // The transfers take a while, and a launcher may end the job during them.
                    if prints && !json {
                        print(&text::inventory(&report))?;
                    }
                }
                Ok(Message::Update(update)) => report.update(update),
                Ok(Message::Ended(outcome)) => break outcome,
                Ok(Message::Exit(_)) => unreachable!("a rank sends `Ended` first"),
                Err(error) => break Err(error),
            }
        };
        match &outcome {
            Err(error) if !has_inventory => return self.report_alone(participants, error),
            Err(error) => report.add_finding(None, interruption(error)),
            Ok(()) => {}
        }
        if prints {
            print(&if json { report.json()? } else { text::results(&report) })?;
        }
        outcome?;

        // A launcher kills all ranks when one exits with an error, so none exits before the report
        // has been printed.
        let _ = summary.send(report.failure());
        let last = next(&messages, timeout);
        // Exiting would tear down the drivers under a rank that is still closing its connections.
        let _ = messages.recv_timeout(MARGIN);
        match last? {
            Message::Exit(outcome) => outcome,
            _ => unreachable!("only `Exit` follows `Ended`"),
        }
    }

    /// Reports on a process that does not know its rank, because the launcher's variables were
    /// refused with `error`. It always returns an error.
    pub fn examine_without_rank(&self, error: &anyhow::Error) -> Result<()> {
        self.report_alone(open_all([(None, 0)], &self.config, &self.gpus), error)
    }

    /// When the ranks cannot reach each other, each process prints a report on its own.
    fn report_alone(&self, participants: Vec<Participant>, error: &anyhow::Error) -> Result<()> {
        let (Options { json, print, .. }, mut report) = (self.config.options, Report::default());
        let ranks = within(MARGIN, move || participants.into_iter().map(rank::alone).collect());
        report.add_ranks(ranks.unwrap_or_default());
        report.add_finding(None, interruption(error));
        print(&if json {
            report.json()?
        } else {
            text::inventory(&report) + &text::results(&report)
        })?;
        Err(anyhow!("{error:#}"))
    }
}

/// Waits for the next message. The longest gap is while the bootstrap opens, which has two steps of
/// up to one and a half timeouts each.
fn next(messages: &Receiver<Message>, timeout: Duration) -> Result<Message> {
    let limit = timeout.saturating_mul(3).saturating_add(MARGIN);
    messages.recv_timeout(limit).map_err(|error| match error {
        RecvTimeoutError::Timeout => anyhow!("a call into a driver has not returned in {limit:?}"),
        RecvTimeoutError::Disconnected => anyhow!("a rank panicked"),
    })
}

fn interruption(error: &anyhow::Error) -> Finding {
    Finding::new(Status::Failed, "job", format!("the checks could not be finished: {error:#}"))
}
