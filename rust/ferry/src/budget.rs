//! The SMs, shared memory and L2 that a group's kernels may use. Every rank computes this budget
//! from the same descriptions of all ranks' hardware, so all get the same.

use std::collections::HashMap;
use std::slice;

use ferry_core::abi;
use ferry_executor::{Budget, Capabilities, DeviceKind};
use serde::{Deserialize, Serialize};

use crate::interop::emulation;

/// The GB/s that one SM moves on the slowest path, which is a weighted combine with a row per
/// expert. See docs/performance.md.
const GBPS_PER_SM: f64 = 19.0;
/// The same for an A100, which has no TMA and a slower clock. docs/performance.md derives it.
const AMPERE_GBPS_PER_SM: f64 = 10.0;

/// NVLink's GB/s in one direction, by the words in a GPU's name. The first row that fits counts. A card
/// in a PCIe slot has a bridge to one neighbour at most, so it has no figure.
const NVLINK_GBPS: [(&[&str], Option<f64>); 5] = [
    (&["PCIE", "NVL"], None),
    (&["A800", "H800"], Some(200.0)),
    (&["A100"], Some(300.0)),
    (&["H100", "H200", "H20"], Some(450.0)),
    (&["B200", "B300", "GB200", "GB300"], Some(900.0)),
];

/// NVLink's GB/s in one direction on the GPU with this product name, if that is known.
pub fn nvlink_gbps(name: &str) -> Option<f64> {
    let name = name.to_uppercase();
    let is_named = |word: &&str| name.split([' ', '-']).any(|part| part == *word);
    NVLINK_GBPS.iter().find(|(words, _)| words.iter().any(is_named))?.1
}

/// One rank's device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hardware {
    pub is_gpu: bool,
    /// The GPU's UUID in two halves, because not every JSON reader takes a `u128`.
    uuid: [u64; 2],
    host: u64,
    sms: usize,
    shared_bytes: usize,
    cache_bytes: usize,
    memory_gbps: u32,
    generation: usize,
    nvlink_gbps: Option<f64>,
    /// See [`emulation::OWN_GPU`].
    acts_alone: bool,
    /// The kernels' build, if the driver has compiled it from PTX.
    pub from_ptx: Option<String>,
}

impl Hardware {
    pub fn of(device: &Capabilities, host: u64) -> Self {
        Self {
            is_gpu: device.kind == DeviceKind::Cuda,
            uuid: [device.uuid as u64, (device.uuid >> 64) as u64],
            host,
            sms: device.sms,
            shared_bytes: device.shared_bytes,
            cache_bytes: device.cache_bytes,
            memory_gbps: device.memory_gbps as u32,
            generation: device.generation,
            nvlink_gbps: nvlink_gbps(&device.name),
            acts_alone: device.kind == DeviceKind::Cuda && emulation::is_on(emulation::OWN_GPU),
            from_ptx: device
                .image
                .filter(|image| image.is_from_ptx())
                .map(|image| image.to_string()),
        }
    }

    /// What to expect of the device of an absent rank: one like this, which it has to itself.
    pub fn for_absent(&self, rank: usize) -> Self {
        Self { uuid: [rank as u64, u64::MAX], ..self.clone() }
    }

    /// Whether both are the same GPU, or the CPU of the same host.
    pub fn is_on(&self, other: &Self) -> bool {
        self.key() == other.key()
    }

    pub fn uuid(&self) -> u128 {
        u128::from(self.uuid[1]) << 64 | u128::from(self.uuid[0])
    }

    /// Identifies the device. A GPU's key leaves out the host, because containers count as hosts
    /// and may share a GPU.
    fn key(&self) -> (u128, u64) {
        (self.uuid(), if self.is_gpu { 0 } else { self.host })
    }

    /// The bandwidth to a peer's GPU. One whose NVLink is not known gets an H100's, so that the SMs
    /// do not hold it back.
    fn peer_gbps(&self) -> f64 {
        self.nvlink_gbps.unwrap_or(450.0)
    }

    fn gbps_per_sm(&self) -> f64 {
        if self.generation == 8 { AMPERE_GBPS_PER_SM } else { GBPS_PER_SM }
    }
}

/// Returns the largest budget that all ranks can have at once, and the default number of SMs, which
/// is just enough to reach `link_gbps` or else the bandwidth between the ranks' devices.
pub fn agree(ranks: &[Hardware], nodes: usize, link_gbps: Option<f64>) -> (Budget, u32) {
    let mut counts = HashMap::new();
    ranks.iter().for_each(|rank| *counts.entry(rank.key()).or_insert(0) += 1);
    let sharers = |rank: &Hardware| -> usize { counts[&rank.key()] };
    let least = |of: &dyn Fn(&Hardware) -> usize| ranks.iter().map(of).min().unwrap_or(0) as u32;
    // Across nodes the blocks of a kernel wait for each other, so all of them must fit on the GPU
    // beside other kernels. Such a group therefore gets at most half of the SMs.
    let most_sms =
        least(&|rank| if rank.is_gpu { rank.sms / sharers(rank).max(nodes.min(2)) } else { 1 });
    // Only half of a GPU's L2 is counted, because the other half is far from any given SM and
    // tensors stream through it too. CPU ranks that share a core get a large figure, because they
    // lose more by switching between rounds than by missing its cache.
    let cache_bytes = least(&|rank| match rank.is_gpu {
        true if rank.acts_alone => rank.cache_bytes / 2,
        true => rank.cache_bytes / 2 / sharers(rank),
        false if sharers(rank) > rank.sms => 8 << 20,
        false => rank.cache_bytes / rank.sms / 2,
    });
    let budget = Budget {
        sms: most_sms.clamp(1, abi::MAX_CHANNELS),
        shared_bytes: least(&|rank| rank.shared_bytes),
        cache_bytes,
        resident_sms: least(&|rank| rank.sms / 2).max(1),
        is_eager: true,
    };
    let first = &ranks[0];
    let gbps = link_gbps.unwrap_or(match sharers(first) == ranks.len() && !first.acts_alone {
        true => f64::from(first.memory_gbps) / ranks.len().max(2) as f64,
        false => first.peer_gbps(),
    });
    // The default is even, because SMs come in pairs and other kernels' thread block clusters need
    // both.
    (
        budget,
        ((gbps / first.gbps_per_sm() / 2.0).ceil() as u32).saturating_mul(2).clamp(1, budget.sms),
    )
}

/// Checks that a newcomer's GPU can run the kernels of a group that has `budget`.
pub fn check_fits(device: &Hardware, nodes: usize, budget: &Budget) -> Result<(), String> {
    let own = agree(slice::from_ref(device), nodes, None).0;
    let fits = own.sms >= budget.sms
        && own.resident_sms >= budget.resident_sms
        && own.shared_bytes >= budget.shared_bytes;
    if fits || !device.is_gpu {
        return Ok(());
    }
    Err(format!(
        "its GPU has {} SMs with {} bytes of shared memory, and the group's kernels need {} with {}",
        device.sms,
        device.shared_bytes,
        budget.sms.max(2 * budget.resident_sms),
        budget.shared_bytes
    ))
}

/// The SMs of a low-latency call whose caller has set no budget, given the largest budget.
///
/// Nothing else runs during a decoding step, so it takes the largest grid that still does both
/// halves in one kernel. A split call takes the same. The ranks of a node must agree on the grid,
/// and none of them knows whether its peers split a dispatch.
pub fn default_low_latency_sms(largest: &Budget) -> u32 {
    largest.sms.min(largest.resident_sms)
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn hopper(uuid: u64, sms: usize) -> Hardware {
        let (shared_bytes, cache_bytes) = (227 << 10, 50 << 20);
        Hardware {
            is_gpu: true,
            uuid: [uuid, 0],
            host: 0,
            sms,
            shared_bytes,
            cache_bytes,
            memory_gbps: 3352,
            generation: 9,
            nvlink_gbps: Some(450.0),
            acts_alone: false,
            from_ptx: None,
        }
    }

    #[gtest]
    fn a_newcomer_needs_a_gpu_as_large_as_the_smallest_of_the_group() {
        let budget = agree(&[hopper(0, 132), hopper(1, 114)], 2, None).0;
        expect_eq!(check_fits(&hopper(2, 114), 2, &budget), Ok(()));
        let error = check_fits(&hopper(2, 78), 2, &budget);
        expect_that!(
            error,
            err(all!(contains_substring("78 SMs"), contains_substring("need 114")))
        );
        let small = Hardware { shared_bytes: 99 << 10, ..hopper(2, 188) };
        expect_that!(check_fits(&small, 2, &budget), err(contains_substring("101376 bytes")));
    }

    #[gtest]
    fn the_default_fills_the_link() {
        let node: Vec<_> = (0..8).map(|gpu| hopper(gpu, 132)).collect();
        expect_eq!(agree(&node, 1, None).1, 24);
        expect_eq!(agree(&node, 1, Some(50.0)).1, 4);
        expect_eq!(agree(&node, 1, Some(1e12)).1, 128);
        expect_eq!(agree(&node, 2, Some(1e12)).1, 66);
    }

    #[gtest]
    fn each_gpu_gets_the_sms_that_its_nvlink_needs() {
        let sms = |name, generation| {
            let gpu =
                |uuid| Hardware { generation, nvlink_gbps: nvlink_gbps(name), ..hopper(uuid, 108) };
            agree(&[gpu(0), gpu(1)], 1, None).1
        };
        expect_eq!(sms("NVIDIA A100-SXM4-80GB", 8), 30);
        expect_eq!(sms("NVIDIA H800", 9), 12);
        expect_eq!(sms("NVIDIA GB200", 10), 48);
        expect_eq!(sms("NVIDIA H100 PCIe", 9), 24);
    }

    #[gtest]
    fn ranks_that_act_alone_get_the_budget_of_a_node_but_share_the_sms() {
        let node: Vec<_> = (0..8).map(|gpu| hopper(gpu, 132)).collect();
        let alone = Hardware { acts_alone: true, ..hopper(0, 132) };
        let (budget, default_sms) = agree(&node, 1, None);
        expect_eq!(
            agree(&vec![alone.clone(); 4], 1, None),
            (Budget { sms: 33, ..budget }, default_sms)
        );
        expect_eq!(agree(&vec![alone; 16], 1, None), (Budget { sms: 8, ..budget }, 8));
    }

    #[gtest]
    fn decoding_takes_half_of_the_smallest_gpu_or_its_share_of_one() {
        let sms = |ranks: &[Hardware], nodes| default_low_latency_sms(&agree(ranks, nodes, None).0);
        let node: Vec<_> = (0..8).map(|gpu| hopper(gpu, 132)).collect();
        expect_eq!([sms(&node, 1), sms(&node, 2)], [66, 66]);
        expect_eq!(sms(&[hopper(0, 132), hopper(1, 78)], 1), 39);
        expect_eq!(sms(&vec![hopper(0, 132); 8], 1), 16);
    }

    #[gtest]
    fn the_budget_is_what_the_smallest_share_of_a_gpu_has() {
        expect_eq!(agree(&[hopper(0, 132), hopper(1, 78)], 1, None).0.sms, 78);
        expect_eq!(
            agree(&vec![hopper(0, 78); 8], 1, None),
            (
                Budget {
                    sms: 9,
                    shared_bytes: 227 << 10,
                    cache_bytes: (25 << 20) / 8,
                    resident_sms: 39,
                    is_eager: true
                },
                9
            )
        );
    }
}
