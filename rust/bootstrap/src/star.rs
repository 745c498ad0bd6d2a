//! The messenger of a set-up over TCP, in which every rank is connected to the root alone.
//!
//! A rank whose host is cut off sees its healthy peers time out, and accuses them. So a thread
//! pings the paths for as long as the set-up lasts, and a [`Membership`] checks each accusation
//! against what it has found. The thread answers even while the rank is busy between two steps.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferry_core::Blame;
use ferry_membership::{Config, Membership};
use parking_lot::{Condvar, Mutex};

use crate::messenger::{Departure, Message, Messenger};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the root waits for the others to hang up. That allows for two retransmissions.
const LINGER: Duration = Duration::from_secs(1);

struct State {
    membership: Membership,
    /// What each peer has sent for the set-up's steps. A departure stays at the end for good.
    inboxes: BTreeMap<usize, VecDeque<Message>>,
    /// Why the thread has ended early.
    breakdown: Option<String>,
}

impl State {
    fn departure_of(&self, peer: usize) -> Option<&Departure> {
        match self.inboxes[&peer].back()? {
            Message::Left(departure) => Some(departure),
            _ => None,
        }
    }

    fn connected(&self) -> Vec<usize> {
        self.inboxes.keys().copied().filter(|&peer| self.departure_of(peer).is_none()).collect()
    }

    fn take(&mut self, peer: usize) -> Option<Message> {
        let inbox = self.inboxes.get_mut(&peer)?;
        inbox.pop_front_if(|next| !matches!(next, Message::Left(_))).or(inbox.front().cloned())
    }

    fn check(&self) -> io::Result<()> {
        self.breakdown.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))
    }
}

struct Shared {
    sockets: Arc<dyn Messenger>,
    state: Mutex<State>,
    changed: Condvar,
    stopping: AtomicBool,
}

impl Shared {
    fn serve(&self) {
        while !self.stopping.load(Ordering::Acquire) {
            let connected = self.state.lock().connected();
            let messages = self.sockets.receive(&connected, POLL_INTERVAL);
            if let Err(error) = messages.and_then(|messages| self.handle_all(messages)) {
                self.state.lock().breakdown = Some(error.to_string());
                self.stopping.store(true, Ordering::Release);
            }
            self.changed.notify_all();
        }
    }

    fn handle_all(&self, messages: Vec<(usize, Message)>) -> io::Result<()> {
        let State { membership, inboxes, .. } = &mut *self.state.lock();
        for (peer, message) in messages {
            if let Message::Note(bytes) = &message {
                membership.handle_message(peer, serde_json::from_slice(bytes)?);
                continue;
            }
            if let Message::Left(departure) = &message {
                membership.handle_departure(peer, *departure != Departure::Died);
            }
            inboxes.entry(peer).or_default().push_back(message);
        }
        membership.handle_wait();
        membership.poll(Instant::now(), |peer, message| {
            let bytes = serde_json::to_vec(message).expect("a message is plain data");
            // A peer that cannot be reached shows as a stall or a departure.
            let _ = self.sockets.send(peer, &Message::Note(bytes.into()));
        });
        Ok(())
    }
}

/// Dropping it ends the thread, and never waits for a peer.
pub(crate) struct Star {
    shared: Arc<Shared>,
    is_root: bool,
    thread: Option<JoinHandle<()>>,
}

impl Star {
    /// Takes over `sockets`, which reach the peers of `config`.
    pub(crate) fn start(
        sockets: Arc<dyn Messenger>,
        config: Config,
        is_root: bool,
    ) -> io::Result<Self> {
        let inboxes = config.peers.iter().map(|&peer| (peer, VecDeque::new())).collect();
        let membership = Membership::new(config, Instant::now());
        let shared = Arc::new(Shared {
            sockets,
            state: Mutex::new(State { membership, inboxes, breakdown: None }),
            changed: Condvar::new(),
            stopping: AtomicBool::new(false),
        });
        let served = shared.clone();
        let thread =
            thread::Builder::new().name("ferry-set-up".to_owned()).spawn(move || served.serve())?;
        Ok(Self { shared, is_root, thread: Some(thread) })
    }
}

impl Messenger for Star {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.shared.sockets.send(peer, message)
    }

    fn sending_to(&self) -> Vec<usize> {
        self.shared.sockets.sending_to()
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        let mut messages = Vec::new();
        let waits = |state: &mut State| {
            messages.extend(peers.iter().filter_map(|&peer| Some((peer, state.take(peer)?))));
            messages.is_empty()
                && !self.shared.stopping.load(Ordering::Acquire)
                && !(peers.is_empty() && self.sending_to().is_empty())
        };
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, waits, timeout);
        state.check().map(|()| messages)
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        let state = self.shared.state.lock();
        state.check()?;
        Ok(state.inboxes.keys().find_map(|&peer| Some((peer, state.departure_of(peer)?.clone()))))
    }

    fn interrupt(&self) {
        self.shared.stopping.store(true, Ordering::Release);
        self.shared.sockets.interrupt();
    }

    fn send_departure(&self, peers: &[usize], departure: &Departure) {
        self.shared.sockets.send_departure(peers, departure);
    }

    fn check_blame(&self, blame: Blame) -> Blame {
        self.shared.state.lock().membership.check_set_up_blame(blame)
    }

    fn is_cut(&self, peer: usize) -> bool {
        let state = self.shared.state.lock();
        // A departure has a cause of its own to give.
        state.departure_of(peer).is_none() && state.membership.is_cut(peer)
    }

    /// The root waits for the others to hang up first. A ping that reached a closed socket would
    /// reset its connection. If the root's last answer had been lost on the way, it would then not
    /// be sent again.
    fn linger(&self) {
        let waits = |state: &mut State| self.is_root && !state.connected().is_empty();
        self.shared.changed.wait_while_for(&mut self.shared.state.lock(), waits, LINGER);
    }
}

impl Drop for Star {
    fn drop(&mut self) {
        self.interrupt();
        if let Some(thread) = self.thread.take() {
            // Its panic has been printed, and raising it again in a drop could abort.
            let _ = thread.join();
        }
    }
}
