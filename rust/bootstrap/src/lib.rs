//! How the ranks of a group meet, and the control channel beside the data path.
//!
//! A rank's [`Rendezvous`] opens a [`Meeting`], in which the ranks exchange values and descriptors
//! in lockstep. The meeting then becomes a [`Control`], whose thread tells a [`Watcher`] when and
//! why a peer leaves.
//!
//! Both are written against one transport interface. Threads implement it in memory, processes as
//! a full mesh of Unix sockets.

#![forbid(unsafe_code)]
#![warn(missing_docs, unreachable_pub)]

mod control;
mod deadline;
mod handshake;
mod meeting;
mod rendezvous;
mod setback;
#[cfg(test)]
mod tests;
mod threads;
mod transport;
mod unix;

pub use control::{Control, Departure, Watcher};
pub use meeting::Meeting;
pub use rendezvous::Rendezvous;
