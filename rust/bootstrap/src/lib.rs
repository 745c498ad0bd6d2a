//! How the ranks of a group find each other, and the control channel that runs beside the data
//! path.
//!
//! A rank opens a [`Bootstrap`] from its [`Rendezvous`]. In the bootstrap, all ranks exchange
//! values and file descriptors in collective steps, as in NCCL's. It then becomes a [`Control`],
//! whose thread tells a [`Watcher`] when and why a peer leaves. That thread also drives
//! the state machines of `ferry_membership`. After a rank is lost, the survivors agree through them
//! on a new membership, and set up again in a [`Recovery`].
//! [`Control::meet`] gives a running group collective steps again, in which it can also connect
//! to an [`Applicant`]: a new process that wants a masked rank's place.
//!
//! The bootstrap and the control channel send their messages through one trait, `Messenger`. Ranks
//! that are threads implement it in memory, and the processes of one host as a full mesh of Unix
//! sockets. Ranks on several hosts first connect to rank 0 over TCP. Afterwards each keeps
//! connections only to its own node and to its rail: the ranks of other nodes with which it
//! exchanges tokens in normal mode.

#![deny(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

mod absent;
mod admission;
mod bootstrap;
mod control;
mod deadline;
mod error;
mod handshake;
mod host;
mod init_method;
mod interface;
mod launcher;
mod meeting;
mod messenger;
#[cfg(test)]
mod mock_messenger;
mod offer;
mod recovery;
mod rendezvous;
mod settings;
mod sockets;
mod star;
mod step;
#[cfg(test)]
mod tests;
mod threads;

pub use admission::{Applicant, Arrivals, is_invited};
pub use bootstrap::Bootstrap;
pub use control::{Control, Watcher};
pub use host::Place;
pub use messenger::Departure;
pub use offer::{offer_address, this_host};
pub use recovery::Recovery;
pub use rendezvous::Rendezvous;
pub use settings::{Family, NameList, Setting, Settings};
