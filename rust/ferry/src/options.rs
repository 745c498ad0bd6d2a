//! A group's settings. Each comes from an argument, or else from an environment variable, or else
//! has a default.

use std::str::FromStr;
use std::time::Duration;

use ferry_bootstrap::Setting;
use ferry_core::{Error, Result, Topology, WindowLayout, WireLayout, abi, check_limit};
use ferry_executor::{Device, DeviceKind};
use ferry_link::{Link, link_choices};
use ferry_low_latency::{LowLatencyOptions, ReturnPath, Slots};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_ARENA_BYTES: usize = 1 << 30;
const DEFAULT_STAGING_BYTES: usize = 32 << 20;
/// Across nodes, staging must hold rows from every rank at once, so its default grows with the
/// ranks.
const STAGING_BYTES_PER_RANK: usize = 3 << 20;
/// In a node as large as a rack, combine needs about this much for rings of two rows from each peer.
const NODE_STAGING_BYTES_PER_RANK: usize = 3 << 19;
const MOST_DEFAULT_STAGING_BYTES: usize = 384 << 20;
/// The least staging of a group that expects small calls. It still serves large ones, in more rounds.
const SMALL_STAGING_BYTES: usize = 8 << 20;

/// What errors call a group with [`GroupOptions::invariant`].
pub(crate) const INVARIANT: &str = "a group with invariant results";

/// Where things lie in a rank's memory.
pub(crate) struct Layouts {
    pub window: WindowLayout,
    /// `None` on one node.
    pub wire: Option<WireLayout>,
    pub slots: Option<Slots>,
}

/// The bytes that each rank of a group allocates. [`GroupOptions::cluster_bytes`] computes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterBytes {
    /// The window: the memory on the rank's device that its node maps. See
    /// [`GroupOptions::window_bytes`].
    pub window: usize,
    /// Wire memory: the buffers that the link between nodes sends from and receives into. They are
    /// on the GPU with GPUDirect RDMA or NVSHMEM, and otherwise in pinned host memory.
    pub wire: usize,
}

/// How to set up a group. All ranks must choose the same options, except for the size of the arena
/// and the timeout.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GroupOptions {
    pub(crate) sms: Option<usize>,
    pub(crate) link_gbps: Option<f64>,
    arena_bytes: Option<usize>,
    staging_bytes: Option<usize>,
    timeout: Option<Duration>,
    low_latency: Option<LowLatencyOptions>,
    link: Option<Link>,
    pub(crate) masking: bool,
    needs_majority: Option<bool>,
    pub(crate) is_invariant: bool,
    /// See [`interop::lent_by_framework`](crate::interop::lent_by_framework).
    pub(crate) is_lent_by_framework: bool,
    /// See [`interop::expecting_bytes`](crate::interop::expecting_bytes).
    pub(crate) expected_bytes: Option<usize>,
    /// See [`interop::without_mnnvl`](crate::interop::without_mnnvl).
    pub(crate) mnnvl_withheld_by: Option<&'static str>,
    /// See [`emulation::for_played_peers`](crate::interop::emulation::for_played_peers).
    pub(crate) has_played_peers: bool,
}

impl GroupOptions {
    /// The SM budget: the most SMs that a call takes, from 1 to 128. By default it is just enough
    /// to reach the bandwidth of [`GroupOptions::link_gbps`], and low-latency calls take up to half
    /// of the GPU instead.
    ///
    /// Ferry lowers it to the GPU's SMs divided by the ranks that share the GPU. Across nodes it
    /// also lowers it to half of the GPU.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The bandwidth, in GB/s in one direction, that the default SM budget is to reach. By default
    /// it is that of the GPU's NVLink. If all ranks are on one GPU, it is one rank's part of that
    /// GPU's memory bandwidth.
    pub fn link_gbps(self, gbps: f64) -> Self {
        Self { link_gbps: Some(gbps), ..self }
    }

    /// Gives the group an arena of its own with this size, from which
    /// [`Group::lend`](crate::Group::lend) allocates. 0 turns lending off.
    ///
    /// By default the groups of a device share one arena of `FERRY_ARENA_BYTES`, or 1 GiB.
    pub fn arena_bytes(self, bytes: usize) -> Self {
        Self { arena_bytes: Some(bytes), ..self }
    }

    /// The size of the buffer through which normal mode copies rows that are not lent. It is at
    /// least 64 KiB, and by default 32 MiB or 1.5 MiB for each rank, whichever is more. It must
    /// hold three rows. A larger batch passes through it in rounds, so it serves any number of
    /// tokens. On one node, a rank also has two eager buffers for planning and for small batches,
    /// each normally a quarter of this size.
    ///
    /// Across nodes it must hold three rows for each rank, and wire memory takes as much again. The
    /// default is then 3 MiB for each rank, from 32 to 384 MiB.
    pub fn staging_bytes(self, bytes: usize) -> Self {
        Self { staging_bytes: Some(bytes), ..self }
    }

    /// How long to wait for a peer that is not known to be gone. By default `FERRY_TIMEOUT`
    /// seconds, or 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Reserves the slots for low-latency calls. Without it, a group refuses them.
    pub fn low_latency(self, options: LowLatencyOptions) -> Self {
        Self { low_latency: Some(options), ..self }
    }

    /// What carries tokens between nodes. By default `FERRY_LINK`, or [`Link::Auto`].
    pub fn link(self, link: Link) -> Self {
        Self { link: Some(link), ..self }
    }

    /// Lets the group carry on without a rank that it loses. See
    /// [`Group::recover`](crate::Group::recover).
    ///
    /// Across nodes, any rank may then have to forward tokens for its whole node. So each keeps the
    /// memory for that, and a control connection to every other rank. On the CPU, masking turns
    /// lending off.
    pub fn masking(self, masking: bool) -> Self {
        Self { masking, ..self }
    }

    /// With masking, lets only the larger side go on when the network splits. The other side gets
    /// [`Error::Masked`]. By default `FERRY_NEEDS_MAJORITY`, or off, and then each side masks the
    /// other and goes on.
    ///
    /// The larger side is the one on more hosts, or else the one with more ranks, or else the one
    /// with the lowest rank. A group cannot tell dead hosts from a split, so it also stops if it
    /// loses its larger side at once.
    pub fn needs_majority(self, needs_majority: bool) -> Self {
        Self { needs_majority: Some(needs_majority), ..self }
    }

    /// Makes a token's combined result depend only on its own rows and weights: not on where the experts
    /// are, the number of ranks or nodes, the link, the mode, or the rest of the batch. The token must not
    /// name an expert twice.
    ///
    /// Every normal-mode combine then [rounds once](crate::CombineOptions::round_once). The group refuses
    /// what would break the promise: a combine with a row per token or in FP8, and
    /// [`ReturnPath::NodeSums`].
    pub fn invariant(self, is_invariant: bool) -> Self {
        Self { is_invariant, ..self }
    }

    /// The bytes that each of `ranks` ranks on one node allocates for the group: signals,
    /// staging, the eager buffers, the low-latency slots and the arena. A GPU rounds them up to its
    /// page size, and groups that share an arena allocate it only once.
    pub fn window_bytes(&self, ranks: usize) -> Result<usize> {
        Ok(self.cluster_bytes(&[ranks])?.window)
    }

    /// The bytes that each rank allocates in a group whose nodes have these numbers of ranks.
    pub fn cluster_bytes(&self, node_sizes: &[usize]) -> Result<ClusterBytes> {
        let Layouts { window, wire, .. } =
            self.layouts(&self.applied_to(Topology::of_sizes(node_sizes)?))?;
        Ok(ClusterBytes { window: window.bytes(), wire: wire.map_or(0, |wire| wire.bytes) })
    }

    pub(crate) fn shares_arena(&self) -> bool {
        self.arena_bytes.is_none()
    }

    pub(crate) fn applied_to(&self, topology: Topology) -> Topology {
        if self.masking { topology.masking(Default::default()) } else { topology }
    }

    /// The layouts of a rank on `device`, in a group whose ranks expect at most `expected_bytes`.
    pub(crate) fn layouts_on(
        &self,
        device: &Device,
        topology: &Topology,
        expected_bytes: Option<usize>,
    ) -> Result<Layouts> {
        let lends = !self.masking || device.kind() != DeviceKind::Cpu;
        let arena_bytes = if lends { self.arena_bytes } else { Some(0) };
        Self { arena_bytes, expected_bytes, ..self.clone() }.layouts(topology)
    }

    fn layouts(&self, topology: &Topology) -> Result<Layouts> {
        let slots = |options| Slots::new(&options, topology, default_return_path()?);
        let slots = self.low_latency.map(slots).transpose()?;
        if self.is_invariant && slots.is_some_and(|it| it.return_path == ReturnPath::NodeSums) {
            return Err(Error::invalid(INVARIANT, "it cannot have the return path node-sums"));
        }
        let arena = match self.arena_bytes {
            Some(bytes) => bytes,
            None => variable("FERRY_ARENA_BYTES", "a number of bytes", Some)?
                .unwrap_or(DEFAULT_ARENA_BYTES),
        };
        let is_internode = topology.nodes() > 1;
        let usual = DEFAULT_STAGING_BYTES.max(topology.ranks() * NODE_STAGING_BYTES_PER_RANK);
        let staging = self.staging_bytes.unwrap_or(match self.expected_bytes {
            _ if is_internode => (topology.ranks() * STAGING_BYTES_PER_RANK)
                .clamp(DEFAULT_STAGING_BYTES, MOST_DEFAULT_STAGING_BYTES),
            // An eager buffer is a quarter of the staging, and so holds the expected call.
            Some(bytes) => {
                bytes.saturating_mul(4).clamp(SMALL_STAGING_BYTES, usual).next_multiple_of(1 << 20)
            }
            None => usual,
        });
        let node_ranks = topology.ranks().min(abi::MAX_NODE_RANKS as usize);
        let window = |wire| {
            WindowLayout::new(
                wire,
                node_ranks,
                staging,
                slots.map_or(0, |slots| slots.bytes()),
                arena,
            )
        };
        // This checks the sizes, before the wire layout does arithmetic on them that could
        // overflow.
        window(None)?;
        let wire = is_internode.then(|| {
            WireLayout::new(topology, staging, slots.map(|slots| slots.wire).unwrap_or_default())
        });
        Ok(Layouts { window: window(wire.as_ref())?, wire, slots })
    }

    pub(crate) fn resolved_link(&self) -> Result<Link> {
        match self.link {
            Some(link) => Ok(link),
            None => Ok(variable("FERRY_LINK", &link_choices(), Some)?.unwrap_or_default()),
        }
    }

    pub(crate) fn resolved_timeout(&self) -> Result<Duration> {
        let positive =
            |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero());
        match self.timeout {
            Some(Duration::ZERO) => Err(Error::invalid("the timeout", "it is 0")),
            Some(timeout) => Ok(timeout),
            None => Ok(variable("FERRY_TIMEOUT", "a positive number of seconds", positive)?
                .unwrap_or(DEFAULT_TIMEOUT)),
        }
    }

    /// The variable is only for groups with masking, since a process may have others too.
    pub(crate) fn resolved_needs_majority(&self) -> Result<bool> {
        match (self.needs_majority, self.masking) {
            (Some(true), false) => {
                Err(Error::invalid("needs_majority", "it needs masking, which is off"))
            }
            (None, true) => {
                let switch = |value: u8| (value <= 1).then_some(value == 1);
                Ok(variable("FERRY_NEEDS_MAJORITY", "0 or 1", switch)?.unwrap_or(false))
            }
            (chosen, _) => Ok(chosen.unwrap_or(false)),
        }
    }

    pub(crate) fn check_budget(&self) -> Result<()> {
        self.sms.map(check_sms).transpose()?;
        match self.link_gbps {
            Some(gbps) if !(gbps.is_finite() && gbps > 0.0) => {
                Err(Error::invalid("link_gbps", format!("{gbps} is not a positive number")))
            }
            _ => Ok(()),
        }
    }
}

/// The return path of a group whose options name none.
pub fn default_return_path() -> Result<ReturnPath> {
    Ok(variable("FERRY_RETURN_PATH", "direct, rail or node-sums", Some)?.unwrap_or_default())
}

pub(crate) fn check_sms(sms: usize) -> Result<u32> {
    check_limit("the SM budget", sms, 1, abi::MAX_CHANNELS)
}

fn variable<T: FromStr, U>(
    name: &str,
    expected: &str,
    convert: impl Fn(T) -> Option<U>,
) -> Result<Option<U>> {
    let read = |setting: Setting| {
        convert(setting.parse(expected)?).ok_or_else(|| setting.invalid(expected))
    };
    Setting::from_env(name).map(read).transpose()
}
