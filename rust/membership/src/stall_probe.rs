//! Finding the rank that holds up a call.
//!
//! A rank that has waited for a while asks the peers that it waits for. If rank 0 waits for 3, it
//! asks 3. If 3 is waiting for 5, it asks 5, and passes what it learns on to 0. The rank at the end
//! of such a chain is the *suspect*. A healthy group sends no messages.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_core::{Blame, Cause, abi, operation_name};
use serde::{Deserialize, Serialize};

use crate::reminder::Reminder;

/// How long a rank waits before it asks, and between two questions.
const ASK_INTERVAL: Duration = Duration::from_millis(150);
/// A peer that takes longer to answer is stopped or cut off.
pub(crate) const SILENCE: Duration = Duration::from_secs(1);
/// A wait counts as ended once the kernel has not reported it for this long.
const MEMORY: Duration = Duration::from_millis(500);

/// A kernel's report of a long wait: for which peer, and in which call. See `abi::Status::waiting`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Wait {
    pub peer: usize,
    pub operation: u32,
    pub call: u32,
    /// How many calls of the other mode the rank has begun, modulo 2^16, if that is known.
    pub other_calls: Option<u16>,
}

impl Wait {
    /// Unpacks the word that a kernel has written to `abi::Status::waiting`.
    pub fn decode(word: u64) -> Self {
        Self {
            peer: (word % (1 << abi::WAIT_OPERATION_SHIFT)) as usize,
            operation: u32::from(word as u16 >> abi::WAIT_OPERATION_SHIFT),
            call: (word >> abi::WAIT_CALL_SHIFT) as u32,
            other_calls: Some((word >> abi::WAIT_OTHER_CALLS_SHIFT) as u16),
        }
    }

    /// Whether two ranks wait in different modes, each in a call that the other has not begun. The
    /// modes have separate signals, so the kernels cannot detect this.
    fn crosses(&self, other: &Self) -> bool {
        let is_normal = |wait: &Self| !ferry_core::is_low_latency(wait.operation);
        let is_ahead = |one: &Self, other: &Self| {
            other.other_calls.is_some_and(|begun| (one.call as u16).wrapping_sub(begun) as i16 > 0)
        };
        is_normal(self) != is_normal(other) && is_ahead(self, other) && is_ahead(other, self)
    }
}

/// How a rank holds up a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    /// The rank is waiting too, and has not found out who holds it up.
    Waiting,
    /// The rank answers, and is waiting for nobody.
    Late,
    /// The rank does not answer.
    Silent,
}

impl Absence {
    /// Higher for stronger evidence that the rank is the one at fault.
    fn certainty(self) -> u8 {
        match self {
            Self::Waiting => 0,
            Self::Late => 1,
            Self::Silent => 2,
        }
    }

    /// The clause that explains this in an error or a warning.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Waiting => "it is waiting too, so puts between the nodes may be lost",
            Self::Late => "it is alive, but has not got that far",
            Self::Silent => "it does not answer, so it is stopped or cut off",
        }
    }
}

/// The rank at the end of a chain of waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Suspect {
    pub rank: usize,
    pub absence: Absence,
}

/// A message from one rank's [`StallProbe`] to another's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeMessage {
    /// Asks the receiver whether it is waiting, and who holds it up.
    Question,
    /// Gives the sender's own wait and its suspect, if it has them.
    Answer(Option<Wait>, Option<Suspect>),
}

/// A peer that the present call has waited for.
#[derive(Debug)]
struct Lead {
    seen: Instant,
    asked: Option<Instant>,
    is_unanswered: bool,
    /// How long a question may go unanswered before it is repeated. Questions must be repeated
    /// because a peer that is in a recovery drops them.
    repeat_after: Duration,
    suspect: Option<Suspect>,
}

/// What is known about the call in which this rank is waiting.
#[derive(Debug)]
struct Case {
    wait: Wait,
    since: Instant,
    seen: Instant,
    leads: BTreeMap<usize, Lead>,
    reminder: Reminder,
}

/// One rank's part in the search. The `handle_*` methods take what has happened, and the `poll_*`
/// methods say what to do.
#[derive(Debug)]
pub struct StallProbe {
    rank: usize,
    timeout: Duration,
    case: Option<Case>,
    askers: Vec<usize>,
    disagreement: Option<Blame>,
}

impl StallProbe {
    /// Makes the stall probe of `rank`. The group's `timeout` decides when warnings are due.
    pub fn new(rank: usize, timeout: Duration) -> Self {
        Self { rank, timeout, case: None, askers: Vec::new(), disagreement: None }
    }

    /// Records that a kernel of this rank is waiting, or has given up a wait.
    pub fn handle_wait(&mut self, wait: Wait, now: Instant) {
        self.expire(now);
        self.case
            .take_if(|case| (case.wait.operation, case.wait.call) != (wait.operation, wait.call));
        let reminder = Reminder::new(self.timeout);
        let new = || Case { wait, since: now, seen: now, leads: BTreeMap::new(), reminder };
        let case = self.case.get_or_insert_with(new);
        case.seen = now;
        case.wait.other_calls = wait.other_calls.or(case.wait.other_calls);
        if wait.peer != self.rank {
            let new = Lead {
                seen: now,
                asked: None,
                is_unanswered: false,
                repeat_after: SILENCE,
                suspect: None,
            };
            case.leads.entry(wait.peer).or_insert(new).seen = now;
        }
    }

    /// Records a peer's question or answer.
    pub fn handle_message(&mut self, peer: usize, message: ProbeMessage) {
        let ProbeMessage::Answer(theirs, suspect) = message else { return self.askers.push(peer) };
        let Some(case) = &mut self.case else { return };
        let Some(lead) = case.leads.get_mut(&peer) else { return };
        let absence = if theirs.is_some() { Absence::Waiting } else { Absence::Late };
        let further = suspect
            .filter(|suspect| suspect.rank != self.rank && suspect.absence != Absence::Waiting);
        lead.suspect = further.or(Some(Suspect { rank: peer, absence }));
        lead.is_unanswered = false;
        if let Some(theirs) = theirs.filter(|theirs| case.wait.crosses(theirs)) {
            let [ours, theirs] =
                [case.wait, theirs].map(|wait| operation_name(wait.operation).to_owned());
            let cause = Cause::Mismatch { what: "the operation".to_owned(), ours, peer, theirs };
            self.disagreement = Some(Blame { rank: self.rank, cause });
        }
    }

    /// Returns the questions and answers that are due, each with the rank to send it to.
    pub fn poll_messages(&mut self, now: Instant) -> Vec<(usize, ProbeMessage)> {
        self.expire(now);
        let answer =
            ProbeMessage::Answer(self.case.as_ref().map(|case| case.wait), self.suspect(now));
        let mut messages: Vec<_> =
            self.askers.drain(..).map(|peer| (peer, answer.clone())).collect();
        let Some(case) = &mut self.case else { return messages };
        for (&peer, lead) in &mut case.leads {
            let waited = now - lead.asked.unwrap_or(case.since);
            if !lead.is_unanswered && waited >= ASK_INTERVAL {
                (lead.asked, lead.is_unanswered, lead.repeat_after) =
                    (Some(now), true, SILENCE / 2);
            } else if lead.is_unanswered && waited >= lead.repeat_after {
                lead.repeat_after *= 2;
            } else {
                continue;
            }
            messages.push((peer, ProbeMessage::Question));
        }
        messages
    }

    /// If a warning is due, returns the wait, how long it has lasted, and who holds it up.
    pub fn poll_warning(&mut self, now: Instant) -> Option<(Wait, Duration, Suspect)> {
        let suspect = self.suspect(now)?;
        let case = self.case.as_mut()?;
        case.reminder.is_due(now - case.since).then_some((case.wait, now - case.since, suspect))
    }

    /// For how long after `start` the present wait is known to have gone on.
    pub fn waited_since(&self, start: Instant) -> Duration {
        let waited = |case: &Case| case.seen.saturating_duration_since(case.since.max(start));
        self.case.as_ref().map_or(Duration::ZERO, waited)
    }

    /// For how long the present call is known to have waited.
    pub fn waited(&self) -> Duration {
        self.case.as_ref().map_or(Duration::ZERO, |case| case.seen - case.since)
    }

    /// Whether the present call has waited long enough to ask its peers why.
    pub fn is_held_up(&self) -> bool {
        self.waited() >= ASK_INTERVAL
    }

    /// Who holds up the present call, as far as that is known.
    pub fn suspect(&self, now: Instant) -> Option<Suspect> {
        let of_lead = |(&rank, lead): (&usize, &Lead)| match lead.asked {
            Some(asked) if lead.is_unanswered && now - asked >= SILENCE => {
                Some(Suspect { rank, absence: Absence::Silent })
            }
            _ => lead.suspect,
        };
        self.case
            .as_ref()?
            .leads
            .iter()
            .rev()
            .filter_map(of_lead)
            .max_by_key(|suspect| suspect.absence.certainty())
    }

    /// Whether some peer is slow to answer, but not yet slow enough to count as silent.
    pub fn is_in_doubt(&self, now: Instant) -> bool {
        let is_slow = |lead: &Lead| {
            lead.is_unanswered
                && lead.asked.is_some_and(|asked| (ASK_INTERVAL..SILENCE).contains(&(now - asked)))
        };
        self.case.as_ref().is_some_and(|case| case.leads.values().any(is_slow))
    }

    /// Set once this rank and a peer are known to be in calls of different modes.
    pub fn disagreement(&self) -> Option<&Blame> {
        self.disagreement.as_ref()
    }

    /// Forgets the waits that are no longer reported. A kernel reports only one peer at a time, so
    /// a peer that has not answered is kept even if it is not reported.
    fn expire(&mut self, now: Instant) {
        self.case.take_if(|case| now - case.seen > MEMORY);
        if let Some(case) = &mut self.case {
            case.leads.retain(|_, lead| lead.is_unanswered || now - lead.seen <= MEMORY);
        }
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn barrier(peer: usize) -> Option<Wait> {
        Some(Wait { peer, operation: abi::OP_BARRIER, call: 3, other_calls: Some(7) })
    }

    /// Plays `seconds`, in which each rank has its wait or none, and the `stopped` one does
    /// nothing.
    fn play(
        waits: &[Option<Wait>],
        stopped: Option<usize>,
        seconds: u32,
    ) -> (Vec<StallProbe>, Instant) {
        let mut ranks: Vec<_> =
            (0..waits.len()).map(|rank| StallProbe::new(rank, Duration::from_secs(600))).collect();
        let mut now = Instant::now();
        for _ in 0..50 * seconds {
            now += Duration::from_millis(20);
            for rank in (0..waits.len()).filter(|&rank| Some(rank) != stopped) {
                waits[rank].iter().for_each(|&wait| ranks[rank].handle_wait(wait, now));
                for (peer, message) in ranks[rank].poll_messages(now) {
                    ranks[peer].handle_message(rank, message);
                }
            }
        }
        (ranks, now)
    }

    #[gtest]
    fn the_end_of_a_chain_is_the_suspect() {
        for (stopped, absence) in [(None, Absence::Late), (Some(3), Absence::Silent)] {
            let (ranks, now) = play(&[barrier(1), barrier(2), barrier(3), None], stopped, 2);
            let suspects: Vec<_> = ranks[..3].iter().map(|rank| rank.suspect(now)).collect();
            expect_eq!(suspects, [Some(Suspect { rank: 3, absence }); 3]);
        }
    }

    #[gtest]
    fn ranks_that_wait_for_each_other_say_so() {
        let (ranks, now) = play(&[barrier(1), barrier(0)], None, 2);
        expect_eq!(ranks[0].suspect(now), Some(Suspect { rank: 1, absence: Absence::Waiting }));
    }

    #[gtest]
    fn a_warning_is_due_after_ten_seconds_and_when_the_wait_has_doubled() {
        let (mut ranks, now) = play(&[barrier(1), None], None, 9);
        let due = [0, 2, 3, 12, 14]
            .map(|more| ranks[0].poll_warning(now + Duration::from_secs(more)).is_some());
        expect_eq!(due, [false, true, false, false, true]);
    }

    #[gtest]
    fn modes_cross_only_if_neither_rank_has_begun_the_others_call() {
        let crosses = |call, other_calls| {
            let operation = abi::OP_LOW_LATENCY_DISPATCH;
            let other = Wait { peer: 0, operation, call, other_calls: Some(other_calls) };
            play(&[barrier(1), Some(other)], None, 1)
                .0
                .iter()
                .all(|rank| rank.disagreement().is_some())
        };
        expect_eq!([crosses(8, 2), crosses(7, 2), crosses(8, 3)], [true, false, false]);
    }
}
