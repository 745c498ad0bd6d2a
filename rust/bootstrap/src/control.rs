//! The control channel of a running group: who has left, and why.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use crate::transport::{Farewell, Message, Transport, peers_of};

/// How often the watcher is asked for a failure. A GPU cannot wake a thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How a peer left its group.
#[derive(Clone, Debug, PartialEq, Eq)]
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
        ranks: usize,
        transport: Arc<dyn Transport>,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<Self> {
        let channel = Arc::new(Channel {
            rank,
            transport,
            watcher,
            farewell: Once::new(),
            stopping: AtomicBool::new(false),
        });
        let served = channel.clone();
        let thread = thread::Builder::new()
            .name("ferry-control".to_owned())
            .spawn(move || served.serve(peers_of(rank, ranks).collect()))?;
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
    transport: Arc<dyn Transport>,
    watcher: Arc<dyn Watcher>,
    /// Peers hear one farewell, and all hear the same.
    farewell: Once,
    stopping: AtomicBool,
}

impl Channel {
    fn serve(&self, mut present: Vec<usize>) {
        while !self.stopping.load(Ordering::Acquire) {
            self.poll_watcher();
            match self.transport.receive(&present, POLL_INTERVAL) {
                Ok(messages) => {
                    for (peer, message) in messages {
                        if let Message::Left(farewell) = message {
                            present.retain(|&other| other != peer);
                            self.watcher.peer_left(peer, Departure::of(peer, farewell));
                        }
                    }
                }
                Err(error) => return self.lose_touch(&present, &error),
            }
        }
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
        self.farewell.call_once(|| self.transport.say(farewell));
    }
}
