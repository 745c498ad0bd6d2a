//! What the links over RDMA adapters share: finding and dividing a host's ports, the trial of each
//! port, and striping puts over several.

pub mod blame;
pub mod pcie;
pub mod ports;
mod striped;
pub mod sysfs;
pub mod trial;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_executor::WireMemory;
use rustix::event::{PollFd, PollFlags};

use self::striped::Striped;
pub use self::striped::TAGGED_SIGNAL_BITS;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Request};
use crate::provider::{Refusal, warn_once};
use crate::proxied::Opened;

/// The driver of one port. One thread can sleep on several of them, with [`wait`].
pub trait PortDriver: Driver + 'static {
    /// The memory that it sends from and receives into.
    fn wire(&self) -> &WireMemory;

    /// How many consecutive puts it takes to use every path to `peer`.
    fn paths(&self, peer: usize) -> usize;

    /// Describes puts to `peer` that have neither completed nor failed in this time.
    fn explain_silence(&self, peer: usize, waited: Duration) -> String;

    /// Describes a put from `peer` that has completed, but whose bytes are not in wire memory.
    fn explain_lost_bytes(&self, peer: usize) -> String;

    /// Prepares to sleep, and returns for how long that may be. Zero asks for another poll first.
    fn begin_sleep(&mut self) -> Duration;

    /// The descriptors that end the sleep when they become readable.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn end_sleep(&mut self) {}
}

/// [`Driver::wait`] for all of `ports`.
pub fn wait(ports: &mut [impl PortDriver], doorbell: &Doorbell, timeout: Duration) {
    let timeout = ports.iter_mut().map(PortDriver::begin_sleep).fold(timeout, Duration::min);
    if !timeout.is_zero() {
        let fds = ports.iter().flat_map(PortDriver::descriptors);
        doorbell.wait(fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), timeout);
        ports.iter_mut().for_each(PortDriver::end_sleep);
    }
}

/// Connects `count` ports, all on the wire memory of the first. All ranks call it together, and each
/// port talks to the port with the same index on every peer. The group does without a later port that
/// is unusable on some rank.
pub fn connect_ports<P: PortDriver>(
    bootstrap: &mut Bootstrap,
    request: &Request,
    count: usize,
    cores: Option<String>,
    mut connect: impl FnMut(&mut Bootstrap, &Request, usize) -> Result<P, Refusal>,
) -> Result<Opened, Refusal> {
    let mut ports = vec![connect(bootstrap, request, 0)?];
    let wire = ports[0].wire().clone();
    for index in 1..count {
        match connect(bootstrap, &Request { wire: Some(&wire), ..*request }, index) {
            Ok(port) => ports.push(port),
            Err(Refusal::Unusable { rank, cause }) => warn_once(
                bootstrap,
                &format!(
                    "each rank loses one of its {count} ports, and that share of its bandwidth, as one \
                     does not work on rank {rank}: {cause}; mend it, or lower FERRY_PORTS_PER_RANK"
                ),
            ),
            Err(fatal) => return Err(fatal),
        }
    }
    Ok(Opened { driver: join_ports(ports), wire, cores })
}

/// One driver for all of `ports`, which must have the same wire memory.
pub fn join_ports<P: PortDriver>(mut ports: Vec<P>) -> Box<dyn Driver> {
    match ports.len() {
        1 => Box::new(ports.remove(0)),
        _ => Box::new(Striped::new(ports)),
    }
}
