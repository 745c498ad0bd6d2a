//! How the ranks of a group meet, and the control channel beside the data path.
//!
//! A rank's [`Rendezvous`] opens a [`Bootstrap`], in which the ranks exchange values and descriptors
//! in lockstep. The meeting then becomes a [`Control`], whose thread tells a [`Watcher`] when and
//! why a peer leaves. An [`Inquiry`] over it finds the rank that holds up a call, and the survivors
//! of a loss meet again in a [`Reunion`].
//!
//! Both are written against one messenger interface. Threads implement it in memory, and the
//! processes of a host as a full mesh of Unix sockets. Ranks on several hosts meet at rank 0 over TCP,
//! and keep connections only to their own node and their rail.

#![deny(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

mod ballot;
mod bootstrap;
mod control;
mod deadline;
mod error;
mod handshake;
mod host;
mod init_method;
mod inquiry;
mod interface;
mod launcher;
mod messenger;
mod offer;
mod reminder;
mod rendezvous;
mod reunion;
mod settings;
mod sockets;
mod step;
#[cfg(test)]
mod tests;
mod threads;

pub use bootstrap::Bootstrap;
pub use control::{Control, Watcher};
pub use host::Place;
pub use inquiry::{Absence, Inquiry, Remark, Suspect, Wait};
pub use messenger::Departure;
pub use offer::{offer_address, this_host};
pub use rendezvous::Rendezvous;
pub use reunion::{Reunion, Wish};
pub use settings::{Family, NameList, Setting, Settings};
