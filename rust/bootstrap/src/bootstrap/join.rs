//! Opening a [`Bootstrap`]: the ranks connect as their rendezvous says, and learn where each runs.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::{Error, Result, check_ranks};
use ferry_membership::Config;
use rustix::io::Errno;

use super::{Bootstrap, Connections};
use crate::absent;
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::new_nonce;
use crate::host::{Place, allow_descriptors, number_hosts};
use crate::init_method::InitMethod;
use crate::rendezvous::Rendezvous;
use crate::sockets::acceptor::ConnectRequest;
use crate::sockets::address;
use crate::sockets::mesh::Mesh;
use crate::star::Star;
use crate::step::Step;

impl Bootstrap {
    /// Waits for all ranks to arrive. `timeout` bounds this wait, and that of each later step.
    pub fn open(mut rendezvous: Rendezvous, timeout: Duration) -> Result<Bootstrap> {
        let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
        check_ranks(ranks)?;
        if rank >= ranks {
            let cause = format!("it is out of range for a group of {ranks} ranks");
            return Err(Error::Setup { rank, cause });
        }
        let absent = absent::resolve(&rendezvous.absent, rank, ranks)
            .map_err(|cause| Error::Setup { rank, cause })?;
        let mut bootstrap = Self::unconnected(rank, ranks, timeout, String::new(), String::new());
        bootstrap.present.retain(|rank| !absent.contains_key(rank));
        bootstrap.absent = absent;
        let place = bootstrap.own_place(rendezvous.node.take());
        match bootstrap.join(rendezvous.into_init_method(), place) {
            Ok(()) => Ok(bootstrap),
            Err(error) => Err(bootstrap.give_up(error)),
        }
    }

    /// Connects to the peers, and learns where each of them runs.
    fn join(&mut self, method: InitMethod, place: Place) -> Result<(), SetupError> {
        let (rank, ranks) = (self.rank(), self.identity.ranks);
        let deadline = Deadline::after(self.timeout);
        let is_over_tcp = matches!(method, InitMethod::Hosts { .. });
        // Errors name a peer's host. Until the ranks have exchanged their places, that is known
        // only if all are on this host.
        self.places = vec![place.clone(); if is_over_tcp { 0 } else { ranks }];
        // Ranks that are threads share one process's limit of open files.
        allow_descriptors(
            ranks * if matches!(method, InitMethod::Threads { .. }) { ranks + 4 } else { 4 },
        );
        let root = self.present[0];
        let others = self.present.clone().into_iter().filter(|&peer| peer != rank);
        self.messenger = Some(match method {
            InitMethod::Threads { .. } if !self.absent.is_empty() => {
                let cause = "a group of threads cannot have absent ranks, as it admits nobody";
                return Err(SetupError::Here(cause.to_owned()));
            }
            InitMethod::Invited(_) => {
                return Err(SetupError::Here(
                    "an invitation is only for joining a group".to_owned(),
                ));
            }
            InitMethod::Threads { endpoint, secret } => {
                self.secret = secret;
                Arc::new(endpoint)
            }
            InitMethod::Processes { name, secret } => {
                (self.name, self.secret) = (name, secret);
                Arc::new(Mesh::new(self.connect_on_this_host(others.clone(), deadline)?)?)
            }
            InitMethod::Hosts { address, secret } => {
                (self.name, self.secret) = ("ferry".to_owned(), secret);
                Arc::new(Mesh::new(self.connect_through_root(&address, deadline)?)?)
            }
        });
        // A process has stopped listening when it gets here. So whoever passes this step can use
        // the name or the port for another group without reaching a straggler of this one.
        let nonce = u64::from_le_bytes(new_nonce()?.as_chunks().0[0]);
        // Rank 0 may still be waiting for others, and may have begun long after this rank.
        let step = match is_over_tcp && rank != root {
            true => self.step("gather the others, whom its log names"),
            false => Step { deadline, ..self.step("join") },
        };
        let all = step.all_gather(&(place, nonce, self.rendezvous_ip, self.absent.clone()))?;
        if let Some(peer) = self.present.iter().find(|&&peer| all[peer].3 != self.absent) {
            return Err(SetupError::Here(format!(
                "the ranks disagree on the absent ranks and their nodes: rank {rank} has {:?}, \
                 rank {peer} has {:?}",
                self.absent, all[*peer].3
            )));
        }
        self.name = format!("{:016x}", all[0].1);
        // Rank 0's host name may resolve to a loopback address on that host. The other ranks there
        // then reach rank 0 over the loopback, and only rank 0 has seen the address by which remote
        // ranks know the host. So prefer any rank's address that is not a loopback.
        let on_host = all.iter().filter(|other| other.0.host == all[rank].0.host);
        let known = self.rendezvous_ip.into_iter().chain(on_host.filter_map(|other| other.2));
        self.rendezvous_ip = known.min_by_key(IpAddr::is_loopback);
        self.places = all.into_iter().map(|(place, ..)| place).collect();
        for (&absent, &beside) in &self.absent {
            self.places[absent] = match self.absent.contains_key(&beside) {
                true => Place::unknown(beside),
                false => self.places[beside].clone(),
            };
        }
        if is_over_tcp {
            let peers = if rank == root { others.clone().collect() } else { vec![root] };
            let (hosts, timeout) = (number_hosts(&self.places), self.timeout);
            let config = Config { rank, hosts, peers, timeout, needs_majority: false };
            let sockets = self.messenger.clone().expect("it has just been made");
            self.messenger = Some(Arc::new(Star::start(sockets, config, rank == root)?));
            let near = others.filter(|&peer| self.places[peer] == self.places[rank]);
            self.neighbours =
                Some(Mesh::new(self.connect_on_this_host(near, Deadline::after(self.timeout))?)?);
        }
        Ok(())
    }

    fn connect_on_this_host(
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
        let mut request =
            ConnectRequest { listeners: vec![listener], purpose, ..ConnectRequest::default() };
        for peer in peers {
            if peer < rank {
                request.callees.insert(peer, vec![address::on_this_host(name, peer)?]);
            } else {
                request.callers.insert(peer);
            }
        }
        self.connect_all(request, deadline)
    }

    /// Connects every other rank to rank 0, which listens at `address`.
    fn connect_through_root(
        &mut self,
        address: &str,
        deadline: Deadline,
    ) -> Result<Connections, SetupError> {
        if self.secret.is_empty() {
            return Err(SetupError::Here(
                "ranks that meet over the network need a secret".to_owned(),
            ));
        }
        let purpose = format!("join the group of {} ranks at {address}", self.identity.ranks);
        let mut request = ConnectRequest { purpose, ..ConnectRequest::default() };
        if self.rank() == self.present[0] {
            request.listeners.push(address::host_rendezvous(address, deadline)?);
            request.callers = self.present[1..].iter().copied().collect();
        } else {
            let addresses = address::resolve(address, deadline)?;
            request
                .callees
                .insert(self.present[0], addresses.into_iter().map(Into::into).collect());
        }
        let connections = self.connect_all(request, deadline)?;
        let own =
            connections.values().filter_map(address::local_address).map(|address| address.ip());
        self.rendezvous_ip = own.min_by_key(IpAddr::is_loopback);
        Ok(connections)
    }
}
