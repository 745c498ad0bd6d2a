//! The interface through which every link is set up, by a group and by `ferry doctor`.

use std::sync::Arc;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Error, Result, Topology, WireLayout};
use ferry_executor::{Window, WireMemory};

use crate::driver::Request;
use crate::model::PeersSwitch;
use crate::probe::{Demand, Facts, Inspection, Trial};
use crate::proxy::{Observer, ProxyHandle};

/// One kind of link. The methods that take a [`Bootstrap`] are collective: all ranks call them
/// together.
pub trait Provider {
    /// Adds to `facts` what a rank can learn about this link without its peers. The doctor calls it
    /// in place of [`Provider::probe`] if the ranks cannot reach each other.
    fn inspect(&self, _rank: &Inspection, _facts: &mut Facts) {}

    /// Adds to `facts` what this rank would choose, and what it lacks. Returns a [`Trial`] if the
    /// doctor is to send traffic over this link; all ranks return one, or none does.
    ///
    /// Unlike [`Provider::open`], it goes on when the link is unusable on a rank, and fails only
    /// if the bootstrap does, or perhaps for a variable that cannot be read.
    fn probe(
        &self,
        _bootstrap: &mut Bootstrap,
        _request: &Request,
        _demand: Demand,
        _facts: &mut Facts,
    ) -> Result<Option<Box<dyn Trial>>> {
        Ok(None)
    }

    /// Connects this rank to its peers, and tells the window where kernels find the wire memory
    /// and the signals. After [`Refusal::Unusable`] the window must be unchanged.
    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal>;
}

/// A rank's end of an open link, to all of its peers. It must live for as long as the rank's
/// kernels may run. (An `abi::Connection` is something else: a source rank and one forwarder.)
///
/// Dropping it waits up to two seconds for the puts that have been posted.
pub trait Connection: Send + Sync {
    /// The link's proxy, if it has one and that is running. It changes with each
    /// [`Connection::reconnect`].
    fn proxy(&self) -> Option<ProxyHandle>;

    /// On a link whose kernels post their own puts, waits until those of all finished kernels have
    /// arrived, or returns why they have not. For a link with a proxy, see
    /// [`ProxyHandle::is_idle`].
    fn flush(&self) -> Result<(), String>;

    /// The wire memory, if it is Ferry's own. That can be given back after [`Connection::abandon`],
    /// and must be restored before [`Connection::reconnect`].
    fn wire(&self) -> Option<&WireMemory>;

    /// What the modelled link does with the peers' puts. Any other link has no such switch.
    fn peers_switch(&self) -> Option<&PeersSwitch> {
        None
    }

    /// Closes the connections to the peers at once, without waiting for the puts under way.
    fn abandon(&self);

    /// Connects the ranks that `topology` has not masked, on the same wire memory and signals, so
    /// that captured graphs stay valid. All of those ranks call it together when the group recovers
    /// or resumes, after [`Connection::abandon`] and after the window's signals have been cleared.
    fn reconnect(
        &self,
        bootstrap: &mut Bootstrap,
        window: &Window,
        topology: &Topology,
    ) -> Result<()>;
}

/// What [`Provider::open`] is given about the rank and its group.
pub struct Setup<'a> {
    /// The rank's window, from which its kernels learn of the link.
    pub window: &'a mut Window,
    /// The group's nodes. There are at least two.
    pub topology: &'a Topology,
    /// The size of wire memory, and the number of signals.
    pub layout: &'a WireLayout,
    /// Where the open link reports failures and departures.
    pub observer: Arc<dyn Observer>,
}

/// Why a link has not opened.
pub enum Refusal {
    /// The link does not work on one rank. All ranks get the same refusal and their bootstrap is
    /// intact, so they can try another link together.
    Unusable {
        /// The rank at fault.
        rank: usize,
        /// What is wrong there.
        cause: String,
    },
    /// The set-up cannot go on.
    Fatal(Error),
}

impl Refusal {
    /// The error of a group that has no other link to try.
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Unusable { rank, cause } => Error::Link { rank, cause },
            Self::Fatal(error) => error,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// The ranks that `rank` exchanges puts with. Normal mode needs only its rail. A low-latency
/// combine needs every rank of the other nodes, if it returns rows directly.
pub(crate) fn peers_of(rank: usize, topology: &Topology, layout: &WireLayout) -> Vec<usize> {
    let is_remote = |&peer: &usize| {
        topology.node_of(peer) != topology.node_of(rank) && !topology.is_masked(peer)
    };
    match layout.keeps_to_rails {
        true => topology.rail(rank),
        false => (0..topology.ranks()).filter(is_remote).collect(),
    }
}

/// Logs a warning on the first rank, for a cause that all ranks know.
pub(crate) fn warn_once(bootstrap: &Bootstrap, warning: &str) {
    if bootstrap.rank() == bootstrap.present()[0] {
        tracing::warn!("{warning}");
    }
}
