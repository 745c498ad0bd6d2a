//! Switches with which tests and `ferry bench` make ranks on one GPU behave more like those of a real
//! node. The first two are environment variables that a group reads when it forms, and the CPU ignores
//! them.

use ferry_bootstrap::Setting;
use ferry_core::{Error, Result};
pub use ferry_link::LinkModel;
use ferry_link::Peers;

use crate::group::Group;
use crate::options::GroupOptions;

/// Budgets each rank as if it had its GPU to itself, except that the SMs of all must still fit.
pub const OWN_GPU: &str = "FERRY_TEST_OWN_GPU";

/// Puts all of a window but its signals in pinned host memory. A node's ranks must be threads.
pub const FAR_DATA: &str = "FERRY_TEST_FAR_DATA";

/// Whether one of these switches is on.
pub fn is_on(variable: &str) -> bool {
    Setting::from_env(variable).is_some_and(|setting| setting.is_on())
}

/// For a group of several nodes that exists only so that one rank can [`play_peers`]. Its ranks may
/// have different executors, and each is budgeted as if it had its device to itself. The caller must
/// keep the SMs of those that share a GPU within that GPU.
pub fn for_played_peers(mut options: GroupOptions) -> GroupOptions {
    options.has_played_peers = true;
    options
}

/// From now on the modelled link notes what the peers put to this rank. No call may be under way.
pub fn begin_rehearsal(group: &Group) -> Result<()> {
    set_peers(group, Peers::Rehearsing)
}

/// Lets this rank repeat the rehearsed calls alone. Their times are then those of a rank whose peers keep
/// exactly in step with it, and their outputs mean nothing.
///
/// All ranks must just have made those calls [`REHEARSALS`] times, and have synchronized. The others
/// must make no further call.
pub fn play_peers(group: &mut Group) -> Result<()> {
    set_peers(group, Peers::Played)?;
    group.state.window.stop_waiting_for_node()
}

fn set_peers(group: &Group, peers: Peers) -> Result<()> {
    let switch = group.state.threads.link.as_ref().and_then(|link| link.connection.peers_switch());
    let missing = || Error::invalid("played peers", "they need the modelled link");
    switch.map(|switch| switch.set(peers)).ok_or_else(missing)
}

/// This many calls leave a message in every buffer that later ones read, with the default number of
/// low-latency calls in flight.
pub const REHEARSALS: usize = 4;
