//! Writing puts to a socket. A proxy writes the small ones itself. The large ones go to other
//! threads, since copying into the kernel would leave it no time to receive.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::frame::{HEADER_BYTES, header};
use crate::doorbell::Doorbell;
use crate::driver::Put;
use crate::wire::HostWire;

/// The most puts that go into one system call.
const MOST_FRAMES: usize = 16;

/// The puts that wait to be written to one socket.
#[derive(Default)]
pub struct Outbox {
    puts: VecDeque<Put>,
    /// How many bytes of the first put's frame have been written.
    written: usize,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.puts.len()
    }

    pub fn bytes(&self) -> u64 {
        self.puts.iter().map(|put| put.bytes).sum()
    }

    /// Queues a put. One without bytes goes next, after the frame that may be half written, because
    /// it frees a slot for the peer and need not wait behind rows.
    pub fn push(&mut self, put: Put) {
        let place = if put.bytes == 0 { self.len().min(1) } else { self.len() };
        self.puts.insert(place, put);
    }

    /// Writes once, and returns whether the socket took anything. If the connection has broken, the
    /// puts count as sent, and the failure is reported when the proxy next reads from the socket.
    pub fn write(
        &mut self,
        socket: &TcpStream,
        wire: &HostWire,
        mut sent: impl FnMut(Put),
    ) -> bool {
        let puts = || self.puts.iter().take(MOST_FRAMES);
        let headers: Vec<_> = puts().map(header).collect();
        let frames = puts()
            .zip(&headers)
            .flat_map(|(put, header)| [header, wire.read(put.from..put.from + put.bytes)]);
        let mut slices: Vec<_> = frames.map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        IoSlice::advance_slices(&mut rest, self.written);
        match sendmsg(socket, rest, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Ok(count) => self.written += count,
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Err(error) => {
                tracing::debug!(%error, "a connection has broken");
                let _ = socket.shutdown(std::net::Shutdown::Write);
                self.written = 0;
                self.puts.drain(..).for_each(&mut sent);
            }
        }
        while let Some(put) =
            self.puts.pop_front_if(|put| HEADER_BYTES + put.bytes as usize <= self.written)
        {
            self.written -= HEADER_BYTES + put.bytes as usize;
            sent(put);
        }
        true
    }
}

type Job = (usize, Arc<TcpStream>, Outbox);

/// A thread that writes large puts to their sockets.
pub struct Writer {
    /// Dropping the sender ends the thread.
    jobs: Option<Sender<Job>>,
    doorbell: Doorbell,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Starts the thread, which calls `report(stream, put)` for each put that it has written.
    pub fn start(wire: HostWire, report: impl Fn(usize, Put) + Send + 'static) -> io::Result<Self> {
        let ((jobs, received), doorbell) = (mpsc::channel(), Doorbell::new()?);
        let own = doorbell.clone();
        let serve = move || serve(&received, &own, &wire, report);
        let thread = thread::Builder::new().name("ferry-writer".to_owned()).spawn(serve)?;
        Ok(Self { jobs: Some(jobs), doorbell, thread: Some(thread) })
    }

    /// Gives the thread more puts for a stream. No other thread may write to the socket until all
    /// of the stream's puts have been reported.
    pub fn take(&self, stream: usize, socket: &Arc<TcpStream>, outbox: Outbox) {
        let _ = self.jobs.as_ref().map(|jobs| jobs.send((stream, socket.clone(), outbox)));
        self.doorbell.ring();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.jobs = None;
        self.doorbell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(jobs: &Receiver<Job>, doorbell: &Doorbell, wire: &HostWire, report: impl Fn(usize, Put)) {
    let mut busy: BTreeMap<usize, (Arc<TcpStream>, Outbox)> = BTreeMap::new();
    loop {
        match jobs.try_recv() {
            Ok((stream, socket, outbox)) => {
                match busy.get_mut(&stream) {
                    Some((_, earlier)) => outbox.puts.into_iter().for_each(|put| earlier.push(put)),
                    None => drop(busy.insert(stream, (socket, outbox))),
                }
                continue;
            }
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        let mut has_written = false;
        busy.retain(|&stream, (socket, outbox)| {
            has_written |= outbox.write(socket, wire, |put| report(stream, put));
            outbox.len() > 0
        });
        if !has_written {
            doorbell.wait(
                busy.values().map(|(socket, _)| PollFd::new(socket, PollFlags::OUT)),
                Duration::from_secs(3600),
            );
        }
    }
}
