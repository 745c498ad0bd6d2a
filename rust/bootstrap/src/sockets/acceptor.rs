//! Makes a rank's connections to its peers, each of which must prove the group's secret. The rank
//! connects to some peers, its callees, and accepts connections from others, its callers.
//!
//! One loop drives all handshakes without blocking on any, so a connection from an unrelated
//! program delays nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, mem, thread};

use ferry_membership::Reminder;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrAny};
use rustix::process::geteuid;

use super::address::{FLAGS, local_address, new_socket};
use super::connection::Connection;
use super::mesh::{departure_among, poll};
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::{Credentials, Handshake, Outcome, Role, new_nonce};
use crate::messenger::Departure;

/// How many connections may be in their handshake, beyond one for each rank. Past that the oldest
/// inbound one is dropped; if it came from a rank, that rank connects again.
const SPARE_CANDIDATES: usize = 32;

const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);
/// How long attempts to connect may keep failing, if the peer is known to be listening.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(5);
/// How long one attempt to connect may go unanswered. Behind a firewall the kernel would try for
/// two minutes.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The connections that [`connect`] is to make.
#[derive(Default)]
pub(crate) struct ConnectRequest {
    pub(crate) listeners: Vec<OwnedFd>,
    /// The ranks that connect to one of `listeners`.
    pub(crate) callers: BTreeSet<usize>,
    /// The ranks to connect to, each with its addresses, which are tried in turn.
    pub(crate) callees: BTreeMap<usize, Vec<SocketAddrAny>>,
    /// Whether the callees are listening already, so that a failure to connect is not worth a long
    /// wait.
    pub(crate) are_listening: bool,
    /// Continues the sentence "waited for ranks 1, 2 to".
    pub(crate) purpose: String,
}

/// Returns the connections by peer. `watch` says whether the set-up has failed elsewhere.
pub(crate) fn connect(
    credentials: Credentials,
    request: ConnectRequest,
    deadline: Deadline,
    watch: &dyn Fn() -> Result<(), SetupError>,
) -> Result<BTreeMap<usize, Connection>, SetupError> {
    let mut acceptor = Acceptor::new(credentials, request, deadline);
    let Err(error) = acceptor.wait_for_peers(watch) else { return Ok(acceptor.connections) };
    // The listener closes first, so that a peer that tries again at once does not reach this failed
    // attempt.
    drop(acceptor.request);
    let departure = Departure::Failed(error.blame(credentials.identity.rank));
    acceptor.connections.values().for_each(|connection| connection.send_departure(&departure));
    for candidate in
        acceptor.candidates.into_iter().filter(|candidate| candidate.handshake.has_sent_proof())
    {
        Connection::new(candidate.socket).send_departure(&departure);
    }
    Err(error)
}

/// Accepts calls from any rank, for as long as `take` returns true. That is called several times a
/// second, with the connections that have proven the secret since the last time.
pub(crate) fn serve(
    credentials: Credentials,
    listener: OwnedFd,
    mut take: impl FnMut(BTreeMap<usize, Connection>) -> bool,
) {
    let (listeners, callers) = (vec![listener], (0..credentials.identity.ranks).collect());
    let request = ConnectRequest { listeners, callers, ..ConnectRequest::default() };
    let mut acceptor = Acceptor::new(credentials, request, Deadline::after(Duration::MAX));
    while take(mem::take(&mut acceptor.connections)) {
        let outcome = (acceptor.wait(MAX_PAUSE))
            .and_then(|()| Ok(acceptor.accept()?))
            .and_then(|()| acceptor.advance_candidates());
        if let Err(error) = outcome {
            let error = error.into_error(credentials.identity.rank, &[]);
            tracing::warn!("turned a new process away: {error}");
            thread::sleep(MAX_PAUSE);
        }
    }
}

struct Acceptor<'a> {
    credentials: Credentials<'a>,
    request: ConnectRequest,
    deadline: Deadline,
    /// The connections that are still in their handshake, oldest first.
    candidates: Vec<Candidate<'a>>,
    connections: BTreeMap<usize, Connection>,
    /// By callee: how many attempts to connect have failed, and why the last did.
    failed_calls: BTreeMap<usize, (usize, String)>,
    /// Describes the last connection that was rejected, as a hint in the error if a rank never
    /// comes.
    turned_away: Option<String>,
}

/// A connection whose handshake has not finished.
struct Candidate<'a> {
    socket: OwnedFd,
    handshake: Handshake<'a>,
    /// Handshake bytes that are yet to be sent, since a TCP socket takes none until it is
    /// connected.
    unsent: Vec<u8>,
    connected_by: Deadline,
}

enum Progress {
    Waiting,
    HungUp(String),
    Done(Outcome),
}

impl<'a> Acceptor<'a> {
    fn new(credentials: Credentials<'a>, request: ConnectRequest, deadline: Deadline) -> Self {
        let (candidates, connections, failed_calls, turned_away) = Default::default();
        Self { credentials, request, deadline, candidates, connections, failed_calls, turned_away }
    }

    fn missing(&self) -> impl Iterator<Item = usize> {
        let peers = self.request.callees.keys().chain(&self.request.callers);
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
                self.deadline.remind(&mut reminder, rank, &missing, &self.request.purpose);
                self.call()?;
                // No event says that a callee has begun to listen, so retry, less often as the wait
                // grows.
                let pause = (self.deadline.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE);
                next_calls = Deadline::after(pause);
            }
            self.wait(next_calls.remaining().min(self.deadline.remaining()))?;
            self.accept()?;
            self.advance_candidates()?;
        }
        Ok(())
    }

    fn call(&mut self) -> Result<(), SetupError> {
        let calling: BTreeSet<Role> =
            self.candidates.iter().map(|candidate| candidate.handshake.role()).collect();
        let is_due = |&callee: &usize| {
            !calling.contains(&Role::Caller { callee }) && !self.connections.contains_key(&callee)
        };
        let due: Vec<usize> = self.request.callees.keys().copied().filter(is_due).collect();
        for callee in due {
            let failures = self.failed_calls.get(&callee).map_or(0, |(failures, _)| *failures);
            if failures > 2
                && self.request.are_listening
                && self.deadline.elapsed() > UNREACHABLE_AFTER
            {
                let rank = self.credentials.identity.rank;
                return Err(SetupError::Here(format!(
                    "rank {rank} cannot reach rank {callee}{}; FERRY_SOCKET_IFNAME or \
                     NCCL_SOCKET_IFNAME chooses the interface, and a firewall must let any of its \
                     ports through",
                    self.failed_call(callee).unwrap_or_default()
                )));
            }
            let addresses = &self.request.callees[&callee];
            let address = &addresses[failures % addresses.len()];
            let connect = |socket| match net::connect(&socket, address) {
                Err(Errno::INPROGRESS) => Ok(socket),
                other => other.map(|()| socket),
            };
            match new_socket(address).and_then(connect) {
                Ok(socket) => self.begin_handshake(socket, Role::Caller { callee })?,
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

    /// For an error: the callee's TCP address and why the last attempt failed, as words to follow
    /// "rank N".
    fn failed_call(&self, callee: usize) -> Option<String> {
        let (failures, cause) =
            self.failed_calls.get(&callee).map_or((1, "no answer"), |last| (last.0, &last.1));
        let addresses = self.request.callees.get(&callee)?;
        let address =
            SocketAddr::try_from(addresses[(failures - 1) % addresses.len()].clone()).ok()?;
        Some(format!(" at {address}: {cause}"))
    }

    /// Sleeps until there is something to do, and fails if a peer has left.
    fn wait(&self, timeout: Duration) -> Result<(), SetupError> {
        // What a peer sends ahead stays in its socket; only a hang-up matters here.
        let peers = self.connections.values().map(|fd| PollFd::new(fd, PollFlags::RDHUP));
        let candidates = self.candidates.iter().map(|candidate| {
            PollFd::new(
                &candidate.socket,
                if candidate.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT },
            )
        });
        let listeners = self.request.listeners.iter().map(|fd| PollFd::new(fd, PollFlags::IN));
        poll(&mut peers.chain(candidates).chain(listeners).collect::<Vec<_>>(), timeout)?;
        departure_among(&self.connections)?
            .map_or(Ok(()), |(peer, departure)| Err(SetupError::left(peer, departure)))
    }

    /// Accepts a bounded number of connections, so that a flood cannot keep the loop from its
    /// deadline.
    fn accept(&mut self) -> io::Result<()> {
        (0..self.request.listeners.len()).try_for_each(|index| self.accept_from(index))
    }

    fn accept_from(&mut self, listener: usize) -> io::Result<()> {
        for _ in 0..SPARE_CANDIDATES {
            match net::accept_with(&self.request.listeners[listener], FLAGS) {
                Ok(socket) => self.begin_handshake(socket, Role::Listener)?,
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                    return Err(error.into());
                }
                // Nobody is calling, or the call has failed already.
                Err(_) => break,
            }
            let is_inbound = |candidate: &Candidate| candidate.handshake.role() == Role::Listener;
            if self.candidates.len() > self.credentials.identity.ranks + SPARE_CANDIDATES
                && let Some(oldest) = self.candidates.iter().position(is_inbound)
            {
                self.candidates.remove(oldest);
            }
        }
        Ok(())
    }

    fn begin_handshake(&mut self, socket: OwnedFd, role: Role) -> io::Result<()> {
        let is_own =
            || net::sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == geteuid());
        if local_address(&socket).is_none() && !is_own() {
            self.turned_away = Some("a process of another user or container".to_owned());
            return Ok(());
        }
        let mut handshake = Handshake::new(self.credentials, role, new_nonce()?);
        self.candidates.push(Candidate {
            socket,
            unsent: handshake.take_output(),
            handshake,
            connected_by: Deadline::after(CONNECT_TIMEOUT),
        });
        Ok(())
    }

    fn advance_candidates(&mut self) -> Result<(), SetupError> {
        // Every candidate is handled before a failure is returned, so that each peer that has
        // finished its handshake is told of the failure.
        let mut result = Ok(());
        for mut candidate in mem::take(&mut self.candidates) {
            match (candidate.advance(), candidate.handshake.role()) {
                (Progress::Waiting, _) => self.candidates.push(candidate),
                (Progress::HungUp(cause), Role::Caller { callee }) => {
                    self.note_failed_call(callee, cause)
                }
                (Progress::HungUp(_), Role::Listener) => {}
                (Progress::Done(outcome), _) => {
                    result = result.and(self.admit_or_reject(candidate, outcome))
                }
            }
        }
        result
    }

    fn admit_or_reject(
        &mut self,
        candidate: Candidate<'_>,
        outcome: Outcome,
    ) -> Result<(), SetupError> {
        let Credentials { name, identity: own, .. } = self.credentials;
        let called = candidate.handshake.role() != Role::Listener;
        let turned_away = match outcome {
            Outcome::Proven(peer) => {
                if let Some(cause) = own.disagreement(peer) {
                    return Err(SetupError::Here(cause));
                }
                let expected = called || self.request.callers.contains(&peer.rank);
                if expected && !self.connections.contains_key(&peer.rank) {
                    self.connections.insert(peer.rank, Connection::new(candidate.socket));
                    return Ok(());
                }
                if expected && !called {
                    let cause = format!(
                        "rank {} is taken twice: another process has joined as that rank",
                        peer.rank
                    );
                    Connection::new(candidate.socket)
                        .send_departure(&Departure::failed(peer.rank, &cause));
                    self.turned_away = Some(format!("a second rank {}", peer.rank));
                    return Ok(());
                }
                format!("an unexpected call from rank {}", peer.rank)
            }
            // A callee with the wrong secret occupies its rank's address, so the group cannot form.
            // A caller with the wrong secret may be anyone, and the real rank may yet come.
            Outcome::WrongSecret(peer) if called => {
                return Err(SetupError::Here(format!(
                    "ranks {} and {peer} of the group {name:?} have different secrets",
                    own.rank
                )));
            }
            Outcome::WrongSecret(peer) => format!("a rank {peer} with a different secret"),
            Outcome::Stranger => "a connection that did not speak the protocol".to_owned(),
        };
        if let Role::Caller { callee } = candidate.handshake.role() {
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
        // A rank stops listening when its set-up fails, and then looks like one that never began.
        let doubt = match self.request.are_listening
            || !missing.iter().any(|peer| self.request.callees.contains_key(peer))
        {
            true => "",
            false => {
                "; that rank has not begun, or has given up already, and then its own error \
                 has the cause"
            }
        };
        let what = format!(
            "{}{}{doubt}{}",
            self.request.purpose,
            call.unwrap_or_default(),
            hint.unwrap_or_default()
        );
        SetupError::timed_out(self.credentials.identity.rank, &missing, self.deadline, &what)
    }
}

impl Candidate<'_> {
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
            let outcome = self.handshake.feed(&buffer[..count]);
            self.unsent.extend(self.handshake.take_output());
            if let Some(outcome) = outcome {
                // A connected socket takes the rest at once, or the next read finds it closed.
                let _ = self.write();
                return Progress::Done(outcome);
            }
        }
    }

    /// Sends what it can of `unsent`. A broken pipe is no error here, because reading reports it
    /// after whatever the other end sent before it closed.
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
