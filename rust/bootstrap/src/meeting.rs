//! The set-up phase: collective steps that every rank takes in the same order.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, thread};

use ferry_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::{Control, Watcher};
use crate::deadline::Deadline;
use crate::rendezvous::{Rendezvous, Venue};
use crate::setback::Setback;
use crate::transport::{Farewell, MAX_VALUE_BYTES, Message, Transport, peers_of};
use crate::unix;

/// The ranks of a group while they set it up.
///
/// A step that fails ends the meeting and tells the peers why. So does dropping it.
pub struct Meeting {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    /// `None` once the meeting has ended.
    transport: Option<Arc<dyn Transport>>,
}

impl Meeting {
    /// Waits for all ranks to arrive. `timeout` bounds this wait, and that of each later step.
    pub fn open(rendezvous: Rendezvous, timeout: Duration) -> Result<Meeting> {
        let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
        if rank >= ranks {
            let cause = format!("it is out of range for a group of {ranks} ranks");
            return Err(Error::Setup { rank, cause });
        }
        let deadline = Deadline::after(timeout);
        let transport: Arc<dyn Transport> = match rendezvous.into_venue() {
            Venue::Threads(endpoint) => Arc::new(endpoint),
            Venue::Processes { name, secret } => {
                Arc::new(unix::connect(&name, &secret, rank, ranks, deadline)?)
            }
        };
        let mut meeting = Self { rank, ranks, timeout, transport: Some(transport) };
        // A process has stopped listening when it gets here. So whoever passes this barrier can
        // use the name for another group without meeting a straggler of this one.
        meeting.step(deadline, "join", |step| step.barrier())?;
        Ok(meeting)
    }

    /// Returns everyone's value by rank, this rank's included.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.step(Deadline::after(self.timeout), "exchange values", |step| {
            let messages = step.all_to_all(Message::Value(encode(value)?))?;
            messages.iter().enumerate().map(|(rank, message)| decode(rank, message)).collect()
        })
    }

    /// Gives `fd` to every peer, and calls `take(rank, fd)` with each peer's.
    ///
    /// A peer's descriptor is closed when `take` returns, so few are open at once.
    pub fn exchange_fds(
        &mut self,
        fd: BorrowedFd<'_>,
        mut take: impl FnMut(usize, BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        self.step(Deadline::after(self.timeout), "exchange descriptors", |step| {
            let own = Message::Descriptor(Arc::new(fd.try_clone_to_owned()?));
            // Below, a rank waits only for two others and could not tell who is really missing.
            step.barrier()?;
            for distance in 1..step.ranks {
                let to = (step.rank + distance) % step.ranks;
                let from = (step.rank + step.ranks - distance) % step.ranks;
                step.transport.send(to, &own)?;
                let theirs = step.receive_one(from)?;
                let Message::Descriptor(theirs) = theirs else {
                    return Err(step.out_of_step(from, &theirs, &own));
                };
                step.transport.send(from, &Message::Receipt)?;
                take(from, theirs.as_fd()).map_err(Setback::Caller)?;
                // Linux counts all of a user's descriptors in flight against one process's limit.
                // Receipts keep that to one a rank.
                let receipt = step.receive_one(to)?;
                step.check_kind(to, &receipt, &Message::Receipt)?;
            }
            Ok(())
        })
    }

    /// Tells the peers that set-up failed here, so that they fail at once with this cause.
    ///
    /// Does nothing after a failed step, which has told them already.
    pub fn fail(mut self, cause: &str) {
        self.leave(Farewell::failed(self.rank, cause));
    }

    /// Ends the set-up and starts the control channel's thread. Waits for no peer.
    pub fn into_control(mut self, watcher: Arc<dyn Watcher>) -> Result<Control> {
        match Control::start(self.rank, self.ranks, self.transport()?, watcher) {
            Ok(control) => {
                self.transport = None;
                Ok(control)
            }
            Err(error) => Err(self.give_up(error.into())),
        }
    }

    fn transport(&self) -> Result<Arc<dyn Transport>> {
        let ended = || Error::Setup {
            rank: self.rank,
            cause: "an earlier step of the set-up has failed".to_owned(),
        };
        self.transport.clone().ok_or_else(ended)
    }

    fn step<T>(
        &mut self,
        deadline: Deadline,
        purpose: &'static str,
        work: impl FnOnce(&Step) -> Result<T, Setback>,
    ) -> Result<T> {
        let transport = self.transport()?;
        let step = Step { rank: self.rank, ranks: self.ranks, transport, deadline, purpose };
        work(&step).map_err(|setback| self.give_up(setback))
    }

    fn give_up(&mut self, setback: Setback) -> Error {
        self.leave(setback.farewell(self.rank));
        setback.into_error(self.rank)
    }

    fn leave(&mut self, farewell: Farewell) {
        if let Some(transport) = self.transport.take() {
            transport.say(&farewell);
        }
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Meeting");
        fields.field("rank", &self.rank).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let cause = if thread::panicking() {
            "it panicked during set-up"
        } else {
            "it abandoned the set-up"
        };
        self.leave(Farewell::failed(self.rank, cause));
    }
}

/// One collective step, whose waits share a deadline.
struct Step {
    rank: usize,
    ranks: usize,
    transport: Arc<dyn Transport>,
    deadline: Deadline,
    purpose: &'static str,
}

impl Step {
    fn barrier(&self) -> Result<(), Setback> {
        self.all_to_all(Message::Ready).map(drop)
    }

    /// Sends `own` to every peer, and returns every rank's message of the same kind.
    fn all_to_all(&self, own: Message) -> Result<Vec<Message>, Setback> {
        let peers: Vec<usize> = peers_of(self.rank, self.ranks).collect();
        for &peer in &peers {
            self.transport.send(peer, &own)?;
        }
        let mut messages = vec![own.clone(); self.ranks];
        for (peer, message) in self.receive(peers)? {
            self.check_kind(peer, &message, &own)?;
            messages[peer] = message;
        }
        Ok(messages)
    }

    fn receive_one(&self, peer: usize) -> Result<Message, Setback> {
        let (_, message) = self.receive(vec![peer])?.remove(0);
        Ok(message)
    }

    /// Waits for one message from each of `awaited`, and until ours are on their way: no peer may
    /// have to wait for what this rank does between steps.
    fn receive(&self, mut awaited: Vec<usize>) -> Result<Vec<(usize, Message)>, Setback> {
        let mut received = Vec::with_capacity(awaited.len());
        let mut expired = false;
        loop {
            let is_late = |peer: &usize| awaited.contains(peer) || self.transport.is_sending(*peer);
            let late: Vec<usize> = peers_of(self.rank, self.ranks).filter(is_late).collect();
            if late.is_empty() {
                return Ok(received);
            }
            if expired {
                return Err(Setback::timed_out(self.rank, &late, self.deadline, self.purpose));
            }
            // Read first, so that what arrived in time counts even if this thread runs late.
            expired = self.deadline.has_passed();
            for (peer, message) in self.transport.receive(&awaited, self.deadline.remaining())? {
                if let Message::Left(farewell) = message {
                    return Err(Setback::left(peer, farewell));
                }
                awaited.retain(|&other| other != peer);
                received.push((peer, message));
            }
        }
    }

    fn check_kind(&self, peer: usize, got: &Message, expected: &Message) -> Result<(), Setback> {
        if mem::discriminant(got) == mem::discriminant(expected) {
            Ok(())
        } else {
            Err(self.out_of_step(peer, got, expected))
        }
    }

    fn out_of_step(&self, peer: usize, got: &Message, expected: &Message) -> Setback {
        Setback::Here(format!(
            "the ranks are at different steps: rank {} expected {}, and rank {peer} sent {}",
            self.rank,
            expected.describe(),
            got.describe()
        ))
    }
}

fn encode(value: &impl Serialize) -> Result<Arc<[u8]>, Setback> {
    let bytes = serde_json::to_vec(value)
        .map_err(|error| Setback::Here(format!("cannot encode a value for the peers: {error}")))?;
    if bytes.len() > MAX_VALUE_BYTES {
        return Err(Setback::Here(format!(
            "a value for the peers takes {} bytes, and the limit is {MAX_VALUE_BYTES}",
            bytes.len()
        )));
    }
    Ok(bytes.into())
}

fn decode<T: DeserializeOwned>(rank: usize, message: &Message) -> Result<T, Setback> {
    let Message::Value(bytes) = message else { unreachable!("all_to_all checks the kind") };
    serde_json::from_slice(bytes)
        .map_err(|error| Setback::Here(format!("cannot decode the value of rank {rank}: {error}")))
}
