//! What the simulated link and the modelled one share: ranks that are threads of one process, and
//! that copy their puts straight into each other's wire memory.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::{mem, process};

use ferry_bootstrap::Bootstrap;
use ferry_core::{Error, Result};
use ferry_executor::{Device, WireMemory, interop};
use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::driver::{Put, Request};
use crate::wire;

/// The fabrics of this process, by the name of the bootstrap that made each.
static FABRICS: Mutex<BTreeMap<String, Weak<Fabric>>> = Mutex::new(BTreeMap::new());

struct Fabric {
    /// By rank.
    mailboxes: Vec<OnceLock<Mailbox>>,
    /// A stream for the copies, if some wire memory is on a GPU. A rank's own stream may be busy with
    /// the kernel that waits for the put.
    copier: OnceLock<Device>,
}

struct Mailbox {
    /// `None` once its rank has closed the link.
    wire: Mutex<Option<WireMemory>>,
    /// The puts that have been delivered and not yet taken, each with its sender.
    arrivals: Mutex<Vec<(usize, Put)>>,
    doorbell: Doorbell,
}

/// One rank's access to the others.
pub struct Endpoint {
    rank: usize,
    wire: WireMemory,
    fabric: Arc<Fabric>,
}

impl Endpoint {
    /// All ranks call it together.
    pub fn join(bootstrap: &mut Bootstrap, request: &Request, wire: WireMemory) -> Result<Self> {
        let (rank, ranks) = (bootstrap.rank(), bootstrap.places().len());
        let fabric = {
            let mut fabrics = FABRICS.lock();
            fabrics.retain(|_, fabric| fabric.strong_count() > 0);
            let fabric =
                fabrics.get(bootstrap.name()).and_then(Weak::upgrade).unwrap_or_else(|| {
                    let mailboxes = (0..ranks).map(|_| OnceLock::new()).collect();
                    Arc::new(Fabric { mailboxes, copier: OnceLock::new() })
                });
            fabrics.insert(bootstrap.name().to_owned(), Arc::downgrade(&fabric));
            fabric
        };
        let mailbox = |wire| Mailbox {
            wire: Mutex::new(wire),
            arrivals: Mutex::default(),
            doorbell: request.doorbell.clone(),
        };
        fabric.mailboxes[rank].get_or_init(|| mailbox(Some(wire.clone())));
        let gpu = interop::capabilities(request.device).ordinal.filter(|_| !wire.is_on_host());
        let all = bootstrap.all_gather(&(process::id(), gpu))?;
        let first_on_gpu = all.iter().position(|other| other.1.is_some());
        if all.iter().any(|other| other.0 != process::id()) {
            let cause = "this link joins only the threads of one process".to_owned();
            return Err(Error::Link { rank, cause });
        }
        if first_on_gpu
            .is_some_and(|first| all.iter().any(|it| it.1.is_some_and(|_| it.1 != all[first].1)))
        {
            let cause =
                "this link joins only ranks on one GPU; set CUDA_VISIBLE_DEVICES".to_owned();
            return Err(Error::Link { rank, cause });
        }
        if let Some(ordinal) = gpu.filter(|_| first_on_gpu == Some(rank)) {
            let copier = Device::cuda(ordinal)?;
            fabric.copier.get_or_init(|| copier);
        }
        // If the first rank died before the others came, they made a new fabric without its mailbox.
        for &peer in bootstrap.present() {
            fabric.mailboxes[peer].get_or_init(|| mailbox(None));
        }
        Ok(Self { rank, wire, fabric })
    }

    /// Moves the bytes of a put, and waits for that.
    pub fn copy(&self, put: &Put) -> Result<()> {
        let Some(theirs) = &*self.mailbox(put.peer).wire.lock() else { return Ok(()) };
        wire::copy(self.fabric.copier.get(), (theirs, put.to), (&self.wire, put.from), put.bytes)
    }

    /// Tells the peer of a put whose bytes have moved.
    pub fn deliver(&self, put: Put) {
        let mailbox = self.mailbox(put.peer);
        let mut arrivals = mailbox.arrivals.lock();
        arrivals.push((self.rank, put));
        let is_first = arrivals.len() == 1;
        drop(arrivals);
        if is_first {
            mailbox.doorbell.ring();
        }
    }

    /// The puts that peers have delivered since the last call, each with its sender.
    pub fn take_arrivals(&self) -> Vec<(usize, Put)> {
        mem::take(&mut self.mailbox(self.rank).arrivals.lock())
    }

    fn mailbox(&self, rank: usize) -> &Mailbox {
        self.fabric.mailboxes[rank].get().expect("all have come")
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        *self.mailbox(self.rank).wire.lock() = None;
    }
}
