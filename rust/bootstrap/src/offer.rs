//! For ranks that can tell each other where to meet, as those of a torch process group can.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use ferry_core::{Error, Result};

use crate::host::Place;
use crate::interface;
use crate::settings::Settings;

/// The same for processes that can meet by `Rendezvous::processes`.
pub fn this_host() -> u64 {
    Place::here(None).host
}

/// Where ranks on other hosts can reach this one, for `Rendezvous::hosts`. The port is free now.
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
    // A host may know its own name by a loopback address, while the others know a better one.
    let is_name = |name: &&str| *name != "localhost" && name.parse::<std::net::IpAddr>().is_err();
    Ok(match master.filter(is_name).filter(|_| route.is_some_and(|own| own.is_loopback())) {
        Some(name) => format!("{name}:{}", free.port()),
        None => free.to_string(),
    })
}
