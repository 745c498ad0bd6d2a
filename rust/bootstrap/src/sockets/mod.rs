//! Messages between processes: over Unix sockets on one host, and over TCP between hosts.

pub(crate) mod acceptor;
pub(crate) mod address;
pub(crate) mod connection;
mod forks;
pub(crate) mod mesh;
