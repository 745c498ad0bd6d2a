//! Where a rank runs, and how many files its process may open.

use std::fs;

use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Where a rank runs. Ranks with equal places can pass descriptors.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Differs between hosts, between boots, and between containers that share no sockets.
    pub host: u64,
    /// The same for all containers and users of a running machine.
    pub machine: u64,
    /// The host's name, for messages.
    pub name: String,
    /// The id from `FERRY_NODE_ID`, `NCCL_HOSTID` or `Rendezvous::on_node`, which splits one host
    /// into several nodes.
    pub node: Option<String>,
}

impl Place {
    /// Stands for the unknown host of absent ranks. `rank` is one of them.
    pub(crate) fn unknown(rank: usize) -> Self {
        Self { host: rank as u64, machine: rank as u64, name: "no host yet".to_owned(), node: None }
    }

    pub(crate) fn here(node: Option<String>) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let network = fs::read_link("/proc/self/ns/net").ok();
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let id = |text: String| u64::from_le_bytes(Sha256::digest(text).as_chunks().0[0]);
        let host = id(format!("{name:?} {boot:?} {network:?} {:?}", geteuid()));
        Self { host, machine: boot.map_or(host, id), name, node }
    }
}

/// For each rank, the first rank that has the same place.
pub(crate) fn number_hosts(places: &[Place]) -> Vec<usize> {
    let first_at = |place| places.iter().position(|other| other == place).expect("it is there");
    places.iter().map(first_at).collect()
}

/// Raises the process's soft limit of open files to the hard one, if it has no room for `count`
/// more.
pub(crate) fn allow_descriptors(count: usize) {
    let limit = getrlimit(Resource::Nofile);
    // At the limit, even the listing fails.
    let open = fs::read_dir("/proc/self/fd").map_or(u64::MAX, |entries| entries.count() as u64);
    if limit.current.is_some_and(|current| current.saturating_sub(open) < count as u64 + 512) {
        // If this fails, the error comes when a descriptor is opened.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
