//! The transport between threads: a mailbox per rank, and no descriptors.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::transport::{Farewell, Message, Transport, lock, peers_of};

struct Mailbox {
    contents: Mutex<Contents>,
    changed: Condvar,
}

struct Contents {
    /// A queue per sender, and none once the owner has left.
    queues: Vec<VecDeque<Message>>,
    interrupted: bool,
}

impl Mailbox {
    fn new(ranks: usize) -> Self {
        let contents = Contents { queues: vec![VecDeque::new(); ranks], interrupted: false };
        Self { contents: Mutex::new(contents), changed: Condvar::new() }
    }

    fn post(&self, sender: usize, message: Message) {
        if let Some(queue) = lock(&self.contents).queues.get_mut(sender) {
            queue.push_back(message);
        }
        self.changed.notify_one();
    }
}

/// One rank's access to the mailboxes of its group.
pub(crate) struct Endpoint {
    rank: usize,
    mailboxes: Arc<[Mailbox]>,
}

impl Endpoint {
    pub(crate) fn group(ranks: usize) -> impl Iterator<Item = Self> {
        let mailboxes: Arc<[Mailbox]> = (0..ranks).map(|_| Mailbox::new(ranks)).collect();
        (0..ranks).map(move |rank| Self { rank, mailboxes: mailboxes.clone() })
    }
}

impl Transport for Endpoint {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.mailboxes[peer].post(self.rank, message.clone());
        Ok(())
    }

    fn is_sending(&self, _peer: usize) -> bool {
        false
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        let mailbox = &self.mailboxes[self.rank];
        let (mut contents, _) = mailbox
            .changed
            .wait_timeout_while(lock(&mailbox.contents), timeout, |contents| {
                !contents.interrupted && peers.iter().all(|&peer| contents.queues[peer].is_empty())
            })
            .unwrap_or_else(PoisonError::into_inner);
        Ok(peers
            .iter()
            .filter_map(|&peer| Some((peer, contents.queues[peer].pop_front()?)))
            .collect())
    }

    fn interrupt(&self) {
        let mailbox = &self.mailboxes[self.rank];
        lock(&mailbox.contents).interrupted = true;
        mailbox.changed.notify_one();
    }

    fn say(&self, farewell: &Farewell) {
        for peer in peers_of(self.rank, self.mailboxes.len()) {
            self.mailboxes[peer].post(self.rank, Message::Left(farewell.clone()));
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Unread descriptors must not stay open for as long as the slowest peer lives.
        lock(&self.mailboxes[self.rank].contents).queues.clear();
        // Like the end of a socket's stream: only seen if no other farewell came first.
        self.say(&Farewell::Died);
    }
}
