//! Who is to blame for a rank's failure, from what its kernels, its link and its peers have said.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::{Absence, Departure, Inquiry, Suspect};
use ferry_core::{Blame, Cause, Error, Scene, abi, blame_for, operation_name, own_error};

/// How long an error waits for the control channel to say why a peer has left.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long it waits for the inquiry, which may only have begun with the failure.
const DELIBERATION: Duration = Duration::from_millis(1600);
/// How long a call may go on waiting once another rank has failed.
const REPRIEVE: Duration = Duration::from_millis(400);
/// The same once one has died, which may only have exited after that call without closing.
const LAST_CALL: Duration = Duration::from_millis(1200);

/// How a failure ends.
#[derive(Clone)]
pub struct Verdict {
    pub error: Error,
    pub blame: Blame,
}

impl Verdict {
    /// For an error of the rank's own.
    pub fn own(rank: usize, error: Error) -> Self {
        Self { blame: Blame::of(rank, &error), error }
    }
}

/// What is known since the group formed or recovered.
pub struct Evidence {
    rank: usize,
    timeout: Duration,
    pub departures: BTreeMap<usize, Departure>,
    /// The first failure that a peer has announced, and when.
    pub first_blame: Option<(Blame, Instant)>,
    pub first_death: Option<(usize, Instant)>,
    pub inquiry: Inquiry,
    /// How the link has failed, and towards whom, if no kernel had before.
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
            inquiry: Inquiry::new(rank, timeout),
            broken_link,
        }
    }

    /// Whether the present call is to stop waiting, though not for a rank that is gone.
    pub fn is_futile(&mut self) -> bool {
        let has_waited = |since: Instant, time| self.inquiry.waited_since(since) > time;
        if let Some((rank, since)) = self.first_death.filter(|death| has_waited(death.1, LAST_CALL))
        {
            self.first_blame.get_or_insert((Blame { rank, cause: Cause::Died }, since));
        }
        self.first_blame.as_ref().is_some_and(|first| has_waited(first.1, REPRIEVE))
            || self.inquiry.disagreement().is_some()
    }

    /// `None` while more may become known, `waited` after the fault.
    pub fn judge(&self, fault: &abi::Fault, waited: Duration, hosts: &[String]) -> Option<Verdict> {
        let (rank, peer, now) = (self.rank, fault.peer as usize, Instant::now());
        let (operation, call) = (operation_name(fault.operation), fault.call);
        let of_link = |cause| {
            let cause = format!("in {operation} (call {call}), {cause}");
            Some(Verdict::own(rank, Error::Link { rank, cause }))
        };
        let suspect = self.inquiry.suspect(now);
        let is_silent = |rank| suspect == Some(Suspect { rank, absence: Absence::Silent });
        let known = self.inquiry.disagreement().or(self.first_blame.as_ref().map(|first| &first.0));
        let blame = match (fault.kind, &self.broken_link, known.cloned()) {
            (_, Some((Some(far), cause)), _) if is_silent(*far) => {
                Blame { rank: *far, cause: Cause::Unreachable(format!("on rank {rank}, {cause}")) }
            }
            (_, Some((Some(_), _)), None) if suspect.is_none() && waited < DELIBERATION => {
                return None;
            }
            (_, Some((_, cause)), _) => return of_link(cause.clone()),
            // A peer that has left after a failure may have been killed for it.
            (abi::FAULT_PEER_GONE, _, known) => {
                match (self.departures.get(&peer).cloned(), known) {
                    (Some(Departure::Failed(blame)), _) | (_, Some(blame)) => blame,
                    (Some(departure), None) => departure.blame(peer),
                    // A kernel can see a peer's failure in its window, and a proxy on its link.
                    (None, None) if is_silent(peer) => {
                        let cause = "it does not answer, and its link has closed".to_owned();
                        Blame { rank: peer, cause: Cause::Unreachable(cause) }
                    }
                    (None, None) if waited < suspect.map_or(DELIBERATION, |_| LAST_WORDS) => {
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
                    Absence::Late => !self.inquiry.is_in_doubt(now),
                    Absence::Waiting => false,
                });
                if !is_clear && waited < DELIBERATION {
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
                Blame { rank: absent, cause: Cause::Absent { waiter: rank, timeout, cause } }
            }
            _ => match blame_for(fault, rank) {
                Some(blame) => blame,
                None => return Some(Verdict::own(rank, own_error(fault, rank))),
            },
        };
        Some(Verdict { error: blame.to_error(Scene { operation, call }, hosts), blame })
    }
}
