//! A [`Messenger`] over one socket for each peer.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use parking_lot::RwLock;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

use super::connection::Connection;
use crate::messenger::{Departure, Message, Messenger};

/// Connections to some of a group's ranks.
pub(crate) struct Mesh {
    connections: RwLock<BTreeMap<usize, Connection>>,
    /// An eventfd that `interrupt` makes readable, which wakes `receive`.
    interrupted: OwnedFd,
}

impl Mesh {
    pub(crate) fn new(connections: BTreeMap<usize, Connection>) -> io::Result<Self> {
        let interrupted = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { connections: RwLock::new(connections), interrupted })
    }

    pub(crate) fn reaches(&self, peer: usize) -> bool {
        self.connections.read().contains_key(&peer)
    }

    /// Closes the connection to `peer`, and puts another in its place. It waits for a `receive`
    /// that is under way.
    pub(crate) fn replace(&self, peer: usize, connection: Option<Connection>) {
        let mut connections = self.connections.write();
        connections.remove(&peer);
        connections.extend(connection.map(|connection| (peer, connection)));
    }
}

impl Messenger for Mesh {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.connections.read().get(&peer).ok_or(io::ErrorKind::NotConnected)?.send(message)
    }

    fn sending_to(&self) -> Vec<usize> {
        self.connections
            .read()
            .iter()
            .filter(|(_, connection)| connection.is_sending())
            .map(|(peer, _)| *peer)
            .collect()
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        // A socket that the caller did not ask for is not polled, since its hang-up would end every
        // wait at once.
        let connections = self.connections.read();
        let mut watched = Vec::new();
        let mut fds = Vec::new();
        for (peer, connection) in &*connections {
            let mut interest = PollFlags::empty();
            interest.set(PollFlags::IN, peers.binary_search(peer).is_ok());
            interest.set(PollFlags::OUT, connection.is_sending());
            if !interest.is_empty() {
                watched.push((*peer, connection, interest));
                fds.push(PollFd::new(connection, interest));
            }
        }
        fds.push(PollFd::new(&self.interrupted, PollFlags::IN));
        poll(&mut fds, timeout)?;

        let mut messages = Vec::new();
        for ((peer, connection, interest), fd) in watched.into_iter().zip(&fds) {
            if fd.revents().is_empty() {
                continue;
            }
            connection.flush()?;
            if interest.contains(PollFlags::IN) {
                messages.extend(connection.receive(peer)?.map(|message| (peer, message)));
            }
        }
        Ok(messages)
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        departure_among(&self.connections.read())
    }

    fn interrupt(&self) {
        // Fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(&self.interrupted, &1u64.to_ne_bytes());
    }

    fn send_departure(&self, peers: &[usize], departure: &Departure) {
        let connections = self.connections.read();
        for connection in peers.iter().filter_map(|peer| connections.get(peer)) {
            connection.send_departure(departure);
        }
    }

    fn as_mesh(&self) -> Option<&Mesh> {
        Some(self)
    }
}

/// The first peer that has hung up, and how it left. Its earlier messages are discarded.
pub(super) fn departure_among(
    connections: &BTreeMap<usize, Connection>,
) -> io::Result<Option<(usize, Departure)>> {
    let mut fds: Vec<_> =
        connections.values().map(|fd| PollFd::new(fd, PollFlags::RDHUP)).collect();
    poll(&mut fds, Duration::ZERO)?;
    let hung_up = connections.iter().zip(&fds).find(|(_, fd)| !fd.revents().is_empty());
    let Some(((&peer, connection), _)) = hung_up else { return Ok(None) };
    while let Some(message) = connection.receive(peer)? {
        if let Message::Left(departure) = message {
            return Ok(Some((peer, departure)));
        }
    }
    Ok(Some((peer, Departure::Died)))
}

/// May return early with nothing ready: on a signal, or when the timeout is very long.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timeout: Duration) -> io::Result<()> {
    let timeout = Timespec::try_from(timeout.min(Duration::from_secs(3600)));
    match rustix::event::poll(fds, Some(&timeout.expect("an hour fits"))) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
