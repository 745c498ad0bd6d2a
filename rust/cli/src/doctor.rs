//! `ferry doctor`: places the ranks as the other commands do, and hands them to `ferry_doctor`.

use anyhow::{Result, ensure};
use ferry::{Link, Rendezvous};
use ferry_doctor::{Doctor, Options};
use ferry_link::probe::TRIAL_WIRE_BYTES;

use crate::machine::{Machine, count_gpus, open_device};
use crate::memory;
use crate::options::{CommonFlags, DeviceChoice};

pub fn doctor(common: &CommonFlags, print: fn(&str) -> Result<()>) -> Result<()> {
    let &CommonFlags { ranks, nodes, link, device, json } = common;
    ensure!(!matches!(link, Some(Link::Model(_))), "--link model is for run and bench");
    let options =
        Options { link, is_cpu_only: device == DeviceChoice::Cpu, nodes, json, open_device, print };
    let doctor = Doctor::new(options, move || count_gpus(device));
    let launched = match Rendezvous::from_env() {
        Ok(launched) => launched,
        Err(error) => return doctor.examine_without_rank(&error.into()),
    };
    let machine = Machine::without_gpus(common, launched)?;
    let ranks = ranks.unwrap_or(machine.default_ranks(doctor.gpus().max(1)));
    if !machine.is_launched() && nodes.is_some_and(|nodes| nodes > 1) {
        memory::check_host("the test traffic", (ranks * TRIAL_WIRE_BYTES) as f64)?;
    }
    doctor.examine(machine.rendezvous(ranks)?)
}
