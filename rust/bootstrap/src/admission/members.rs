//! The members' side of an admission.

use std::collections::BTreeMap;

use ferry_core::{Error, Result};
use ferry_membership::Ranks;
use serde::Serialize;

use super::{Application, CONNECT_TIMEOUT, Door, Invitation, Summons};
use crate::bootstrap::{Bootstrap, Connections};
use crate::control::{Channel, Control, Peer, State};
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::host::{Place, number_hosts};
use crate::messenger::Departure;
use crate::sockets::acceptor::ConnectRequest;
use crate::sockets::address;
use crate::step::encode;

/// A member's connections to the newcomers that all members have reached.
pub struct Arrivals {
    connections: Connections,
    places: Vec<Place>,
}

impl Arrivals {
    /// The newcomers.
    pub fn ranks(&self) -> Ranks {
        self.connections.keys().copied().collect()
    }

    /// The name of each rank's host, the newcomers' included.
    pub fn hosts(&self) -> Vec<String> {
        self.places.iter().map(|place| place.name.clone()).collect()
    }
}

impl Control {
    /// An invitation for `rank`. The first opens this rank's door, at which each
    /// [`Applicant`](super::Applicant) gets `greeting`.
    pub fn invite(&self, rank: usize, greeting: &impl Serialize) -> Result<String> {
        let (group, inviter) = (&self.channel.first_bootstrap, self.channel.rank);
        if self.channel.messenger.as_mesh().is_none() {
            let problem = "it was formed by `Rendezvous::threads`, so no process can join it";
            return Err(Error::invalid("the group", problem));
        }
        let mut door = self.door.lock();
        let address = match &*door {
            Some(door) => door.address,
            None => {
                let mut copy = group.successor(DOOR, None, Vec::new());
                copy.places.clone_from(&self.channel.state().places);
                let opened = encode(greeting).and_then(|greeting| Door::open(copy, greeting));
                door.insert(opened.map_err(|error| error.into_error(inviter, &[]))?).address
            }
        };
        let (name, secret) = (group.name().to_owned(), group.credentials().secret.to_owned());
        let ranks = self.channel.topology.ranks();
        Ok(Invitation { rank, ranks, inviter, address, name, secret }.to_string())
    }

    /// The ranks for which an applicant is ready at this rank's door.
    pub fn applicants(&self) -> Ranks {
        self.door.lock().iter().flat_map(Door::applications).map(|it| it.rank).collect()
    }

    /// In a meeting, connects to the applicants for the masked ranks of `wanted` that are ready at
    /// any member's door. If a member has an `objection` to a rank, its applicant is refused. So is
    /// one that runs apart from its node, unless `may_be_apart` is true for its rank.
    ///
    /// Returns `None` on all members if there is no applicant, or if one member cannot connect.
    pub fn connect_to_applicants(
        &self,
        meeting: &mut Bootstrap,
        wanted: &Ranks,
        may_be_apart: &[bool],
        objection: impl Fn(usize) -> Option<String>,
    ) -> Result<Option<Arrivals>> {
        let Some(summons) = self.choose(meeting, wanted, may_be_apart, objection)? else {
            return Ok(None);
        };
        for newcomer in &summons.newcomers {
            self.answer(newcomer, Ok(&summons));
        }
        let (rank, hosts) = (meeting.rank(), meeting.hosts());
        let outcome = connect(meeting, &summons).map_err(|error| error.into_error(rank, &hosts));
        let failures = meeting.all_gather(&outcome.as_ref().err().map(Error::to_string));
        let are_connected = failures.as_ref().is_ok_and(|all| all.iter().all(Option::is_none));
        self.door.lock().iter().for_each(|door| door.conclude(are_connected));
        match (outcome, failures?.into_iter().flatten().next()) {
            (Ok(connections), None) => Ok(Some(Arrivals { connections, places: summons.places })),
            (_, cause) => {
                self.warn_once(meeting, &cause.unwrap_or_default());
                Ok(None)
            }
        }
    }

    /// Makes the newcomers peers of the control channel, as ranks that are still masked. The other
    /// masked ranks are disconnected, so only new processes can take their places from now on.
    pub fn take_over(&self, arrivals: Arrivals) {
        let mut state = self.channel.state();
        state.arrivals = Some(arrivals);
        let is_pending = |state: &mut State| state.arrivals.is_some() && state.breakdown.is_none();
        self.channel.changed.wait_while(&mut state, is_pending);
    }

    /// Agrees on one applicant for each rank, and refuses those that cannot be admitted.
    fn choose(
        &self,
        meeting: &mut Bootstrap,
        wanted: &Ranks,
        may_be_apart: &[bool],
        objection: impl Fn(usize) -> Option<String>,
    ) -> Result<Option<Summons>> {
        let history = self.channel.state().membership.history();
        let own = self.door.lock().as_ref().map(Door::applications).unwrap_or_default();
        let mut applicants = BTreeMap::new();
        let mut is_wanted = history.masked().clone();
        for (applications, wanted) in meeting.all_gather(&(own, wanted.clone()))? {
            is_wanted.retain(|rank| wanted.contains(rank));
            for application in applications {
                applicants.entry(application.rank).or_insert(application);
            }
        }
        applicants.retain(|rank, _| is_wanted.contains(rank));
        if applicants.is_empty() {
            return Ok(None);
        }
        let own: Vec<_> = applicants.keys().map(|&rank| objection(rank)).collect();
        let objections = meeting.all_gather(&own)?;

        let (mut places, mut placed) = (meeting.places().to_vec(), meeting.present().to_vec());
        let (topology, mut newcomers) = (&self.channel.topology, Vec::new());
        for (index, (rank, application)) in applicants.into_iter().enumerate() {
            let is_beside = |peer: &&usize| topology.node_of(**peer) == topology.node_of(rank);
            let apart =
                placed.iter().find(is_beside).filter(|&&peer| places[peer] != application.place);
            let misplaced = apart.filter(|_| !may_be_apart[rank]).map(|&peer| {
                format!(
                    "it runs on {}, but must share the host, the user, the network \
                     namespace and FERRY_NODE_ID with rank {peer} of its node, on {}",
                    application.place.name, places[peer].name
                )
            });
            match misplaced.or_else(|| objections.iter().find_map(|all| all[index].clone())) {
                Some(cause) => {
                    self.warn_once(meeting, &format!("rank {rank}: {cause}"));
                    self.answer(&application, Err(&cause));
                }
                None => {
                    places[rank] = application.place.clone();
                    placed.push(rank);
                    newcomers.push(application);
                }
            }
        }
        let name = meeting.name().to_owned();
        Ok((!newcomers.is_empty()).then_some(Summons { name, newcomers, places, history }))
    }

    fn answer(&self, application: &Application, answer: Result<&Summons, &str>) {
        self.door.lock().iter().for_each(|door| door.answer(application, answer));
    }

    fn warn_once(&self, meeting: &Bootstrap, cause: &str) {
        if meeting.rank() == meeting.present()[0] {
            tracing::warn!("a new process was not admitted: {cause}");
        }
    }
}

/// Tells the handshakes at a door from the group's others.
pub(super) const DOOR: &str = "door";

fn connect(meeting: &Bootstrap, summons: &Summons) -> Result<Connections, SetupError> {
    let purpose = "accept the members' connections".to_owned();
    let mut request = ConnectRequest { are_listening: true, purpose, ..ConnectRequest::default() };
    for newcomer in &summons.newcomers {
        let address = newcomer.address_from(&summons.places[meeting.rank()])?;
        request.callees.insert(newcomer.rank, vec![address]);
    }
    let connections = meeting.connect_all(request, Deadline::after(CONNECT_TIMEOUT))?;
    connections.values().for_each(address::give_up_on_silence);
    Ok(connections)
}

impl Channel {
    /// The channel's own thread does this between two receives, so that it cannot take a message of
    /// an old process for one of the new.
    pub(crate) fn take_over_arrivals(&self) {
        let state = &mut *self.state();
        let Some(arrivals) = state.arrivals.take() else { return };
        let mesh = self.messenger.as_mesh().expect("only a group with sockets invites");
        state.membership.handle_newcomers(&arrivals.ranks(), number_hosts(&arrivals.places));
        let Arrivals { mut connections, places } = arrivals;
        for &rank in &state.masked {
            let connection = connections.remove(&rank);
            let mut peer = Peer::default();
            peer.left = connection.is_none().then_some(Departure::Died);
            state.peers.insert(rank, peer);
            state.meetings.forget(rank);
            mesh.replace(rank, connection);
        }
        state.places = places;
        self.changed.notify_all();
    }
}
