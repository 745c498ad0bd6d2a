//! Makes connections whose other ends have proven the secret: a rank calls some peers, and is called
//! by others.
//!
//! One loop drives all handshakes without blocking on any, so a stranger delays nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrAny};
use rustix::process::geteuid;

use super::address::{FLAGS, local_address, new_socket};
use super::connection::Connection;
use super::mesh::{departure_among, poll};
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::{Credentials, Handshake, Role, Verdict, new_nonce};
use crate::messenger::Departure;
use crate::reminder::Reminder;

/// Unproven connections that are kept beyond one per caller. Past that the oldest is dropped; if it
/// was a rank's, that rank calls again.
const SPARE_GUESTS: usize = 32;

const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);
/// How long calls may fail to a peer that is known to listen.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(5);
/// How long one call may go unanswered. Behind a firewall the kernel would try for two minutes.
const RING_FOR: Duration = Duration::from_secs(4);

/// The connections that a rank is to have.
#[derive(Default)]
pub(crate) struct Invitation {
    pub(crate) listener: Option<OwnedFd>,
    pub(crate) callers: BTreeSet<usize>,
    /// The addresses of each, which are tried in turn.
    pub(crate) callees: BTreeMap<usize, Vec<SocketAddrAny>>,
    /// Whether they listen already, so that a call which fails will not succeed later.
    pub(crate) are_listening: bool,
    /// Continues the sentence "waited for ranks 1, 2 to".
    pub(crate) purpose: String,
}

/// Returns the connections by peer. `watch` says whether the set-up has failed elsewhere.
pub(crate) fn connect(
    credentials: Credentials,
    invitation: Invitation,
    deadline: Deadline,
    watch: &dyn Fn() -> Result<(), SetupError>,
) -> Result<BTreeMap<usize, Connection>, SetupError> {
    let mut acceptor = Acceptor {
        credentials,
        invitation,
        deadline,
        guests: Vec::new(),
        connections: BTreeMap::new(),
        failed_calls: BTreeMap::new(),
        turned_away: None,
    };
    let Err(error) = acceptor.wait_for_peers(watch) else { return Ok(acceptor.connections) };
    // Closed first, so that a peer that tries again at once does not find this attempt.
    drop(acceptor.invitation);
    let farewell = Departure::Failed(error.blame(credentials.identity.rank));
    acceptor.connections.values().for_each(|connection| connection.say(&farewell));
    for guest in acceptor.guests.into_iter().filter(|guest| guest.handshake.has_sent_proof()) {
        Connection::new(guest.socket).say(&farewell);
    }
    Err(error)
}

struct Acceptor<'a> {
    credentials: Credentials<'a>,
    invitation: Invitation,
    deadline: Deadline,
    /// Oldest first.
    guests: Vec<Guest<'a>>,
    connections: BTreeMap<usize, Connection>,
    /// By callee: how many calls have failed, and why the last did.
    failed_calls: BTreeMap<usize, (usize, String)>,
    /// The last connection that was turned away, as a hint should a rank never come.
    turned_away: Option<String>,
}

/// A connection that has proven nothing yet.
struct Guest<'a> {
    socket: OwnedFd,
    handshake: Handshake<'a>,
    /// A TCP socket takes nothing until it is connected.
    unsent: Vec<u8>,
    connected_by: Deadline,
}

enum Progress {
    Waiting,
    HungUp(String),
    Done(Verdict),
}

impl Acceptor<'_> {
    fn missing(&self) -> impl Iterator<Item = usize> {
        let peers = self.invitation.callees.keys().chain(&self.invitation.callers);
        peers.copied().filter(|peer| !self.connections.contains_key(peer))
    }

    fn wait_for_peers(
        &mut self,
        watch: &dyn Fn() -> Result<(), SetupError>,
    ) -> Result<(), SetupError> {
        let mut next_calls = Deadline::after(Duration::ZERO);
        let mut reminder = Reminder::new(self.deadline.timeout());
        while self.missing().next().is_some() {
            if self.deadline.has_passed() {
                return Err(self.timed_out());
            }
            if next_calls.has_passed() {
                watch()?;
                SetupError::check_interrupt(self.credentials.identity.rank, self.deadline)?;
                let (rank, missing) =
                    (self.credentials.identity.rank, Vec::from_iter(self.missing()));
                reminder.warn(rank, &missing, self.deadline, &self.invitation.purpose);
                self.call()?;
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

    fn call(&mut self) -> Result<(), SetupError> {
        let calling: BTreeSet<Role> =
            self.guests.iter().map(|guest| guest.handshake.role()).collect();
        let is_due = |&callee: &usize| {
            !calling.contains(&Role::Caller { callee }) && !self.connections.contains_key(&callee)
        };
        let due: Vec<usize> = self.invitation.callees.keys().copied().filter(is_due).collect();
        for callee in due {
            let failures = self.failed_calls.get(&callee).map_or(0, |(failures, _)| *failures);
            if failures > 2
                && self.invitation.are_listening
                && self.deadline.elapsed() > UNREACHABLE_AFTER
            {
                let rank = self.credentials.identity.rank;
                return Err(SetupError::Here(format!(
                    "rank {rank} cannot reach rank {callee}{}; FERRY_SOCKET_IFNAME or NCCL_SOCKET_IFNAME \
                     chooses the interface, and a firewall must let any of its ports through",
                    self.failed_call(callee).unwrap_or_default()
                )));
            }
            let addresses = &self.invitation.callees[&callee];
            let address = &addresses[failures % addresses.len()];
            let connect = |socket| match net::connect(&socket, address) {
                Err(Errno::INPROGRESS) => Ok(socket),
                other => other.map(|()| socket),
            };
            match new_socket(address).and_then(connect) {
                Ok(socket) => self.greet(socket, Role::Caller { callee })?,
                Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(io::Error::from(error).into());
                }
                Err(error) => self.note_failed_call(callee, error.to_string()),
            }
        }
        Ok(())
    }

    fn note_failed_call(&mut self, callee: usize, cause: String) {
        let (failures, last) = self.failed_calls.entry(callee).or_default();
        (*failures, *last) = (*failures + 1, cause);
    }

    /// What became of the last call over TCP, in words that follow the callee.
    fn failed_call(&self, callee: usize) -> Option<String> {
        let (failures, cause) =
            self.failed_calls.get(&callee).map_or((1, "no answer"), |last| (last.0, &last.1));
        let addresses = self.invitation.callees.get(&callee)?;
        let address =
            SocketAddr::try_from(addresses[(failures - 1) % addresses.len()].clone()).ok()?;
        Some(format!(" at {address}: {cause}"))
    }

    /// Sleeps until there is something to do, and fails if a peer has left.
    fn wait(&self, timeout: Duration) -> Result<(), SetupError> {
        // What a peer sends ahead stays in its socket; only a hang-up matters here.
        let peers = self.connections.values().map(|fd| PollFd::new(fd, PollFlags::RDHUP));
        let guests = self.guests.iter().map(|guest| {
            PollFd::new(
                &guest.socket,
                if guest.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT },
            )
        });
        let listener = self.invitation.listener.iter().map(|fd| PollFd::new(fd, PollFlags::IN));
        poll(&mut peers.chain(guests).chain(listener).collect::<Vec<_>>(), timeout)?;
        departure_among(&self.connections)?
            .map_or(Ok(()), |(peer, farewell)| Err(SetupError::left(peer, farewell)))
    }

    /// Takes a bounded number of calls, so that a flood cannot keep the loop from its deadline.
    fn accept(&mut self) -> io::Result<()> {
        for _ in 0..SPARE_GUESTS {
            let Some(listener) = &self.invitation.listener else { break };
            match net::accept_with(listener, FLAGS) {
                Ok(socket) => self.greet(socket, Role::Listener)?,
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                    return Err(error.into());
                }
                // Nobody is calling, or the call has failed already.
                Err(_) => break,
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
        let is_own =
            || net::sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == geteuid());
        if local_address(&socket).is_none() && !is_own() {
            self.turned_away = Some("a process of another user or container".to_owned());
            return Ok(());
        }
        let mut handshake = Handshake::new(self.credentials, role, new_nonce()?);
        self.guests.push(Guest {
            socket,
            unsent: handshake.take_output(),
            handshake,
            connected_by: Deadline::after(RING_FOR),
        });
        Ok(())
    }

    fn advance_guests(&mut self) -> Result<(), SetupError> {
        // Every guest is dealt with before a failure is reported, so that each proven one is told.
        let mut outcome = Ok(());
        for mut guest in mem::take(&mut self.guests) {
            match (guest.advance(), guest.handshake.role()) {
                (Progress::Waiting, _) => self.guests.push(guest),
                (Progress::HungUp(cause), Role::Caller { callee }) => {
                    self.note_failed_call(callee, cause)
                }
                (Progress::HungUp(_), Role::Listener) => {}
                (Progress::Done(verdict), _) => outcome = outcome.and(self.judge(guest, verdict)),
            }
        }
        outcome
    }

    fn judge(&mut self, guest: Guest<'_>, verdict: Verdict) -> Result<(), SetupError> {
        let Credentials { name, identity: own, .. } = self.credentials;
        let called = guest.handshake.role() != Role::Listener;
        let turned_away = match verdict {
            Verdict::Proven(peer) => {
                if let Some(cause) = own.disagreement(peer) {
                    return Err(SetupError::Here(cause));
                }
                let expected = called || self.invitation.callers.contains(&peer.rank);
                if expected && !self.connections.contains_key(&peer.rank) {
                    self.connections.insert(peer.rank, Connection::new(guest.socket));
                    return Ok(());
                }
                if expected && !called {
                    let cause = format!(
                        "rank {} is taken twice: another process has joined as that rank",
                        peer.rank
                    );
                    Connection::new(guest.socket).say(&Departure::failed(peer.rank, &cause));
                    self.turned_away = Some(format!("a second rank {}", peer.rank));
                    return Ok(());
                }
                format!("an unexpected call from rank {}", peer.rank)
            }
            // The callee holds its rank's address, so the group cannot form. A caller holds
            // nothing: it may be anyone, and the real rank may yet come.
            Verdict::WrongSecret(peer) if called => {
                return Err(SetupError::Here(format!(
                    "ranks {} and {peer} of the group {name:?} have different secrets",
                    own.rank
                )));
            }
            Verdict::WrongSecret(peer) => format!("a rank {peer} with a different secret"),
            Verdict::Stranger => "a connection that did not speak the protocol".to_owned(),
        };
        if let Role::Caller { callee } = guest.handshake.role() {
            self.note_failed_call(callee, "another program answered".to_owned());
        }
        self.turned_away = Some(turned_away);
        Ok(())
    }

    fn timed_out(&self) -> SetupError {
        let missing: Vec<usize> = self.missing().collect();
        let call = missing
            .iter()
            .find_map(|&peer| Some(format!("; it called rank {peer}{}", self.failed_call(peer)?)));
        let hint = self.turned_away.as_ref().map(|whom| format!("; it turned away {whom}"));
        let what = format!(
            "{}{}{}",
            self.invitation.purpose,
            call.unwrap_or_default(),
            hint.unwrap_or_default()
        );
        SetupError::timed_out(self.credentials.identity.rank, &missing, self.deadline, &what)
    }
}

impl Guest<'_> {
    fn advance(&mut self) -> Progress {
        if self.connected_by.has_passed() && net::getpeername(&self.socket) == Err(Errno::NOTCONN) {
            return Progress::HungUp("no answer".to_owned());
        }
        loop {
            if let Err(error) = self.write() {
                return Progress::HungUp(error.to_string());
            }
            let mut buffer = vec![0; self.handshake.wanted()];
            let count = match net::recv(&self.socket, &mut buffer[..], RecvFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR | Errno::NOTCONN) => return Progress::Waiting,
                Ok((0, _)) => return Progress::HungUp("it hung up".to_owned()),
                Err(error) => return Progress::HungUp(error.to_string()),
                Ok((count, _)) => count,
            };
            let verdict = self.handshake.feed(&buffer[..count]);
            self.unsent.extend(self.handshake.take_output());
            if let Some(verdict) = verdict {
                // A connected socket takes the rest at once, or the next read finds it closed.
                let _ = self.write();
                return Progress::Done(verdict);
            }
        }
    }

    /// If the other end has gone, reading tells, after whatever it had to say.
    fn write(&mut self) -> Result<(), Errno> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        match net::send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
            Ok(count) => drop(self.unsent.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR | Errno::NOTCONN) => {}
            Err(Errno::PIPE) => self.unsent.clear(),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
