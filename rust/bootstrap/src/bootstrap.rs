//! The set-up phase: collective steps that every rank takes in the same order.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use ferry_core::{Blame, Error, Result, Topology, check_ranks};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::{Credentials, Identity, VERSION, new_nonce};
use crate::host::{Place, allow_descriptors};
use crate::init_method::InitMethod;
use crate::interface;
use crate::messenger::{Departure, Messenger, peers_of};
use crate::rendezvous::Rendezvous;
use crate::settings::Settings;
use crate::sockets::acceptor::{self, Invitation};
use crate::sockets::address;
use crate::sockets::connection::Connection;
use crate::sockets::mesh::Mesh;
use crate::step::Step;

/// The ranks of a group while they set it up.
///
/// A step that fails ends the meeting and tells the peers why. So does dropping it.
pub struct Bootstrap {
    identity: Identity,
    timeout: Duration,
    secret: String,
    /// Tells this group's later connections from those of any other with the same secret.
    name: String,
    settings: Settings,
    places: Vec<Place>,
    /// All ranks, unless it is a recovery's.
    present: Vec<usize>,
    /// Who has ended it, if a step has failed.
    blame: Option<Blame>,
    /// This end of a connection of the rendezvous, if that is over TCP.
    reached_at: Option<IpAddr>,
    /// `None` once the meeting has ended.
    messenger: Option<Arc<dyn Messenger>>,
    /// Over TCP, `messenger` joins each rank only to rank 0, and this to the ranks in its place.
    neighbours: Option<Mesh>,
}

type Connections = BTreeMap<usize, Connection>;

impl Bootstrap {
    /// Waits for all ranks to arrive. `timeout` bounds this wait, and that of each later step.
    pub fn open(mut rendezvous: Rendezvous, timeout: Duration) -> Result<Bootstrap> {
        let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
        check_ranks(ranks)?;
        if rank >= ranks {
            let cause = format!("it is out of range for a group of {ranks} ranks");
            return Err(Error::Setup { rank, cause });
        }
        let settings = Settings::from_env();
        let id = settings.get("FERRY_NODE_ID").or(settings.get("NCCL_HOSTID"));
        let node = rendezvous.node.take().or(id.map(|id| id.value.clone()));
        let mut bootstrap = Self {
            identity: Identity { version: VERSION, rank, ranks },
            timeout,
            secret: String::new(),
            name: String::new(),
            settings,
            places: Vec::new(),
            present: (0..ranks).collect(),
            blame: None,
            reached_at: None,
            messenger: None,
            neighbours: None,
        };
        match bootstrap.arrive(rendezvous.into_init_method(), Place::here(node)) {
            Ok(()) => Ok(bootstrap),
            Err(error) => Err(bootstrap.give_up(error)),
        }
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

    /// The ranks that take part, in order. In a step's result, the others have the first one's value.
    pub fn present(&self) -> &[usize] {
        &self.present
    }

    /// The same on all ranks of this meeting, and on no others.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The variables of this rank's process.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Where this rank takes TCP connections, and the variable or the rule that says so.
    pub fn address(&self) -> Result<(IpAddr, String)> {
        let is_one_host = self.places.iter().all(|place| place.host == self.places[0].host);
        interface::explain(&self.settings, &interface::list(), self.reached_at, is_one_host)
    }

    /// Returns everyone's value by rank, this rank's included.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.attempt(|bootstrap| bootstrap.step("exchange values").all_gather(value))
    }

    /// Gives each peer its value, and returns those for this rank, with their senders, in order.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        values: &[(usize, T)],
    ) -> Result<Vec<(usize, T)>> {
        self.attempt(|bootstrap| bootstrap.step("exchange values").exchange(values))
    }

    /// Gives `fd` to the others of `circle`, and calls `take(rank, fd)` with each one's. Every rank
    /// is in one circle, of ranks in its own place.
    ///
    /// A peer's descriptor is closed when `take` returns, so few are open at once.
    pub fn exchange_fds(
        &mut self,
        circle: &[usize],
        fd: BorrowedFd<'_>,
        take: impl FnMut(usize, BorrowedFd<'_>) -> Result<()>,
    ) -> Result<()> {
        self.attempt(|bootstrap| {
            let step = bootstrap.step("exchange descriptors");
            // Below, a rank waits only for two others and could not tell who is really missing.
            step.all_gather(&())?;
            let messenger = bootstrap.neighbours.as_ref().map_or(step.messenger, |mesh| mesh);
            Step { messenger, ..step }.exchange_fds(circle, fd, take)
        })
    }

    /// Makes a non-blocking TCP connection to each of `peers`, whose own lists have this rank. All
    /// ranks call it together. Nothing listens afterwards.
    pub fn connect(&mut self, peers: &[usize]) -> Result<Vec<(usize, TcpStream)>> {
        self.attempt(|bootstrap| {
            let connections = bootstrap.call(peers)?;
            // A rank that goes on may write, which one that is still here would take for a farewell.
            bootstrap.step("connect").all_gather(&())?;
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

    /// The same for an error of Ferry's. Returns who is at fault.
    pub fn fail_with(mut self, error: &Error) -> Blame {
        let blame = self.blame.take().unwrap_or_else(|| Blame::of(self.rank(), error));
        self.leave(Departure::Failed(blame.clone()));
        blame
    }

    /// Ends the set-up, unless it has failed on any rank, and gives `start` a messenger that reaches
    /// all of `watched`. If `start` fails, the peers are told so.
    pub(crate) fn hand_over<T>(
        mut self,
        topology: &Topology,
        mut watched: Vec<usize>,
        start: impl FnOnce(&Self, Arc<dyn Messenger>) -> io::Result<T>,
    ) -> Result<T> {
        let remote = self.attempt(|bootstrap| {
            let mut remote = Connections::new();
            if let Some(mesh) = bootstrap.neighbours.as_ref().filter(|_| topology.nodes() > 1) {
                watched.retain(|peer| !mesh.connections.contains_key(peer));
                remote = bootstrap.call(&watched)?;
                remote.values().for_each(address::give_up_on_silence);
            }
            bootstrap.step("finish the set-up").all_gather(&()).map(|_| remote)
        })?;
        let messenger: Arc<dyn Messenger> = match self.neighbours.take() {
            Some(mut mesh) => {
                mesh.connections.extend(remote);
                Arc::new(mesh)
            }
            None => self.messenger.clone().expect("the meeting has not ended"),
        };
        match start(&self, messenger) {
            Ok(started) => {
                self.messenger = None;
                Ok(started)
            }
            Err(error) => Err(self.give_up(error.into())),
        }
    }

    /// A later meeting of some of the same ranks, with the same settings.
    pub(crate) fn successor(
        &self,
        round: u64,
        messenger: Option<Arc<dyn Messenger>>,
        present: Vec<usize>,
    ) -> Self {
        Self {
            name: format!("{}.{round}", self.name),
            secret: self.secret.clone(),
            settings: self.settings.clone(),
            places: self.places.clone(),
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

    /// Ends a recovery's meeting, unless it has failed on any rank.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.attempt(|bootstrap| bootstrap.step("finish the recovery").all_gather(&()))?;
        self.messenger = None;
        Ok(())
    }

    fn arrive(&mut self, method: InitMethod, place: Place) -> Result<(), SetupError> {
        let (rank, ranks) = (self.rank(), self.identity.ranks);
        let deadline = Deadline::after(self.timeout);
        let is_over_tcp = matches!(method, InitMethod::Hosts { .. });
        // Until the ranks have said where they are.
        self.places = vec![place.clone(); if is_over_tcp { 0 } else { ranks }];
        // Ranks that are threads share one limit.
        allow_descriptors(
            ranks * if matches!(method, InitMethod::Threads { .. }) { ranks + 4 } else { 4 },
        );
        self.messenger = Some(match method {
            InitMethod::Threads { endpoint, secret } => {
                self.secret = secret;
                Arc::new(endpoint)
            }
            InitMethod::Processes { name, secret } => {
                (self.name, self.secret) = (name, secret);
                Arc::new(Mesh::new(self.meet_on_this_host(peers_of(rank, ranks), deadline)?)?)
            }
            InitMethod::Hosts { address, secret } => {
                (self.name, self.secret) = ("ferry".to_owned(), secret);
                Arc::new(Mesh::new(self.meet_at(&address, deadline)?)?)
            }
        });
        // A process has stopped listening when it gets here. So whoever passes this step can use
        // the name or the port for another group without meeting a straggler of this one.
        let nonce = u64::from_le_bytes(new_nonce()?.as_chunks().0[0]);
        // Rank 0 may still be waiting for others, and may have begun long after this rank.
        let step = match is_over_tcp && rank != 0 {
            true => self.step("gather the others, whom its log names"),
            false => Step { deadline, ..self.step("join") },
        };
        let all = step.all_gather(&(place, nonce, self.reached_at))?;
        self.name = format!("{:016x}", all[0].1);
        // Rank 0's host may know its own name by a loopback address, and then only rank 0 has seen
        // the address by which the others know it.
        let on_host = all.iter().filter(|other| other.0.host == all[rank].0.host);
        let known = self.reached_at.into_iter().chain(on_host.filter_map(|other| other.2));
        self.reached_at = known.min_by_key(IpAddr::is_loopback);
        self.places = all.into_iter().map(|(place, ..)| place).collect();
        if is_over_tcp {
            let near = peers_of(rank, ranks).filter(|&peer| self.places[peer] == self.places[rank]);
            self.neighbours =
                Some(Mesh::new(self.meet_on_this_host(near, Deadline::after(self.timeout))?)?);
        }
        Ok(())
    }

    fn meet_on_this_host(
        &self,
        peers: impl Iterator<Item = usize>,
        deadline: Deadline,
    ) -> Result<Connections, SetupError> {
        let (name, rank) = (&self.name, self.rank());
        let listener =
            address::listen(&address::on_this_host(name, rank)?, deadline).map_err(|error| {
                SetupError::Here(match error {
                    Errno::ADDRINUSE => format!(
                        "rank {rank} of the group {name:?} is taken twice: \
                     another process or thread is already waiting as that rank"
                    ),
                    _ => format!("it cannot listen on a Unix socket: {error}"),
                })
            })?;
        let purpose = format!("join the group {name:?} of {} ranks", self.identity.ranks);
        let mut invitation =
            Invitation { listener: Some(listener), purpose, ..Invitation::default() };
        for peer in peers {
            if peer < rank {
                invitation.callees.insert(peer, vec![address::on_this_host(name, peer)?]);
            } else {
                invitation.callers.insert(peer);
            }
        }
        self.invite(invitation, deadline)
    }

    fn meet_at(&mut self, address: &str, deadline: Deadline) -> Result<Connections, SetupError> {
        if self.secret.is_empty() {
            return Err(SetupError::Here(
                "ranks that meet over the network need a secret".to_owned(),
            ));
        }
        let purpose = format!("join the group of {} ranks at {address}", self.identity.ranks);
        let mut invitation = Invitation { purpose, ..Invitation::default() };
        if self.rank() == 0 {
            invitation.listener = Some(address::host_rendezvous(address, deadline)?);
            invitation.callers = (1..self.identity.ranks).collect();
        } else {
            let addresses = address::resolve(address, deadline)?;
            invitation.callees.insert(0, addresses.into_iter().map(Into::into).collect());
        }
        let connections = self.invite(invitation, deadline)?;
        let own =
            connections.values().filter_map(address::local_address).map(|address| address.ip());
        self.reached_at = own.min_by_key(IpAddr::is_loopback);
        Ok(connections)
    }

    /// Ranks call the lower of `peers` over TCP.
    fn call(&self, peers: &[usize]) -> Result<Connections, SetupError> {
        let (rank, step) = (self.rank(), self.step("connect"));
        let own = SocketAddr::new(self.address().map_err(SetupError::Caller)?.0, 0);
        let listener = address::listen(&own.into(), step.deadline).map_err(|error| {
            SetupError::Here(format!("it cannot listen at {}: {error}", own.ip()))
        })?;
        let own = address::local_address(&listener).unwrap_or(own);
        tracing::debug!(rank, address = %own, peers = peers.len(), "listening");
        let addresses = step.all_gather(&own)?;
        let invitation = Invitation {
            listener: Some(listener),
            callers: peers.iter().copied().filter(|&peer| peer > rank).collect(),
            callees: peers
                .iter()
                .filter(|&&peer| peer < rank)
                .map(|&peer| (peer, vec![addresses[peer].into()]))
                .collect(),
            are_listening: true,
            purpose: format!("connect with its address, {own}"),
        };
        self.invite(invitation, Deadline::after(self.timeout))
    }

    fn invite(
        &self,
        invitation: Invitation,
        deadline: Deadline,
    ) -> Result<Connections, SetupError> {
        let credentials =
            Credentials { name: &self.name, secret: &self.secret, identity: self.identity };
        let watch =
            || match self.messenger.as_ref().map_or(Ok(None), |messenger| messenger.departure())? {
                Some((peer, farewell)) => Err(SetupError::left(peer, farewell)),
                None => Ok(()),
            };
        acceptor::connect(credentials, invitation, deadline, &watch)
    }

    fn step(&self, purpose: &'static str) -> Step<'_> {
        Step {
            rank: self.rank(),
            ranks: self.identity.ranks,
            present: &self.present,
            messenger: self.messenger.as_deref().expect("the meeting has not ended"),
            deadline: Deadline::after(self.timeout),
            purpose,
        }
    }

    fn attempt<T>(&mut self, work: impl FnOnce(&Self) -> Result<T, SetupError>) -> Result<T> {
        if self.messenger.is_none() {
            let cause = "an earlier step of the set-up has failed".to_owned();
            return Err(Error::Setup { rank: self.rank(), cause });
        }
        work(self).map_err(|error| self.give_up(error))
    }

    fn give_up(&mut self, error: SetupError) -> Error {
        let blame = self.blame.insert(error.blame(self.rank())).clone();
        self.leave(Departure::Failed(blame));
        error.into_error(self.rank(), &self.hosts())
    }

    fn leave(&mut self, farewell: Departure) {
        let peers = || peers_of(self.identity.rank, self.identity.ranks).collect::<Vec<_>>();
        if let Some(messenger) = self.messenger.take() {
            messenger.say(&peers(), &farewell);
        }
        if let Some(mesh) = self.neighbours.take() {
            mesh.say(&peers(), &farewell);
        }
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Meeting").field("identity", &self.identity).finish_non_exhaustive()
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
