//! A new process's side of an admission.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_core::{Cause, Error, Result, Topology, interrupt};
use ferry_membership::{Membership, Ranks, Reminder};
use rustix::event::{PollFd, PollFlags};
use serde::de::DeserializeOwned;

use super::members::DOOR;
use super::{Application, CONNECT_TIMEOUT, Invitation, Summons};
use crate::bootstrap::{Bootstrap, Connections};
use crate::control::{Control, Watcher};
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::handshake::new_nonce;
use crate::host::{Place, allow_descriptors};
use crate::init_method::InitMethod;
use crate::interface;
use crate::messenger::{Departure, Message};
use crate::rendezvous::Rendezvous;
use crate::settings::Settings;
use crate::sockets::acceptor::{self, ConnectRequest};
use crate::sockets::address;
use crate::sockets::connection::Connection;
use crate::sockets::mesh::{Mesh, poll};
use crate::step::{decode, encode};

/// Whether `rendezvous` is for an [`Applicant`], and not for a [`Bootstrap`].
pub fn is_invited(rendezvous: &Rendezvous) -> bool {
    matches!(rendezvous.method, Some(InitMethod::Invited(_)))
}

/// A process that has been invited to a running group, and is connected to the inviter's door.
pub struct Applicant {
    /// The settings from which this rank's recoveries will make their bootstraps.
    group: Bootstrap,
    invitation: Invitation,
    place: Place,
    door: Connection,
}

impl Applicant {
    /// Proves the secret at the door, and returns the greeting that the inviter has left there.
    /// `rendezvous` must be [one with an invitation](is_invited).
    pub fn open<T: DeserializeOwned>(
        mut rendezvous: Rendezvous,
        timeout: Duration,
    ) -> Result<(Self, T)> {
        let (rank, node) = (rendezvous.rank(), rendezvous.node.take());
        if !rendezvous.absent.is_empty() {
            let problem = "a process that is invited learns them from the group";
            return Err(Error::invalid("the absent ranks", problem));
        }
        let InitMethod::Invited(invitation) = rendezvous.into_init_method() else {
            unreachable!("the caller has checked it")
        };
        let greet = || {
            let applicant = Self::knock(invitation, node, timeout)?;
            let greeting = applicant.receive(Deadline::after(timeout), "send the settings")?;
            Ok((applicant, greeting))
        };
        greet().map_err(|error: SetupError| error.into_error(rank, &[]))
    }

    /// The rank that this process applies for.
    pub fn rank(&self) -> usize {
        self.invitation.rank
    }

    /// The environment variables and NCCL settings of this process.
    pub fn settings(&self) -> &Settings {
        self.group.settings()
    }

    /// Says that this process is ready, waits for the members to connect, and starts the control
    /// channel with the watcher that `watch` makes from the names of the hosts. Also returns all
    /// the newcomers, for the vote to unmask them that must follow at once.
    pub fn apply<W: Watcher + 'static>(
        mut self,
        topology: &Topology,
        needs_majority: bool,
        watch: impl FnOnce(Vec<String>) -> Arc<W>,
    ) -> Result<(Control, Arc<W>, Ranks)> {
        let (rank, deadline) = (self.rank(), Deadline::after(self.group.timeout()));
        let start = || {
            let (summons, connections) = loop {
                if let Some(connected) = self.try_to_connect(deadline)? {
                    break connected;
                }
            };
            let newcomers = summons.ranks();
            self.group.places = summons.places;
            let config = self.group.membership_config(topology, needs_majority);
            let membership =
                Membership::newcomer(config, summons.history, &newcomers, Instant::now());
            let (mesh, watcher) = (Arc::new(Mesh::new(connections)?), watch(self.group.hosts()));
            let control = Control::start(self.group, topology, membership, mesh, watcher.clone())?;
            Ok((control, watcher, newcomers))
        };
        start().map_err(|error: SetupError| error.into_error(rank, &[]))
    }

    fn knock(
        invitation: Invitation,
        node: Option<String>,
        timeout: Duration,
    ) -> Result<Self, SetupError> {
        let Invitation { rank, ranks, inviter, address, name, secret } = invitation.clone();
        allow_descriptors(4 * ranks);
        let mut group = Bootstrap::unconnected(rank, ranks, timeout, name, secret);
        let request = ConnectRequest {
            callees: [(inviter, vec![address.into()])].into(),
            are_listening: true,
            purpose: "honour its invitation".to_owned(),
            ..ConnectRequest::default()
        };
        let at_door = group.successor(DOOR, None, Vec::new());
        let mut connections = at_door.connect_all(request, Deadline::after(timeout))?;
        let door = connections.remove(&inviter).expect("it was asked for");
        group.rendezvous_ip = address::local_address(&door).map(|own| own.ip());
        Ok(Self { place: group.own_place(node), group, invitation, door })
    }

    /// Applies once. Returns `None` if some rank has not connected in time.
    fn try_to_connect(
        &self,
        deadline: Deadline,
    ) -> Result<Option<(Summons, Connections)>, SetupError> {
        let (rank, is_one_host) = (self.rank(), self.invitation.address.ip().is_loopback());
        let own = interface::choose(
            self.settings(),
            &interface::list(),
            self.group.rendezvous_ip,
            is_one_host,
        )
        .map_err(SetupError::Caller)?;
        let local_name = format!("{:x?}", new_nonce()?);
        let (over_tcp, address) = address::listen_at(own, deadline)?;
        let local = address::on_this_host(&local_name, rank)?;
        let over_unix = address::listen(&local, deadline).map_err(|error| {
            SetupError::Here(format!("it cannot listen on a Unix socket: {error}"))
        })?;
        let listeners = vec![over_tcp, over_unix];
        let application = Application { rank, place: self.place.clone(), address, local_name };
        self.door.send(&Message::Value(encode(&application)?))?;

        let purpose =
            format!("admit it; rank {rank} must be masked, and all members must call `admit`");
        let summons: Summons = self.receive(deadline, &purpose)?;
        let is_member = |peer: &usize| !summons.history.masked().contains(peer);
        let callers = (0..self.invitation.ranks).filter(is_member).collect();
        let mut request = ConnectRequest { listeners, callers, ..ConnectRequest::default() };
        for other in &summons.newcomers {
            if other.rank < rank {
                request.callees.insert(other.rank, vec![other.address_from(&self.place)?]);
            } else if other.rank > rank {
                request.callers.insert(other.rank);
            }
        }
        let mut credentials = self.group.credentials();
        credentials.name = &summons.name;
        let outcome =
            acceptor::connect(credentials, request, Deadline::after(CONNECT_TIMEOUT), &|| Ok(()));
        let are_connected =
            self.receive(Deadline::after(deadline.timeout()), "say that all have connected")?;
        match outcome {
            Ok(connections) if are_connected => {
                connections.values().for_each(address::give_up_on_silence);
                Ok(Some((summons, connections)))
            }
            Ok(_) | Err(SetupError::Elsewhere(_)) => {
                tracing::warn!("rank {rank} applies again, as some rank has not connected in time");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The door's next value. `purpose` continues the sentence "rank 1 did not".
    fn receive<T: DeserializeOwned>(
        &self,
        deadline: Deadline,
        purpose: &str,
    ) -> Result<T, SetupError> {
        let (rank, inviter) = (self.rank(), self.invitation.inviter);
        let mut reminder = Reminder::new(deadline.timeout());
        while !deadline.has_passed() {
            match self.door.receive(inviter)? {
                Some(Message::Value(bytes)) => return decode(&bytes),
                Some(Message::Left(Departure::Failed(blame))) if blame.rank == rank => {
                    let Cause::Failed(cause) = blame.cause else { break };
                    return Err(SetupError::Here(format!("it was not admitted: {cause}")));
                }
                Some(Message::Left(departure)) => return Err(SetupError::left(inviter, departure)),
                _ => {}
            }
            SetupError::check_interrupt(rank, deadline)?;
            deadline.remind(&mut reminder, rank, &[inviter], purpose);
            poll(&mut [PollFd::new(&self.door, PollFlags::IN)], interrupt::INTERVAL)?;
        }
        Err(SetupError::timed_out(rank, &[inviter], deadline, purpose))
    }
}
