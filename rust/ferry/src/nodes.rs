//! Finding out which ranks can map each other's memory.

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, Topology};
use ferry_executor::{Device, Probe, interop};

use crate::budget::Hardware;

/// Groups the ranks into nodes, and also returns each rank's hardware. All ranks call it together.
///
/// Two ranks share a node if they have the same host and node id, and each one's device can map the
/// other's memory.
pub fn discover(bootstrap: &mut Bootstrap, device: &Device) -> Result<(Topology, Vec<Hardware>)> {
    let (rank, places) = (bootstrap.rank(), bootstrap.places().to_vec());
    let hardware =
        bootstrap.all_gather(&Hardware::of(interop::capabilities(device), places[rank].host))?;
    let is_apart = |one: usize, other: usize| {
        places[one] == places[other] && !hardware[one].is_on(&hardware[other])
    };
    let mut unreachable = vec![Vec::new(); places.len()];
    if (0..places.len()).any(|one| (0..one).any(|other| is_apart(one, other))) {
        // A launcher may hide the other GPUs from this process, so the only sure test of peer
        // access is to map a small allocation of each peer's.
        let probe = Probe::new(device)?;
        let disabled = bootstrap
            .settings()
            .shared("P2P_DISABLE", Some("DISABLE_P2P"))
            .is_some_and(|setting| setting.is_on());
        let known = &interop::capabilities(device).unreachable;
        let colocated: Vec<usize> =
            (0..places.len()).filter(|&peer| places[peer] == places[rank]).collect();
        let mut own = Vec::new();
        bootstrap.exchange_fds(&colocated, probe.fd(), |peer, fd| {
            if is_apart(rank, peer)
                && (disabled || known.contains(&hardware[peer].uuid()) || probe.reach(fd).is_err())
            {
                tracing::info!(rank, peer, "no peer access, so the two count as separate nodes");
                own.push(peer);
            }
            Ok(())
        })?;
        unreachable = bootstrap.all_gather(&own)?;
    }
    let topology = Topology::discover(places.len(), |one, other| {
        places[one] == places[other] && !unreachable[one].contains(&other)
    })?;
    Ok((topology, hardware))
}
