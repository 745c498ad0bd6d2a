//! The variables that change how a GPU runs a group's kernels, and that have no option.

use ferry_bootstrap::{Setting, Settings};
use ferry_core::Result;
use ferry_executor::{Capabilities, DeviceKind, LaunchOptions, WindowOptions};

use crate::interop::emulation;

/// How this rank launches its kernels, and where its window is.
pub fn window_options(settings: &Settings, device: &Capabilities) -> Result<WindowOptions> {
    let switch = |setting: Option<&Setting>| setting.map_or(Ok(1), |setting| setting.number(0, 1));
    // As in NCCL, 0 is the default domain and 1 the remote one. Older GPUs have only one domain.
    let is_remote = switch(settings.shared("MEM_SYNC_DOMAIN", None))? == 1;
    Ok(WindowOptions {
        launch: LaunchOptions {
            in_remote_domain: is_remote && device.generation >= 9,
            may_overlap: switch(settings.get("FERRY_DEPENDENT_LAUNCH"))? == 1,
        },
        has_far_data: device.kind == DeviceKind::Cuda && emulation::is_on(emulation::FAR_DATA),
        ..WindowOptions::default()
    })
}

#[cfg(test)]
mod tests {
    use googletest::prelude::{expect_eq, gtest};

    use super::*;

    #[gtest]
    fn variables_turn_the_remote_domain_and_dependent_launch_off() {
        let launch = |generation, variables: &[(&str, &str)]| {
            let cpu = ferry_executor::Device::cpu();
            let device = Capabilities { generation, ..crate::interop::capabilities(&cpu).clone() };
            let options = window_options(&Settings::new(variables.iter().copied()), &device);
            options
                .ok()
                .map(|options| [options.launch.in_remote_domain, options.launch.may_overlap])
        };
        expect_eq!(launch(9, &[]), Some([true, true]));
        expect_eq!(launch(8, &[]), Some([false, true]));
        expect_eq!(launch(9, &[("NCCL_MEM_SYNC_DOMAIN", "0")]), Some([false, true]));
        expect_eq!(launch(9, &[("FERRY_DEPENDENT_LAUNCH", "0")]), Some([true, false]));
        expect_eq!(launch(9, &[("NCCL_MEM_SYNC_DOMAIN", "2")]), None);
    }
}
