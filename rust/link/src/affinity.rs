//! Keeping a proxy thread on the NUMA node of its NIC.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores near an adapter or an interface, given its folder in sysfs.
pub fn cores_near(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join("device/local_cpulist")).ok()
}

/// The cores near the interface that has this address.
pub fn cores_near_address(address: IpAddr) -> Option<String> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let interface = interfaces.iter().find(|interface| interface.ip() == address.to_canonical())?;
    cores_near(&Path::new("/sys/class/net").join(&interface.name))
}

/// The cores in a list such as `0-3,8`.
fn parse(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

/// Confines this thread to those of `cores` that its affinity already allows, unless there are
/// none.
pub fn move_to(cores: &str) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut near = CpuSet::new();
    parse(cores)
        .filter(|&core| core < CpuSet::MAX_CPU && allowed.is_set(core))
        .for_each(|core| near.set(core));
    if near.count() > 0 {
        // A failure only makes the proxy slower.
        let _ = sched_setaffinity(None, &near);
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_thread_stays_within_what_it_was_allowed() {
        expect_eq!(parse("0-2,8\n").collect::<Vec<_>>(), [0, 1, 2, 8]);
        let allowed = sched_getaffinity(None).unwrap();
        let first = (0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap();
        move_to("100000");
        expect_eq!(sched_getaffinity(None).unwrap().count(), allowed.count());
        move_to(&format!("{first},100000"));
        expect_eq!(sched_getaffinity(None).unwrap().count(), 1);
    }
}
