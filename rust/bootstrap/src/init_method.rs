//! The ways in which the ranks of a group find each other.

use crate::admission::Invitation;
use crate::threads::Endpoint;

/// How a rank finds its peers. A `Rendezvous` holds one, and `Bootstrap::open` follows it.
pub(crate) enum InitMethod {
    /// The ranks are threads of this process, and share mailboxes.
    Threads { endpoint: Endpoint, secret: String },
    /// The ranks are processes of this host, and listen on Unix sockets derived from `name`.
    Processes { name: String, secret: String },
    /// The ranks may be on any hosts, and connect to rank 0 at the TCP `address`.
    Hosts { address: String, secret: String },
    /// The group is running, and one of its ranks has invited this process.
    Invited(Invitation),
}
