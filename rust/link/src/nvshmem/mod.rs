//! The link on which kernels post their own puts, through NVSHMEM. It has no proxy and no port.
//!
//! Wire memory and the signals are one block of NVSHMEM's symmetric heap. Like those of the verbs link,
//! the steps of its set-up fail on all ranks alike.

mod admission;
mod flusher;
mod job;
mod library;
mod trial;
mod watch;

use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Directory, Error, Result, Topology, WireLayout, abi};
use ferry_executor::{Gpu, Window};

use self::admission::{Card, admit};
pub use self::flusher::Flusher;
use self::job::Job;
pub(crate) use self::library::Library;
use self::trial::try_out;
use self::watch::watch;
use crate::connect::peers_of;

fn refusal(rank: usize, cause: &str) -> Error {
    Error::Link { rank, cause: format!("{cause}; FERRY_LINK=verbs needs no NVSHMEM") }
}

/// Takes the place of [`connect`](crate::connect) for [`Link::Nvshmem`](crate::Link::Nvshmem).
pub fn connect_nvshmem(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    (topology, layout): (&Topology, &WireLayout),
) -> Result<Flusher> {
    if topology.is_masking() {
        let problem = "it does not work over NVSHMEM, whose job cannot lose a process; turn it off, or \
                       use FERRY_LINK=verbs";
        return Err(Error::invalid("masking", problem));
    }
    let (mut job, gpu) = (Job::lock(), Gpu::of(window.device()));
    let library = Library::find(bootstrap.settings());
    let card = introduce(bootstrap, window, job.as_deref(), &library, gpu);
    let pes =
        admit(&bootstrap.all_gather(&card)?).map_err(|(rank, cause)| refusal(rank, &cause))?;
    let (Some(job), Ok(library), Some(gpu)) = (&mut job, library, gpu) else {
        unreachable!("a rank with an obstacle is not admitted")
    };
    let shape = (topology, layout);
    set_up(bootstrap, window, shape, job, (library, gpu), &pes).inspect_err(|error| job.fail(error))
}

fn introduce(
    bootstrap: &Bootstrap,
    window: &Window,
    job: Option<&Job>,
    library: &Result<Library, String>,
    gpu: Option<Gpu>,
) -> Card {
    let seat = match (job, library, gpu) {
        (None, ..) => Err("another group of its process is setting NVSHMEM up".to_owned()),
        (Some(job), Ok(library), Some(gpu)) => job.seat(library, gpu),
        _ => Ok(None),
    };
    let on_cpu = gpu.is_none().then(|| "it runs on the CPU, and NVSHMEM needs a GPU".to_owned());
    Card {
        process: window.identity().process,
        host: bootstrap.places()[bootstrap.rank()].host,
        obstacles: [on_cpu, library.clone().err(), seat.clone().err()]
            .into_iter()
            .flatten()
            .collect(),
        version: library.as_ref().map_or("", |library| library.version).to_owned(),
        seat: seat.ok().flatten(),
    }
}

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

    // The wire is followed by the signals and the trial's boxes, which start as zeros, and the PEs.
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
