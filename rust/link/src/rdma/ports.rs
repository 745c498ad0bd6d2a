//! Dividing a host's ports among its ranks.

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::Result;

use super::sysfs::Port;

/// The most ports that a rank uses.
pub const MOST_PORTS: usize = 4;

/// `FERRY_PORTS_PER_RANK`, if it is set.
pub fn wanted_ports(settings: &Settings) -> Result<Option<usize>> {
    let count = settings.get("FERRY_PORTS_PER_RANK").map(|it| it.number(1, MOST_PORTS as i64));
    Ok(count.transpose()?.map(|count| count as usize))
}

/// The ranks of this rank's host, and its index among them.
pub fn neighbours(bootstrap: &Bootstrap) -> (Vec<usize>, usize) {
    let (rank, places) = (bootstrap.rank(), bootstrap.places());
    let neighbours: Vec<usize> =
        (0..places.len()).filter(|&other| places[other].host == places[rank].host).collect();
    let local_rank = neighbours.partition_point(|&other| other < rank);
    (neighbours, local_rank)
}

/// How many ports of `own` a rank can have to itself, and at least 1. `host` has the best ports of
/// each rank of its host.
pub fn fair_share(own: &[Port], host: &[&[Port]]) -> usize {
    let rivals = host.iter().filter(|other| other.iter().any(|port| own.contains(port))).count();
    (own.len() / rivals.max(1)).clamp(1, MOST_PORTS)
}

/// Gives each rank of a host `count` of its best ports, or all that it has. In turn, each takes a port
/// that the fewest have taken before. A tie goes to the port whose adapter has the fewest.
pub fn spread<'a>(host: &[&'a [Port]], count: usize) -> Vec<Vec<&'a Port>> {
    let mut taken: Vec<Vec<&Port>> = vec![Vec::new(); host.len()];
    for (rank, best) in (0..count).flat_map(|_| host.iter().enumerate()) {
        let load = |port: &&Port| {
            let on_adapter =
                || taken.iter().flatten().filter(|other| other.adapter == port.adapter);
            (on_adapter().filter(|other| other.number == port.number).count(), on_adapter().count())
        };
        let port = best.iter().filter(|port| !taken[rank].contains(port)).min_by_key(load);
        taken[rank].extend(port);
    }
    taken
}
