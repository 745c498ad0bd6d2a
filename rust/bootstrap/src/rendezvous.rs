//! A rank's ticket into a group.

use std::fmt;

use crate::threads::Endpoint;
use crate::transport::{Farewell, Transport};

/// One rank's ticket into one group: which rank it is, and how it finds the others.
///
/// A ticket is used once, and may be sent to the thread that uses it.
pub struct Rendezvous {
    rank: usize,
    ranks: usize,
    /// `None` once used.
    venue: Option<Venue>,
}

pub(crate) enum Venue {
    Threads(Endpoint),
    Processes { name: String, secret: String },
}

impl Rendezvous {
    /// The tickets, in rank order, for a group of `ranks` threads of this process.
    ///
    /// If one is dropped unused, the other ranks fail at once with an error that names its rank.
    pub fn threads(ranks: usize) -> Vec<Rendezvous> {
        Endpoint::group(ranks)
            .enumerate()
            .map(|(rank, endpoint)| Self { rank, ranks, venue: Some(Venue::Threads(endpoint)) })
            .collect()
    }

    /// The ticket of `rank` in a group of `ranks` processes on this host, which may start in any
    /// order.
    ///
    /// All must pass the same `name`, `secret` and `ranks`, run as the same user, and share their
    /// network and process namespaces. Groups that form at the same time need different names; a
    /// name is free again as soon as any rank has joined. Ranks prove the secret to each other
    /// without sending it. Nothing is left in the file system, even by a process that is killed.
    ///
    /// The arguments are checked when the ticket is used.
    pub fn processes(name: &str, secret: &str, rank: usize, ranks: usize) -> Rendezvous {
        let venue = Venue::Processes { name: name.to_owned(), secret: secret.to_owned() };
        Self { rank, ranks, venue: Some(venue) }
    }

    /// The rank that this ticket admits.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the group.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn into_venue(mut self) -> Venue {
        self.venue.take().expect("a ticket is used once")
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Rendezvous");
        if let Some(Venue::Processes { name, .. }) = &self.venue {
            fields.field("name", name);
        }
        fields.field("rank", &self.rank).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        if let Some(Venue::Threads(endpoint)) = &self.venue {
            let cause = if std::thread::panicking() {
                "it panicked before it joined"
            } else {
                "its rendezvous was dropped unused"
            };
            endpoint.say(&Farewell::failed(self.rank, cause));
        }
    }
}
