//! Single steps of a group's set-up, for the `ferry` command, which takes them without forming a
//! group.

use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, Topology};
use ferry_executor::Device;
use ferry_link::Link;

use crate::domains::Permission;
use crate::nodes;
use crate::options::GroupOptions;
pub use crate::options::default_return_path;

/// The link that a group would ask for: that of `options`, else `FERRY_LINK`, else the default.
pub fn resolved_link(options: &GroupOptions) -> Result<Link> {
    options.resolved_link()
}

/// The timeout that a group would have: that of `options`, else `FERRY_TIMEOUT`, else the default.
pub fn resolved_timeout(options: &GroupOptions) -> Result<Duration> {
    options.resolved_timeout()
}

/// The nodes that the ranks of `bootstrap` would form, and why the hosts of an NVLink domain are not
/// one node, if so. All ranks call it together.
pub fn discover_nodes(
    bootstrap: &mut Bootstrap,
    device: &Device,
) -> Result<(Topology, Option<String>)> {
    let permission = Permission::of(bootstrap.settings(), None)?;
    nodes::discover(bootstrap, device, permission).map(|found| (found.topology, found.warning))
}
