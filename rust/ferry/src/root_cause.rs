//! Finds the root cause of a rank's failure, from what its kernels, link and peers have reported.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::Departure;
use ferry_core::{Blame, Cause, Error, Scene, abi, blame_for, operation_name, own_error};
use ferry_membership::{Absence, StallProbe, Stalls, Suspect};

/// How long an error waits for the control channel to say why a peer has left.
const DEPARTURE_WAIT: Duration = Duration::from_secs(1);
/// How long an error waits for the stall probe to name a suspect. The stall probe may have begun only when
/// the kernel failed.
const SUSPECT_WAIT: Duration = Duration::from_millis(1600);
/// How long a call may go on waiting for a slow peer once some other rank has reported a failure.
const PEER_WAIT_AFTER_FAILURE: Duration = Duration::from_millis(400);
/// How long it may do so once some other rank has died. This is longer, because that rank may just
/// have finished the call and exited without closing its group.
const PEER_WAIT_AFTER_DEATH: Duration = Duration::from_millis(1200);

/// The outcome of a failure: the error for this rank's caller, and the root cause for its peers.
#[derive(Clone)]
pub struct RootCause {
    pub error: Error,
    pub blame: Blame,
    /// Whether this rank has itself waited long for the rank at fault, so that a recovery need not.
    pub has_waited: bool,
}

impl RootCause {
    /// The root cause for an error that arose on this rank.
    pub fn own(rank: usize, error: Error) -> Self {
        Self { blame: Blame::of(rank, &error), error, has_waited: false }
    }
}

/// What this rank has learnt about failures since the group formed or last recovered.
pub struct Evidence {
    rank: usize,
    timeout: Duration,
    pub departures: BTreeMap<usize, Departure>,
    /// The first failure that a peer has announced, and when.
    pub first_blame: Option<(Blame, Instant)>,
    /// The first peer that has died, and when this rank heard of it.
    pub first_death: Option<(usize, Instant)>,
    pub stall_probe: StallProbe,
    pub stalls: Stalls,
    /// The peer to which the link has failed, if known, and the cause. It is set only if the link
    /// failed before any kernel did.
    pub broken_link: Option<(Option<usize>, String)>,
}

impl Evidence {
    pub fn new(rank: usize, timeout: Duration) -> Self {
        let (departures, first_blame, first_death, broken_link) = Default::default();
        Self {
            rank,
            timeout,
            departures,
            first_blame,
            first_death,
            stall_probe: StallProbe::new(rank, timeout),
            stalls: Stalls::default(),
            broken_link,
        }
    }

    /// Whether the present call should stop waiting although the peer that it waits for is still
    /// there: another rank has failed or died, or the two are in calls of different modes.
    pub fn is_futile(&mut self) -> bool {
        let has_waited = |since: Instant, time| self.stall_probe.waited_since(since) > time;
        if let Some((rank, since)) =
            self.first_death.filter(|death| has_waited(death.1, PEER_WAIT_AFTER_DEATH))
        {
            self.first_blame.get_or_insert((Blame { rank, cause: Cause::Died }, since));
        }
        self.first_blame.as_ref().is_some_and(|first| has_waited(first.1, PEER_WAIT_AFTER_FAILURE))
            || self.stall_probe.disagreement().is_some()
    }

    /// Finds the root cause of a kernel's fault, which was seen `waited` ago. Returns `None` if the
    /// caller should ask again later, because more may become known.
    pub fn judge(
        &self,
        fault: &abi::Fault,
        waited: Duration,
        hosts: &[String],
    ) -> Option<RootCause> {
        let (rank, peer, now) = (self.rank, fault.peer as usize, Instant::now());
        let (operation, call) = (operation_name(fault.operation), fault.call);
        let of_link = |cause| {
            let cause = format!("in {operation} (call {call}), {cause}");
            Some(RootCause::own(rank, Error::Link { rank, cause }))
        };
        let suspect = self.stall_probe.suspect(now).map(|found| {
            match self.stalls.culprit(Some(rank), found.rank) {
                rank if rank == found.rank => found,
                rank => Suspect { rank, absence: Absence::Silent },
            }
        });
        let is_silent = |rank| suspect == Some(Suspect { rank, absence: Absence::Silent });
        let known =
            self.stall_probe.disagreement().or(self.first_blame.as_ref().map(|first| &first.0));
        let blame = match (fault.kind, &self.broken_link, known.cloned()) {
            (_, Some((Some(far), cause)), _) if is_silent(*far) => {
                Blame { rank: *far, cause: Cause::Unreachable(format!("on rank {rank}, {cause}")) }
            }
            (_, Some((Some(_), _)), None) if suspect.is_none() && waited < SUSPECT_WAIT => {
                return None;
            }
            (_, Some((_, cause)), _) => return of_link(cause.clone()),
            // A peer that has left after a failure may have been killed because of it, so a known
            // failure is blamed in preference to the departure.
            (abi::FAULT_PEER_GONE, _, known) => {
                match (self.departures.get(&peer).cloned(), known) {
                    (Some(Departure::Failed(blame)), _) | (_, Some(blame)) => blame,
                    (Some(departure), None) => departure.blame(peer),
                    // The control channel has reported nothing. A kernel has seen the failure in
                    // the peer's window, or the proxy has seen it on the link.
                    (None, None) if is_silent(peer) => {
                        let cause = "it does not answer, and its link has closed".to_owned();
                        Blame { rank: peer, cause: Cause::Unreachable(cause) }
                    }
                    (None, None) if waited < suspect.map_or(SUSPECT_WAIT, |_| DEPARTURE_WAIT) => {
                        return None;
                    }
                    (None, None) => {
                        return of_link(format!(
                            "it lost touch with rank {peer} on {}, which has not left",
                            hosts[peer]
                        ));
                    }
                }
            }
            (abi::FAULT_TIMEOUT | abi::FAULT_ABORTED, _, Some(blame)) => blame,
            (abi::FAULT_TIMEOUT, ..) => {
                let is_clear = suspect.is_some_and(|suspect| match suspect.absence {
                    Absence::Silent => true,
                    Absence::Late => !self.stall_probe.is_in_doubt(now),
                    Absence::Waiting => false,
                });
                if !is_clear && waited < SUSPECT_WAIT {
                    return None;
                }
                let timeout = self.timeout;
                // A rank waits for itself when it waits for its puts to leave.
                if peer == rank && !suspect.is_some_and(|suspect| is_silent(suspect.rank)) {
                    return of_link(format!("its puts did not leave within {timeout:?}"));
                }
                let Suspect { rank: absent, absence } =
                    suspect.unwrap_or(Suspect { rank: peer, absence: Absence::Silent });
                let cause = absence.describe().to_owned();
                if absence == Absence::Waiting {
                    return of_link(format!(
                        "it waited {timeout:?} for rank {absent} on {}: {cause}",
                        hosts[absent]
                    ));
                }
                let call = Some((fault.operation, call));
                Blame { rank: absent, cause: Cause::Absent { waiter: rank, call, timeout, cause } }
            }
            _ => match blame_for(fault, rank) {
                Some(blame) => blame,
                None => return Some(RootCause::own(rank, own_error(fault, rank))),
            },
        };
        let has_died = self.departures.get(&blame.rank) == Some(&Departure::Died);
        let blame = if has_died { blame } else { self.stalls.correct(blame) };
        let is_suspect = suspect.is_some_and(|suspect| suspect.rank == blame.rank);
        let has_waited = blame.is_loss()
            && (self.stalls.has_seen(blame.rank)
                || is_suspect && self.stall_probe.waited() >= self.timeout / 2);
        Some(RootCause {
            error: blame.to_error(Scene { operation, call }, hosts),
            blame,
            has_waited,
        })
    }
}
