//! The addresses at which ranks listen, and the options of their sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, thread};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use crate::deadline::Deadline;
use crate::error::SetupError;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;

/// How long an address may stay in use before that is an error. If the address's previous owner was
/// just starting a child process, the child holds the socket until it calls `exec`.
const BIND_GRACE: Duration = Duration::from_millis(250);

/// The Unix socket address of `rank` in the group `name`. It is in Linux's abstract namespace, so
/// it vanishes with its socket.
///
/// The address does not depend on the secret, the rank count or the version, because ranks that
/// disagree on those should connect and get an error that says so.
pub(crate) fn on_this_host(name: &str, rank: usize) -> io::Result<SocketAddrAny> {
    let user = geteuid().as_raw();
    let digest = Sha256::digest(format!("{user}/{name}"));
    let group = u128::from_le_bytes(digest.as_chunks().0[0]);
    Ok(SocketAddrUnix::new_abstract_name(format!("ferry/{group:032x}/{rank}").as_bytes())?.into())
}

pub(super) fn new_socket(address: &SocketAddrAny) -> Result<OwnedFd, Errno> {
    let socket = net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?;
    if address.address_family() != AddressFamily::UNIX {
        // A port is free again as soon as its listener has closed.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        // Accepted connections inherit the rest. A host that stays silent counts as dead after
        // 30 s.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(2))?;
        sockopt::set_tcp_keepcnt(&socket, 10)?;
    }
    Ok(socket)
}

pub(crate) fn listen(address: &SocketAddrAny, deadline: Deadline) -> Result<OwnedFd, Errno> {
    let grace = Deadline::after(BIND_GRACE.min(deadline.remaining()));
    loop {
        let socket = new_socket(address)?;
        if address.address_family() == AddressFamily::INET6 {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        match net::bind(&socket, address).and_then(|()| net::listen(&socket, BACKLOG)) {
            Err(Errno::ADDRINUSE) if !grace.has_passed() => thread::sleep(Duration::from_millis(1)),
            other => return other.map(|()| socket),
        }
    }
}

/// Listens at `ip`, on a port that the kernel chooses. Returns the socket and its address.
pub(crate) fn listen_at(
    ip: IpAddr,
    deadline: Deadline,
) -> Result<(OwnedFd, SocketAddr), SetupError> {
    let any_port = SocketAddr::new(ip, 0);
    let listener = listen(&any_port.into(), deadline)
        .map_err(|error| SetupError::Here(format!("it cannot listen at {ip}: {error}")))?;
    let address = local_address(&listener).unwrap_or(any_port);
    Ok((listener, address))
}

/// The host and the port of a rendezvous.
fn split(address: &str) -> Result<(&str, u16), SetupError> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let is_whole = |&(host, port): &(&str, u16)| {
        port != 0 && !host.is_empty() && (!host.contains(':') || host.starts_with('['))
    };
    let (host, port) = parts.filter(is_whole).ok_or_else(|| {
        SetupError::Here(format!(
            "the rendezvous {address:?} is not host:port or [IPv6 address]:port"
        ))
    })?;
    Ok((host.trim_matches(['[', ']']), port))
}

/// Resolves a rendezvous. It retries for a while, because a host may enter DNS only as it starts.
pub(crate) fn resolve(address: &str, deadline: Deadline) -> Result<Vec<SocketAddr>, SetupError> {
    const DNS_TIMEOUT: Duration = Duration::from_secs(60);
    loop {
        match split(address)?.to_socket_addrs() {
            Ok(addresses) => return Ok(addresses.collect()),
            Err(error) if deadline.has_passed() || deadline.elapsed() > DNS_TIMEOUT => {
                return Err(SetupError::Here(format!(
                    "the rendezvous {address} has no address: {error}"
                )));
            }
            Err(_) => thread::sleep(Duration::from_millis(500).min(deadline.remaining())),
        }
    }
}

/// Opens rank 0's listener. It listens on every interface, since other hosts may resolve its name
/// to another address than it does itself. If the rendezvous names the loopback, it listens only
/// there.
pub(crate) fn host_rendezvous(address: &str, deadline: Deadline) -> Result<OwnedFd, SetupError> {
    let (host, port) = split(address)?;
    let candidates = if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    {
        resolve(address, deadline)?
    } else {
        vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
    };
    let mut outcome = Err(Errno::ADDRNOTAVAIL);
    for candidate in candidates {
        outcome = listen(&candidate.into(), deadline);
        if matches!(outcome, Ok(_) | Err(Errno::ADDRINUSE)) {
            break;
        }
    }
    outcome.map_err(|error| {
        SetupError::Here(format!(
            "it cannot listen at the rendezvous {address}: {error}; \
             FERRY_RENDEZVOUS names another port"
        ))
    })
}

/// A socket's own address, if it is a TCP one.
pub(crate) fn local_address(socket: impl std::os::fd::AsFd) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// Makes a connection fail once sent data has gone unacknowledged for 30 s. Keepalive notices a
/// vanished host only while no data is outstanding, and this covers the other times. It suits only
/// a socket that never fills its peer's buffer, since that would count as silence too.
pub(crate) fn give_up_on_silence(socket: impl std::os::fd::AsFd) {
    // If this fails, the group's timeout still ends the wait.
    let _ = sockopt::set_tcp_user_timeout(socket, 30_000);
}
