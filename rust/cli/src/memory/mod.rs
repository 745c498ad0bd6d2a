//! Refusing a job that cannot fit in memory, before it takes any. On the host its allocations would
//! succeed, and Linux would kill the process, or another one, when it used them.
//!
//! A [`Footprint`] says what a job takes. Each process turns that into [`Claim`]s, and the claims of
//! all processes are added up. Sizes are `f64`, because the largest shapes overflow 64 bits.

mod footprint;
mod host;

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::footprint::{Footprint, RankFootprint, Tensors};
use self::host::HostMemory;

/// What one process needs of one memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    /// It is the same in all processes that share the memory.
    key: String,
    /// Whose memory it is, for the message.
    holder: String,
    available: u64,
    needed: f64,
}

/// Claims of `needed` bytes on the host's memory and on each cgroup's. `name` is the host's, if the
/// job has several processes.
fn host_claims(needed: f64, name: Option<&str>) -> Vec<Claim> {
    let HostMemory { available, cgroups } = HostMemory::read(Path::new("/"));
    let (host, place) = match name {
        Some(name) => (format!("host {name}"), format!(" on {name}")),
        None => ("the host".to_owned(), String::new()),
    };
    let of_cgroups = cgroups.into_iter().map(|cgroup| {
        let (file, limit) = (cgroup.file.display(), cgroup.limit);
        (format!("the cgroup{place} that {file} limits to {limit}"), cgroup.available)
    });
    (available.map(|available| (host, available)).into_iter().chain(of_cgroups))
        .map(|(holder, available)| Claim { key: holder.clone(), holder, available, needed })
        .collect()
}

/// Fails if the claims on any memory add up to more than it has. `subject` is what needs them.
pub fn check(subject: &str, claims: impl IntoIterator<Item = Claim>) -> Result<()> {
    let mut sums: Vec<Claim> = Vec::new();
    for claim in claims {
        match sums.iter_mut().find(|sum| sum.key == claim.key) {
            Some(sum) => sum.needed += claim.needed,
            None => sums.push(claim),
        }
    }
    // The smallest memory comes first, because it is the one that a smaller job must fit.
    sums.sort_by_key(|sum| sum.available);
    for Claim { holder, available, needed, .. } in sums {
        let words = format!(
            "{subject} needs {needed:.0} bytes of memory, and {holder} has {available} available \
             ({:.2} GB and {:.2} GB)",
            needed / 1e9,
            available as f64 / 1e9
        );
        ensure!(needed <= available as f64, words);
        tracing::debug!("{words}");
    }
    Ok(())
}

/// Fails unless this process can have `needed` more bytes of the host's memory.
pub fn check_host(subject: &str, needed: f64) -> Result<()> {
    check(subject, host_claims(needed, None))
}
