//! A [`Messenger`] for ranks that are threads of one process. Each rank has a mailbox, and no
//! socket is needed.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::messenger::{Departure, Message, Messenger, peers_of};

const NOT_POISONED: &str = "nothing panics while it holds a mailbox's lock";

/// The messages that one rank has not read yet.
///
/// It uses the standard library's locks, because the control channel's thread sleeps here for as
/// long as its group lives. parking_lot keeps its sleepers in one table for the whole process, and
/// a forked child would inherit an entry there for a thread that it does not have.
#[derive(Default)]
struct Mailbox {
    contents: Mutex<Contents>,
    changed: Condvar,
}

#[derive(Default)]
struct Contents {
    /// The unread messages, by sender. No queue is empty.
    queues: BTreeMap<usize, VecDeque<Message>>,
    interrupted: bool,
    /// Whether the mailbox's rank has left, so that further messages are dropped.
    closed: bool,
}

impl Mailbox {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect(NOT_POISONED)
    }

    fn post(&self, sender: usize, message: Message) {
        let mut contents = self.contents();
        if !contents.closed {
            contents.queues.entry(sender).or_default().push_back(message);
            self.changed.notify_one();
        }
    }
}

/// One rank's access to the mailboxes of its group.
pub(crate) struct Endpoint {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
    has_departed: AtomicBool,
}

impl Endpoint {
    pub(crate) fn group(ranks: usize) -> impl Iterator<Item = Self> {
        let mailboxes: Arc<[Mailbox]> = (0..ranks).map(|_| Mailbox::default()).collect();
        (0..ranks).map(move |rank| Self {
            rank,
            mailboxes: mailboxes.clone(),
            has_departed: false.into(),
        })
    }

    pub(crate) fn send_departure_to_all(&self, departure: &Departure) {
        self.send_departure(
            &peers_of(self.rank, self.mailboxes.len()).collect::<Vec<_>>(),
            departure,
        );
    }
}

impl Messenger for Endpoint {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.mailboxes[peer].post(self.rank, message.clone());
        Ok(())
    }

    fn sending_to(&self) -> Vec<usize> {
        Vec::new()
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        let mailbox = &self.mailboxes[self.rank];
        let is_asked = |peer: &usize| peers.binary_search(peer).is_ok();
        let (mut contents, _) = mailbox
            .changed
            .wait_timeout_while(mailbox.contents(), timeout, |contents| {
                !contents.interrupted && !contents.queues.keys().any(is_asked)
            })
            .expect(NOT_POISONED);
        let mut messages = Vec::new();
        contents.queues.retain(|peer, queue| {
            messages.extend(queue.pop_front_if(|_| is_asked(peer)).map(|message| (*peer, message)));
            !queue.is_empty()
        });
        Ok(messages)
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        let contents = self.mailboxes[self.rank].contents();
        Ok(contents.queues.iter().find_map(|(&peer, queue)| match queue.back()? {
            Message::Left(departure) => Some((peer, departure.clone())),
            _ => None,
        }))
    }

    fn interrupt(&self) {
        let mailbox = &self.mailboxes[self.rank];
        mailbox.contents().interrupted = true;
        mailbox.changed.notify_one();
    }

    fn send_departure(&self, peers: &[usize], departure: &Departure) {
        self.has_departed.store(true, Ordering::Relaxed);
        for &peer in peers {
            self.mailboxes[peer].post(self.rank, Message::Left(departure.clone()));
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Unread descriptors must not stay open for as long as the slowest peer lives.
        *self.mailboxes[self.rank].contents() = Contents { closed: true, ..Contents::default() };
        // Leaving without a departure message counts as a death, as the end of a socket's stream
        // does.
        if !*self.has_departed.get_mut() {
            self.send_departure_to_all(&Departure::Died);
        }
    }
}
