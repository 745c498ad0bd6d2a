//! The link over TCP: one connection to each peer, whose other end has proven the job's secret.

mod frame;
mod outbox;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::mem::{self, MaybeUninit};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::Meeting;
use ferry_core::{Error, Result};
use ferry_executor::WireMemory;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use self::frame::{Parser, Piece};
use self::outbox::{Outbox, Writer};
use crate::affinity;
use crate::connect::{Opened, Request};
use crate::doorbell::Doorbell;
use crate::link::{Driver, Event, Put};
use crate::wire::HostWire;

/// Up to this many bytes are written by the proxy itself, and read through its own buffer.
const SMALL_BYTES: u64 = 32 << 10;
/// What is read from one socket before the others, and the ring, get a turn.
const TURN_BYTES: u64 = 512 << 10;

struct Connection {
    socket: Arc<TcpStream>,
    /// `None` once nothing more will come.
    parser: Option<Parser>,
    outbox: Outbox,
    /// Puts that the writer has. While it has any, the socket is its own to write.
    with_writer: usize,
}

struct Tcp {
    wire: HostWire,
    connections: BTreeMap<usize, Connection>,
    /// The peers that have puts in their outboxes.
    posted: Vec<usize>,
    epoll: OwnedFd,
    buffer: Vec<u8>,
    doorbell: Doorbell,
    /// Started by the first large put.
    writer: Option<Writer>,
}

pub(crate) fn open(meeting: &mut Meeting, request: &Request) -> Result<Opened> {
    let rank = meeting.rank();
    let wire = WireMemory::on_host(request.device, request.wire_bytes)?;
    let streams = meeting.connect(request.peers)?;
    let address = streams
        .first()
        .and_then(|(_, stream)| stream.local_addr().ok())
        .map(|address| address.ip());
    tracing::info!(rank, ?address, connections = streams.len(), "the link is TCP");
    let driver = Tcp::new(HostWire::new(wire.clone()), streams, request.doorbell)
        .map_err(|error| Error::Link { rank, cause: error.to_string() })?;
    Ok(Opened {
        driver: Box::new(driver),
        wire,
        cores: address.and_then(affinity::cores_near_address),
    })
}

impl Tcp {
    fn new(
        wire: HostWire,
        streams: Vec<(usize, TcpStream)>,
        doorbell: &Doorbell,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut connections = BTreeMap::new();
        for (peer, socket) in streams {
            epoll::add(&epoll, &socket, EventData::new_u64(peer as u64), EventFlags::IN)?;
            let parser = Some(Parser::new(wire.memory().bytes() as u64));
            connections.insert(
                peer,
                Connection {
                    socket: Arc::new(socket),
                    parser,
                    outbox: Outbox::default(),
                    with_writer: 0,
                },
            );
        }
        Ok(Self {
            wire,
            connections,
            posted: Vec::new(),
            epoll,
            buffer: vec![0; SMALL_BYTES as usize],
            doorbell: doorbell.clone(),
            writer: None,
        })
    }

    fn send(&mut self, peer: usize, events: &mut Vec<Event>) -> io::Result<()> {
        let connection = self.connections.get_mut(&peer).expect("puts are for peers");
        if connection.with_writer == 0 && connection.outbox.bytes() <= SMALL_BYTES {
            connection
                .outbox
                .write(&connection.socket, &self.wire, |put| events.push(Event::Sent(put.number)));
        }
        if connection.outbox.len() > 0 {
            let writer = match &mut self.writer {
                Some(writer) => writer,
                none => none.insert(Writer::start(self.wire.clone(), self.doorbell.clone())?),
            };
            connection.with_writer += connection.outbox.len();
            writer.take(peer, &connection.socket, mem::take(&mut connection.outbox));
        }
        Ok(())
    }

    fn receive(&mut self, peer: usize, events: &mut Vec<Event>) {
        match self.read(peer, events) {
            Err(error)
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                events.push(self.close(peer, &error));
            }
            _ => {}
        }
    }

    /// Reads once. The end of the stream is an error too.
    fn read(&mut self, peer: usize, events: &mut Vec<Event>) -> io::Result<()> {
        let connection = self.connections.get_mut(&peer).expect("only peers are watched");
        let (mut socket, Some(parser)) = (&*connection.socket, &mut connection.parser) else {
            return Ok(());
        };
        let missing = parser.missing();
        let is_direct = missing.end - missing.start >= SMALL_BYTES;
        let count = match is_direct {
            true => self
                .wire
                .write(missing.start..missing.end.min(missing.start + TURN_BYTES), |to| {
                    socket.read(to)
                })?,
            false => socket.read(&mut self.buffer)?,
        };
        if count == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut arrived = |signal| events.push(Event::Arrived { peer, signal });
        if is_direct {
            parser.skip(count as u64).into_iter().for_each(arrived);
            return Ok(());
        }
        let take = |piece| match piece {
            Piece::Bytes(at, bytes) => {
                self.wire.write(at..at + bytes.len() as u64, |to| to.copy_from_slice(bytes))
            }
            Piece::Signal(signal) => arrived(signal),
        };
        parser
            .feed(&self.buffer[..count], take)
            .map_err(|what| io::Error::other(format!("it sent {what}")))
    }

    /// Drops a connection, and says why.
    fn close(&mut self, peer: usize, error: &io::Error) -> Event {
        let connection = self.connections.get_mut(&peer).expect("only peers have connections");
        let addresses = connection
            .socket
            .local_addr()
            .and_then(|own| Ok((own, connection.socket.peer_addr()?)));
        let _ = epoll::delete(&self.epoll, &connection.socket);
        let _ = connection.socket.shutdown(Shutdown::Both);
        connection.parser = None;
        if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) {
            return Event::Ended { peer };
        }
        let addresses =
            addresses.map(|(own, theirs)| format!(", from {own} to {theirs},")).unwrap_or_default();
        Event::Broken {
            peer,
            cause: format!("its TCP connection to rank {peer}{addresses} broke: {error}"),
        }
    }
}

impl Driver for Tcp {
    fn post(&mut self, put: Put) {
        let outbox = &mut self.connections.get_mut(&put.peer).expect("puts are for peers").outbox;
        if outbox.len() == 0 {
            self.posted.push(put.peer);
        }
        outbox.push(put);
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        for put in self.writer.iter().flat_map(|writer| writer.sent.try_iter()) {
            self.connections.entry(put.peer).and_modify(|connection| connection.with_writer -= 1);
            events.push(Event::Sent(put.number));
        }
        for peer in mem::take(&mut self.posted) {
            if let Err(error) = self.send(peer, events) {
                events.push(self.close(peer, &error));
            }
        }
        if let (1, Some(&peer)) = (self.connections.len(), self.connections.keys().next()) {
            // Asking first would only add a system call.
            return self.receive(peer, events);
        }
        let mut room = [MaybeUninit::uninit(); 64];
        // Only a signal makes it fail, and the next poll makes up for that.
        if let Ok((ready, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            ready.iter().for_each(|event| self.receive({ event.data }.u64() as usize, events));
        }
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        doorbell.wait([PollFd::new(&self.epoll, PollFlags::IN)], timeout);
    }

    fn reports_ends(&self) -> bool {
        true
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing alone would not reach the peer while a forked child holds a copy.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use ferry_executor::Device;
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_malformed_connection_is_dropped_and_harms_nothing() -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut theirs =
            [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let ours = [0, 1].map(|peer| (peer, listener.accept().unwrap().0));
        ours.iter().try_for_each(|(_, stream)| stream.set_nonblocking(true))?;
        let (wire, doorbell) =
            (HostWire::new(WireMemory::on_host(&Device::cpu(), 8).unwrap()), Doorbell::new()?);
        let mut link = Tcp::new(wire.clone(), ours.into(), &doorbell)?;
        for (stream, to) in theirs.iter_mut().zip([5, 1]) {
            let header =
                frame::header(&Put { number: 0, peer: 0, from: 0, to, bytes: 4, signal: 9 });
            stream.write_all(&[&header[..], b"rows"].concat())?;
        }
        let mut events = Vec::new();
        for _ in 0..100 {
            link.poll(&mut events);
            link.wait(&doorbell, Duration::from_millis(if events.len() < 2 { 100 } else { 0 }));
        }
        let cause = ends_with("broke: it sent a put of 4 bytes at 5, and wire memory has 8");
        expect_that!(
            events,
            unordered_elements_are![
                eq(&Event::Arrived { peer: 1, signal: 9 }),
                pat!(Event::Broken { peer: eq(&0), cause: cause }),
            ]
        );
        expect_eq!(wire.read(0..8), b"\0rows\0\0\0");
        expect_eq!(theirs[0].read(&mut [0])?, 0);
        Ok(())
    }
}
