//! What a [`Provider`](crate::Provider) tells `ferry doctor`. The fields that are serialised have
//! their names in `ferry doctor --json`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::Result;
use ferry_executor::{Device, WireMemory};
use serde::{Deserialize, Serialize};

use crate::doorbell::Doorbell;
use crate::driver::{Driver, Request};
use crate::wire;

/// The least wire memory that a [`TrialLink`] has.
pub const TRIAL_WIRE_BYTES: usize = 2 << 20;

/// How much a job depends on a link, which decides how bad it is if the link is unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// The job has chosen this link by name.
    Required,
    /// The link is expected to work if any rank has the hardware for it.
    IfPresent,
    /// The job does not use it.
    Unused,
}

/// A rank that has no bootstrap, for [`Provider::inspect`](crate::Provider::inspect).
pub struct Inspection<'a> {
    /// The rank's device.
    pub device: &'a Device,
    /// The variables of its process.
    pub settings: &'a Settings,
    /// Its index among the ranks of its host.
    pub local_rank: usize,
    /// How much the job depends on the link.
    pub demand: Demand,
}

/// What the providers have found on one rank. Each fills in the parts that concern it.
pub struct Facts {
    /// What the rank would choose.
    pub inventory: Inventory,
    /// What the doctor's checks of the host need to know of the NIC.
    pub nic: NicFacts,
    /// The outcomes of the providers' own checks.
    pub findings: Vec<Finding>,
}

impl Default for Facts {
    fn default() -> Self {
        let unknown = || Choice::none("the ranks have not met");
        Self {
            inventory: Inventory {
                port: unknown(),
                gid: unknown(),
                wire_memory: unknown(),
                tcp_address: unknown(),
            },
            nic: NicFacts {
                adapter: None,
                nearness: Err("there is no port".to_owned()),
                registered: None,
            },
            findings: Vec::new(),
        }
    }
}

/// How a rank would reach other nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// Its RDMA adapter and port.
    pub port: Choice,
    /// The index and the address of the GID that it uses with its first peer.
    pub gid: Choice,
    /// Where its wire memory is under RDMA: `gpu` with GPUDirect RDMA, and else `host`.
    pub wire_memory: Choice,
    /// The address at which it takes TCP connections.
    pub tcp_address: Choice,
}

/// Whether a rank's RDMA adapter can work with its GPU.
pub struct NicFacts {
    /// The adapter's name, and the name of its kernel driver.
    pub adapter: Option<(String, Option<String>)>,
    /// Where the adapter lies on PCIe. It is an error if the link would not try GPUDirect RDMA.
    pub nearness: Result<String, String>,
    /// Whether the adapter registered the GPU's memory, if that was tried.
    pub registered: Option<Result<(), String>>,
}

/// Something that a rank has chosen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// `None` if there is nothing to choose.
    pub value: Option<String>,
    /// The variable or the rule that it came from, or why there is none.
    pub why: String,
}

impl Choice {
    /// One that has a value.
    pub fn new(value: impl ToString, why: impl ToString) -> Self {
        Self { value: Some(value.to_string()), why: why.to_string() }
    }

    /// One that has none.
    pub fn none(why: impl ToString) -> Self {
        Self { value: None, why: why.to_string() }
    }
}

/// How a check or a transfer came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Nothing is amiss.
    Ok,
    /// Ferry works, but could be faster.
    Warning,
    /// Something that the job needs does not work.
    Failed,
}

/// The outcome of a check.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    /// How bad it is.
    pub status: Status,
    /// One word for what was checked.
    pub topic: String,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub advice: Option<String>,
}

impl Finding {
    /// One without advice.
    pub fn new(status: Status, topic: &str, detail: impl ToString) -> Self {
        Self { status, topic: topic.to_owned(), detail: detail.to_string(), advice: None }
    }

    /// Adds advice.
    #[must_use]
    pub fn advise(self, advice: impl ToString) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

/// A link that has been probed, and can now be connected for the doctor's test traffic. The methods
/// that take a [`Bootstrap`] are collective, and take the request that the probe was given.
pub trait Trial {
    /// Connects every pair of ranks that can be connected. Returns this rank's connections, unless
    /// the link is unusable here, and the peers that are not among them.
    ///
    /// It calls `progress` now and then, to show that it is not stuck.
    fn connect(
        &mut self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        progress: &dyn Fn(),
    ) -> Result<(Option<TrialLink>, Failures)>;

    /// Prepares a second [`Trial::connect`], with wire memory on the host. The doctor calls it only
    /// after the first has put some rank's wire memory on its GPU.
    fn move_to_host(&mut self, _bootstrap: &mut Bootstrap, _request: &Request) -> Result<()> {
        Ok(())
    }

    /// For each rank, the GB/s that its hardware should give, if the link knows that.
    fn nominal_gbps(&self) -> Option<&[Option<f64>]> {
        None
    }
}

/// The peers that a rank cannot reach, each with the cause. `None` means that the peer has the
/// cause.
pub type Failures = BTreeMap<usize, Option<String>>;

/// A rank's connections in a [`Trial`]: the link's own driver, without a proxy.
pub struct TrialLink {
    /// The driver, which the doctor polls itself.
    pub driver: Box<dyn Driver>,
    /// The memory that the driver sends from and receives into.
    pub wire: WireMemory,
    /// The rank's device.
    pub device: Device,
    /// For [`Driver::wait`].
    pub doorbell: Doorbell,
    /// The number of consecutive puts that it takes to use every path to a peer.
    pub paths: usize,
    /// Whether a rank must also wait for its peers' first puts, of which each sends `paths`. A
    /// socket reports a put as sent once the kernel has it, so only its arrival proves the path.
    /// A libfabric provider may need polling to receive, so a rank must not stop early.
    pub awaits_arrivals: bool,
    /// How long the first puts to a peer may take.
    pub timeout: Duration,
    /// Explains why the puts to a peer have neither completed nor failed in the given time.
    pub explain_silence: Box<dyn Fn(usize, Duration) -> String>,
}

impl TrialLink {
    /// Stores `bytes` at the start of wire memory. No put may be under way.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        wire::store(&self.device, &self.wire, bytes)
    }

    /// Copies out a range of wire memory in which puts have arrived.
    pub fn read(&self, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        wire::load(&self.device, &self.wire, offset, bytes as usize)
    }
}
