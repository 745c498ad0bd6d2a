//! Builds the mesh: every rank listens at its own address and calls the ranks below it.
//!
//! One loop drives all handshakes without blocking on any, so a stranger delays nobody.

use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, mem, thread};

use ferry_core::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};

use super::connection::Connection;
use super::{Mesh, poll};
use crate::deadline::Deadline;
use crate::handshake::{Credentials, Handshake, Identity, Nonce, Role, VERSION, Verdict};
use crate::setback::Setback;
use crate::transport::{Farewell, Message, Transport, peers_of};

/// Far more than a host runs. It keeps a mistaken count from costing time and memory.
const MAX_RANKS: usize = 4096;

/// Unproven connections that are kept beyond one per rank. Past that the oldest is dropped; if it
/// was a rank's, that rank calls again.
const SPARE_GUESTS: usize = 32;

/// How long an address may stay taken before that is an error. A child that an earlier owner was
/// just starting holds the address until it executes its program.
const BIND_GRACE: Duration = Duration::from_millis(250);

const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Connects `rank` to all its peers, and gives its address up again.
pub(crate) fn connect(
    name: &str,
    secret: &str,
    rank: usize,
    ranks: usize,
    deadline: Deadline,
) -> Result<Mesh> {
    let identity = Identity { version: VERSION, rank, ranks };
    Lobby::open(Credentials { name, secret, identity }, deadline)
        .and_then(Lobby::fill)
        .map_err(|setback| setback.into_error(rank))
}

/// An address in the abstract namespace, which vanishes with its socket.
///
/// The secret, the rank count and the version stay out of it: ranks that disagree on those should
/// meet, and be told.
pub(crate) fn address(name: &str, rank: usize) -> io::Result<SocketAddrUnix> {
    let user = geteuid().as_raw();
    let digest = Sha256::digest(format!("{user}/{name}"));
    let group = u128::from_le_bytes(digest.as_chunks().0[0]);
    Ok(SocketAddrUnix::new_abstract_name(format!("ferry/{group:032x}/{rank}").as_bytes())?)
}

pub(super) struct Lobby<'a> {
    credentials: Credentials<'a>,
    deadline: Deadline,
    listener: OwnedFd,
    /// Oldest first.
    guests: Vec<Guest<'a>>,
    mesh: Mesh,
    /// The last connection that was turned away, as a hint should a rank never come.
    turned_away: Option<String>,
}

/// A connection that has proven nothing yet.
struct Guest<'a> {
    socket: OwnedFd,
    handshake: Handshake<'a>,
}

enum Progress {
    Waiting,
    HungUp,
    Done(Verdict),
}

impl<'a> Lobby<'a> {
    pub(super) fn open(credentials: Credentials<'a>, deadline: Deadline) -> Result<Self, Setback> {
        let Identity { rank, ranks, .. } = credentials.identity;
        if ranks > MAX_RANKS {
            let cause =
                format!("{ranks} processes cannot meet on one host; the limit is {MAX_RANKS}");
            return Err(Setback::Here(cause));
        }
        let listener = listen(credentials.name, rank, deadline)?;
        let mesh = Mesh::new()?;
        Ok(Self { credentials, deadline, listener, guests: Vec::new(), mesh, turned_away: None })
    }

    pub(super) fn fill(mut self) -> Result<Mesh, Setback> {
        let Err(setback) = self.wait_for_peers() else { return Ok(self.mesh) };
        // Closed first, so that a peer that tries again at once does not find this attempt.
        drop(self.listener);
        let farewell = setback.farewell(self.credentials.identity.rank);
        self.mesh.say(&farewell);
        for guest in self.guests.into_iter().filter(|guest| guest.handshake.has_sent_proof()) {
            Connection::new(guest.socket).say(&farewell);
        }
        Err(setback)
    }

    fn wait_for_peers(&mut self) -> Result<(), Setback> {
        let mut next_calls = Deadline::after(Duration::ZERO);
        while self.mesh.connections.len() + 1 < self.credentials.identity.ranks {
            if self.deadline.has_passed() {
                return Err(self.timed_out());
            }
            if next_calls.has_passed() {
                self.call_lower_ranks()?;
                // Nothing signals that an address has appeared. Ask less often as the wait grows.
                let pause = (self.deadline.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE);
                next_calls = Deadline::after(pause);
            }
            self.wait(next_calls.remaining().min(self.deadline.remaining()))?;
            self.accept()?;
            self.advance_guests()?;
        }
        Ok(())
    }

    fn call_lower_ranks(&mut self) -> Result<(), Setback> {
        for callee in 0..self.credentials.identity.rank {
            let role = Role::Caller { callee };
            let calling = self.guests.iter().any(|guest| guest.handshake.role() == role);
            if calling || self.mesh.get(callee).is_some() {
                continue;
            }
            let socket = new_socket()?;
            match net::connect(&socket, &address(self.credentials.name, callee)?) {
                Ok(()) => self.greet(socket, role)?,
                Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
        Ok(())
    }

    /// Sleeps until there is something to do, and fails if a peer has left.
    fn wait(&self, timeout: Duration) -> Result<(), Setback> {
        // What a peer sends ahead stays in its socket; only a hang-up matters here.
        let peers = self.mesh.connections.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::RDHUP));
        let others = self.guests.iter().map(|guest| &guest.socket).chain([&self.listener]);
        let mut fds: Vec<_> =
            peers.chain(others.map(|fd| PollFd::new(fd, PollFlags::IN))).collect();
        poll(&mut fds, timeout)?;
        for ((peer, connection), fd) in self.mesh.connections.iter().zip(&fds) {
            if !fd.revents().is_empty() {
                return Err(Setback::left(*peer, last_words(*peer, connection)?));
            }
        }
        Ok(())
    }

    /// Takes a bounded number of calls, so that a flood cannot keep the loop from its deadline.
    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..SPARE_GUESTS {
            match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) => self.greet(socket, Role::Listener)?,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(error) => return Err(error.into()),
            }
            let is_inbound = |guest: &Guest| guest.handshake.role() == Role::Listener;
            if self.guests.len() > self.credentials.identity.ranks + SPARE_GUESTS
                && let Some(oldest) = self.guests.iter().position(is_inbound)
            {
                self.guests.remove(oldest);
            }
        }
        Ok(())
    }

    fn greet(&mut self, socket: OwnedFd, role: Role) -> io::Result<()> {
        if !net::sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == geteuid()) {
            self.turned_away = Some("a process of another user or container".to_owned());
            return Ok(());
        }
        let mut nonce = Nonce::default();
        // Requests of up to 256 bytes are never cut short.
        rustix::io::retry_on_intr(|| getrandom(&mut nonce, GetRandomFlags::empty()))?;
        let mut guest = Guest { socket, handshake: Handshake::new(self.credentials, role, nonce) };
        guest.write();
        self.guests.push(guest);
        Ok(())
    }

    fn advance_guests(&mut self) -> Result<(), Setback> {
        // Every guest is dealt with before a failure is reported, so that each proven one is told.
        let mut outcome = Ok(());
        for mut guest in mem::take(&mut self.guests) {
            match guest.advance() {
                Progress::Waiting => self.guests.push(guest),
                Progress::HungUp => {}
                Progress::Done(verdict) => outcome = outcome.and(self.judge(guest, verdict)),
            }
        }
        outcome
    }

    fn judge(&mut self, guest: Guest<'_>, verdict: Verdict) -> Result<(), Setback> {
        let Credentials { name, identity: own, .. } = self.credentials;
        let called = guest.handshake.role() != Role::Listener;
        let turned_away = match verdict {
            Verdict::Proven(peer) => {
                if let Some(cause) = own.disagreement(peer) {
                    return Err(Setback::Here(cause));
                }
                let expected = called || (own.rank + 1..own.ranks).contains(&peer.rank);
                if expected && self.mesh.get(peer.rank).is_none() {
                    self.mesh.insert(peer.rank, Connection::new(guest.socket));
                    return Ok(());
                }
                format!("an unexpected call from rank {}", peer.rank)
            }
            // The callee holds its rank's address, so the group cannot form. A caller holds
            // nothing: it may be anyone, and the real rank may yet come.
            Verdict::WrongSecret(peer) if called => {
                return Err(Setback::Here(format!(
                    "ranks {} and {peer} of the group {name:?} have different secrets",
                    own.rank
                )));
            }
            Verdict::WrongSecret(peer) => format!("a rank {peer} with a different secret"),
            Verdict::Stranger => "a connection that did not speak the protocol".to_owned(),
        };
        self.turned_away = Some(turned_away);
        Ok(())
    }

    fn timed_out(&self) -> Setback {
        let Credentials { name, identity: Identity { rank, ranks, .. }, .. } = self.credentials;
        let missing: Vec<usize> =
            peers_of(rank, ranks).filter(|&peer| self.mesh.get(peer).is_none()).collect();
        let hint = self.turned_away.as_ref().map(|whom| format!("; it turned away {whom}"));
        let what = format!("join the group {name:?} of {ranks} ranks{}", hint.unwrap_or_default());
        Setback::timed_out(rank, &missing, self.deadline, &what)
    }
}

impl Guest<'_> {
    fn advance(&mut self) -> Progress {
        loop {
            let mut buffer = vec![0; self.handshake.wanted()];
            let count = match net::recv(&self.socket, &mut buffer[..], RecvFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR) => return Progress::Waiting,
                Ok((0, _)) | Err(_) => return Progress::HungUp,
                Ok((count, _)) => count,
            };
            let verdict = self.handshake.feed(&buffer[..count]);
            self.write();
            if let Some(verdict) = verdict {
                return Progress::Done(verdict);
            }
        }
    }

    /// A new socket takes a whole handshake at once. If the other end has gone, reading tells,
    /// after whatever it had to say.
    fn write(&mut self) {
        let output = self.handshake.take_output();
        if !output.is_empty() {
            let _ = net::send(&self.socket, &output, SendFlags::NOSIGNAL);
        }
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

fn listen(name: &str, rank: usize, deadline: Deadline) -> Result<OwnedFd, Setback> {
    let (socket, address) = (new_socket()?, address(name, rank)?);
    let grace = Deadline::after(BIND_GRACE.min(deadline.remaining()));
    loop {
        match net::bind(&socket, &address).and_then(|()| net::listen(&socket, MAX_RANKS as i32)) {
            Ok(()) => return Ok(socket),
            Err(Errno::ADDRINUSE) if !grace.has_passed() => thread::sleep(MIN_PAUSE),
            Err(Errno::ADDRINUSE) => {
                return Err(Setback::Here(format!(
                    "rank {rank} of the group {name:?} is taken twice: \
                     another process or thread is already waiting as that rank"
                )));
            }
            Err(error) => return Err(io::Error::from(error).into()),
        }
    }
}

/// The farewell of a peer that has hung up.
fn last_words(peer: usize, connection: &Connection) -> io::Result<Farewell> {
    while let Some(message) = connection.receive(peer)? {
        if let Message::Left(farewell) = message {
            return Ok(farewell);
        }
    }
    Ok(Farewell::Died)
}
