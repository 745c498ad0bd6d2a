//! The links, which move bytes between nodes.
//!
//! A link has one operation, the *put*: it copies a range of this rank's *wire memory* (the buffer
//! that the NIC or the socket reads and writes) into a peer's, and then adds one to a *signal*, a
//! counter that the peer's kernels poll. Puts may arrive in any order, except for those that
//! are marked [`Put::is_in_order`].
//!
//! On most links, kernels write their puts to a queue in host memory. The rank's *proxy*, a thread,
//! passes them to the link's [`Driver`], and raises the signals of the puts that arrive. With
//! NVSHMEM, kernels post their puts themselves, and there is no proxy.
//!
//! Each link is a folder with a [`Provider`], a row of the table in `table.rs`, and a variant of
//! [`Link`]. A group opens its link with [`connect`], and `ferry doctor` asks the same providers
//! to [`probe`].
#![warn(missing_docs)]

mod affinity;
mod connect;
mod doorbell;
mod driver;
mod gdrcopy;
mod in_process;
mod loader;
mod machine;
pub mod probe;
mod provider;
mod proxied;
mod proxy;
mod proxy_queue;
mod rdma;
mod signals;
mod table;
mod wire;

mod libfabric;
mod model;
mod nvshmem;
mod simulated;
mod tcp;
mod verbs;

pub use connect::{OpenLink, connect};
pub use doorbell::Doorbell;
pub use driver::{Driver, Event, Put, Request};
pub use model::{LinkModel, Peers, PeersSwitch};
pub use provider::{Connection, Provider, Refusal, Setup};
pub use proxy::{Observer, ProxyHandle};
pub use signals::GdrCopyFacts;
pub use table::{Link, link_choices, link_names, providers};
pub use wire::HostWire;
