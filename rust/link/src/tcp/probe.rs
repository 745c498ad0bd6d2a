//! TCP connections for `ferry doctor`. The bootstrap's own `connect` fails on every rank if one
//! pair fails, so the doctor makes its connections here, and learns of each pair separately.
//!
//! The calling rank first sends a nonce and its rank. The nonce is the listener's, and is known
//! only through the bootstrap, so it shows that the caller belongs to the job.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;
use ferry_executor::WireMemory;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::driver::{Tcp, wanted_streams};
use crate::doorbell::Doorbell;
use crate::driver::Request;
use crate::probe::{Failures, TRIAL_WIRE_BYTES, Trial, TrialLink};
use crate::wire::HostWire;

/// Linux repeats a lost SYN after 1, 3 and 7 seconds.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const NONCE_BYTES: usize = 16;

/// What a rank that listens tells its peers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Listening {
    address: SocketAddr,
    nonce: [u8; NONCE_BYTES],
    streams: usize,
}

pub struct TcpTrial;

impl Trial for TcpTrial {
    /// Makes as many streams to each peer as the link would.
    fn connect(
        &mut self,
        bootstrap: &mut Bootstrap,
        &Request { device, peers, rail, timeout, .. }: &Request,
        _progress: &dyn Fn(),
    ) -> Result<(Option<TrialLink>, Failures)> {
        let (rank, timeout) = (bootstrap.rank(), CONNECT_TIMEOUT.min(timeout / 2));
        let own = listen(bootstrap);
        let listeners =
            bootstrap.all_gather(&own.as_ref().ok().map(|(_, listening)| *listening))?;
        let streams =
            listeners.iter().flatten().map(|listening| listening.streams).min().unwrap_or(1);
        let wanted = |peer: usize| if rail.contains(&peer) { streams } else { 1 };
        let known = peers.iter().filter_map(|&peer| Some((peer, (listeners[peer]?, wanted(peer)))));
        let known: BTreeMap<usize, (Listening, usize)> = known.collect();

        let link = |(listener, own): (TcpListener, Listening)| {
            let doorbell = Doorbell::new()?;
            let (sockets, mut failures) = dial((rank, own), &listener, &known, &doorbell, timeout)?;
            failures.extend(
                peers.iter().filter(|peer| !known.contains_key(peer)).map(|&peer| (peer, None)),
            );
            let wire = WireMemory::on_host(device, TRIAL_WIRE_BYTES).map_err(io::Error::other)?;
            let driver = Box::new(Tcp::new(HostWire::new(wire.clone()), sockets, &doorbell)?);
            let addresses: BTreeMap<_, _> = known
                .iter()
                .map(|(&peer, (listening, _))| (peer, listening.address.ip()))
                .collect();
            let explain_silence = Box::new(move |peer, waited| {
                format!(
                    "TCP between rank {rank} ({}) and rank {peer} ({}) connects, but a transfer did not \
                 complete in {waited:.1?}; a switch's MTU may be below the interfaces'",
                    own.address.ip(),
                    addresses[&peer]
                )
            });
            let device = device.clone();
            Ok((
                Some(TrialLink {
                    driver,
                    wire,
                    device,
                    doorbell,
                    paths: 1,
                    awaits_arrivals: true,
                    timeout,
                    explain_silence,
                }),
                failures,
            ))
        };
        Ok(own.and_then(link).unwrap_or_else(|error| {
            let cause = Some(format!("TCP does not work on rank {rank}: {error}"));
            (None, peers.iter().map(|&peer| (peer, cause.clone())).collect())
        }))
    }
}

fn listen(bootstrap: &Bootstrap) -> io::Result<(TcpListener, Listening)> {
    let streams = wanted_streams(bootstrap).map_err(io::Error::other)? as usize;
    let listener = TcpListener::bind((bootstrap.address().map_err(io::Error::other)?.0, 0))?;
    // All peers call at once, which is more than the default backlog.
    net::listen(&listener, 4096)?;
    listener.set_nonblocking(true)?;
    let mut listening =
        Listening { address: listener.local_addr()?, nonce: [0; NONCE_BYTES], streams };
    getrandom(&mut listening.nonce, GetRandomFlags::empty())?;
    Ok((listener, listening))
}

fn call(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// Connects to the peers below this rank, and accepts those above it. `peers` says where each one
/// listens, and how many streams it gets.
fn dial(
    (rank, own): (usize, Listening),
    listener: &TcpListener,
    peers: &BTreeMap<usize, (Listening, usize)>,
    doorbell: &Doorbell,
    timeout: Duration,
) -> io::Result<(Vec<(usize, TcpStream)>, Failures)> {
    let (mut calls, mut accepted) = (Vec::new(), Vec::<TcpStream>::new());
    let (mut made, mut errors) = (BTreeMap::<usize, Vec<TcpStream>>::new(), BTreeMap::new());
    for (&peer, (listening, streams)) in peers.range(..rank) {
        for _ in 0..*streams {
            match call(listening.address) {
                Ok(socket) => calls.push((peer, socket)),
                Err(error) => drop(errors.insert(peer, error)),
            }
        }
    }
    let is_whole = |made: &BTreeMap<usize, Vec<TcpStream>>, peer: &usize| {
        made.get(peer).is_some_and(|sockets| sockets.len() == peers[peer].1)
    };
    let start = Instant::now();
    while peers.keys().any(|peer| !is_whole(&made, peer) && !errors.contains_key(peer))
        && start.elapsed() < timeout
    {
        let calling = calls.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::OUT));
        let called = accepted.iter().map(|socket| PollFd::new(socket, PollFlags::IN));
        let watched = calling.chain(called).chain([PollFd::new(listener, PollFlags::IN)]);
        doorbell.wait(watched, Duration::from_millis(50));

        for (peer, mut socket) in std::mem::take(&mut calls) {
            // A socket takes no bytes until it has connected. It then takes so few in one write.
            match socket
                .write_all(&[&peers[&peer].0.nonce[..], &(rank as u32).to_le_bytes()].concat())
            {
                Ok(()) => made.entry(peer).or_default().push(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => calls.push((peer, socket)),
                Err(error) => drop(errors.insert(peer, error)),
            }
        }
        for socket in listener.incoming().take(64).map_while(io::Result::ok) {
            socket.set_nonblocking(true)?;
            accepted.push(socket);
        }
        for mut socket in std::mem::take(&mut accepted) {
            let mut hello = [0; NONCE_BYTES + 4];
            match socket.peek(&mut hello) {
                Ok(count) if count == hello.len() => {
                    socket.read_exact(&mut hello)?;
                    let peer = u32::from_le_bytes(hello.as_chunks().0[NONCE_BYTES / 4]) as usize;
                    if hello[..NONCE_BYTES] == own.nonce && peer > rank && peers.contains_key(&peer)
                    {
                        made.entry(peer).or_default().push(socket);
                    }
                }
                Ok(1..) => accepted.push(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => accepted.push(socket),
                _ => {}
            }
        }
    }

    let explain = |&peer: &usize| {
        let cause =
            errors.get(&peer).map_or(format!("no answer in {timeout:.1?}"), ToString::to_string);
        let (theirs, [callee, caller]) = (peers[&peer].0, [rank.min(peer), rank.max(peer)]);
        let address = if callee == rank { own.address } else { theirs.address };
        let text = format!(
            "rank {caller} cannot reach rank {callee} at {address}: {cause}; FERRY_SOCKET_IFNAME or \
             NCCL_SOCKET_IFNAME chooses the interface, and a firewall must let any of its ports through"
        );
        (peer, Some(text))
    };
    let failures: Failures =
        peers.keys().filter(|peer| !is_whole(&made, peer)).map(explain).collect();
    let mut sockets = Vec::new();
    for (peer, streams) in made.into_iter().filter(|(peer, _)| !failures.contains_key(peer)) {
        for socket in streams {
            socket.set_nodelay(true)?;
            sockets.push((peer, socket));
        }
    }
    Ok((sockets, failures))
}
