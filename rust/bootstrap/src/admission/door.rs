//! The socket at which a rank waits for the processes that it has invited.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Application, Summons};
use crate::bootstrap::Bootstrap;
use crate::deadline::Deadline;
use crate::error::SetupError;
use crate::messenger::{Departure, Message};
use crate::sockets::connection::Connection;
use crate::sockets::{acceptor, address};
use crate::step::{decode, encode};

/// A process that has proven the secret.
struct Visitor {
    rank: usize,
    connection: Connection,
    application: Option<Application>,
    /// Whether it has been summoned, and is yet to hear whether all members have reached it.
    is_summoned: bool,
}

impl Visitor {
    /// Sends and receives what is due. Returns false once the visitor has gone.
    fn poll(&mut self) -> bool {
        match self.connection.flush().and_then(|()| self.connection.receive(self.rank)) {
            Ok(None) => true,
            Ok(Some(Message::Value(bytes))) => {
                let application = decode::<Application>(&bytes).ok();
                self.application = application.filter(|application| application.rank == self.rank);
                self.application.is_some()
            }
            _ => false,
        }
    }
}

#[derive(Default)]
struct Shared {
    visitors: Mutex<Vec<Visitor>>,
    is_closing: AtomicBool,
}

/// A listening socket, and the thread that serves it. Dropping it sends the visitors away.
pub(crate) struct Door {
    pub(super) address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Door {
    /// Opens a door with the credentials of `group`. Each visitor is sent `greeting`.
    pub(super) fn open(group: Bootstrap, greeting: Arc<[u8]>) -> Result<Self, SetupError> {
        let (ip, _) = group.address().map_err(SetupError::Caller)?;
        let (listener, address) = address::listen_at(ip, Deadline::after(Duration::ZERO))?;
        let (shared, greeting) = (Arc::<Shared>::default(), Message::Value(greeting));
        let served = shared.clone();
        let serve = move || {
            acceptor::serve(group.credentials(), listener, |connections| {
                let mut visitors = served.visitors.lock();
                for (rank, connection) in connections {
                    if connection.send(&greeting).is_ok() {
                        visitors.push(Visitor {
                            rank,
                            connection,
                            application: None,
                            is_summoned: false,
                        });
                    }
                }
                visitors.retain_mut(Visitor::poll);
                !served.is_closing.load(Ordering::Relaxed)
            })
        };
        let thread = thread::Builder::new().name("ferry-door".to_owned()).spawn(serve)?;
        Ok(Self { address, shared, thread: Some(thread) })
    }

    /// The applications of the visitors that are ready, the oldest first.
    pub(super) fn applications(&self) -> Vec<Application> {
        let mut visitors = self.shared.visitors.lock();
        visitors.retain_mut(Visitor::poll);
        visitors.iter().filter_map(|visitor| visitor.application.clone()).collect()
    }

    /// Summons or refuses the visitor that has made `application`, if it is at this door. One that
    /// is summoned stays, and applies again if the members cannot connect to it.
    pub(super) fn answer(&self, application: &Application, answer: Result<&Summons, &str>) {
        let mut visitors = self.shared.visitors.lock();
        let has_made_it = |visitor: &&mut Visitor| {
            visitor.application.as_ref().is_some_and(|own| own.local_name == application.local_name)
        };
        let Some(visitor) = visitors.iter_mut().find(has_made_it) else { return };
        (visitor.application, visitor.is_summoned) = (None, answer.is_ok());
        // A visitor that gets no answer is not reached by the members, who then go on without it.
        match answer.map(encode) {
            Ok(summons) => _ = summons.map(|bytes| visitor.connection.send(&Message::Value(bytes))),
            Err(cause) => {
                visitor.connection.send_departure(&Departure::failed(visitor.rank, cause))
            }
        }
    }

    /// Tells the summoned visitors whether all members have connected to all newcomers.
    pub(super) fn conclude(&self, are_connected: bool) {
        let message = Message::Value(are_connected.to_string().into_bytes().into());
        for visitor in self.shared.visitors.lock().iter_mut() {
            if mem::take(&mut visitor.is_summoned) {
                // A visitor that does not get this does not join the vote, and is left out.
                let _ = visitor.connection.send(&message);
            }
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
        for visitor in self.shared.visitors.lock().iter() {
            visitor.connection.send_departure(&Departure::Closed);
        }
    }
}
