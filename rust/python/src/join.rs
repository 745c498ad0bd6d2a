//! Forming a group.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ferry::interop::emulation::{self, LinkModel};
use ferry::interop::{self, GroupExt};
use ferry::{Device, Error, Group, GroupOptions, Link, LowLatencyOptions, Rendezvous};
use ferry_core::interrupt;
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::group::NativeGroup;
use crate::signals;
use crate::tensors::Reader;

/// For `benchmarks/overlap.py`: ranks are threads, in nodes of 8 on the modelled link.
const PLAYED_PEERS: &str = "FERRY_TEST_PLAYED_PEERS";

/// `ferry_ep._bootstrap.RendezvousArgs`.
#[derive(FromPyObject)]
pub struct RendezvousArgs {
    rank: usize,
    ranks: usize,
    /// A name on this host if `is_local`, and otherwise an address.
    place: String,
    is_local: bool,
    secret: String,
    /// Pairs of the arguments of [`Rendezvous::without`].
    absent: Vec<(usize, usize)>,
    /// If there is one, the other fields do not count.
    invitation: Option<String>,
}

/// `ferry_ep._rank.Options`.
#[derive(FromPyObject)]
pub struct Options {
    sms: Option<usize>,
    arena_bytes: Option<usize>,
    staging_bytes: Option<usize>,
    timeout: Option<f64>,
    /// The most tokens, the hidden size, the experts and top-k.
    low_latency: Option<[usize; 4]>,
    masking: bool,
    needs_majority: Option<bool>,
    expected_bytes: Option<usize>,
    allows_mnnvl: bool,
    /// The widest element of a low-latency call.
    element_bytes: usize,
    is_invariant: bool,
}

impl Options {
    fn resolve(self) -> GroupOptions {
        let options = self.sms.into_iter().fold(
            GroupOptions::default().masking(self.masking).invariant(self.is_invariant),
            GroupOptions::sms,
        );
        let options = self.needs_majority.into_iter().fold(options, GroupOptions::needs_majority);
        let options = self.arena_bytes.into_iter().fold(options, GroupOptions::arena_bytes);
        let options = self.staging_bytes.into_iter().fold(options, GroupOptions::staging_bytes);
        let options = self.expected_bytes.into_iter().fold(options, interop::expecting_bytes);
        let options = match self.allows_mnnvl {
            true => options,
            false => interop::without_mnnvl(options, "allow_mnnvl=True"),
        };
        let options = interop::lent_by_framework(options);
        // A negative timeout or NaN becomes 0, which the group refuses in a way that reaches its
        // peers.
        let time =
            |seconds: f64| Duration::try_from_secs_f64(seconds.clamp(0.0, 1e9)).unwrap_or_default();
        let options = self.timeout.map(time).into_iter().fold(options, GroupOptions::timeout);
        let room = |[tokens, hidden, experts, topk]: [usize; 4]| {
            LowLatencyOptions::new(tokens, hidden, experts, topk).element_bytes(self.element_bytes)
        };
        self.low_latency.map(room).into_iter().fold(options, GroupOptions::low_latency)
    }
}

#[pyfunction]
pub fn this_host() -> u64 {
    ferry_bootstrap::this_host()
}

#[pyfunction]
pub fn offer_address(py: Python<'_>) -> PyResult<String> {
    py.detach(ferry_bootstrap::offer_address).map_err(raise)
}

/// The rank that an invitation is for, and the size of its group.
#[pyfunction]
pub fn invited_rank(invitation: &str) -> PyResult<(usize, usize)> {
    Rendezvous::invited(invitation).map(|it| (it.rank(), it.ranks())).map_err(raise)
}

/// Joins a group. `gpu` has the GPU's ordinal and a raw stream, and is `None` for the CPU.
///
/// While a graph is captured, Ferry allocates by calling `allocate`, which takes a number of bytes
/// and returns a torch tensor.
#[pyfunction]
pub fn join(
    py: Python<'_>,
    rendezvous: RendezvousArgs,
    options: Options,
    gpu: Option<(usize, usize)>,
    allocate: Py<PyAny>,
) -> PyResult<NativeGroup> {
    let (sender, outcome) = mpsc::channel();
    // Set-up runs on a thread of its own so that this one can answer Ctrl-C. After an interrupt
    // that thread is left to finish by itself.
    thread::Builder::new().name("ferry-join".to_owned()).spawn(move || {
        let _ = sender.send(form(&rendezvous, &options.resolve(), gpu));
    })?;
    let group = signals::wait(py, move || {
        loop {
            match outcome.recv_timeout(interrupt::INTERVAL) {
                Err(mpsc::RecvTimeoutError::Timeout) if !signals::is_interrupted() => {}
                other => return other.ok(),
            }
        }
    })?;
    let group = group.ok_or_else(|| invalid("the set-up", "it panicked"))?.map_err(raise)?;
    group.outlast_drop();
    let borrow = move |bytes: usize| {
        let tensor = Python::attach(|py| {
            let tensor = allocate.call1(py, (bytes,))?;
            let address: u64 = tensor.call_method0(py, "data_ptr")?.extract(py)?;
            PyResult::Ok((address, Box::new(tensor) as Box<dyn Send + Sync>))
        });
        tensor.map_err(|error| Error::Device {
            call: "torch's allocator".to_owned(),
            cause: error.to_string(),
        })
    };
    // SAFETY: torch aligns to 512, and reuses a graph's memory only in that graph's order.
    unsafe { interop::allocate_in_captures(group.device(), Arc::new(borrow)) };
    let reader = Reader::new(py, group.device().clone(), gpu.map(|(ordinal, _)| ordinal))?;
    NativeGroup::new(group, reader).map_err(raise)
}

fn form(
    args: &RendezvousArgs,
    options: &GroupOptions,
    gpu: Option<(usize, usize)>,
) -> ferry::Result<Group> {
    let new = if args.is_local { Rendezvous::processes } else { Rendezvous::hosts };
    let rendezvous = match &args.invitation {
        Some(invitation) => Rendezvous::invited(invitation)?,
        None => new(&args.place, &args.secret, args.rank, args.ranks),
    };
    let without = |rendezvous: Rendezvous, &(rank, beside)| rendezvous.without(rank, beside);
    let rendezvous = args.absent.iter().fold(rendezvous, without);
    let has_played_peers = emulation::is_on(PLAYED_PEERS);
    let (rendezvous, options) = match has_played_peers {
        true => {
            let options = options.clone().link(Link::Model(LinkModel::DEFAULT));
            (
                rendezvous.on_node(&(args.rank / 8).to_string()),
                &emulation::for_played_peers(options),
            )
        }
        false => (rendezvous, options),
    };
    // SAFETY: torch's streams are in the primary context, and are never destroyed.
    let on_gpu = |(ordinal, stream)| unsafe { Device::cuda_on_stream(ordinal, stream as _) };
    match gpu.map_or_else(|| Ok(Device::cpu()), on_gpu) {
        Ok(device) => {
            let mut group = Group::join(&device, rendezvous, options)?;
            if has_played_peers && args.rank != 0 {
                // Rank 0 may take half of the GPU, and its node must fit beside it.
                group.set_sms(4)?;
            }
            Ok(group)
        }
        Err(error) => {
            // The peers would otherwise wait for this rank until their timeout.
            let bootstrap = ferry_bootstrap::Bootstrap::open(rendezvous, Duration::from_secs(60));
            bootstrap.into_iter().for_each(|bootstrap| bootstrap.fail(&error.to_string()));
            Err(error)
        }
    }
}
