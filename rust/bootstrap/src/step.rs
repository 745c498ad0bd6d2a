//! One step of the set-up. Collective ones go through rank 0, so that only it needs a connection to
//! every rank.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ferry_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::deadline::Deadline;
use crate::setback::Setback;
use crate::transport::{MAX_VALUE_BYTES, Message, Transport};

/// How much longer the others wait than rank 0, which alone knows who is missing.
const ROOT_HEAD_START: Duration = Duration::from_secs(2);

/// Its waits share a deadline.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) transport: &'a dyn Transport,
    pub(crate) deadline: Deadline,
    pub(crate) purpose: &'static str,
}

impl Step<'_> {
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
    ) -> Result<Vec<T>, Setback> {
        decode(&self.through_root(encode(value)?, |values| {
            let all: Arc<[u8]> = [b"[", &values.join(&b","[..])[..], b"]"].concat().into();
            Ok(vec![all; values.len()])
        })?)
    }

    /// Gives each peer its value, and returns those for this rank, with their senders, in order.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        values: &[(usize, T)],
    ) -> Result<Vec<(usize, T)>, Setback> {
        decode(&self.through_root(encode(&values)?, |all| {
            let mut sorted = vec![Vec::new(); all.len()];
            for (sender, values) in all.iter().enumerate() {
                for (peer, value) in decode::<Vec<(usize, T)>>(values)? {
                    let unknown =
                        || Setback::Here(format!("rank {sender} has a value for rank {peer}"));
                    sorted.get_mut(peer).ok_or_else(unknown)?.push(encode(&(sender, value))?);
                }
            }
            Ok(sorted
                .iter()
                .map(|values| [b"[", &values.join(&b","[..])[..], b"]"].concat().into())
                .collect())
        })?)
    }

    /// `circle` has this rank, and all in it call this together.
    pub(crate) fn exchange_fds(
        &self,
        circle: &[usize],
        fd: BorrowedFd<'_>,
        mut take: impl FnMut(usize, BorrowedFd<'_>) -> Result<()>,
    ) -> Result<(), Setback> {
        let own = Message::Descriptor(Arc::new(fd.try_clone_to_owned()?));
        let place =
            circle.iter().position(|&rank| rank == self.rank).expect("a rank is in its circle");
        for distance in 1..circle.len() {
            let to = circle[(place + distance) % circle.len()];
            let from = circle[(place + circle.len() - distance) % circle.len()];
            self.transport.send(to, &own)?;
            if let Message::Descriptor(theirs) = self.receive(vec![from], &own)?.remove(0) {
                self.transport.send(from, &Message::Receipt)?;
                take(from, theirs.as_fd()).map_err(Setback::Caller)?;
            }
            // Linux counts all of a user's descriptors in flight against one process's limit.
            // Receipts keep that to one a rank.
            self.receive(vec![to], &Message::Receipt)?;
        }
        Ok(())
    }

    /// Rank 0 turns all ranks' values into an answer for each.
    fn through_root(
        &self,
        own: Arc<[u8]>,
        answer: impl FnOnce(&[Arc<[u8]>]) -> Result<Vec<Arc<[u8]>>, Setback>,
    ) -> Result<Arc<[u8]>, Setback> {
        let bytes = |message| match message {
            Message::Value(bytes) => bytes,
            _ => unreachable!("`receive` checks the kind"),
        };
        let message = Message::Value(own.clone());
        if self.rank != 0 {
            self.transport.send(0, &message)?;
            let patient = Self { deadline: self.deadline.extended(ROOT_HEAD_START), ..*self };
            return Ok(bytes(patient.receive(vec![0], &message)?.remove(0)));
        }
        let theirs = self.receive((1..self.ranks).collect(), &message)?.into_iter().map(bytes);
        let answers = answer(&[own].into_iter().chain(theirs).collect::<Vec<_>>())?;
        for (peer, answer) in answers.iter().enumerate().skip(1) {
            self.transport.send(peer, &Message::Value(check_size(answer.clone())?))?;
        }
        self.receive(Vec::new(), &message)?;
        Ok(answers[0].clone())
    }

    /// Waits for a message like `expected` from each of `awaited`, which are in order, and until
    /// ours are on their way: no peer may have to wait for what this rank does between steps.
    fn receive(
        &self,
        mut awaited: Vec<usize>,
        expected: &Message,
    ) -> Result<Vec<Message>, Setback> {
        let mut received = Vec::with_capacity(awaited.len());
        let mut expired = false;
        loop {
            let late = if awaited.is_empty() { &self.transport.sending_to() } else { &awaited };
            if late.is_empty() {
                received.sort_by_key(|(peer, _)| *peer);
                return Ok(received.into_iter().map(|(_, message)| message).collect());
            }
            if expired {
                return Err(Setback::timed_out(self.rank, late, self.deadline, self.purpose));
            }
            // Read first, so that what arrived in time counts even if this thread runs late.
            expired = self.deadline.has_passed();
            for (peer, message) in self.transport.receive(&awaited, self.deadline.remaining())? {
                if let Message::Left(farewell) = message {
                    return Err(Setback::left(peer, farewell));
                }
                if mem::discriminant(&message) != mem::discriminant(expected) {
                    return Err(Setback::Here(format!(
                        "the ranks are at different steps: rank {} expected {}, and rank {peer} sent {}",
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

fn check_size(bytes: Arc<[u8]>) -> Result<Arc<[u8]>, Setback> {
    if bytes.len() > MAX_VALUE_BYTES {
        return Err(Setback::Here(format!(
            "a value for the peers takes {} bytes, and the limit is {MAX_VALUE_BYTES}",
            bytes.len()
        )));
    }
    Ok(bytes)
}

fn encode(value: &impl Serialize) -> Result<Arc<[u8]>, Setback> {
    let bytes = serde_json::to_vec(value)
        .map_err(|error| Setback::Here(format!("cannot encode a value for the peers: {error}")))?;
    check_size(bytes.into())
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Setback> {
    serde_json::from_slice(bytes)
        .map_err(|error| Setback::Here(format!("cannot decode the peers' values: {error}")))
}
