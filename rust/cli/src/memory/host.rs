//! How much more memory this process can have before Linux kills it: what the host has available,
//! and what each cgroup around the process has left.

use std::fs;
use std::path::{Path, PathBuf};

/// The bytes that can still be had, counting free swap and caches that Linux would drop.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct HostMemory {
    /// `None` without `/proc`.
    pub available: Option<u64>,
    /// The cgroups that have a limit, from the innermost outwards.
    pub cgroups: Vec<Cgroup>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Cgroup {
    /// The file that sets its limit.
    pub file: PathBuf,
    pub limit: u64,
    pub available: u64,
}

/// The names that one version of cgroups has for things.
struct Version {
    mount: &'static str,
    /// The controllers in the process's line of `/proc/self/cgroup`.
    controller: &'static str,
    /// The files that have the limit and the use.
    memory: [&'static str; 2],
    swap: [&'static str; 2],
    /// Whether the figures for swap count the memory too.
    swap_has_memory: bool,
    /// The lines of `memory.stat` that count towards the use, but that Linux would drop.
    caches: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        mount: "sys/fs/cgroup",
        controller: "",
        memory: ["memory.max", "memory.current"],
        swap: ["memory.swap.max", "memory.swap.current"],
        swap_has_memory: false,
        caches: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Version {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        memory: ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
        swap_has_memory: true,
        caches: &["total_active_file", "total_inactive_file"],
    },
];

/// Version 1 spells "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 62;

impl HostMemory {
    /// Reads `proc` and `sys` under `root`, which is `/` except in tests.
    pub fn read(root: &Path) -> Self {
        let meminfo = text(&root.join("proc/meminfo"));
        let swap = field(&meminfo, "SwapFree:").unwrap_or(0) << 10;
        let mut cgroups = Vec::new();
        for line in text(&root.join("proc/self/cgroup")).lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_named =
                |version: &&Version| controllers.split(',').any(|name| name == version.controller);
            let Some(version) = VERSIONS.iter().find(is_named) else { continue };
            // A container may see only its own cgroup, at the mount point, under the host's path.
            let folders = Path::new(path.trim_start_matches('/')).ancestors();
            let folders = folders.map(|folder| root.join(version.mount).join(folder));
            cgroups.extend(folders.filter_map(|folder| version.read(&folder, swap)));
        }
        Self {
            available: field(&meminfo, "MemAvailable:").map(|kibibytes| (kibibytes << 10) + swap),
            cgroups,
        }
    }
}

impl Version {
    /// `None` if the cgroup has no limit.
    fn read(&self, folder: &Path, free_swap: u64) -> Option<Cgroup> {
        let limit_and_use = |files: [&str; 2]| {
            let [limit, used] =
                files.map(|file| text(&folder.join(file)).trim().parse::<u64>().ok());
            limit.filter(|&limit| limit < NO_LIMIT).map(|limit| (limit, used.unwrap_or(0)))
        };
        let (limit, used) = limit_and_use(self.memory)?;
        let stat = text(&folder.join("memory.stat"));
        let caches: u64 = self.caches.iter().filter_map(|name| field(&stat, name)).sum();
        let left = |limit: u64, used: u64| limit.saturating_sub(used.saturating_sub(caches));
        let memory = left(limit, used);
        let with_swap =
            limit_and_use(self.swap).map_or(u64::MAX, |(limit, used)| match self.swap_has_memory {
                true => left(limit, used),
                false => memory + limit.saturating_sub(used),
            });
        Some(Cgroup {
            file: folder.join(self.memory[0]),
            limit,
            available: with_swap.min(memory + free_swap),
        })
    }
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// The number that follows `name` on its line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;
    use tempfile::TempDir;

    use super::*;

    /// What the host has available, and each cgroup's file, limit and available bytes.
    fn read(files: &[(&str, &str)]) -> (Option<u64>, Vec<(String, u64, u64)>) {
        let root = TempDir::new().unwrap();
        for (name, contents) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, contents).unwrap();
        }
        let HostMemory { available, cgroups } = HostMemory::read(root.path());
        let mount = root.path().join("sys/fs/cgroup");
        let row = |Cgroup { file, limit, available }| {
            (file.strip_prefix(&mount).unwrap().display().to_string(), limit, available)
        };
        (available, cgroups.into_iter().map(row).collect())
    }

    #[gtest]
    fn every_cgroup_with_a_limit_counts_and_its_caches_are_available() {
        let (available, cgroups) = read(&[
            ("proc/meminfo", "MemFree: 5 kB\nMemAvailable:  100 kB\nSwapFree: 1 kB\n"),
            ("proc/self/cgroup", "0::/job/step/task\n"),
            ("sys/fs/cgroup/job/step/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/step/memory.current", "5000\n"),
            (
                "sys/fs/cgroup/job/step/memory.stat",
                "file 4000\ninactive_file 2000\nactive_file 300\n",
            ),
            ("sys/fs/cgroup/job/step/memory.swap.max", "10\n"),
            ("sys/fs/cgroup/job/memory.max", "8000\n"),
            ("sys/fs/cgroup/job/memory.current", "7000\n"),
        ]);
        expect_eq!(available, Some(101 << 10));
        expect_eq!(
            cgroups,
            [
                ("job/step/memory.max".to_owned(), 9000, 6310),
                ("job/memory.max".to_owned(), 8000, 2024)
            ]
        );
    }

    #[gtest]
    fn a_container_of_version_1_sees_its_cgroup_at_the_mount_point() {
        let (_, cgroups) = read(&[
            ("proc/meminfo", "MemAvailable: 100 kB\nSwapFree: 50 kB\n"),
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/a\n0::/\n"),
            ("sys/fs/cgroup/memory/docker/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "6000\n"),
            ("sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", "3500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 700\n"),
        ]);
        expect_eq!(cgroups, [("memory/memory.limit_in_bytes".to_owned(), 4000, 3200)]);
    }

    #[gtest]
    fn without_proc_nothing_is_known() {
        expect_eq!(read(&[]), (None, Vec::new()));
    }
}
