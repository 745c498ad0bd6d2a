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

/// Puts that go into one system call.
const MOST_FRAMES: usize = 16;

/// The puts for one socket.
#[derive(Default)]
pub struct Outbox {
    puts: VecDeque<Put>,
    /// Of the first one's frame.
    written: usize,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.puts.len()
    }

    pub fn bytes(&self) -> u64 {
        self.puts.iter().map(|put| put.bytes).sum()
    }

    /// A bare signal frees a slot, and need not wait behind the rows.
    pub fn push(&mut self, put: Put) {
        let place = if put.bytes == 0 { self.len().min(1) } else { self.len() };
        self.puts.insert(place, put);
    }

    /// Writes once, and returns whether the socket took anything. If it has broken, the puts count as
    /// sent, and reading from it finds its end.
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

/// Such a thread.
pub struct Writer {
    /// `None` tells it to end.
    jobs: Option<Sender<Job>>,
    doorbell: Doorbell,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// It calls `report(stream, put)` for each put that has left.
    pub fn start(wire: HostWire, report: impl Fn(usize, Put) + Send + 'static) -> io::Result<Self> {
        let ((jobs, received), doorbell) = (mpsc::channel(), Doorbell::new()?);
        let own = doorbell.clone();
        let serve = move || serve(&received, &own, &wire, report);
        let thread = thread::Builder::new().name("ferry-writer".to_owned()).spawn(serve)?;
        Ok(Self { jobs: Some(jobs), doorbell, thread: Some(thread) })
    }

    /// Takes over a stream's socket until these puts, and all that it was given before, have left.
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
