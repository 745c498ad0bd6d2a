//! The control channel of a running group: who has left, and why.
//!
//! A rank watches the ranks of its node and of its rail. It passes word of a source's leaving on to
//! its node, so every rank hears of every other, once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use ferry_core::Topology;
use serde::{Deserialize, Serialize};

use crate::transport::{Farewell, Message, Transport};

/// How often the watcher is asked for a failure. A GPU cannot wake a thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How a peer left its group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// It said goodbye.
    Closed,
    /// Its connection ended without a word.
    Died,
    /// It announced a failure, with this cause.
    Failed(String),
}

impl Departure {
    fn of(peer: usize, farewell: Farewell) -> Self {
        match farewell {
            Farewell::Closed => Self::Closed,
            Farewell::Died => Self::Died,
            Farewell::Failed { culprit, cause } if culprit == peer => Self::Failed(cause),
            Farewell::Failed { culprit, cause } => {
                Self::Failed(format!("it lost rank {culprit}: {cause}"))
            }
        }
    }
}

/// The data path's side of the control channel. Neither method may block.
pub trait Watcher: Send + Sync {
    /// Called once for each peer that leaves, from the control channel's thread.
    fn peer_left(&self, rank: usize, departure: Departure);

    /// Polled about every 20 ms. The first cause is announced to all peers.
    fn failure(&self) -> Option<String>;
}

/// One rank's end of the control channel, and the thread that serves it.
///
/// Dropping it says goodbye, or announces the watcher's failure if there is one by then. That
/// never waits for a peer, and the watcher is not called afterwards.
pub struct Control {
    channel: Arc<Channel>,
    thread: Option<JoinHandle<()>>,
}

impl Control {
    pub(crate) fn start(
        rank: usize,
        topology: &Topology,
        transport: Arc<dyn Transport>,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<Self> {
        let mut members = topology.members(topology.node_of(rank)).to_vec();
        members.retain(|&member| member != rank);
        let mut watched = [&members[..], &topology.rail(rank)].concat();
        watched.sort_unstable();
        let channel = Arc::new(Channel {
            rank,
            ranks: topology.ranks(),
            members,
            sources: topology.sources(rank).collect(),
            watched,
            transport,
            watcher,
            farewell: Once::new(),
            stopping: AtomicBool::new(false),
        });
        let served = channel.clone();
        let thread = thread::Builder::new()
            .name("ferry-control".to_owned())
            .spawn(move || served.serve())?;
        Ok(Self { channel, thread: Some(thread) })
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Control").field("rank", &self.channel.rank).finish_non_exhaustive()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.channel.stopping.store(true, Ordering::Release);
        self.channel.transport.interrupt();
        self.channel.poll_watcher();
        self.channel.say_once(&Farewell::Closed);
        if let Some(thread) = self.thread.take() {
            // A watcher's panic has been printed, and raising it again in a drop could abort.
            let _ = thread.join();
        }
    }
}

struct Channel {
    rank: usize,
    ranks: usize,
    /// Each in order, and without this rank.
    members: Vec<usize>,
    sources: Vec<usize>,
    watched: Vec<usize>,
    transport: Arc<dyn Transport>,
    watcher: Arc<dyn Watcher>,
    /// Peers hear one farewell, and all hear the same.
    farewell: Once,
    stopping: AtomicBool,
}

impl Channel {
    fn serve(&self) {
        let mut present = self.watched.clone();
        while !self.stopping.load(Ordering::Acquire) {
            self.poll_watcher();
            let messages = self.transport.receive(&present, POLL_INTERVAL);
            let handle = |(peer, message)| self.handle(peer, message, &mut present);
            if let Err(error) =
                messages.and_then(|messages| messages.into_iter().try_for_each(handle))
            {
                return self.lose_touch(&present, &error);
            }
        }
    }

    fn handle(&self, peer: usize, message: Message, present: &mut Vec<usize>) -> io::Result<()> {
        match message {
            Message::Left(farewell) => {
                present.retain(|&other| other != peer);
                let departure = Departure::of(peer, farewell);
                if self.sources.binary_search(&peer).is_ok() {
                    let news = Message::Value(serde_json::to_vec(&(peer, &departure))?.into());
                    self.members
                        .iter()
                        .try_for_each(|&member| self.transport.send(member, &news))?;
                }
                self.watcher.peer_left(peer, departure);
            }
            Message::Value(news) => {
                let (source, departure): (usize, Departure) = serde_json::from_slice(&news)?;
                if source < self.ranks && self.watched.binary_search(&source).is_err() {
                    self.watcher.peer_left(source, departure);
                }
            }
            Message::Descriptor(_) | Message::Receipt => {}
        }
        Ok(())
    }

    /// Without the channel a death would go unnoticed, so the group ends on both sides.
    fn lose_touch(&self, present: &[usize], error: &io::Error) {
        let cause = format!("the control channel of rank {} failed: {error}", self.rank);
        self.announce_failure(&cause);
        for &peer in present {
            self.watcher.peer_left(peer, Departure::Failed(cause.clone()));
        }
    }

    fn poll_watcher(&self) {
        if !self.farewell.is_completed()
            && let Some(cause) = self.watcher.failure()
        {
            self.announce_failure(&cause);
        }
    }

    fn announce_failure(&self, cause: &str) {
        self.say_once(&Farewell::failed(self.rank, cause));
    }

    fn say_once(&self, farewell: &Farewell) {
        self.farewell.call_once(|| self.transport.say(&self.watched, farewell));
    }
}
