//! Which GIDs two ranks use. An error here completes a sentence that has already named the rank.

use std::collections::BTreeMap;
use std::fmt;

use ferry_bootstrap::Family;
use serde::{Deserialize, Serialize};

use super::options::Options;
use crate::rdma::sysfs::{Gid, Port, Sysfs};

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
