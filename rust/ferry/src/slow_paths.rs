//! Warnings for a group that works, but more slowly than its hardware could.

use ferry_bootstrap::Place;

use crate::budget::Hardware;

/// What set-up has found out about one rank that is present.
#[derive(Clone)]
pub struct Found<'a> {
    pub rank: usize,
    pub place: &'a Place,
    pub hardware: &'a Hardware,
    pub node: usize,
    /// Differs between processes.
    pub process: u64,
}

/// At most one warning of each kind, with the cause, the cost and the cure. A split of a machine that
/// a variable has asked for gets none.
pub fn warnings(ranks: &[Found], is_peer_access_off: bool) -> Vec<String> {
    let gpus: Vec<&Found> = ranks.iter().filter(|rank| rank.hardware.is_gpu).collect();
    let pair = |is_slow: &dyn Fn(&Found, &Found) -> bool| {
        let mut pairs = gpus
            .iter()
            .enumerate()
            .flat_map(|(index, one)| gpus[..index].iter().map(move |other| (other, one)));
        let (one, other) = pairs.find(|(one, other)| is_slow(one, other))?;
        Some(format!("ranks {} and {} on {}", one.rank, other.rank, one.place.name))
    };
    let is_split = |one: &Found, other: &Found| {
        (one.place.machine, &one.place.node) == (other.place.machine, &other.place.node)
            && one.node != other.node
    };
    let cost =
        "so tokens between them cross the network, which is several times slower than NVLink";
    let in_containers = pair(&|one, other| is_split(one, other) && one.place != other.place).map(|ranks| {
        format!(
            "{ranks} cannot share memory, {cost}; give the ranks of a machine one user, host name and \
             network namespace"
        )
    });
    let without_access =
        pair(&|one, other| is_split(one, other) && one.place == other.place && !is_peer_access_off);
    let without_access = without_access.map(|ranks| {
        format!(
            "the GPUs of {ranks} have no peer access, {cost}; let every task see all GPUs of its host, as \
             Slurm's --gpus-per-node does, and turn off PCIe ACS; FERRY_P2P_DISABLE=1 accepts it"
        )
    });
    let on_one_gpu =
        pair(&|one, other| one.hardware.is_on(other.hardware) && one.process != other.process);
    let on_one_gpu = on_one_gpu.map(|ranks| {
        format!(
            "{ranks} are processes on the same GPU, so each wait for a peer lasts a time slice of \
             milliseconds; give each rank its own GPU"
        )
    });
    let from_ptx = gpus.iter().find_map(|Found { rank, hardware, .. }| {
        Some(format!(
            "rank {rank} runs kernels that the driver has compiled ({}), since this build has none for its \
             GPU; they are untested there, and make the first start slow; a later Ferry may have them",
            hardware.from_ptx.as_ref()?
        ))
    });
    [in_containers, without_access, on_one_gpu, from_ptx].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use ferry_executor::interop::capabilities;
    use ferry_executor::{Capabilities, Device, DeviceKind, Image};
    use googletest::prelude::*;

    use super::*;

    /// Each rank has its machine, container, GPU, node and process.
    fn warn(ranks: &[[u64; 5]], image: Image, is_peer_access_off: bool) -> Vec<String> {
        let cpu = Device::cpu();
        let describe = |&[machine, host, gpu, ..]: &[u64; 5]| {
            let (kind, uuid, image) = (DeviceKind::Cuda, gpu.into(), Some(image));
            let gpu = Capabilities { kind, uuid, image, ..capabilities(&cpu).clone() };
            (Place { host, machine, name: "dgx".to_owned(), node: None }, Hardware::of(&gpu, host))
        };
        let described: Vec<_> = ranks.iter().map(describe).collect();
        let found =
            described.iter().zip(ranks).enumerate().map(|(rank, ((place, hardware), own))| Found {
                rank,
                place,
                hardware,
                node: own[3] as usize,
                process: own[4],
            });
        warnings(&found.collect::<Vec<_>>(), is_peer_access_off)
    }

    const HOPPER: Image = Image { binary: 90, ptx: 90 };

    #[gtest]
    fn sound_clusters_and_threads_on_one_gpu_get_no_warning() {
        expect_that!(
            warn(&[[0, 0, 0, 0, 0], [0, 0, 1, 0, 1], [1, 1, 2, 1, 2]], HOPPER, false),
            is_empty()
        );
        expect_that!(warn(&[[0; 5], [0; 5]], HOPPER, false), is_empty());
    }

    #[gtest]
    fn each_cause_is_named_once() {
        let containers = [[0, 0, 0, 0, 0], [0, 1, 1, 1, 1], [0, 2, 2, 2, 2]];
        expect_that!(
            warn(&containers, HOPPER, false),
            elements_are![starts_with("ranks 0 and 1 on dgx cannot share")]
        );
        let cgroups =
            containers.map(|[machine, _, gpu, node, process]| [machine, 0, gpu, node, process]);
        expect_that!(
            warn(&cgroups, HOPPER, false),
            elements_are![contains_substring("--gpus-per-node")]
        );
        expect_that!(warn(&cgroups, HOPPER, true), is_empty());
        expect_that!(
            warn(&[[0; 5], [0, 0, 0, 0, 1]], HOPPER, false),
            elements_are![contains_substring("time slice")]
        );
    }

    #[gtest]
    fn only_a_gpu_without_a_cubin_is_warned_of() {
        for (binary, ptx) in [(80, 80), (90, 90), (100, 90), (120, 90)] {
            expect_that!(warn(&[[0; 5]], Image { binary, ptx }, false), is_empty());
        }
        let thor = warn(&[[0; 5]], Image { binary: 110, ptx: 90 }, false);
        expect_that!(thor, elements_are![contains_substring("(sm_110 from compute_90 PTX)")]);
    }
}
