//! The collective steps that try and time all pairs over one link. Rank 0 keeps the results.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, Topology};
use ferry_link::Link;
use ferry_link::probe::{Failures, Status, TrialLink};
use serde::{Deserialize, Serialize};

use crate::plan::{self, Ranks};
use crate::traffic;
use crate::update::{Pair, Update};

/// How long a pair has for its timed transfer. It is longer than two of an RDMA adapter's default
/// retries.
const PAIR_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout after two failures in a row, so that a port that dies does not hold up every round.
const SHORT_PAIR_TIMEOUT: Duration = Duration::from_secs(1);
/// The most causes that a rank sends to rank 0 in one step, so that those of 1024 ranks fit in a
/// message.
const CAUSES_PER_STEP: usize = 8;

/// A rank's connections after their trial.
pub struct Tried {
    pub link: Option<TrialLink>,
    /// The peers that failed. If one end of a pair lists the other, so does the other end.
    pub failures: Failures,
    pub totals: Totals,
}

/// The outcome of a link's trial, over all ranks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Pairs that failed.
    pub failed: usize,
    /// The failed pairs that are on a rail, and so are used by normal mode.
    pub on_rails: usize,
    /// Whether any pair connected, and then failed its trial puts.
    pub in_trial: bool,
    /// Whether any rank's wire memory is on its GPU.
    pub on_gpu: bool,
}

/// What one end says of a pair: its GB/s, or why it has failed.
type Outcome = (usize, Result<f64, String>);

pub struct Transfers<'a> {
    bootstrap: &'a mut Bootstrap,
    topology: &'a Topology,
    link: Link,
    timeout: Duration,
    tell: &'a dyn Fn(Update),
    pairs: BTreeMap<Ranks, Pair>,
    failures_in_a_row: usize,
}

/// Sends trial puts to all `peers` but those in `failures`. All ranks call it together.
pub fn try_out(
    bootstrap: &mut Bootstrap,
    (peers, rail): (&[usize], &[usize]),
    (mut link, mut failures): (Option<TrialLink>, Failures),
) -> Result<Tried> {
    agree(bootstrap, peers, &mut failures)?;
    let unconnected = failures.len();
    let connected: Vec<usize> =
        peers.iter().copied().filter(|peer| !failures.contains_key(peer)).collect();
    failures.extend(link.iter_mut().flat_map(|link| traffic::try_out(link, &connected)));
    agree(bootstrap, peers, &mut failures)?;

    let higher = || failures.keys().filter(|&&peer| peer > bootstrap.rank());
    let own = Totals {
        failed: higher().count(),
        on_rails: higher().filter(|peer| rail.contains(peer)).count(),
        in_trial: failures.len() > unconnected,
        on_gpu: link.as_ref().is_some_and(|link| !link.wire.is_on_host()),
    };
    let totals =
        bootstrap.all_gather(&own)?.into_iter().fold(Totals::default(), |sum, more| Totals {
            failed: sum.failed + more.failed,
            on_rails: sum.on_rails + more.on_rails,
            in_trial: sum.in_trial || more.in_trial,
            on_gpu: sum.on_gpu || more.on_gpu,
        });
    Ok(Tried { link, failures, totals })
}

/// Tells each peer if its pair has failed here.
fn agree(bootstrap: &mut Bootstrap, peers: &[usize], failures: &mut Failures) -> Result<()> {
    let failed = peers.iter().filter(|peer| failures.contains_key(peer));
    for (peer, ()) in bootstrap.exchange(&failed.map(|&peer| (peer, ())).collect::<Vec<_>>())? {
        failures.entry(peer).or_default();
    }
    Ok(())
}

impl<'a> Transfers<'a> {
    pub fn new(
        bootstrap: &'a mut Bootstrap,
        topology: &'a Topology,
        link: Link,
        timeout: Duration,
        tell: &'a dyn Fn(Update),
    ) -> Self {
        Self {
            bootstrap,
            topology,
            link,
            timeout,
            tell,
            pairs: BTreeMap::new(),
            failures_in_a_row: 0,
        }
    }

    /// Reports the trial, and times the pairs on the rails that passed it. Rank 0 gets all pairs
    /// back.
    pub fn finish(mut self, mut tried: Tried) -> Result<Vec<Pair>> {
        self.report_trial(&tried.failures)?;
        self.time(&mut tried, &plan::rails(self.topology))?;
        // Such a short transfer may have hit a busy moment, so a pair counts as slow only if it is
        // slow twice.
        let slow: Vec<Ranks> = self.slow().into_keys().collect();
        let slow = self.bootstrap.all_gather(&slow)?.swap_remove(0);
        self.time(&mut tried, &slow)?;
        for (ranks, typical) in self.slow() {
            self.change(ranks, |pair| {
                pair.status = Status::Warning;
                pair.detail = Some(format!("under half of the typical {typical:.3} GB/s"));
            });
        }
        Ok(self.pairs.into_values().collect())
    }

    /// Sends the trial's failures to rank 0, which then records every other pair as passed.
    pub fn report_trial(&mut self, failures: &Failures) -> Result<()> {
        let known = failures.iter().filter_map(|(&peer, cause)| Some((peer, Err(cause.clone()?))));
        let known: Vec<Outcome> = known.collect();
        let most = self.bootstrap.all_gather(&known.len())?.into_iter().max().unwrap_or(0);
        let mut parts = known.chunks(CAUSES_PER_STEP);
        for _ in 0..most.div_ceil(CAUSES_PER_STEP) {
            self.report(parts.next().unwrap_or_default().to_vec())?;
        }
        if self.bootstrap.rank() == 0 {
            for rank in 0..self.topology.ranks() {
                for peer in plan::peers(self.topology, rank).into_iter().filter(|&peer| peer > rank)
                {
                    self.change([rank, peer], |_| {});
                }
            }
        }
        Ok(())
    }

    /// Times `pairs` in rounds. A rank has one partner in a round, and all pairs of a round run at
    /// once.
    fn time(&mut self, tried: &mut Tried, pairs: &[Ranks]) -> Result<()> {
        let rank = self.bootstrap.rank();
        for partner in plan::rounds(pairs, self.topology.ranks(), rank) {
            let partner = partner.filter(|peer| !tried.failures.contains_key(peer));
            let turn = partner.zip(tried.link.as_mut());
            let mut turn = turn.map(|(peer, link)| (peer, traffic::reset(link), link));
            let timeout =
                if self.failures_in_a_row < 2 { PAIR_TIMEOUT } else { SHORT_PAIR_TIMEOUT };
            let timeout = timeout.min(self.timeout / 2);
            let ready =
                turn.iter().map(|(peer, reset, _)| (*peer, reset.clone().map(|()| timeout)));
            let theirs = self.bootstrap.exchange(&ready.collect::<Vec<_>>())?.pop();
            let outcome = turn.take().zip(theirs).map(|((peer, reset, link), (_, theirs))| {
                let time = |theirs| traffic::time(link, peer, rank < peer, timeout.min(theirs));
                (peer, reset.and(theirs).and_then(time))
            });
            if let Some((_, outcome)) = &outcome {
                self.failures_in_a_row =
                    if outcome.is_ok() { 0 } else { self.failures_in_a_row + 1 };
            }
            self.report(outcome.into_iter().collect())?;
        }
        Ok(())
    }

    fn report(&mut self, own: Vec<Outcome>) -> Result<()> {
        for (rank, outcomes) in self.bootstrap.exchange(&[(0, own)])? {
            for (peer, outcome) in outcomes {
                self.change(plan::ordered(rank, peer), |pair| record(pair, rank, outcome));
            }
        }
        (self.tell)(Update::Step);
        Ok(())
    }

    fn change(&mut self, ranks: Ranks, change: impl FnOnce(&mut Pair)) {
        let link = self.link.to_string();
        let new = Pair { link, ranks, status: Status::Ok, gbps: None, detail: None };
        let pair = self.pairs.entry(ranks).or_insert(new);
        change(pair);
        (self.tell)(Update::Pair(pair.clone()));
    }

    /// The slow pairs, each with the typical rate that it falls short of. Pairs within a host have
    /// no wire between them, so they are compared only with each other.
    fn slow(&self) -> BTreeMap<Ranks, f64> {
        let host = |rank: usize| self.bootstrap.places()[rank].host;
        let mut slow = BTreeMap::new();
        for is_within in [false, true] {
            let alike = self
                .pairs
                .values()
                .filter(|pair| (host(pair.ranks[0]) == host(pair.ranks[1])) == is_within);
            let timed: Vec<_> = alike.filter_map(|pair| Some((pair.ranks, pair.gbps?))).collect();
            let Some(typical) = plan::typical(timed.iter().flat_map(|(_, gbps)| *gbps)) else {
                continue;
            };
            let is_slow = |gbps: &[f64; 2]| plan::is_slow(gbps[0].min(gbps[1]), typical);
            slow.extend(timed.iter().filter(|pair| is_slow(&pair.1)).map(|pair| (pair.0, typical)));
        }
        slow
    }
}

fn record(pair: &mut Pair, rank: usize, outcome: Result<f64, String>) {
    let end = usize::from(rank == pair.ranks[1]);
    match outcome {
        Ok(_) if pair.status == Status::Failed => {}
        Ok(gbps) => {
            let best = &mut pair.gbps.get_or_insert_default()[end];
            *best = best.max(gbps);
        }
        Err(cause) => {
            (pair.status, pair.gbps) = (Status::Failed, None);
            // The higher rank is the one that connects over TCP, so it has the more exact cause.
            if end == 1 || pair.detail.is_none() {
                pair.detail = Some(cause);
            }
        }
    }
}
