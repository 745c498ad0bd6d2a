//! What a rank needs to join a group.

use std::collections::BTreeMap;
use std::fmt;

use ferry_core::Result;

use crate::admission::Invitation;
use crate::handshake::new_nonce;
use crate::init_method::InitMethod;
use crate::launcher::{self, Launch};
use crate::messenger::Departure;
use crate::settings::Settings;
use crate::threads::Endpoint;

/// What one rank needs to join one group: which rank it is, and how it finds the others.
///
/// A rendezvous is used once, and may be sent to the thread that uses it.
pub struct Rendezvous {
    rank: usize,
    ranks: usize,
    local_rank: usize,
    pub(crate) node: Option<String>,
    /// For each rank that is absent at first, another rank of its node, or itself.
    pub(crate) absent: BTreeMap<usize, usize>,
    /// `None` once used.
    pub(crate) method: Option<InitMethod>,
}

impl Rendezvous {
    /// A rendezvous for each rank, in order, of a group of `ranks` threads of this process.
    ///
    /// If one is dropped unused, the other ranks fail at once with an error that names its rank.
    pub fn threads(ranks: usize) -> Vec<Rendezvous> {
        // Threads that simulate several nodes connect by sockets too, and so need a secret.
        let secret = format!("{:x?}", new_nonce().expect("Linux has random numbers"));
        let method = |endpoint| InitMethod::Threads { endpoint, secret: secret.clone() };
        Endpoint::group(ranks)
            .enumerate()
            .map(|(rank, endpoint)| Self::new(rank, ranks, method(endpoint)))
            .collect()
    }

    /// The rendezvous of `rank` in a group of `ranks` processes on this host, which may start in
    /// any order.
    ///
    /// All must pass the same `name`, `secret` and `ranks`, run as the same user, and share their
    /// network namespace. Groups that form at the same time need different names; a
    /// name is free again as soon as any rank has joined. Ranks prove the secret to each other
    /// without sending it. Nothing is left in the file system, even by a process that is killed.
    ///
    /// The arguments are checked when the rendezvous is used.
    pub fn processes(name: &str, secret: &str, rank: usize, ranks: usize) -> Rendezvous {
        let method = InitMethod::Processes { name: name.to_owned(), secret: secret.to_owned() };
        Self::new(rank, ranks, method)
    }

    /// The rendezvous of `rank` in a group of `ranks` processes on any hosts, which may start in
    /// any order.
    ///
    /// `address` is `host:port` or `[IPv6 address]:port`, where rank 0 listens until all have come.
    /// Every connection between ranks proves `secret`, which must not be empty, without sending it.
    /// What follows is not encrypted.
    ///
    /// The arguments are checked when the rendezvous is used.
    pub fn hosts(address: &str, secret: &str, rank: usize, ranks: usize) -> Rendezvous {
        Self::new(
            rank,
            ranks,
            InitMethod::Hosts { address: address.to_owned(), secret: secret.to_owned() },
        )
    }

    /// The rendezvous of this process, if torchrun, mpirun or srun has started it.
    ///
    /// A job on several hosts needs `FERRY_SECRET`. It meets at `FERRY_RENDEZVOUS`, or else at
    /// `MASTER_ADDR` and the port after `MASTER_PORT`. Its groups must form one after the other.
    pub fn from_env() -> Result<Option<Rendezvous>> {
        Ok(launcher::detect(&Settings::from_env())?.map(
            |Launch { rank, ranks, local_rank, method }| {
                let mut rendezvous = Self::new(rank, ranks, method);
                rendezvous.local_rank = local_rank;
                rendezvous
            },
        ))
    }

    /// The rendezvous of a new process that takes a masked rank's place in a running group.
    /// `invitation` is from `Group::invite`, and says which rank that is.
    pub fn invited(invitation: &str) -> Result<Rendezvous> {
        let invitation: Invitation = invitation.parse()?;
        Ok(Self::new(invitation.rank, invitation.ranks, InitMethod::Invited(invitation)))
    }

    /// Lets a group with masking start without `rank`, which is masked until a process is admitted
    /// in its place. It will be on the node of the rank `beside`. For the first rank of a node that
    /// is absent as a whole, `beside` is that rank itself.
    ///
    /// All present ranks must declare the same. The lowest of them takes the part of rank 0 in the
    /// rendezvous.
    #[must_use]
    pub fn without(mut self, rank: usize, beside: usize) -> Rendezvous {
        self.absent.insert(rank, beside);
        self
    }

    /// Lets one host simulate several nodes: ranks share a node only if they have the same `id`. By
    /// default the id is `FERRY_NODE_ID`.
    #[must_use]
    pub fn on_node(mut self, id: &str) -> Rendezvous {
        self.node = Some(id.to_owned());
        self
    }

    /// The rank's index on its host if a launcher has given one, and else the rank.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The rank that joins with this rendezvous.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the group.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    fn new(rank: usize, ranks: usize, method: InitMethod) -> Self {
        Self {
            rank,
            ranks,
            local_rank: rank,
            node: None,
            absent: BTreeMap::new(),
            method: Some(method),
        }
    }

    pub(crate) fn into_init_method(mut self) -> InitMethod {
        self.method.take().expect("a rendezvous is used once")
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Rendezvous");
        if let Some(InitMethod::Processes { name, .. }) = &self.method {
            fields.field("name", name);
        }
        fields.field("rank", &self.rank).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        if let Some(InitMethod::Threads { endpoint, .. }) = &self.method {
            let cause = if std::thread::panicking() {
                "it panicked before it joined"
            } else {
                "its rendezvous was dropped unused"
            };
            endpoint.send_departure_to_all(&Departure::failed(self.rank, cause));
        }
    }
}
