//! Finding the rank that holds up a call, without I/O or a clock.
//!
//! A rank that has waited for a while asks the peers that it waits for. One that is waiting too
//! answers with its own suspect, so the answer travels back along the chain. A healthy group says
//! nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_core::{Blame, Cause, abi, operation_name};
use serde::{Deserialize, Serialize};

use crate::reminder::Reminder;

/// How long a rank waits before it asks, and between two questions.
const ASK_INTERVAL: Duration = Duration::from_millis(150);
/// A peer that takes longer to answer is stopped or cut off.
const SILENCE: Duration = Duration::from_secs(1);
/// A wait that is not reported for this long has ended.
const MEMORY: Duration = Duration::from_millis(500);

/// What a kernel says of a long wait. See `abi::Status::waiting`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Wait {
    pub peer: usize,
    pub operation: u32,
    pub call: u32,
    /// `None` where it is not known.
    pub other_calls: Option<u16>,
}

impl Wait {
    /// From a kernel's word.
    pub fn decode(word: u64) -> Self {
        Self {
            peer: (word % (1 << abi::WAIT_OPERATION_SHIFT)) as usize,
            operation: u32::from(word as u16 >> abi::WAIT_OPERATION_SHIFT),
            call: (word >> abi::WAIT_CALL_SHIFT) as u32,
            other_calls: Some((word >> abi::WAIT_OTHER_CALLS_SHIFT) as u16),
        }
    }

    /// The two modes have separate signals, so kernels cannot see that they are in different ones.
    /// It is so if each rank is in a call that the other has not begun.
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
    /// It waits too, and has not found out for whom.
    Waiting,
    /// It answers, and waits for nobody.
    Late,
    /// It does not answer.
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

    /// For an error or a warning.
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

/// What inquiries say to each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remark {
    /// What holds you up?
    Question,
    /// The sender's own wait, and its suspect.
    Answer(Option<Wait>, Option<Suspect>),
}

/// A peer that the present call has waited for.
#[derive(Debug)]
struct Lead {
    seen: Instant,
    asked: Option<Instant>,
    is_unanswered: bool,
    /// For how long it may be unanswered before it is repeated. A peer in a recovery drops it.
    repeat_after: Duration,
    suspect: Option<Suspect>,
}

#[derive(Debug)]
struct Case {
    wait: Wait,
    since: Instant,
    seen: Instant,
    leads: BTreeMap<usize, Lead>,
    reminder: Reminder,
}

/// One rank's part: `handle_*` takes what has happened, and `poll_*` says what to do.
#[derive(Debug)]
pub struct Inquiry {
    rank: usize,
    timeout: Duration,
    case: Option<Case>,
    askers: Vec<usize>,
    disagreement: Option<Blame>,
}

impl Inquiry {
    /// `timeout` is the group's.
    pub fn new(rank: usize, timeout: Duration) -> Self {
        Self { rank, timeout, case: None, askers: Vec::new(), disagreement: None }
    }

    /// The rank is waiting, or has given up doing so.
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

    /// Takes a peer's remark.
    pub fn handle_remark(&mut self, peer: usize, remark: Remark) {
        let Remark::Answer(theirs, suspect) = remark else { return self.askers.push(peer) };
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

    /// Remarks, and whom they are for.
    pub fn poll_remarks(&mut self, now: Instant) -> Vec<(usize, Remark)> {
        self.expire(now);
        let answer = Remark::Answer(self.case.as_ref().map(|case| case.wait), self.suspect(now));
        let mut remarks: Vec<_> =
            self.askers.drain(..).map(|peer| (peer, answer.clone())).collect();
        let Some(case) = &mut self.case else { return remarks };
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
            remarks.push((peer, Remark::Question));
        }
        remarks
    }

    /// A wait that is due for a warning, how long it has lasted, and for whom.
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

    /// Whether a question is still open that may yet turn out to meet silence.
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

    /// A kernel reports one peer at a time, so a peer stays a lead for as long as it does not answer.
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

    /// Plays `seconds`, in which each rank has its wait or none, and the `stopped` one does nothing.
    fn play(
        waits: &[Option<Wait>],
        stopped: Option<usize>,
        seconds: u32,
    ) -> (Vec<Inquiry>, Instant) {
        let mut ranks: Vec<_> =
            (0..waits.len()).map(|rank| Inquiry::new(rank, Duration::from_secs(600))).collect();
        let mut now = Instant::now();
        for _ in 0..50 * seconds {
            now += Duration::from_millis(20);
            for rank in (0..waits.len()).filter(|&rank| Some(rank) != stopped) {
                waits[rank].iter().for_each(|&wait| ranks[rank].handle_wait(wait, now));
                for (peer, remark) in ranks[rank].poll_remarks(now) {
                    ranks[peer].handle_remark(rank, remark);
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
