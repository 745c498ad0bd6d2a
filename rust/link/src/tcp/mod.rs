//! The link over TCP. The bootstrap makes its streams, so the other end of each has proven that it
//! knows the job's secret.

mod driver;
mod frame;
mod outbox;
mod probe;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Error, Result};

use self::driver::{Tcp, wanted_streams};
use self::probe::TcpTrial;
use crate::affinity;
use crate::driver::Request;
use crate::probe::{Choice, Demand, Facts, Trial};
use crate::provider::{Connection, Provider, Refusal, Setup};
use crate::proxied::{self, Connector, Opened};
use crate::wire::HostWire;

pub struct TcpProvider;

impl Provider for TcpProvider {
    /// TCP is tried whatever the demand, because the control channel needs it.
    fn probe(
        &self,
        bootstrap: &mut Bootstrap,
        _: &Request,
        _: Demand,
        facts: &mut Facts,
    ) -> Result<Option<Box<dyn Trial>>> {
        facts.inventory.tcp_address =
            bootstrap.address().map_or_else(Choice::none, |(own, why)| Choice::new(own, why));
        Ok(Some(Box::new(TcpTrial)))
    }

    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal> {
        proxied::open(bootstrap, setup, Self)
    }
}

impl Connector for TcpProvider {
    fn connect(&self, bootstrap: &mut Bootstrap, request: &Request) -> Result<Opened, Refusal> {
        let rank = bootstrap.rank();
        let wanted = wanted_streams(bootstrap)?;
        let wire = request.wire_on_host()?;
        let mut sockets = bootstrap.connect(request.peers)?;
        for _ in 1..bootstrap.all_gather(&wanted)?.into_iter().min().unwrap_or(1) {
            sockets.extend(bootstrap.connect(request.rail)?);
        }
        let address = sockets
            .first()
            .and_then(|(_, socket)| socket.local_addr().ok())
            .map(|address| address.ip());
        tracing::info!(rank, ?address, streams = sockets.len(), "the link is TCP");
        let driver = Tcp::new(HostWire::new(wire.clone()), sockets, request.doorbell)
            .map_err(|error| Error::Link { rank, cause: error.to_string() })?;
        Ok(Opened {
            driver: Box::new(driver),
            wire,
            cores: address.and_then(affinity::cores_near_address),
        })
    }
}
