//! What `ferry doctor` reports of NVSHMEM.

use ferry_bootstrap::Settings;
use ferry_executor::{Device, DeviceKind};

use super::library::Library;
use crate::probe::{Demand, Finding, Status};

/// Checks that the rank has a GPU, and a host library that Ferry has kernels for.
pub fn check(device: &Device, settings: &Settings, demand: Demand) -> Finding {
    let version = Library::find(settings).map(|library| library.version);
    judge(version, device.kind() == DeviceKind::Cuda, demand)
}

fn judge(version: Result<&str, String>, has_gpu: bool, demand: Demand) -> Finding {
    let status = if demand == Demand::Required { Status::Failed } else { Status::Warning };
    match version {
        Ok(_) if !has_gpu => Finding::new(status, "nvshmem", "that link needs a GPU"),
        Ok(version) => {
            Finding::new(Status::Ok, "nvshmem", format!("its host library is {version}"))
        }
        Err(cause) => Finding::new(status, "nvshmem", cause),
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_missing_nvshmem_fails_only_the_job_that_asks_for_it() {
        expect_eq!(
            judge(Ok("3.4.5"), true, Demand::Unused),
            Finding::new(Status::Ok, "nvshmem", "its host library is 3.4.5")
        );
        for (demand, status) in
            [(Demand::Unused, Status::Warning), (Demand::Required, Status::Failed)]
        {
            expect_eq!(
                judge(Err("none".into()), true, demand),
                Finding::new(status, "nvshmem", "none")
            );
        }
    }
}
