//! Choosing a rendezvous for ranks that can already talk to each other, as those of a torch process
//! group can. Rank 0 offers an address, and the caller broadcasts it.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use ferry_core::{Error, Result};

use crate::host::Place;
use crate::interface;
use crate::settings::Settings;

/// An id of this host. Processes with equal ids can form a group by `Rendezvous::processes`.
pub fn this_host() -> u64 {
    Place::here(None).host
}

/// An address at which ranks on other hosts can reach this one, for `Rendezvous::hosts`. Its port
/// is free now, but is not reserved.
pub fn offer_address() -> Result<String> {
    let settings = Settings::from_env();
    let master = settings.get("MASTER_ADDR").map(|name| name.value.trim_matches(['[', ']']));
    // Connecting a datagram socket sends nothing, but chooses the route.
    let route = master.and_then(|name| (name, 9).to_socket_addrs().ok()?.next()).and_then(|to| {
        let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(to).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
    });
    let own = interface::choose(&settings, &interface::list(), route, false)?;
    let free = TcpListener::bind((own, 0)).and_then(|listener| listener.local_addr());
    let free: SocketAddr = free.map_err(|error| Error::Setup {
        rank: 0,
        cause: format!("it cannot listen at {own}: {error}"),
    })?;
    // If `MASTER_ADDR` resolves to a loopback address here, other hosts may still resolve it to a
    // reachable one, so offer the name.
    let is_name = |name: &&str| *name != "localhost" && name.parse::<std::net::IpAddr>().is_err();
    Ok(match master.filter(is_name).filter(|_| route.is_some_and(|own| own.is_loopback())) {
        Some(name) => format!("{name}:{}", free.port()),
        None => free.to_string(),
    })
}
