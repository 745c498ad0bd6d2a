//! Opening each rank's device. A rank whose GPU or variables are broken still takes part, on the
//! CPU or with the defaults, so that the report names it and its peers do not wait for it.

use anyhow::{Result, anyhow};
use ferry::interop::capabilities;
use ferry::{Device, DeviceKind};
use ferry_bootstrap::Setting;
use ferry_link::probe::{Choice, Finding, Status};

use crate::options::Config;
use crate::watchdog::within;

/// One of this process's ranks, before it contacts its peers.
#[derive(Clone)]
pub struct Participant {
    /// `None` if the launcher's variables are refused.
    pub rank: Option<usize>,
    pub local_rank: usize,
    pub device: Device,
    pub device_choice: Choice,
    pub config: Config,
    /// What has been found on this rank so far.
    pub findings: Vec<Finding>,
}

/// Opens a device for each of `places`, which are pairs of a rank and its local rank. `gpus` is the
/// number of GPUs, or why they could not be counted.
pub fn open_all(
    places: impl IntoIterator<Item = (Option<usize>, usize)>,
    config: &Config,
    gpus: &Result<usize>,
) -> Vec<Participant> {
    let open_device = config.options.open_device;
    let open = |local_rank| match gpus {
        Ok(0) => Ok(Device::cpu()),
        &Ok(gpus) => Ok(within(config.driver_timeout(), move || open_device(gpus, local_rank))??),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    let visible =
        Setting::from_env("CUDA_VISIBLE_DEVICES").map(|variable| format!(", with {variable}"));
    let (visible, gpus) = (visible.unwrap_or_default(), *gpus.as_ref().unwrap_or(&0));
    let participant = |(rank, local_rank)| {
        let mut findings = config.refusals.clone();
        let (device, device_choice) = match open(local_rank) {
            Ok(device) if device.kind() == DeviceKind::Cuda => {
                let address = capabilities(&device).pci_address.clone().unwrap_or_default();
                let value = format!("GPU {} {} at {address}", local_rank % gpus, device.name());
                let why =
                    format!("local ranks go round the visible GPUs, of which there are {gpus}");
                let image =
                    capabilities(&device).image.map(|image| format!("; its kernels are {image}"));
                (device, Choice::new(value, why + &visible + &image.unwrap_or_default()))
            }
            Ok(device) if config.options.is_cpu_only => {
                let source = Setting::from_env("FERRY_DEVICE")
                    .filter(|set| set.value == "cpu")
                    .map(|set| set.to_string());
                (device, Choice::new("CPU", source.as_deref().unwrap_or("--device cpu")))
            }
            Ok(device) => (device, Choice::new("CPU", format!("no GPU is visible{visible}"))),
            Err(error) => {
                let finding = Finding::new(Status::Failed, "device", format!("{error:#}{visible}"));
                findings.push(finding.advise("see what nvidia-smi and the kernel's log say"));
                (Device::cpu(), Choice::none("the GPU does not open, so the checks use the CPU"))
            }
        };
        Participant { rank, local_rank, device, device_choice, config: config.clone(), findings }
    };
    places.into_iter().map(participant).collect()
}
