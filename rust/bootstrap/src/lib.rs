//! How the ranks of a group find each other, and the control channel that runs beside the data
//! path.
//!
//! A rank opens a [`Bootstrap`] from its [`Rendezvous`]. In the bootstrap, all ranks exchange
//! values and file descriptors in collective steps, as in NCCL's. It then becomes a [`Control`],
//! whose thread tells a [`Watcher`] when and why a peer leaves. Over the control channel, an
//! [`Inquiry`] finds the rank that holds up a call, and after a rank is lost the survivors agree on
//! a new membership in a [`Reunion`].
//!
//! The bootstrap and the control channel send their messages through one trait, `Messenger`. Ranks
//! that are threads implement it in memory, and the processes of one host as a full mesh of Unix
//! sockets. Ranks on several hosts first connect to rank 0 over TCP. Afterwards each keeps
//! connections only to its own node and to its rail: the ranks of other nodes with which it
//! exchanges tokens in normal mode.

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
