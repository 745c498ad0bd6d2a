//! What `ferry doctor` needs beyond the public API. None of it is promised to stay.

use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, Topology};
use ferry_executor::{Device, interop};
use ferry_link::Link;

use crate::budget::Hardware;
use crate::{GroupOptions, nodes};

#[doc(hidden)]
impl GroupOptions {
    /// The link and the timeout that a group would ask for.
    pub fn resolve(&self) -> Result<(Link, Duration)> {
        Ok((self.resolved_link()?, self.resolved_timeout()?))
    }

    /// The nodes that the ranks of `bootstrap` would form. All call it together.
    pub fn discover_nodes(bootstrap: &mut Bootstrap, device: &Device) -> Result<Topology> {
        let own =
            Hardware::of(interop::capabilities(device), bootstrap.places()[bootstrap.rank()].host);
        let hardware = bootstrap.all_gather(&own)?;
        nodes::discover(bootstrap, device, &hardware)
    }
}
