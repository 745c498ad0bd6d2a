//! The set-up phase: collective steps that every rank takes in the same order.

mod join;

use std::collections::BTreeMap;
use std::net::{IpAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use ferry_core::{Blame, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::absent::Absent;
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::{Credentials, Identity, VERSION};
use crate::host::Place;
use crate::interface;
use crate::messenger::{Departure, Messenger, peers_of};
use crate::settings::Settings;
use crate::sockets::acceptor::{self, ConnectRequest};
use crate::sockets::address;
use crate::sockets::connection::Connection;
use crate::sockets::mesh::Mesh;
use crate::step::Step;

/// One rank's connections to its peers while they set up a group.
///
/// Every rank must call the collective methods in the same order. A step that fails ends the set-up
/// and tells the peers why, and so does dropping the bootstrap.
pub struct Bootstrap {
    identity: Identity,
    timeout: Duration,
    secret: String,
    /// Every handshake covers this name, which tells the group's later connections from those of
    /// another group with the same secret.
    name: String,
    settings: Settings,
    pub(crate) places: Vec<Place>,
    absent: Absent,
    /// The ranks that take part: those that are neither absent nor masked.
    present: Vec<usize>,
    /// The rank at fault, once a step has failed.
    blame: Option<Blame>,
    /// This rank's own IP address on its connection to the rendezvous, if that is over TCP.
    pub(crate) rendezvous_ip: Option<IpAddr>,
    /// Carries the collective steps. It is `None` once the set-up has ended.
    messenger: Option<Arc<dyn Messenger>>,
    /// Unix sockets to the ranks that have the same [`Place`]. They exist only after a rendezvous
    /// over TCP, where `messenger` connects each rank to rank 0 alone.
    neighbours: Option<Mesh>,
}

pub(crate) type Connections = BTreeMap<usize, Connection>;

impl Bootstrap {
    pub(crate) fn unconnected(
        rank: usize,
        ranks: usize,
        timeout: Duration,
        name: String,
        secret: String,
    ) -> Self {
        Self {
            identity: Identity { version: VERSION, rank, ranks },
            timeout,
            secret,
            name,
            settings: Settings::from_env(),
            places: Vec::new(),
            absent: Absent::new(),
            present: (0..ranks).collect(),
            blame: None,
            rendezvous_ip: None,
            messenger: None,
            neighbours: None,
        }
    }

    /// Where this process runs. `node` is the id that its rendezvous has been given.
    pub(crate) fn own_place(&self, node: Option<String>) -> Place {
        let id = self.settings.get("FERRY_NODE_ID").or(self.settings.get("NCCL_HOSTID"));
        Place::here(node.or(id.map(|id| id.value.clone())))
    }

    /// The ranks without which the group starts, each with the rank that stands for its node. That
    /// is a present rank, unless the whole node is absent.
    pub fn absent(&self) -> &BTreeMap<usize, usize> {
        &self.absent
    }

    /// Records that the absent rank `rank` may come on any host, although its node has present
    /// ranks.
    pub fn forget_place_of(&mut self, rank: usize) {
        self.places[rank] = Place::unknown(rank);
    }

    pub(crate) fn credentials(&self) -> Credentials<'_> {
        Credentials { name: &self.name, secret: &self.secret, identity: self.identity }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.identity.rank
    }

    /// Where each rank runs.
    pub fn places(&self) -> &[Place] {
        &self.places
    }

    /// The name of each rank's host.
    pub fn hosts(&self) -> Vec<String> {
        self.places.iter().map(|place| place.name.clone()).collect()
    }

    /// The ranks that take part, in order. A recovery leaves out the masked ranks, and
    /// [`Bootstrap::all_gather`] fills their entries with the value of the first rank that takes
    /// part.
    pub fn present(&self) -> &[usize] {
        &self.present
    }

    /// A name that is the same on all ranks of this set-up, and differs from that of any other.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The environment variables and NCCL settings of this rank's process.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The address at which this rank accepts TCP connections, and the variable or the rule that
    /// chose it.
    pub fn address(&self) -> Result<(IpAddr, String)> {
        let is_one_host = self.places.iter().all(|place| place.host == self.places[0].host);
        interface::explain(&self.settings, &interface::list(), self.rendezvous_ip, is_one_host)
    }

    /// Returns everyone's value by rank, this rank's included.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.attempt(|bootstrap| bootstrap.step("exchange values").all_gather(value))
    }

    /// An all-to-all: sends each value to the rank that it is paired with. Returns the values that
    /// were sent to this rank, each with its sender, ordered by sender.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        values: &[(usize, T)],
    ) -> Result<Vec<(usize, T)>> {
        self.attempt(|bootstrap| bootstrap.step("exchange values").exchange(values))
    }

    /// Sends `fd` to the other ranks of `subgroup`, and calls `take(rank, fd)` with the descriptor
    /// of each. All ranks call this together. Each is in exactly one subgroup, whose ranks have the
    /// same [`Place`].
    ///
    /// A peer's descriptor is closed when `take` returns, so few are open at once.
    pub fn exchange_fds(
        &mut self,
        subgroup: &[usize],
        fd: BorrowedFd<'_>,
        take: impl FnMut(usize, BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        self.attempt(|bootstrap| {
            let step = bootstrap.step("exchange descriptors");
            // In the exchange, a rank waits only for two others at a time and could not tell who is
            // really missing. This barrier names that rank first.
            step.all_gather(&())?;
            let messenger = bootstrap.neighbours.as_ref().map_or(step.messenger, |mesh| mesh);
            Step { messenger, ..step }.exchange_fds(subgroup, fd, take)
        })
    }

    /// Makes a non-blocking TCP connection to each of `peers`. All ranks call this together, and
    /// each of `peers` must list this rank too. No socket is left listening.
    pub fn connect(&mut self, peers: &[usize]) -> Result<Vec<(usize, TcpStream)>> {
        self.attempt(|bootstrap| {
            let connections = bootstrap.connect_over_tcp(peers, "connect")?;
            let stream =
                |(peer, connection): (usize, Connection)| (peer, connection.into_socket().into());
            Ok(connections.into_iter().map(stream).collect())
        })
    }

    /// Tells the peers that set-up failed here, so that they fail at once with this cause.
    ///
    /// Does nothing after a failed step, which has told them already.
    pub fn fail(mut self, cause: &str) {
        self.leave(Departure::failed(self.rank(), cause));
    }

    /// Like [`Bootstrap::fail`], for one of Ferry's own errors. Returns who is at fault.
    pub fn fail_with(mut self, error: &Error) -> Blame {
        let blame = self.blame.take().unwrap_or_else(|| Blame::of(self.rank(), error));
        self.leave(Departure::Failed(blame.clone()));
        blame
    }

    /// Ends the set-up, unless it has failed on any rank, and gives `start` a messenger that
    /// reaches all of `watched`. If `start` fails, the peers are told so.
    pub(crate) fn hand_over<T>(
        mut self,
        mut watched: Vec<usize>,
        start: impl FnOnce(&Self, Arc<dyn Messenger>) -> io::Result<T>,
    ) -> Result<T> {
        let remote = self.attempt(|bootstrap| {
            let purpose = "finish the set-up";
            let is_spread = bootstrap.places.iter().any(|place| *place != bootstrap.places[0]);
            let Some(mesh) = bootstrap.neighbours.as_ref().filter(|_| is_spread) else {
                return bootstrap.step(purpose).all_gather(&()).map(|_| Connections::new());
            };
            watched.retain(|&peer| !mesh.reaches(peer) && !bootstrap.absent.contains_key(&peer));
            let remote = bootstrap.connect_over_tcp(&watched, purpose)?;
            remote.values().for_each(address::give_up_on_silence);
            Ok(remote)
        })?;
        let messenger: Arc<dyn Messenger> = match self.neighbours.take() {
            Some(mesh) => {
                remote
                    .into_iter()
                    .for_each(|(peer, connection)| mesh.replace(peer, Some(connection)));
                Arc::new(mesh)
            }
            None => self.messenger.clone().expect("the set-up has not ended"),
        };
        match start(&self, messenger) {
            Ok(started) => {
                self.messenger.take().inspect(|messenger| messenger.linger());
                Ok(started)
            }
            Err(error) => Err(self.give_up(error.into())),
        }
    }

    /// A bootstrap for a recovery or a meeting, among some of the same ranks and with the same
    /// settings. `label` tells it from the group's others.
    pub(crate) fn successor(
        &self,
        label: impl fmt::Display,
        messenger: Option<Arc<dyn Messenger>>,
        present: Vec<usize>,
    ) -> Self {
        Self {
            name: format!("{}.{label}", self.name),
            secret: self.secret.clone(),
            settings: self.settings.clone(),
            places: self.places.clone(),
            absent: Absent::new(),
            present,
            blame: None,
            messenger,
            neighbours: None,
            ..*self
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Waits for all ranks. If some do not come, the error says that they "did not" `purpose`.
    pub fn barrier(&mut self, purpose: &'static str) -> Result<()> {
        self.attempt(|bootstrap| bootstrap.step(purpose).all_gather(&())).map(drop)
    }

    /// Ends the bootstrap of a recovery or a meeting with a [`Bootstrap::barrier`].
    pub fn finish(&mut self, purpose: &'static str) -> Result<()> {
        self.barrier(purpose)?;
        self.messenger = None;
        Ok(())
    }

    /// Connects to each of `peers` over TCP. Of each pair, the higher rank connects to the lower.
    /// It ends with a barrier, for which `purpose` continues the sentence "ranks 1, 2 did not".
    fn connect_over_tcp(
        &self,
        peers: &[usize],
        purpose: &'static str,
    ) -> Result<Connections, SetupError> {
        let (rank, step) = (self.rank(), self.step("connect"));
        let (ip, _) = self.address().map_err(SetupError::Caller)?;
        let (listener, own) = address::listen_at(ip, step.deadline)?;
        tracing::debug!(rank, address = %own, peers = peers.len(), "listening");
        let addresses = step.all_gather(&own)?;
        let request = ConnectRequest {
            listeners: vec![listener],
            callers: peers.iter().copied().filter(|&peer| peer > rank).collect(),
            callees: peers
                .iter()
                .filter(|&&peer| peer < rank)
                .map(|&peer| (peer, vec![addresses[peer].into()]))
                .collect(),
            are_listening: true,
            purpose: format!("connect with its address, {own}"),
        };
        let connections = self.connect_all(request, Deadline::after(self.timeout))?;
        // A rank that returns may write to its streams at once. Without this barrier, a peer that
        // is still connecting could read those bytes as a departure message.
        if let Err(error) = self.step(purpose).all_gather(&()) {
            // Such a peer would take a connection that just ended for this rank's death.
            let departure = Departure::Failed(error.blame(rank));
            connections.values().for_each(|connection| connection.send_departure(&departure));
            return Err(error);
        }
        Ok(connections)
    }

    pub(crate) fn connect_all(
        &self,
        request: ConnectRequest,
        deadline: Deadline,
    ) -> Result<Connections, SetupError> {
        let watch =
            || match self.messenger.as_ref().map_or(Ok(None), |messenger| messenger.departure())? {
                Some((peer, departure)) => Err(SetupError::left(peer, departure)),
                None => Ok(()),
            };
        acceptor::connect(self.credentials(), request, deadline, &watch)
    }

    fn step(&self, purpose: &'static str) -> Step<'_> {
        Step {
            rank: self.rank(),
            ranks: self.identity.ranks,
            present: &self.present,
            messenger: self.messenger.as_deref().expect("the set-up has not ended"),
            deadline: Deadline::after(self.timeout),
            purpose,
        }
    }

    /// Runs a step, and ends the set-up on all ranks if it fails.
    fn attempt<T>(&mut self, work: impl FnOnce(&Self) -> Result<T, SetupError>) -> Result<T> {
        if self.messenger.is_none() {
            let cause = "an earlier step of the set-up has failed".to_owned();
            return Err(Error::Setup { rank: self.rank(), cause });
        }
        work(self).map_err(|error| self.give_up(error))
    }

    /// Ends the set-up, and returns this rank's error, in which it has checked who is accused. The
    /// peers get the unchecked accusation, and check it themselves. That is because a rank that is cut
    /// off sees only the root stall, so its own check names a healthy root.
    fn give_up(&mut self, error: SetupError) -> Error {
        let accusation = error.blame(self.rank());
        let error = match (error, &self.messenger) {
            (SetupError::Elsewhere(blame), Some(messenger)) => {
                SetupError::Elsewhere(messenger.check_blame(blame))
            }
            (error, _) => error,
        };
        self.blame = Some(error.blame(self.rank()));
        self.leave(Departure::Failed(accusation));
        error.into_error(self.rank(), &self.hosts())
    }

    fn leave(&mut self, departure: Departure) {
        let peers = || peers_of(self.identity.rank, self.identity.ranks).collect::<Vec<_>>();
        if let Some(messenger) = self.messenger.take() {
            messenger.send_departure(&peers(), &departure);
        }
        if let Some(mesh) = self.neighbours.take() {
            mesh.send_departure(&peers(), &departure);
        }
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Bootstrap")
            .field("identity", &self.identity)
            .finish_non_exhaustive()
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        let cause = if thread::panicking() {
            "it panicked during set-up"
        } else {
            "it abandoned the set-up"
        };
        self.leave(Departure::failed(self.rank(), cause));
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::{contains_substring, expect_eq, expect_that, gtest};

    use super::*;
    use crate::mock_messenger::MockMessenger;

    /// Rank 1 has timed out on rank 2, but has seen only rank 0 stall.
    #[gtest]
    fn a_rank_corrects_an_accusation_for_itself_alone() {
        let correction = Some(Blame::failed(0, "it has been silent"));
        let messenger = Arc::new(MockMessenger { correction, ..Default::default() });
        let timeout = Duration::from_secs(1);
        let mut bootstrap = Bootstrap::unconnected(1, 3, timeout, String::new(), String::new());
        bootstrap.messenger = Some(messenger.clone());
        let accusation = SetupError::timed_out(1, &[2], Deadline::after(timeout), "connect");
        let error = bootstrap.give_up(accusation).to_string();
        expect_that!(error, contains_substring("it has been silent"));
        expect_eq!(
            messenger.sent_departure.lock().take().map(|farewell| farewell.blame(1).rank),
            Some(2)
        );
    }
}
