//! Which port each rank takes, and which GIDs two ranks use. Errors are in words that follow the rank.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use ferry_bootstrap::Family;
use serde::{Deserialize, Serialize};

use super::options::Options;
use super::sysfs::{Gid, Port, Sysfs};

/// The ports that are best for a rank, all equally so. `local_rank` counts the ranks of its host.
pub fn best_ports(
    sysfs: &Sysfs,
    options: &Options,
    gpu: Option<&str>,
    local_rank: usize,
) -> Result<Vec<Port>, String> {
    let all = sysfs.ports();
    if all.is_empty() {
        return Err("its host has no InfiniBand or RoCE adapter".to_owned());
    }
    let mapped = options.mapping.as_ref().map(|(mapping, _)| &mapping[local_rank % mapping.len()]);
    let is_wanted = |port: &Port| {
        options.adapters.iter().all(|(list, _)| list.admits(&port.adapter, Some(port.number)))
            && port.adapter.starts_with(&options.prefix)
            && mapped
                .is_none_or(|(adapter, number)| (adapter, *number) == (&port.adapter, port.number))
    };
    let mut ports: Vec<Port> = all
        .iter()
        .filter(|port| is_wanted(port) && sysfs.state(port) == "ACTIVE")
        .cloned()
        .collect();
    if ports.is_empty() {
        let setting = options
            .adapters
            .as_ref()
            .map(|given| &given.1)
            .or(options.mapping.as_ref().map(|given| &given.1));
        let states: Vec<String> =
            all.iter().map(|port| format!("{port} is {}", sysfs.state(port))).collect();
        let which = setting.map(|setting| format!(" that {setting} admits")).unwrap_or_default();
        return Err(format!("no port{which} is active: {}", states.join(", ")));
    }
    // A much slower port is for storage or management, however near. So is Ethernet beside
    // InfiniBand.
    let fastest = ports.iter().map(|port| port.gbps).max().unwrap_or(0);
    ports.retain(|port| 3 * port.gbps >= fastest);
    if ports.iter().any(|port| port.is_infiniband) {
        ports.retain(|port| port.is_infiniband);
    }
    if options.round_robin {
        return Ok(vec![ports.swap_remove(local_rank % ports.len())]);
    }
    let merit = |port: &Port| (sysfs.distance(gpu, &port.adapter), Reverse(port.gbps));
    let best = ports.iter().map(merit).min();
    Ok(ports.into_iter().filter(|port| Some(merit(port)) == best).collect())
}

/// Gives each rank of a host the one of its best ports that the fewest before it have, and of those
/// the one whose adapter the fewest have.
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

    /// The two ends of a connection.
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
            let [ours, theirs] = [ours, theirs].map(|end| endpoint(end, end.1.gids.values().next().expect("a rank has a GID")));
            format!(
                "{ours} and {theirs} have no address family in common; give all ranks the same \
                 IB_ADDR_FAMILY, and no IB_GID_INDEX, since an index may mean another address on each host"
            )
        })
    }
}

/// The flow label of one of a connection's queue pairs. RoCE v2 folds it into the UDP source port,
/// by which switches and bonds choose a path, so those of a connection differ in their low 14 bits.
pub fn flow_label(rank: usize, peer: usize, index: usize) -> u32 {
    let first = fastrand::Rng::with_seed((rank as u64) << 32 | peer as u64).u32(1..(1 << 14) - 128);
    first + index as u32
}
