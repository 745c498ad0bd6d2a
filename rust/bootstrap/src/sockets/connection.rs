//! Messages as frames on one non-blocking socket whose other end has proven the secret.
//!
//! A frame is a kind byte, the payload's length as a little-endian `u32`, and the payload. A
//! descriptor travels with the first byte of its frame.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, recvmsg, sendmsg, shutdown,
};

use super::forks;
use crate::messenger::{Departure, MAX_VALUE_BYTES, Message};

const HEADER_BYTES: usize = 5;

const VALUE: u8 = 2;
const DESCRIPTOR: u8 = 3;
const ACK: u8 = 4;
const CLOSED: u8 = 5;
const FAILED: u8 = 6;
const NOTE: u8 = 7;

/// A connection to one peer, with the frames that are partly sent or partly received.
pub(crate) struct Connection {
    /// `None` once `into_socket` has taken it.
    socket: Option<OwnedFd>,
    outgoing: Mutex<VecDeque<Frame>>,
    incoming: Mutex<Incoming>,
}

struct Frame {
    header: [u8; HEADER_BYTES],
    payload: Arc<[u8]>,
    descriptor: Option<Arc<OwnedFd>>,
    sent: usize,
}

/// The frame that is arriving. Nothing past its end is read, so the socket stays readable for as
/// long as a message is waiting.
#[derive(Default)]
struct Incoming {
    bytes: Vec<u8>,
    filled: usize,
    descriptor: Option<OwnedFd>,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd) -> Self {
        forks::withhold(socket.as_fd());
        Self { socket: Some(socket), outgoing: Mutex::default(), incoming: Mutex::default() }
    }

    /// Gives up the socket for other use. The connection must not have carried a message.
    pub(crate) fn into_socket(mut self) -> OwnedFd {
        forks::release(self.as_fd());
        self.socket.take().expect("it is taken once")
    }

    pub(crate) fn send(&self, message: &Message) -> io::Result<()> {
        self.outgoing.lock().extend(Frame::encode(message));
        self.flush()
    }

    pub(crate) fn send_departure(&self, departure: &Departure) {
        // A rank that is leaving has nobody to report an error to, and its peer sees a death.
        let _ = self.send(&Message::Left(departure.clone()));
    }

    pub(crate) fn is_sending(&self) -> bool {
        !self.outgoing.lock().is_empty()
    }

    /// Writes as much as the socket takes.
    pub(crate) fn flush(&self) -> io::Result<()> {
        let mut outgoing = self.outgoing.lock();
        while let Some(frame) = outgoing.front_mut() {
            match frame.write(self.as_fd()) {
                Ok(true) => drop(outgoing.pop_front()),
                Ok(false) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                // The peer has left. `receive` reports how, after all that the peer sent before.
                Err(error) if is_lost(error) => outgoing.clear(),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The next message, if all of it has arrived.
    pub(crate) fn receive(&self, peer: usize) -> io::Result<Option<Message>> {
        let mut incoming = self.incoming.lock();
        loop {
            let mut length = HEADER_BYTES;
            if let Some(&[kind, a, b, c, d]) = incoming.bytes[..incoming.filled].first_chunk() {
                let payload = u32::from_le_bytes([a, b, c, d]) as usize;
                if !is_well_formed(kind, payload) {
                    let cause = format!("it sent a malformed frame: kind {kind}, {payload} bytes");
                    return Ok(Some(Message::Left(Departure::failed(peer, &cause))));
                }
                length += payload;
            }
            if incoming.filled == length {
                return mem::take(&mut *incoming).decode(peer).map(Some);
            }
            incoming.bytes.resize(length, 0);
            match incoming.read(self.as_fd()) {
                Ok(0) => return Ok(Some(Message::Left(Departure::Died))),
                Err(error) if is_lost(error) => return Ok(Some(Message::Left(Departure::Died))),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_ref().expect("only `into_socket` takes it").as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(socket) = &self.socket else { return };
        // Closing alone would not reach the peer while a child process that has not yet called
        // `exec` holds a copy of the socket.
        let _ = shutdown(socket, Shutdown::Both);
        forks::release(socket.as_fd());
    }
}

/// Whether `error` means that the peer is gone. The list is long because a TCP timeout is reported
/// as the last ICMP error, if there was one.
fn is_lost(error: Errno) -> bool {
    let of_socket = [Errno::PIPE, Errno::CONNRESET, Errno::CONNABORTED, Errno::TIMEDOUT];
    let of_route = [Errno::HOSTUNREACH, Errno::HOSTDOWN, Errno::NETUNREACH, Errno::NETDOWN];
    let of_filter =
        [Errno::CONNREFUSED, Errno::ACCESS, Errno::NONET, Errno::NOPROTOOPT, Errno::PROTO];
    [&of_socket[..], &of_route, &of_filter].iter().any(|errors| errors.contains(&error))
}

fn is_well_formed(kind: u8, payload: usize) -> bool {
    match kind {
        DESCRIPTOR | ACK | CLOSED => payload == 0,
        VALUE | NOTE | FAILED => payload <= MAX_VALUE_BYTES,
        _ => false,
    }
}

impl Frame {
    /// Returns `None` for a death, which has no frame: the peer sees it as the end of the stream.
    fn encode(message: &Message) -> Option<Self> {
        let (kind, payload, descriptor): (u8, Arc<[u8]>, _) = match message {
            Message::Value(bytes) => (VALUE, bytes.clone(), None),
            Message::Descriptor(fd) => (DESCRIPTOR, Arc::default(), Some(fd.clone())),
            Message::Ack => (ACK, Arc::default(), None),
            Message::Left(Departure::Closed) => (CLOSED, Arc::default(), None),
            Message::Note(bytes) => (NOTE, bytes.clone(), None),
            Message::Left(Departure::Failed(blame)) => {
                (FAILED, serde_json::to_vec(blame).ok()?.into(), None)
            }
            Message::Left(Departure::Died) => return None,
        };
        let [a, b, c, d] = (payload.len() as u32).to_le_bytes();
        Some(Self { header: [kind, a, b, c, d], payload, descriptor, sent: 0 })
    }

    /// Returns whether the whole frame has been written.
    fn write(&mut self, socket: BorrowedFd<'_>) -> Result<bool, Errno> {
        let rest = [
            IoSlice::new(&self.header[self.sent.min(HEADER_BYTES)..]),
            IoSlice::new(&self.payload[self.sent.saturating_sub(HEADER_BYTES)..]),
        ];
        let rights = self.descriptor.as_ref().map(|fd| fd.as_fd());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if rights.is_some() && self.sent == 0 {
            control.push(SendAncillaryMessage::ScmRights(rights.as_slice()));
        }
        self.sent += sendmsg(socket, &rest, &mut control, SendFlags::NOSIGNAL)?;
        Ok(self.sent == HEADER_BYTES + self.payload.len())
    }
}

impl Incoming {
    fn read(&mut self, socket: BorrowedFd<'_>) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut rest = [IoSliceMut::new(&mut self.bytes[self.filled..])];
        let count = recvmsg(socket, &mut rest, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        self.filled += count;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.descriptor = fds.last();
            }
        }
        Ok(count)
    }

    /// The frame must be complete and well formed.
    fn decode(self, peer: usize) -> io::Result<Message> {
        let payload = &self.bytes[HEADER_BYTES..];
        Ok(match self.bytes[0] {
            VALUE => Message::Value(payload.into()),
            DESCRIPTOR => Message::Descriptor(Arc::new(self.descriptor.ok_or_else(|| {
                io::Error::other(format!(
                    "the descriptor of rank {peer} did not arrive; \
                     this process may be at its limit of open files (ulimit -n)"
                ))
            })?)),
            ACK => Message::Ack,
            CLOSED => Message::Left(Departure::Closed),
            NOTE => Message::Note(payload.into()),
            FAILED => Message::Left(Departure::Failed(serde_json::from_slice(payload)?)),
            kind => unreachable!("no frame of kind {kind} is well formed"),
        })
    }
}
