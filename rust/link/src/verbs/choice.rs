//! Which port each rank takes, and which GIDs two ranks use. An error here completes a sentence
//! that has already named the rank.

use std::collections::BTreeMap;
use std::fmt;

use ferry_bootstrap::{Bootstrap, Family};
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::sysfs::{Gid, Port, Sysfs, describe_distance};

/// The ranks of this rank's host, and its index among them.
pub fn neighbours(bootstrap: &Bootstrap) -> (Vec<usize>, usize) {
    let (rank, places) = (bootstrap.rank(), bootstrap.places());
    let neighbours: Vec<usize> =
        (0..places.len()).filter(|&other| places[other].host == places[rank].host).collect();
    let local_rank = neighbours.partition_point(|&other| other < rank);
    (neighbours, local_rank)
}

/// The ports that are equally best for a rank, and in order the variables and the rules that have
/// narrowed the choice to them. `local_rank` is the rank's index among the ranks of its host.
pub fn shortlist(
    sysfs: &Sysfs,
    options: &Options,
    gpu: Option<&str>,
    local_rank: usize,
) -> Result<(Vec<Port>, Vec<String>), String> {
    if let Some(setting) = &options.disabled {
        return Err(format!("{setting} turns them off"));
    }
    let all = sysfs.ports();
    if all.is_empty() {
        return Err("its host has no InfiniBand or RoCE adapter".to_owned());
    }
    let mapped = options.mapping.as_ref().map(|(mapping, _)| &mapping[local_rank % mapping.len()]);
    let is_wanted = |port: &Port| {
        options.adapters.iter().all(|(list, _)| list.admits(&port.adapter, Some(port.number)))
            && options.prefix.iter().all(|prefix| port.adapter.starts_with(&prefix.value))
            && mapped
                .is_none_or(|(adapter, number)| (adapter, *number) == (&port.adapter, port.number))
    };
    let mut ports: Vec<Port> = all
        .iter()
        .filter(|port| is_wanted(port) && sysfs.state(port) == "ACTIVE")
        .cloned()
        .collect();
    let mut reasons: Vec<String> = (options.adapters.iter().map(|given| &given.1))
        .chain(options.mapping.iter().map(|given| &given.1))
        .chain(&options.prefix)
        .map(ToString::to_string)
        .collect();
    let states = |ports: &mut dyn Iterator<Item = &Port>| {
        ports.map(|port| format!("{port} is {}", sysfs.state(port))).collect::<Vec<_>>().join(", ")
    };
    if ports.is_empty() {
        let which = match reasons.is_empty() {
            true => String::new(),
            false => format!(" that {} admits", reasons.join(" with ")),
        };
        return Err(format!("no port{which} is active: {}", states(&mut all.iter())));
    }
    let inactive = states(&mut all.iter().filter(|port| is_wanted(port) && !ports.contains(port)));
    if !inactive.is_empty() {
        reasons.push(inactive);
    } else if all.len() == 1 {
        reasons.push("the host's only port".to_owned());
    }
    let mut narrow = |ports: &mut Vec<Port>, rule: &str, is_kept: &dyn Fn(&Port) -> bool| {
        if !ports.iter().all(is_kept) && ports.iter().any(is_kept) {
            ports.retain(is_kept);
            reasons.push(rule.to_owned());
        }
    };
    // A much slower port is taken to be for storage or management, however near it is. So is an
    // Ethernet port on a host that also has InfiniBand.
    let fastest = |ports: &[Port]| ports.iter().map(|port| port.gbps).max().unwrap_or(0);
    let gbps = fastest(&ports);
    narrow(&mut ports, "much slower ports are passed over", &|port| 3 * port.gbps >= gbps);
    narrow(&mut ports, "InfiniBand goes before Ethernet", &|port| port.is_infiniband);
    if let Some(setting) = &options.round_robin {
        reasons.push(format!("by local rank, for {setting}"));
        return Ok((vec![ports.swap_remove(local_rank % ports.len())], reasons));
    }
    let distance = |port: &Port| sysfs.distance(gpu, &port.adapter);
    let least = ports.iter().map(distance).min().expect("a port is left");
    let nearest = format!("the nearest, {}", describe_distance(least));
    narrow(&mut ports, &nearest, &|port| distance(port) == least);
    let gbps = fastest(&ports);
    narrow(&mut ports, "the fastest", &|port| port.gbps == gbps);
    Ok((ports, reasons))
}

/// Whether a port is near enough to a GPU for GPUDirect RDMA.
pub fn is_near(sysfs: &Sysfs, options: &Options, gpu: Option<&str>, port: &Port) -> bool {
    sysfs.distance(gpu, &port.adapter) <= options.gpu_direct_within
}

/// Spreads the ranks of a host over their best ports. In turn, each takes the port that the fewest
/// earlier ranks have taken. A tie goes to the port whose adapter has the fewest.
pub fn spread<'a>(ranks: impl Iterator<Item = &'a Vec<Port>>) -> Vec<&'a Port> {
    let mut taken: Vec<&Port> = Vec::new();
    for best in ranks {
        let load = |port: &&Port| {
            let on_adapter = || taken.iter().filter(|other| other.adapter == port.adapter);
            (on_adapter().filter(|other| other.number == port.number).count(), on_adapter().count())
        };
        let port = best.iter().min_by_key(load).expect("a rank has a port");
        taken.push(port);
    }
    taken
}

/// What a GID reaches. Two ranks use the first kind that both have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    InfiniBand,
    Ipv4,
    Ipv6,
    /// It does not cross a router.
    LinkLocal,
}

impl Kind {
    fn of(port: &Port, gid: &Gid) -> Self {
        match Family::of(gid.address) {
            _ if port.is_infiniband => Self::InfiniBand,
            Family::V4 => Self::Ipv4,
            Family::V6 if gid.address.is_unicast_link_local() => Self::LinkLocal,
            Family::V6 => Self::Ipv6,
        }
    }
}

/// One end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub rank: usize,
    pub port: Port,
    pub gid: Gid,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, port, gid } = self;
        write!(f, "rank {rank} ({port}, GID {} {}, ", gid.index, gid.address.to_canonical())?;
        match Kind::of(port, gid) {
            Kind::InfiniBand => write!(f, "InfiniBand)"),
            Kind::LinkLocal => write!(f, "link-local IPv6, RoCE v{})", gid.version),
            _ => write!(f, "{}, RoCE v{})", Family::of(gid.address), gid.version),
        }
    }
}

/// A rank's port, and its first GID of each kind that its settings admit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub port: Port,
    gids: BTreeMap<Kind, Gid>,
}

impl Addresses {
    pub fn of(sysfs: &Sysfs, options: &Options, port: Port) -> Result<Self, String> {
        let table = sysfs.gids(&port);
        let is_admitted = |gid: &&Gid| match &options.gid_index {
            _ if port.is_infiniband => true,
            Some((index, _)) => gid.index == *index,
            None => {
                gid.version == options.roce_version
                    && options.family.iter().all(|(family, _)| Family::of(gid.address) == *family)
                    && options
                        .range
                        .iter()
                        .all(|(range, _)| range.contains(&gid.address.to_canonical()))
            }
        };
        let gids: BTreeMap<_, _> = table
            .iter()
            .rev()
            .filter(is_admitted)
            .map(|gid| (Kind::of(&port, gid), *gid))
            .collect();
        if !gids.is_empty() {
            return Ok(Self { port, gids });
        }
        let by_address = options
            .family
            .iter()
            .map(|given| &given.1)
            .chain(options.range.iter().map(|given| &given.1));
        let wanted = match &options.gid_index {
            Some((_, setting)) => format!("for {setting}"),
            None => by_address
                .fold(format!("of RoCE v{}", options.roce_version), |text, setting| {
                    format!("{text} with {setting}")
                }),
        };
        let entries: Vec<String> = table
            .iter()
            .map(|gid| format!("{} {} v{}", gid.index, gid.address.to_canonical(), gid.version))
            .collect();
        Err(format!("{port} has no GID {wanted}; its table has [{}]", entries.join(", ")))
    }

    /// The rank's preferred GID, which it uses with any peer that has one of the same kind.
    pub fn first(&self) -> &Gid {
        self.gids.values().next().expect("a rank has a GID")
    }

    /// Why the rank uses `gid`, one of its own.
    pub fn reason_for(&self, gid: &Gid, options: &Options) -> String {
        if self.port.is_infiniband {
            let ignored =
                options.gid_index.iter().map(|given| format!("; {} is for RoCE", given.1));
            return ignored
                .fold("InfiniBand takes the first".to_owned(), |text, more| text + &more);
        }
        let kind = match Kind::of(&self.port, gid) {
            Kind::LinkLocal => "link-local IPv6".to_owned(),
            _ => Family::of(gid.address).to_string(),
        };
        if let Some((_, setting)) = &options.gid_index {
            return format!("{setting}, which is {kind} of RoCE v{}", gid.version);
        }
        let rule = format!("the first {kind} GID of RoCE v{}", gid.version);
        let admitted = (options.family.iter().map(|given| &given.1))
            .chain(options.range.iter().map(|given| &given.1))
            .chain(&options.roce_setting)
            .fold(rule, |text, setting| format!("{text} with {setting}"));
        match Kind::of(&self.port, gid) {
            _ if gid != self.first() => format!("{admitted}, as a peer has no better kind"),
            Kind::Ipv6 if options.family.is_none() && options.range.is_none() => {
                format!("{admitted}, as the port has none of IPv4")
            }
            Kind::LinkLocal => format!("{admitted}, as there is no other; it crosses no router"),
            _ => admitted,
        }
    }

    /// Chooses a GID of the same kind and RoCE version for each end of a connection.
    pub fn pair(ours: (usize, &Self), theirs: (usize, &Self)) -> Result<[Endpoint; 2], String> {
        let endpoint = |(rank, addresses): (usize, &Self), gid: &Gid| Endpoint {
            rank,
            port: addresses.port.clone(),
            gid: *gid,
        };
        let shared = ours.1.gids.iter().find_map(|(kind, own)| {
            Some((own, theirs.1.gids.get(kind).filter(|other| other.version == own.version)?))
        });
        shared.map(|(own, other)| [endpoint(ours, own), endpoint(theirs, other)]).ok_or_else(|| {
            let [ours, theirs] = [ours, theirs].map(|end| endpoint(end, end.1.first()));
            format!(
                "{ours} and {theirs} have no address family in common; give all ranks the same \
                 IB_ADDR_FAMILY, and no IB_GID_INDEX, since an index may mean another address on each host"
            )
        })
    }
}

/// The flow label of one of a connection's queue pairs. RoCE v2 folds it into the UDP source port,
/// by which switches and bonds choose a path. So a connection's labels differ in their low 14 bits.
pub fn flow_label(rank: usize, peer: usize, index: usize) -> u32 {
    let first = fastrand::Rng::with_seed((rank as u64) << 32 | peer as u64).u32(1..(1 << 14) - 128);
    first + index as u32
}
