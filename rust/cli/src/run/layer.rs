//! What the layers of both modes share: their outcome, their arena, and how a call is timed.

use std::time::Duration;

use anyhow::Result;
use ferry::{Group, GroupOptions};
use ferry_bootstrap::Setting;
use serde::{Deserialize, Serialize};

/// Fills outputs before a call, so that one left unwritten shows.
pub const POISON: u8 = 0xa5;

/// One rank's results.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The tokens that it received, and the rows of each of its experts.
    pub tokens: usize,
    pub rows_per_expert: Vec<usize>,
    /// The rows that it sent to other nodes.
    pub wire_rows: u64,
    pub dispatch: Cost,
    pub combine: Cost,
    pub mismatch: Option<String>,
}

/// The time that a rank's dispatches or combines took, and the bytes of the rows that its experts
/// received or returned in them.
#[derive(Default, Serialize, Deserialize)]
pub struct Cost {
    pub time: Duration,
    pub bytes: usize,
}

impl Outcome {
    /// Records the first mismatch. The rank goes on, so that its peers are not left waiting.
    pub fn check(&mut self, is_right: bool, what: impl FnOnce() -> String) {
        if !is_right && self.mismatch.is_none() {
            self.mismatch = Some(what());
        }
    }
}

/// Gives the group an arena of `bytes`, unless `FERRY_ARENA_BYTES` is set. Setting that to 0 runs
/// the layer in the caller's memory.
pub fn with_arena(options: GroupOptions, bytes: usize) -> GroupOptions {
    if is_arena_set() { options } else { options.arena_bytes(bytes) }
}

pub fn is_arena_set() -> bool {
    Setting::from_env("FERRY_ARENA_BYTES").is_some()
}

/// Times `work` from a moment that is the same on all ranks.
pub fn timed<T>(
    group: &mut Group,
    cost: &mut Cost,
    work: impl FnOnce(&mut Group) -> ferry::Result<T>,
) -> Result<T> {
    let (device, mut value) = (group.device().clone(), None);
    group.barrier()?;
    cost.time += device.time(|| work(group).map(|result| value = Some(result)))?;
    // Without this barrier, a rank's next call into the driver could delay a peer that is being
    // timed.
    group.barrier()?;
    group.synchronize()?;
    Ok(value.expect("the work has run"))
}
