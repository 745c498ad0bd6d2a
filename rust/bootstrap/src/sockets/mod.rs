//! The messenger between processes: Unix sockets on a host, and TCP between hosts.

pub(crate) mod acceptor;
pub(crate) mod address;
pub(crate) mod connection;
mod forks;
pub(crate) mod mesh;
