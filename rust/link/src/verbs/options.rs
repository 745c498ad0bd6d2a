//! The variables that the verbs link honours. docs/clusters.md lists them.

use std::time::Duration;

use ferry_bootstrap::{Family, NameList, Setting, Settings};
use ferry_core::Result;
use ipnet::IpNet;

use crate::rdma::pcie::{self, NamedTopology};
use crate::rdma::ports::wanted_ports;
use crate::rdma::sysfs::Port;

/// The longest that the trial writes may take, however long `IB_TIMEOUT` lets an adapter retry.
const LONGEST_TRIAL: Duration = Duration::from_secs(40);

/// How NCCL spells the default of some numbers.
const UNSET: i64 = -2;

/// Whether the adapter may reorder its writes on PCIe. A signal never overtakes its bytes either
/// way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relaxed {
    Off,
    Required,
    IfAvailable,
}

/// A value with the variable that gave it.
pub type Given<T> = Option<(T, Setting)>;

#[derive(Clone, Debug)]
pub struct Options {
    pub disabled: Option<Setting>,
    pub adapters: Given<NameList>,
    /// Only adapters whose names begin with this are used.
    pub prefix: Option<Setting>,
    /// An adapter and a port for each local rank in turn.
    pub mapping: Given<Vec<(String, u8)>>,
    /// If it is set, local ranks take the adapters round-robin, whatever their distance on PCIe.
    pub round_robin: Option<Setting>,
    pub gid_index: Given<usize>,
    pub family: Given<Family>,
    pub range: Given<IpNet>,
    pub roce_version: u8,
    pub roce_setting: Option<Setting>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub timeout: u8,
    pub retries: u8,
    pub pkey_index: u16,
    pub relaxed: Relaxed,
    pub queue_pairs: usize,
    /// How many ports a rank takes, if a variable says so.
    pub ports: Option<usize>,
    /// Whether queue pairs negotiate their vendor's options.
    pub negotiates: bool,
    /// How far from its adapter a GPU may be, for GPUDirect RDMA.
    pub gpu_direct: pcie::GpuDirectLevel,
    pub gpu_direct_setting: Option<Setting>,
    pub topology: Option<NamedTopology>,
    /// Whether switches route adaptively. By default those of InfiniBand are taken to.
    pub adaptive_routing: Option<bool>,
    /// With adaptive routing, a put of more bytes than this sends its signal separately.
    pub adaptive_threshold: u64,
}

fn given<T>(
    setting: Option<&Setting>,
    parse: impl FnOnce(&Setting) -> Result<T>,
) -> Result<Given<T>> {
    setting.map(|setting| Ok((parse(setting)?, setting.clone()))).transpose()
}

fn parse_mapping(setting: &Setting) -> Result<Vec<(String, u8)>> {
    let entry = |entry: &str| {
        let [name, port, count] = entry.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let count = count.parse().ok().filter(|count| (1..=1024).contains(count))?;
        Some(vec![(name.to_owned(), port.parse().ok()?); count])
    };
    let entries: Option<Vec<_>> = setting.value.split(',').map(entry).collect();
    entries
        .map(|entries| entries.concat())
        .ok_or_else(|| setting.invalid("a list of name:port:count"))
}

/// Parses `IB_ADDR_RANGE`. Users copy NVSHMEM's default, `::/0`, so an empty prefix admits both
/// families. NCCL ignores a malformed block, so a site's settings may have one, and only Ferry's
/// own variable is refused for it.
fn parse_range(setting: &Setting) -> Result<Given<IpNet>> {
    match setting.parse::<IpNet>("a block such as 10.0.0.0/8") {
        Ok(range) => Ok((range.prefix_len() > 0).then(|| (range, setting.clone()))),
        Err(error) if setting.name.starts_with("FERRY_") => Err(error),
        Err(error) => {
            tracing::warn!("ignoring {error}");
            Ok(None)
        }
    }
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        let both = |name| settings.shared(name, Some(name));
        let number = |setting: Option<&Setting>, default, min, max| {
            setting.map_or(Ok(default), |setting| setting.number(min, max))
        };
        let adapters = given(settings.shared("IB_HCA", Some("HCA_LIST")), NameList::parse)?;
        let mut mapping = given(settings.get("NVSHMEM_HCA_PE_MAPPING"), parse_mapping)?;
        if let Some((_, list)) = &adapters
            && let Some((_, ignored)) = mapping.take()
        {
            tracing::warn!("{list} and {ignored} conflict, and Ferry follows the first");
        }
        let (version, level) =
            (both("IB_ROCE_VERSION_NUM"), settings.shared("NET_GDR_LEVEL", None));
        let gid_index = given(both("IB_GID_INDEX"), |setting| setting.number(-1, 255))?;
        let relaxed = match settings.shared("IB_PCI_RELAXED_ORDERING", None) {
            Some(setting) => [Relaxed::Off, Relaxed::Required, Relaxed::IfAvailable]
                [setting.number(0, 2)? as usize],
            None if settings
                .get("NVSHMEM_IB_ENABLE_RELAXED_ORDERING")
                .is_some_and(|setting| !setting.is_on()) =>
            {
                Relaxed::Off
            }
            None => Relaxed::IfAvailable,
        };
        let [adaptive, threshold] = ["IB_ADAPTIVE_ROUTING", "IB_AR_THRESHOLD"]
            .map(|name| number(settings.shared(name, None), UNSET, UNSET, i64::MAX));
        let (adaptive, threshold) = (adaptive?, threshold?);
        // NCCL takes any value past 31 for "wait for ever", which the adapter spells 0.
        let timeout = number(both("IB_TIMEOUT"), 20, 0, 255)? as u8;
        Ok(Self {
            disabled: settings
                .shared("IB_DISABLE", None)
                .filter(|setting| setting.is_on())
                .cloned(),
            adapters,
            prefix: settings.get("NVSHMEM_HCA_PREFIX").cloned(),
            mapping,
            round_robin: settings
                .get("NVSHMEM_ENABLE_NIC_PE_MAPPING")
                .filter(|setting| setting.is_on())
                .cloned(),
            gid_index: gid_index
                .and_then(|(index, setting)| Some((index.try_into().ok()?, setting))),
            family: given(both("IB_ADDR_FAMILY"), Setting::family)?,
            range: both("IB_ADDR_RANGE").map(parse_range).transpose()?.flatten(),
            roce_version: number(version, 2, 1, 2)? as u8,
            roce_setting: version.cloned(),
            service_level: number(both("IB_SL"), 0, -1, 15)?.max(0) as u8,
            traffic_class: number(settings.shared("IB_TC", Some("IB_TRAFFIC_CLASS")), 0, -1, 255)?
                .max(0) as u8,
            timeout: if timeout < 32 { timeout } else { 0 },
            // The adapter has three bits for it, but launch scripts often ask for more.
            retries: number(both("IB_RETRY_CNT"), 7, 0, 255)?.min(7) as u8,
            pkey_index: number(settings.shared("IB_PKEY", None), 0, 0, 0xffff)? as u16,
            relaxed,
            queue_pairs: number(settings.shared("IB_QPS_PER_CONNECTION", None), 2, 1, 128)?.min(8)
                as usize,
            ports: wanted_ports(settings)?,
            negotiates: settings.shared("IB_ECE_ENABLE", None).is_none_or(Setting::is_on),
            gpu_direct: pcie::GpuDirectLevel::read(settings)?,
            gpu_direct_setting: level.cloned(),
            topology: pcie::read_topology(settings)?,
            adaptive_routing: (adaptive != UNSET).then_some(adaptive != 0),
            adaptive_threshold: if threshold == UNSET { 8192 } else { threshold.max(0) as u64 },
        })
    }

    /// The size above which a put on this port sends its signal separately.
    pub fn separate_signal_above(&self, port: &Port) -> u64 {
        let is_adaptive = self.adaptive_routing.unwrap_or(port.is_infiniband);
        if is_adaptive { self.adaptive_threshold } else { u64::MAX }
    }

    /// How long the trial writes may take. It is at most half of the bootstrap's `timeout`, so that
    /// the peers are still waiting when this rank gives up.
    pub fn trial_timeout(&self, timeout: Duration) -> Duration {
        (self.retry_time().min(LONGEST_TRIAL) + Duration::from_secs(1)).min(timeout / 2)
    }

    /// How long an adapter tries before it gives up with status 12.
    pub fn retry_time(&self) -> Duration {
        match self.timeout {
            0 => Duration::MAX,
            timeout => Duration::from_nanos(4096 << timeout) * u32::from(self.retries + 1),
        }
    }
}
