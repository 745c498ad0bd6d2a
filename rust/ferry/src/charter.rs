//! The settings on which the ranks of a group must agree, and what else a newcomer must be told.

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::{Error, Result, abi};
use ferry_executor::interop::capabilities;
use ferry_executor::{Budget, Device, WindowOptions};
use ferry_link::Link;
use serde::{Deserialize, Serialize};

use crate::domains::Permission;
use crate::interop::emulation;
use crate::options::{GroupOptions, Layouts};
use crate::switches::window_options;

/// Rises with every change to `cuda/common/abi.h` or to what the ranks tell each other.
const PROTOCOL: u32 = 13;

/// What a setting is called in an error, and its value.
pub type Named = (String, String);

/// What the first ranks of a group have settled. It never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Charter {
    pub settings: Vec<Named>,
    /// The node of each rank.
    pub nodes: Vec<usize>,
    /// By rank: whether its node shares memory by fabric handles.
    pub is_on_fabric: Vec<bool>,
    pub expected_bytes: Option<usize>,
    /// The size of each rank's window, for which the others of its node have reserved addresses.
    pub window_bytes: Vec<u64>,
    /// Its `sms` is the largest SM budget that a call can have.
    #[serde(with = "BudgetFields")]
    pub budget: Budget,
    pub default_sms: u32,
    /// The link that was opened, if there are several nodes.
    pub link: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Budget")]
struct BudgetFields {
    sms: u32,
    shared_bytes: u32,
    cache_bytes: u32,
    resident_sms: u32,
    is_eager: bool,
}

impl Charter {
    /// Fails with the first of a newcomer's settings that is not the group's.
    pub fn check(&self, rank: usize, settings: &[Named]) -> Result<()> {
        settings.iter().try_for_each(|(what, ours)| {
            let theirs = self.settings.iter().find(|other| other.0 == *what).map_or("", |it| &it.1);
            if ours == theirs {
                return Ok(());
            }
            let cause =
                format!("it disagrees on {what}: it has {ours}, and the group has {theirs}");
            Err(Error::Setup { rank, cause })
        })
    }
}

/// What a rank's options and variables come to, before it knows the group's nodes.
pub struct Choices {
    pub link: Link,
    pub needs_majority: bool,
    pub mnnvl: Permission,
    pub window: WindowOptions,
    /// Those that all ranks must share.
    pub settings: Vec<Named>,
}

impl Choices {
    pub fn of(options: &GroupOptions, device: &Device, variables: &Settings) -> Result<Self> {
        let link = options.resolved_link()?;
        options.check_budget()?;
        let needs_majority = options.resolved_needs_majority()?;
        let window = WindowOptions {
            shares_arena: options.shares_arena(),
            is_lent_by_framework: options.is_lent_by_framework,
            ..window_options(variables, capabilities(device))?
        };
        let on_or_off = |is_on: bool| (if is_on { "it on" } else { "it off" }).to_owned();
        let settings = named([
            ("Ferry's protocol", format!("{PROTOCOL}.{}", size_of::<abi::WindowHeader>())),
            (
                "the device",
                if options.has_played_peers { "any".to_owned() } else { device.kind().to_string() },
            ),
            ("the SM budget", or_default(options.sms)),
            ("the link's GB/s", or_default(options.link_gbps)),
            ("the link", link.to_string()),
            ("masking", on_or_off(options.masking)),
            ("invariant results", on_or_off(options.is_invariant)),
            ("needs_majority", on_or_off(needs_majority)),
            (emulation::FAR_DATA, u8::from(window.has_far_data).to_string()),
        ]);
        let mnnvl = Permission::of(variables, options.mnnvl_withheld_by)?;
        Ok(Self { link, needs_majority, mnnvl, window, settings })
    }
}

/// The sizes that all ranks must share.
pub fn sizes(Layouts { window, wire, slots }: &Layouts) -> Vec<Named> {
    let wire = wire.map(|wire| format!("{} and {}", wire.bytes, wire.sizes.connection_bytes));
    named([
        ("the bytes of staging", window.staging.len().to_string()),
        ("the calls in flight", slots.map_or(0, |slots| slots.calls_in_flight).to_string()),
        ("the maximum tokens", slots.map_or(0, |slots| slots.max_tokens).to_string()),
        ("the return path", or_default(slots.map(|slots| slots.return_path))),
        ("the bytes of low-latency staging", window.low_latency.len().to_string()),
        ("the bytes of wire memory and of a connection's part", or_default(wire)),
    ])
}

/// Fails on every rank, with the first setting that differs, unless all have the same.
pub fn agree(bootstrap: &mut Bootstrap, settings: &[Named]) -> Result<()> {
    let values: Vec<String> = settings.iter().map(|(_, value)| value.clone()).collect();
    let (rank, all) = (bootstrap.rank(), bootstrap.all_gather(&values)?);
    for (index, (what, ours)) in settings.iter().enumerate() {
        let differs = |peer: &&usize| all[**peer].get(index) != Some(ours);
        if let Some(&peer) = bootstrap.present().iter().find(differs) {
            let (ours, theirs) = (ours.clone(), all[peer].get(index).cloned().unwrap_or_default());
            let what = what.clone();
            return Err(Error::Mismatch {
                operation: "set-up",
                call: 0,
                what,
                rank,
                ours,
                peer,
                theirs,
            });
        }
    }
    Ok(())
}

fn named<const N: usize>(settings: [(&str, String); N]) -> Vec<Named> {
    settings.map(|(what, value)| (what.to_owned(), value)).into()
}

fn or_default(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "the default".to_owned(), |value| value.to_string())
}
