//! The transport between the processes of one host: a full mesh of Unix sockets.

mod connection;
mod lobby;

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

use self::connection::Connection;
#[cfg(test)]
pub(crate) use self::lobby::address;
pub(crate) use self::lobby::connect;
use crate::transport::{Farewell, Message, Transport};

pub(crate) struct Mesh {
    connections: Vec<(usize, Connection)>,
    interrupted: OwnedFd,
}

impl Mesh {
    fn new() -> io::Result<Self> {
        let interrupted = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { connections: Vec::new(), interrupted })
    }

    /// Keeps the connections in rank order.
    fn insert(&mut self, peer: usize, connection: Connection) {
        let index = self.connections.partition_point(|&(other, _)| other < peer);
        self.connections.insert(index, (peer, connection));
    }

    fn get(&self, peer: usize) -> Option<&Connection> {
        let index = self.connections.binary_search_by_key(&peer, |&(other, _)| other).ok()?;
        Some(&self.connections[index].1)
    }
}

impl Transport for Mesh {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.get(peer).ok_or(io::ErrorKind::NotConnected)?.send(message)
    }

    fn is_sending(&self, peer: usize) -> bool {
        self.get(peer).is_some_and(Connection::is_sending)
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        // A socket that nobody asks about stays out, or its hang-up would end every wait.
        let mut watched = Vec::new();
        let mut fds = Vec::new();
        for (peer, connection) in &self.connections {
            let mut interest = PollFlags::empty();
            interest.set(PollFlags::IN, peers.contains(peer));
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

    fn interrupt(&self) {
        // Fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(&self.interrupted, &1u64.to_ne_bytes());
    }

    fn say(&self, farewell: &Farewell) {
        for (_, connection) in &self.connections {
            connection.say(farewell);
        }
    }
}

/// May return early with nothing ready: on a signal, or when the timeout is very long.
fn poll(fds: &mut [PollFd<'_>], timeout: Duration) -> io::Result<()> {
    let timeout = Timespec::try_from(timeout.min(Duration::from_secs(3600)));
    match rustix::event::poll(fds, Some(&timeout.expect("an hour fits"))) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
