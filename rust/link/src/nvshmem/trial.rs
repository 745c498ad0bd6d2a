//! The test that ends the set-up: a put each way on every connection, by the calls that kernels
//! use.

use std::slice;
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, abi};
use ferry_executor::{Window, WireMemory};

use super::job::Runtime;
use super::watch::watch;

/// About as long as an RDMA adapter retries by default.
const LONGEST_TRIAL: Duration = Duration::from_secs(40);
/// The kernel counts as stuck inside NVSHMEM if it runs this long past its own deadline.
const GRACE: Duration = Duration::from_secs(2);

/// Exchanges a put with each of `peers`. All ranks call it together. `boxes` and `pes` are as in
/// `abi::TrialArgs`, and their block must stay allocated if this fails.
pub fn try_out(
    bootstrap: &mut Bootstrap,
    window: &Window,
    runtime: &Runtime,
    peers: &[usize],
    [boxes, pes]: [abi::Address; 2],
) -> Result<()> {
    let (ranks, kernels) = (bootstrap.places().len(), runtime.kernels.clone());
    let timeout = Duration::from_nanos(window.peers().timeout_ns / 2).min(LONGEST_TRIAL);
    let memory = WireMemory::on_host(window.device(), 4 * ranks)?;
    let args = abi::TrialArgs {
        boxes,
        pes,
        results: memory.address(),
        nonce: bootstrap.all_gather(&fastrand::u64(..))?[0],
        timeout_ns: timeout.as_nanos() as u64,
        rank: bootstrap.rank() as u32,
        ranks: ranks as u32,
    };
    let mut first = vec![abi::TRIAL_LEFT_OUT; ranks];
    peers.iter().for_each(|&peer| first[peer] = abi::TRIAL_SILENT);
    let trial = move || {
        let results = memory.address() as *mut u32;
        // SAFETY: the memory has a word for each rank, and this thread keeps it until the kernel
        // has ended. The host touches it only before and after.
        let results = unsafe {
            results.copy_from(first.as_ptr(), ranks);
            let ended = kernels.try_out(&args).and_then(|()| kernels.synchronize());
            ended.map_err(|error| format!("a trial transfer over NVSHMEM failed: {error}"))?;
            slice::from_raw_parts(results, ranks)
        };
        judge(results, timeout)
    };
    watch(bootstrap, "finish a trial transfer", timeout + GRACE, trial)
}

fn judge(results: &[u32], timeout: Duration) -> Result<(), String> {
    results.iter().enumerate().try_for_each(|(peer, &result)| match result {
        abi::TRIAL_LEFT_OUT | abi::TRIAL_PASSED => Ok(()),
        abi::TRIAL_SILENT => Err(format!(
            "a trial transfer over NVSHMEM from rank {peer} did not arrive within {timeout:?}"
        )),
        _ => Err(format!(
            "a trial transfer over NVSHMEM from rank {peer} arrived with wrong contents"
        )),
    })
}

#[cfg(test)]
mod tests {
    use abi::{TRIAL_GARBLED, TRIAL_LEFT_OUT, TRIAL_PASSED, TRIAL_SILENT};
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn the_first_peer_that_has_not_passed_is_named() {
        let with = |last| judge(&[TRIAL_LEFT_OUT, TRIAL_PASSED, last], Duration::from_secs(3));
        expect_eq!(with(TRIAL_PASSED), Ok(()));
        expect_that!(with(TRIAL_SILENT), err(ends_with("from rank 2 did not arrive within 3s")));
        expect_that!(
            with(TRIAL_GARBLED),
            err(ends_with("from rank 2 arrived with wrong contents"))
        );
    }
}
