//! The link on which kernels post their own puts, through NVSHMEM. It has no proxy and no proxy
//! queue.
//!
//! Wire memory and the signals are one block of NVSHMEM's symmetric heap. As with verbs, a step of
//! the set-up that fails on one rank fails on all, with the same error.

mod admission;
mod flusher;
mod job;
mod library;
mod probe;
mod trial;
mod watch;

use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Directory, Result, Topology, WireLayout, abi};
use ferry_executor::{Gpu, Window};

use self::admission::{RankInfo, admit, masking_refusal, refusal};
use self::flusher::Flusher;
use self::job::Job;
use self::library::Library;
use self::trial::try_out;
use self::watch::watch;
use crate::driver::Request;
use crate::probe::{Demand, Facts, Inspection, Trial};
use crate::provider::{Connection, Provider, Refusal, Setup, peers_of};

pub struct NvshmemProvider;

impl Provider for NvshmemProvider {
    fn inspect(&self, rank: &Inspection, facts: &mut Facts) {
        facts.findings.push(probe::check(rank.device, rank.settings, rank.demand));
    }

    /// There is no trial, because this link has no driver that the doctor could poll.
    fn probe(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        demand: Demand,
        facts: &mut Facts,
    ) -> Result<Option<Box<dyn Trial>>> {
        facts.findings.push(probe::check(request.device, bootstrap.settings(), demand));
        Ok(None)
    }

    /// Every failure is fatal, because nothing falls back from this link.
    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal> {
        Ok(Box::new(connect(bootstrap, setup.window, (setup.topology, setup.layout))?))
    }
}

/// Checks that every rank can use NVSHMEM, before any rank starts it.
fn connect(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    (topology, layout): (&Topology, &WireLayout),
) -> Result<Flusher> {
    if topology.is_masking() {
        return Err(masking_refusal());
    }
    let (mut job, gpu) = (Job::lock(), Gpu::of(window.device()));
    let library = Library::find(bootstrap.settings());
    let info = describe_rank(bootstrap, window, job.as_deref(), &library, gpu);
    let pes =
        admit(&bootstrap.all_gather(&info)?).map_err(|(rank, cause)| refusal(rank, &cause))?;
    let (Some(job), Ok(library), Some(gpu)) = (&mut job, library, gpu) else {
        unreachable!("a rank with an obstacle is not admitted")
    };
    let shape = (topology, layout);
    set_up(bootstrap, window, shape, job, (library, gpu), &pes).inspect_err(|error| job.fail(error))
}

fn describe_rank(
    bootstrap: &Bootstrap,
    window: &Window,
    job: Option<&Job>,
    library: &Result<Library, String>,
    gpu: Option<Gpu>,
) -> RankInfo {
    let place = match (job, library, gpu) {
        (None, ..) => Err("another group of its process is setting NVSHMEM up".to_owned()),
        (Some(job), Ok(library), Some(gpu)) => job.place(library, gpu),
        _ => Ok(None),
    };
    let on_cpu = gpu.is_none().then(|| "it runs on the CPU, and NVSHMEM needs a GPU".to_owned());
    RankInfo {
        process: window.identity().process,
        host: bootstrap.places()[bootstrap.rank()].host,
        obstacles: [on_cpu, library.clone().err(), place.clone().err()]
            .into_iter()
            .flatten()
            .collect(),
        version: library.as_ref().map_or("", |library| library.version).to_owned(),
        place: place.ok().flatten(),
    }
}

/// Starts or joins NVSHMEM, allocates the block, and tests every connection. `pes` has each rank's
/// PE.
fn set_up(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    (topology, layout): (&Topology, &WireLayout),
    job: &mut Job,
    (library, gpu): (Library, Gpu),
    pes: &[i32],
) -> Result<Flusher> {
    let (rank, timeout) = (bootstrap.rank(), Duration::from_nanos(window.peers().timeout_ns));
    let runtime = job.join(bootstrap, library, gpu, timeout)?;

    // The block holds wire memory, the signals, the trial's boxes and the table of PEs, in that
    // order. The signals and the boxes start as zeros.
    let boxes_at = (8 * layout.signals).next_multiple_of(size_of::<abi::TrialBox>());
    let pes_at = boxes_at + pes.len() * size_of::<abi::TrialBox>();
    let mut tables = vec![0; pes_at];
    tables.extend(pes.iter().flat_map(|pe| pe.to_ne_bytes()));
    let block = job.allocate(bootstrap, &runtime, layout.bytes + tables.len(), timeout)?;
    let (signals, kernels) = (block.address + layout.bytes as u64, runtime.kernels.clone());
    // SAFETY: the tables are the end of the block, which is never freed if this fails.
    let write =
        move || unsafe { kernels.write(signals, &tables) }.map_err(|error| error.to_string());
    watch(bootstrap, "let its memory be cleared", timeout, write)?;

    let tables = [boxes_at, pes_at].map(|offset| signals + offset as u64);
    try_out(bootstrap, window, &runtime, &peers_of(rank, topology, layout), tables)?;
    let sizes = abi::Internode { wire: block.address, signals, pes: tables[1], ..layout.sizes };
    window.connect(&Directory::new(topology, rank), layout, sizes, block)?;
    tracing::info!(rank, version = library.version, pe = pes[rank], "the link is nvshmem");
    Ok(Flusher::new(runtime, window.status().clone(), timeout))
}
