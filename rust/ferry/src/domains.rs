//! Finding out which ranks on different hosts can form one node, because their GPUs are in one NVLink
//! domain, as those of an NVL72 rack are.
//!
//! The ranks of a domain use it only if each of them can exchange bytes with every other through
//! fabric handles. Otherwise each of its hosts is a node, and one rank says why.

use ferry_bootstrap::{Bootstrap, Place, Settings};
use ferry_core::{Error, Result};
use ferry_executor::{Device, FabricHandle, Probe, Shareable, interop};
use serde::{Deserialize, Serialize};

use crate::nodes::is_peer_access_off;

/// Whether a rank may use NVLink between hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Permission {
    /// A variable has turned it off.
    Off,
    /// The caller's option with this name, which is off by default, has not turned it on.
    NotGiven(String),
    IfItWorks,
    /// The variable with this name makes it an error if a domain cannot be used.
    Required(String),
}

impl Permission {
    /// `withheld_by` is the name of a caller's option that is off. A variable that requires NVLink
    /// between hosts overrides that.
    pub fn of(settings: &Settings, withheld_by: Option<&str>) -> Result<Self> {
        let setting = settings.shared("MNNVL_ENABLE", None);
        let value = setting.map(|it| it.number(0, 2).map(|value| (value, it))).transpose()?;
        Ok(match (value, withheld_by) {
            _ if is_peer_access_off(settings) => Self::Off,
            (Some((0, _)), _) => Self::Off,
            (Some((1, setting)), _) => Self::Required(setting.to_string()),
            (_, Some(option)) => Self::NotGiven(option.to_owned()),
            (_, None) => Self::IfItWorks,
        })
    }
}

/// What a rank tells the others before any of them tries the fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Claim {
    /// The name of its domain, or why that is not known.
    domain: Result<Option<String>, String>,
    permission: Permission,
}

/// Which ranks share memory over the fabric.
#[derive(Debug, Default, PartialEq)]
pub struct Domains {
    /// By rank: the first rank of the domain in which it does so.
    pub first_rank: Vec<Option<usize>>,
    /// Why some hosts of one domain are separate nodes, with the cost and the cure.
    pub warning: Option<String>,
}

/// All ranks call it together.
pub fn discover(
    bootstrap: &mut Bootstrap,
    device: &Device,
    permission: Permission,
) -> Result<Domains> {
    let (rank, places, present) =
        (bootstrap.rank(), bootstrap.places().to_vec(), bootstrap.present().to_vec());
    // An absent rank may yet come on any host.
    let may_grow = !bootstrap.absent().is_empty();
    if !may_grow && places.iter().all(|place| place.host == places[0].host) {
        return Ok(Domains { first_rank: vec![None; places.len()], warning: None });
    }
    let domain = if permission == Permission::Off { Ok(None) } else { interop::domain(device) };
    let domain = domain.map(|it| it.map(|it| it.to_string())).map_err(|error| error.to_string());
    let claims = bootstrap.all_gather(&Claim { domain, permission })?;
    let candidates = candidates(&claims, &places, &present, may_grow);
    let mut failures = vec![None; places.len()];
    if !candidates.is_empty() {
        let own = candidates.iter().find(|ranks| ranks.contains(&rank));
        let own = own.filter(|ranks| ranks.iter().all(|&peer| withheld(&claims[peer]).is_none()));
        let failure = try_handles(bootstrap, device, own.map(Vec::as_slice))?;
        failures = bootstrap.all_gather(&failure)?;
    }
    decide(&claims, &places, &present, &candidates, &failures)
        .map_err(|cause| Error::Setup { rank, cause })
}

fn withheld(claim: &Claim) -> Option<&str> {
    if let Permission::NotGiven(option) = &claim.permission { Some(option) } else { None }
}

/// The ranks of each domain that has them on several hosts, or that may. A node id divides a domain
/// as it does a host.
fn candidates(
    claims: &[Claim],
    places: &[Place],
    present: &[usize],
    may_grow: bool,
) -> Vec<Vec<usize>> {
    let key =
        |rank: usize| Some((claims[rank].domain.as_ref().ok()?.as_ref()?, &places[rank].node));
    let mut domains: Vec<Vec<usize>> = Vec::new();
    for &rank in present.iter().filter(|&&rank| key(rank).is_some()) {
        match domains.iter_mut().find(|ranks| key(ranks[0]) == key(rank)) {
            Some(ranks) => ranks.push(rank),
            None => domains.push(vec![rank]),
        }
    }
    domains.retain(|ranks| may_grow || ranks.iter().any(|&rank| places[rank] != places[ranks[0]]));
    domains
}

/// Writes and reads through a fabric handle of each rank of `domain`, and returns why that has failed
/// here. All ranks call it together, and those that have nothing to try pass `None`.
fn try_handles(
    bootstrap: &mut Bootstrap,
    device: &Device,
    domain: Option<&[usize]>,
) -> Result<Option<String>> {
    let rank = bootstrap.rank();
    let exported = domain.map(|_| {
        let probe = Probe::new(device, rank, true)?;
        Ok::<_, Error>((probe.export()?, probe))
    });
    let own = exported.as_ref().and_then(|it| it.as_ref().ok());
    let handles = gather_handles(bootstrap, own.map(|own| &own.0))?;
    let peers = domain.into_iter().flatten().filter(|&&peer| peer != rank);
    let mut peers = peers.filter_map(|&peer| Some((peer, handles[peer]?)));
    let unreached = own.and_then(|(_, probe)| {
        peers.clone().find_map(|(peer, handle)| {
            let error = probe.reach(peer, Shareable::Fabric(handle)).err()?;
            Some(format!(
                "cannot use the memory of rank {peer} ({error}); check the IMEX service with \
                 `nvidia-imex-ctl -N`"
            ))
        })
    });
    let have_failed = bootstrap.all_gather(&unreached.is_some())?;
    Ok(match &exported {
        None => None,
        Some(Err(error)) => Some(format!(
            "gets no fabric handle ({error}); give its user or container a channel in \
             /dev/nvidia-caps-imex-channels"
        )),
        Some(Ok((_, probe))) => {
            let reached_by = probe.reached_by()?;
            let lost = peers.find(|(peer, _)| !have_failed[*peer] && !reached_by.contains(peer));
            unreached.or(lost.map(|(peer, _)| {
                format!("does not get what rank {peer} writes; check `nvidia-smi nvlink --status`")
            }))
        }
    })
}

/// Every rank's fabric handle, if its `own` is one. All ranks call it together.
pub fn gather_handles(
    bootstrap: &mut Bootstrap,
    own: Option<&Shareable>,
) -> Result<Vec<Option<FabricHandle>>> {
    let bytes =
        if let Some(Shareable::Fabric(handle)) = own { handle.to_vec() } else { Vec::new() };
    Ok(bootstrap.all_gather(&bytes)?.into_iter().map(|bytes| bytes.try_into().ok()).collect())
}

/// `failures` has each rank's result of [`try_handles`]. It is an error if a domain cannot be used
/// although some rank requires that.
fn decide(
    claims: &[Claim],
    places: &[Place],
    present: &[usize],
    candidates: &[Vec<usize>],
    failures: &[Option<String>],
) -> Result<Domains, String> {
    let name = |rank: usize| format!("rank {rank} on {}", places[rank].name);
    let (mut first_rank, mut causes) = (vec![None; places.len()], Vec::new());
    for ranks in candidates {
        let cause = ranks.iter().find_map(|&rank| match withheld(&claims[rank]) {
            Some(option) => Some(format!("{} has not been given {option}", name(rank))),
            None => Some(format!("{} {}", name(rank), failures[rank].as_ref()?)),
        });
        match cause {
            Some(cause) => {
                causes.push(format!("the hosts of an NVLink domain are separate nodes: {cause}"))
            }
            None => ranks.iter().for_each(|&rank| first_rank[rank] = Some(ranks[0])),
        }
    }
    causes.extend(present.iter().find_map(|&rank| {
        let error = claims[rank].domain.as_ref().err()?;
        Some(format!("{} uses no NVLink to other hosts: {error}", name(rank)))
    }));
    let required = present.iter().find_map(|&rank| match &claims[rank].permission {
        Permission::Required(setting) => Some(setting),
        _ => None,
    });
    match (causes.first(), required) {
        (Some(cause), Some(setting)) => Err(format!("{cause}; {setting} makes that an error")),
        (cause, _) => {
            let cost = "tokens between those hosts cross the network, which is several times slower \
                        than NVLink; FERRY_MNNVL_ENABLE=0 accepts it";
            Ok(Domains { first_rank, warning: cause.map(|cause| format!("{cause}; {cost}")) })
        }
    }
}
