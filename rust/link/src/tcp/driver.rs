//! Puts as frames on TCP streams.
//!
//! One thread cannot fill a fast network, so a rank has several streams to each peer on its rail,
//! and sends its large puts round them. A put that must arrive in order is sent on every stream,
//! and counts as arrived when its last copy has.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::mem::{self, MaybeUninit};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::frame::{Arrival, Parsed, Parser};
use super::outbox::{Outbox, Writer};
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};
use crate::wire::HostWire;

/// What a writer thread reports: the index of a stream, and the number of a put that it has
/// written.
type Written = (usize, u64);

const DEFAULT_STREAMS: i64 = 2;
/// Writing this many bytes takes about as long as waking another thread to do so.
const SMALL_BYTES: u64 = 192 << 10;
/// A put's bytes are read straight into wire memory while at least this many are missing. The rest,
/// and the headers, go through a buffer of this size.
const BUFFER_BYTES: u64 = 32 << 10;
/// The most that is read from one socket before the other sockets and the proxy's queue get a turn.
const TURN_BYTES: u64 = 512 << 10;

struct Stream {
    peer: usize,
    /// Its index among the peer's streams. All streams with the same index share a writer thread.
    place: usize,
    socket: Arc<TcpStream>,
    /// `None` once nothing more will come.
    parser: Option<Parser>,
    /// The number of in-order puts that have arrived on it.
    in_order: u64,
    outbox: Outbox,
    /// The number of its puts that the writer thread has. Until that is 0, only that thread writes.
    with_writer: usize,
}

#[derive(Default)]
struct Peer {
    streams: Vec<usize>,
    large_puts: usize,
}

pub struct Tcp {
    wire: HostWire,
    streams: Vec<Stream>,
    peers: BTreeMap<usize, Peer>,
    /// The streams that have puts in their outboxes.
    posted: Vec<usize>,
    epoll: OwnedFd,
    buffer: Vec<u8>,
    doorbell: Doorbell,
    /// The writer threads, by [`Stream::place`]. Each starts when it is first needed.
    writers: BTreeMap<usize, Writer>,
    written: (Sender<Written>, Receiver<Written>),
}

/// The number of streams that this rank wants to each peer on its rail.
pub fn wanted_streams(bootstrap: &Bootstrap) -> Result<i64> {
    let wanted = bootstrap.settings().shared("SOCKET_NTHREADS", None);
    wanted.map_or(Ok(DEFAULT_STREAMS), |setting| Ok(setting.number(1, 255)?.min(16)))
}

impl Tcp {
    pub fn new(
        wire: HostWire,
        sockets: Vec<(usize, TcpStream)>,
        doorbell: &Doorbell,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let (mut streams, mut peers) = (Vec::new(), BTreeMap::<_, Peer>::new());
        for (index, (peer, socket)) in sockets.into_iter().enumerate() {
            epoll::add(&epoll, &socket, EventData::new_u64(index as u64), EventFlags::IN)?;
            let theirs = &mut peers.entry(peer).or_default().streams;
            streams.push(Stream {
                peer,
                place: theirs.len(),
                socket: Arc::new(socket),
                parser: Some(Parser::new(wire.memory().bytes() as u64)),
                in_order: 0,
                outbox: Outbox::default(),
                with_writer: 0,
            });
            theirs.push(index);
        }
        Ok(Self {
            wire,
            streams,
            peers,
            posted: Vec::new(),
            epoll,
            buffer: vec![0; BUFFER_BYTES as usize],
            doorbell: doorbell.clone(),
            writers: BTreeMap::new(),
            written: mpsc::channel(),
        })
    }

    fn streams_of(&self, peer: usize) -> impl Iterator<Item = &Stream> {
        self.peers[&peer].streams.iter().map(|&index| &self.streams[index])
    }

    fn send(&mut self, index: usize, events: &mut Vec<Event>) -> io::Result<()> {
        let stream = &mut self.streams[index];
        if stream.with_writer == 0 && stream.outbox.bytes() <= SMALL_BYTES {
            stream
                .outbox
                .write(&stream.socket, &self.wire, |put| events.push(Event::Sent(put.number)));
        }
        if stream.outbox.len() == 0 {
            return Ok(());
        }
        if !self.writers.contains_key(&stream.place) {
            let (written, doorbell) = (self.written.0.clone(), self.doorbell.clone());
            let report = move |index, put: Put| {
                _ = written.send((index, put.number)).map(|()| doorbell.ring())
            };
            self.writers.insert(stream.place, Writer::start(self.wire.clone(), report)?);
        }
        stream.with_writer += stream.outbox.len();
        self.writers[&stream.place].take(index, &stream.socket, mem::take(&mut stream.outbox));
        Ok(())
    }

    fn receive(&mut self, index: usize, events: &mut Vec<Event>) {
        let (peer, mut arrivals) = (self.streams[index].peer, Vec::new());
        let outcome = self.read(index, &mut arrivals);
        for Arrival { signal, is_in_order } in arrivals {
            self.streams[index].in_order += u64::from(is_in_order);
            let count = self.streams[index].in_order;
            if !is_in_order || self.streams_of(peer).all(|stream| stream.in_order >= count) {
                events.push(Event::Arrived { peer, signal });
            }
        }
        match outcome {
            Err(error)
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                events.push(self.close(index, &error));
            }
            _ => {}
        }
    }

    /// Reads from the socket once. The end of the stream is returned as an error.
    fn read(&mut self, index: usize, arrivals: &mut Vec<Arrival>) -> io::Result<()> {
        let stream = &mut self.streams[index];
        let (mut socket, Some(parser)) = (&*stream.socket, &mut stream.parser) else {
            return Ok(());
        };
        let missing = parser.missing();
        let is_direct = missing.end - missing.start >= BUFFER_BYTES;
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
        if is_direct {
            arrivals.extend(parser.skip(count as u64));
            return Ok(());
        }
        let take = |parsed| match parsed {
            Parsed::Bytes(at, bytes) => {
                self.wire.write(at..at + bytes.len() as u64, |to| to.copy_from_slice(bytes))
            }
            Parsed::Signal(arrival) => arrivals.push(arrival),
        };
        parser
            .feed(&self.buffer[..count], take)
            .map_err(|what| io::Error::other(format!("it sent {what}")))
    }

    /// Shuts a stream down after `error`, and returns the event that reports it.
    fn close(&mut self, index: usize, error: &io::Error) -> Event {
        let Stream { peer, socket, parser, .. } = &mut self.streams[index];
        let (peer, addresses) =
            (*peer, socket.local_addr().and_then(|own| Ok((own, socket.peer_addr()?))));
        let _ = epoll::delete(&self.epoll, &socket);
        let _ = socket.shutdown(Shutdown::Both);
        *parser = None;
        if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) {
            return Event::Ended {
                peer,
                is_last: self.streams_of(peer).all(|stream| stream.parser.is_none()),
            };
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
        let Peer { streams, large_puts } =
            self.peers.get_mut(&put.peer).expect("puts are for peers");
        let turn = if put.bytes > SMALL_BYTES {
            mem::replace(large_puts, *large_puts + 1) % streams.len()
        } else {
            0
        };
        for &index in if put.is_in_order { &streams[..] } else { &streams[turn..=turn] } {
            let outbox = &mut self.streams[index].outbox;
            if outbox.len() == 0 {
                self.posted.push(index);
            }
            outbox.push(put);
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        for (index, number) in self.written.1.try_iter() {
            self.streams[index].with_writer -= 1;
            events.push(Event::Sent(number));
        }
        for index in mem::take(&mut self.posted) {
            if let Err(error) = self.send(index, events) {
                events.push(self.close(index, &error));
            }
        }
        let mut room = [MaybeUninit::uninit(); 64];
        // This fails only if a Unix signal interrupts it, and then the next poll finds the sockets.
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

impl Drop for Stream {
    fn drop(&mut self) {
        // Closing alone would not reach the peer while a forked child holds a copy.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[cfg(test)]
mod tests;
