//! Finding out which ranks can map each other's memory, and mapping it.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use ferry_bootstrap::{Bootstrap, Setting, Settings};
use ferry_core::{Error, Result, Topology};
use ferry_executor::{Device, Part, Probe, Shareable, Window, interop};

use crate::budget::Hardware;
use crate::domains::{self, Domains, Permission};

/// What the ranks have found out about each other's devices.
pub struct Discovery {
    pub topology: Topology,
    /// By rank.
    pub hardware: Vec<Hardware>,
    /// By rank: whether its node shares memory by fabric handles, and so may span hosts.
    pub is_on_fabric: Vec<bool>,
    /// See [`Domains::warning`].
    pub warning: Option<String>,
}

/// Groups the ranks into nodes. All ranks call it together.
///
/// Two ranks share a node if they have the same node id, are on one host or in one NVLink domain, and
/// each one's device can map the other's memory.
pub fn discover(
    bootstrap: &mut Bootstrap,
    device: &Device,
    permission: Permission,
) -> Result<Discovery> {
    let (rank, places) = (bootstrap.rank(), bootstrap.places().to_vec());
    let (present, absent) = (bootstrap.present().to_vec(), bootstrap.absent().clone());
    let mut hardware =
        bootstrap.all_gather(&Hardware::of(interop::capabilities(device), places[rank].host))?;
    absent.keys().for_each(|&rank| hardware[rank] = hardware[rank].for_absent(rank));
    let Domains { first_rank: domain, warning } = domains::discover(bootstrap, device, permission)?;
    let is_apart = |one: usize, other: usize| {
        places[one] == places[other]
            && domain[one].is_none()
            && !hardware[one].is_on(&hardware[other])
    };
    let mut unreachable = vec![Vec::new(); places.len()];
    if present.iter().any(|&one| present.iter().any(|&other| is_apart(one, other))) {
        // A launcher may hide the other GPUs from this process, so the only sure test of peer
        // access is to map a small allocation of each peer's.
        let colocated: Vec<usize> =
            present.iter().copied().filter(|&peer| places[peer] == places[rank]).collect();
        let apart = colocated.iter().filter(|&&peer| is_apart(rank, peer));
        let apart = apart.map(|&peer| (peer, hardware[peer].uuid())).collect();
        let own = out_of_reach(bootstrap, device, &colocated, apart)?;
        unreachable = bootstrap.all_gather(&own)?;
    }
    let stand_in = |rank: usize| *absent.get(&rank).unwrap_or(&rank);
    let topology = Topology::discover(places.len(), |one, other| {
        let [one, other] = [one, other].map(stand_in);
        let are_beside = places[one] == places[other] && !unreachable[one].contains(&other);
        domain[one] == domain[other] && (domain[one].is_some() || are_beside)
    })?;
    let is_on_fabric: Vec<bool> =
        (0..places.len()).map(|rank| domain[stand_in(rank)].is_some()).collect();
    absent
        .keys()
        .filter(|&&rank| is_on_fabric[rank])
        .for_each(|&rank| bootstrap.forget_place_of(rank));
    Ok(Discovery { topology, hardware, is_on_fabric, warning })
}

/// Those of the ranks that are `apart`, each with its GPU, with which this rank cannot exchange bytes
/// through a mapping. All ranks call it together.
fn out_of_reach(
    bootstrap: &mut Bootstrap,
    device: &Device,
    colocated: &[usize],
    apart: BTreeMap<usize, u128>,
) -> Result<Vec<usize>> {
    let (rank, probe) = (bootstrap.rank(), Probe::new(device, bootstrap.rank(), false)?);
    let (is_off, known) =
        (is_peer_access_off(bootstrap.settings()), &interop::capabilities(device).unreachable);
    let mut reached = Vec::new();
    share(bootstrap, colocated, &probe.export()?, false, |peer, theirs| {
        if apart.get(&peer).is_some_and(|gpu| !is_off && !known.contains(gpu)) {
            match probe.reach(peer, theirs) {
                Ok(()) => reached.push(peer),
                Err(error) => tracing::info!(rank, peer, "no peer access: {error}"),
            }
        }
        Ok(())
    })?;
    bootstrap.barrier("try peer access")?;
    let reached_by = probe.reached_by()?;
    Ok(apart
        .into_keys()
        .filter(|peer| !reached.contains(peer) || !reached_by.contains(peer))
        .collect())
}

/// Whether a variable says that no two GPUs may use each other's memory.
pub fn is_peer_access_off(settings: &Settings) -> bool {
    let is_local = |level: &Setting| ["0", "LOC"].contains(&&*level.value.to_uppercase());
    settings.shared("P2P_DISABLE", Some("DISABLE_P2P")).is_some_and(Setting::is_on)
        || settings.shared("P2P_LEVEL", None).is_some_and(is_local)
}

/// Maps the present memory of this node's ranks that are not masked. All ranks call it together,
/// with the same [`Discovery::is_on_fabric`].
pub fn map_windows(
    bootstrap: &mut Bootstrap,
    window: &Window,
    topology: &Topology,
    is_on_fabric: &[bool],
) -> Result<()> {
    let (rank, is_any_on_fabric) = (bootstrap.rank(), is_on_fabric.contains(&true));
    let mut present = topology.ranks_in(topology.node_of(rank)).to_vec();
    present.retain(|&peer| !topology.is_masked(peer));
    for part in [Part::Base, Part::Arena] {
        share(bootstrap, &present, &window.export(part)?, is_any_on_fabric, |peer, theirs| {
            (window.map_peer(topology.local_rank_of(peer), part, theirs))
                .map_err(|error| cannot_map(rank, peer, &error))
        })?;
    }
    Ok(())
}

/// Calls `take` with the handle of each other rank of `subgroup`, whose handles are all of one kind.
/// All ranks call it together. If any of them has a fabric handle, all must gather those.
fn share(
    bootstrap: &mut Bootstrap,
    subgroup: &[usize],
    own: &Shareable,
    is_any_on_fabric: bool,
    mut take: impl FnMut(usize, Shareable<BorrowedFd<'_>>) -> Result<()>,
) -> Result<()> {
    let rank = bootstrap.rank();
    let handles =
        if is_any_on_fabric { domains::gather_handles(bootstrap, Some(own))? } else { Vec::new() };
    if let Shareable::Descriptor(fd) = own {
        return bootstrap
            .exchange_fds(subgroup, fd.as_fd(), |peer, fd| take(peer, Shareable::Descriptor(fd)));
    }
    // The ranks of other nodes may be exchanging descriptors, which begins with a barrier.
    bootstrap.barrier("exchange descriptors")?;
    subgroup.iter().filter(|&&peer| peer != rank).try_for_each(|&peer| {
        let cause = format!("rank {peer} of its node has sent no fabric handle");
        take(peer, Shareable::Fabric(handles[peer].ok_or(Error::Setup { rank, cause })?))
    })
}

pub fn cannot_map(rank: usize, peer: usize, error: &Error) -> Error {
    let cause =
        format!("it cannot map the memory of rank {peer}, as the ranks of a node must: {error}");
    Error::Setup { rank, cause }
}
