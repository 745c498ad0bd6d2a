//! One step of the set-up. Collective steps go through the root, which is the first rank that is
//! not masked, so that only the root needs a connection to every rank.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ferry_core::Result;
use ferry_membership::Reminder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::messenger::{MAX_VALUE_BYTES, Message, Messenger};

/// Extra time that a rank waits, so that a peer that knows better who is missing times out first
/// and reports that.
const GRACE: Duration = Duration::from_secs(1);
/// How often the root checks whether a rank whose value it already has received has died.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// The part that a rank has in a wait.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It waits for one peer's descriptor or acknowledgement, or for its own messages to leave.
    Peer,
    /// It gathers the others' values. If some are late, it sends every rank an `Ack`, so that none
    /// takes the root for the late one.
    Root,
    /// It waits for the root's answer.
    NonRoot,
}

/// One rank's part in one step. All waits of the step share a deadline.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    /// The ranks that take part, in order.
    pub(crate) present: &'a [usize],
    pub(crate) messenger: &'a dyn Messenger,
    pub(crate) deadline: Deadline,
    /// Continues the sentence "ranks 1, 2 did not".
    pub(crate) purpose: &'static str,
}

impl Step<'_> {
    /// Returns every rank's value. The entry of a masked rank is a copy of the root's.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
    ) -> Result<Vec<T>, SetupError> {
        decode(&self.through_root(encode(value)?, |values| {
            let mut all = vec![&*values[0].1; self.ranks];
            values.iter().for_each(|(rank, value)| all[*rank] = value);
            Ok(vec![[b"[", &all.join(&b","[..])[..], b"]"].concat().into(); self.ranks])
        })?)
    }

    /// See `Bootstrap::exchange`.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        values: &[(usize, T)],
    ) -> Result<Vec<(usize, T)>, SetupError> {
        decode(&self.through_root(encode(&values)?, |all| {
            let mut sorted = vec![Vec::new(); self.ranks];
            for (sender, values) in all {
                for (peer, value) in decode::<Vec<(usize, T)>>(values)? {
                    let unknown =
                        || SetupError::Here(format!("rank {sender} has a value for rank {peer}"));
                    sorted.get_mut(peer).ok_or_else(unknown)?.push(encode(&(sender, value))?);
                }
            }
            Ok(sorted
                .iter()
                .map(|values| [b"[", &values.join(&b","[..])[..], b"]"].concat().into())
                .collect())
        })?)
    }

    /// See `Bootstrap::exchange_fds`. In pass `n`, each rank sends to the rank `n` places after it
    /// in `subgroup`, and receives from the one `n` places before it.
    pub(crate) fn exchange_fds(
        &self,
        subgroup: &[usize],
        fd: BorrowedFd<'_>,
        mut take: impl FnMut(usize, BorrowedFd<'_>) -> Result<()>,
    ) -> Result<(), SetupError> {
        let own = Message::Descriptor(Arc::new(fd.try_clone_to_owned()?));
        let index =
            subgroup.iter().position(|&rank| rank == self.rank).expect("a rank is in its subgroup");
        for distance in 1..subgroup.len() {
            let to = subgroup[(index + distance) % subgroup.len()];
            let from = subgroup[(index + subgroup.len() - distance) % subgroup.len()];
            // A missing rank stalls its direct partner at an earlier stage than it stalls anyone
            // else. Later stages wait longer, so that partner times out first and names the right
            // rank.
            let at = |stage: usize| Self {
                deadline: self
                    .deadline
                    .extended(GRACE * stage as u32 / (2 * subgroup.len()) as u32),
                ..*self
            };
            self.messenger.send(to, &own)?;
            let theirs = at(2 * distance - 2).receive(vec![from], &own, Role::Peer)?.remove(0);
            if let (_, Message::Descriptor(theirs)) = theirs {
                self.messenger.send(from, &Message::Ack)?;
                take(from, theirs.as_fd()).map_err(SetupError::Caller)?;
            }
            // Linux counts all of a user's descriptors in flight against one process's limit of
            // open files. Waiting for the `Ack` keeps that count to one for each rank.
            at(2 * distance - 1).receive(vec![to], &Message::Ack, Role::Peer)?;
        }
        Ok(())
    }

    /// Sends `own` to the root, where `answer` turns all ranks' values into an answer for each
    /// rank. Returns this rank's answer.
    fn through_root(
        &self,
        own: Arc<[u8]>,
        answer: impl FnOnce(&[(usize, Arc<[u8]>)]) -> Result<Vec<Arc<[u8]>>, SetupError>,
    ) -> Result<Arc<[u8]>, SetupError> {
        let bytes = |(peer, message)| match message {
            Message::Value(bytes) => (peer, bytes),
            _ => unreachable!("`receive` checks the kind"),
        };
        let (&root, others) = self.present.split_first().expect("this rank is present");
        let message = Message::Value(own.clone());
        // A rank that is still in the previous step may be about to report who holds it up.
        let with_grace = Self { deadline: self.deadline.extended(GRACE), ..*self };
        if self.rank != root {
            self.messenger.send(root, &message)?;
            return Ok(bytes(with_grace.receive(vec![root], &message, Role::NonRoot)?.remove(0)).1);
        }
        let theirs =
            with_grace.receive(others.to_vec(), &message, Role::Root)?.into_iter().map(bytes);
        let answers = answer(&[(root, own)].into_iter().chain(theirs).collect::<Vec<_>>())?;
        // In a meeting, the first rank of each node passes on the answers for the rest. It gets its
        // own last, so that it cannot leave before it has done so.
        for &peer in others.iter().rev() {
            self.messenger.send(peer, &Message::Value(check_size(answers[peer].clone())?))?;
        }
        self.receive(Vec::new(), &message, Role::Peer)?;
        Ok(answers[root].clone())
    }

    /// Waits for a message of the same kind as `expected` from each of `awaited`, which must be
    /// sorted. It also waits until this rank's own messages have left, because nothing sends them
    /// between steps and a peer would be left waiting.
    fn receive(
        &self,
        mut awaited: Vec<usize>,
        expected: &Message,
        role: Role,
    ) -> Result<Vec<(usize, Message)>, SetupError> {
        let (mut deadline, mut reminder) = (self.deadline, Reminder::new(self.deadline.timeout()));
        let mut received = Vec::with_capacity(awaited.len());
        // The later deadline that the root's `Ack` has set.
        let mut extension: Option<Deadline> = None;
        let (mut was_over, mut has_sent_ack) = (false, false);
        loop {
            let late = if awaited.is_empty() { &self.messenger.sending_to() } else { &awaited };
            if late.is_empty() {
                received.sort_by_key(|(peer, _)| *peer);
                return Ok(received);
            }
            // The root's `Ack` may have been long on its way, so it extends the wait only while the
            // root answers. Both deadlines are asked in every pass, as `is_over` requires.
            let extended = extension.as_mut().and_then(|it| (!it.is_over()).then_some(*it));
            let extended = extended.filter(|_| !self.messenger.is_cut(late[0]));
            let is_over = deadline.is_over() && extended.is_none();
            // Read once more, so that what arrived in time counts even if this thread runs late.
            if mem::replace(&mut was_over, is_over) && is_over {
                return Err(SetupError::timed_out(self.rank, late, deadline, self.purpose));
            }
            SetupError::check_interrupt(self.rank, deadline)?;
            if role == Role::Root || role == Role::NonRoot && extension.is_none() {
                deadline.remind(&mut reminder, self.rank, late, self.purpose);
            }
            let remaining = extended.unwrap_or(deadline).remaining();
            let messages = self.messenger.receive(&awaited, remaining.min(WATCH_INTERVAL))?;
            if role == Role::Root && messages.is_empty() && !awaited.is_empty() {
                if let Some((peer, departure)) = self.messenger.departure()? {
                    return Err(SetupError::left(peer, departure));
                }
                if !mem::replace(&mut has_sent_ack, true) {
                    let mut others = self.present[1..].iter();
                    others.try_for_each(|&peer| self.messenger.send(peer, &Message::Ack))?;
                }
            }
            for (peer, message) in messages {
                if let Message::Left(departure) = message {
                    return Err(SetupError::left(peer, departure));
                }
                if role == Role::NonRoot && matches!(message, Message::Ack) {
                    extension = Some(Deadline::after(deadline.timeout()).extended(GRACE * 3 / 2));
                    continue;
                }
                if mem::discriminant(&message) != mem::discriminant(expected) {
                    return Err(SetupError::Here(format!(
                        "the ranks are at different steps: rank {} expected {}, \
                         and rank {peer} sent {}",
                        self.rank,
                        expected.describe(),
                        message.describe()
                    )));
                }
                awaited.retain(|&other| other != peer);
                received.push((peer, message));
            }
        }
    }
}

fn check_size(bytes: Arc<[u8]>) -> Result<Arc<[u8]>, SetupError> {
    if bytes.len() > MAX_VALUE_BYTES {
        return Err(SetupError::Here(format!(
            "a value for the peers takes {} bytes, and the limit is {MAX_VALUE_BYTES}",
            bytes.len()
        )));
    }
    Ok(bytes)
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Arc<[u8]>, SetupError> {
    let bytes = serde_json::to_vec(value).map_err(|error| {
        SetupError::Here(format!("cannot encode a value for the peers: {error}"))
    })?;
    check_size(bytes.into())
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, SetupError> {
    serde_json::from_slice(bytes)
        .map_err(|error| SetupError::Here(format!("cannot decode the peers' values: {error}")))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::time::Instant;

    use googletest::prelude::{expect_eq, gtest};
    use parking_lot::Mutex;

    use super::*;
    use crate::mock_messenger::MockMessenger;

    /// The step's own deadline passes after 2 s, and the one that the `Ack` sets after 4 s.
    #[gtest]
    fn an_ack_extends_the_wait_only_while_the_root_answers_pings() {
        for (is_cut, expected) in [(false, Ok(vec![0, 1])), (true, Err(0))] {
            let after = |milliseconds| Instant::now() + Duration::from_millis(milliseconds);
            let answer = Message::Value(Arc::from(&b"[0,1]"[..]));
            let script = VecDeque::from([(after(1500), Message::Ack), (after(3500), answer)]);
            let root = MockMessenger { arrivals: Mutex::new(script), is_cut, ..Default::default() };
            let step = Step {
                rank: 1,
                ranks: 2,
                present: &[0, 1],
                messenger: &root,
                deadline: Deadline::after(Duration::from_secs(1)),
                purpose: "answer",
            };
            let outcome = step.all_gather(&1_usize).map_err(|error| error.blame(1).rank);
            expect_eq!(outcome, expected);
        }
    }
}
