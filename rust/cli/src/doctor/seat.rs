//! What a rank brings to the doctor. One whose GPU or variables are broken still comes, on the CPU
//! or with the defaults, so that the report names it and its peers do not wait.

use std::time::Duration;

use anyhow::{Result, anyhow};
use ferry::{Device, DeviceKind, GroupOptions, Link};
use ferry_bootstrap::Setting;
use ferry_link::survey::{Choice, Finding, Status};

use super::within;
use crate::machine;
use crate::options::{DeviceChoice, Placement};

/// Shorter than a group's, since somebody is waiting for the answer.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// What the process's options and variables ask for.
#[derive(Clone)]
pub struct Wishes {
    pub link: Link,
    /// What has asked for the link.
    pub link_source: String,
    pub timeout: Duration,
    pub plays_nodes: bool,
    refusals: Vec<Finding>,
}

#[derive(Clone)]
pub struct Seat {
    /// `None` if the launcher's variables are refused.
    pub rank: Option<usize>,
    pub local_rank: usize,
    pub device: Device,
    pub device_choice: Choice,
    pub wishes: Wishes,
    pub findings: Vec<Finding>,
}

impl Wishes {
    pub fn new(placement: &Placement) -> Self {
        let asked = placement.link.into_iter().fold(GroupOptions::default(), GroupOptions::link);
        let link = asked.timeout(DEFAULT_TIMEOUT).resolve().map(|(link, _)| link);
        let timeout = match Setting::from_env("FERRY_TIMEOUT") {
            Some(_) => GroupOptions::default().link(Link::Auto).resolve().map(|(_, time)| time),
            None => Ok(DEFAULT_TIMEOUT),
        };
        let source = placement.link.map(|link| format!("--link {link}"));
        let source = source.or(Setting::from_env("FERRY_LINK")
            .filter(|_| link.is_ok())
            .map(|set| set.to_string()));
        let refusals = [link.as_ref().err(), timeout.as_ref().err()].into_iter().flatten();
        Self {
            refusals: refusals
                .map(|error| Finding::new(Status::Failed, "settings", error))
                .collect(),
            link: link.unwrap_or_default(),
            link_source: source.unwrap_or_else(|| "the default is auto".to_owned()),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            plays_nodes: placement.nodes.is_some(),
        }
    }

    /// For each of the two steps that open a GPU. Peers wait that long by default, and a short
    /// timeout does not make a cold driver count as stuck.
    fn patience(&self) -> Duration {
        self.timeout.max(DEFAULT_TIMEOUT) / 5 * 2
    }
}

pub fn count_gpus(placement: &Placement, wishes: &Wishes) -> Result<usize> {
    match placement.device {
        DeviceChoice::Cpu => Ok(0),
        choice => within(wishes.patience(), move || machine::count_gpus(choice))?,
    }
}

/// `places` has each rank with its local rank.
pub fn take(
    places: impl IntoIterator<Item = (Option<usize>, usize)>,
    placement: &Placement,
    wishes: &Wishes,
    gpus: &Result<usize>,
) -> Vec<Seat> {
    let open = |local_rank| match gpus {
        Ok(0) => Ok(Device::cpu()),
        &Ok(gpus) => {
            Ok(within(wishes.patience(), move || machine::open_device(gpus, local_rank))??)
        }
        Err(error) => Err(anyhow!("{error:#}")),
    };
    let visible =
        Setting::from_env("CUDA_VISIBLE_DEVICES").map(|variable| format!(", with {variable}"));
    let (visible, gpus) = (visible.unwrap_or_default(), *gpus.as_ref().unwrap_or(&0));
    let seat = |(rank, local_rank)| {
        let mut findings = wishes.refusals.clone();
        let (device, device_choice) = match open(local_rank) {
            Ok(device) if device.kind() == DeviceKind::Cuda => {
                let address =
                    ferry::interop::capabilities(&device).pci_address.clone().unwrap_or_default();
                let value = format!("GPU {} {} at {address}", local_rank % gpus, device.name());
                let why =
                    format!("local ranks go round the visible GPUs, of which there are {gpus}");
                (device, Choice::new(value, why + &visible))
            }
            Ok(device) if placement.device == DeviceChoice::Cpu => {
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
        Seat { rank, local_rank, device, device_choice, wishes: wishes.clone(), findings }
    };
    places.into_iter().map(seat).collect()
}
