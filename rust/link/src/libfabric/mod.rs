//! The link over libfabric, for AWS's Elastic Fabric Adapter (EFA), which has no reliable connections
//! and keeps no order. A put needs neither.
//!
//! As with verbs, all ranks know after each step of the set-up whether it has failed on any of them.

pub(crate) mod choice;
mod driver;
mod endpoint;
mod library;
mod probe;

#[allow(
    dead_code,
    missing_docs,
    non_camel_case_types,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    clippy::all
)]
mod sys {
    include!(env!("FERRY_LIBFABRIC_BINDINGS"));
}

use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;
use ferry_executor::{DeviceKind, WireMemory, interop};

use self::driver::{Fabric, PeerInfo};
use self::endpoint::Endpoint;
use self::library::Offer;
use crate::affinity;
use crate::driver::Request;
use crate::probe::{Demand, Facts, Failures, Trial};
use crate::provider::{Connection, Provider, Refusal, Setup, warn_once};
use crate::proxied::{self, Connector, Opened};
use crate::rdma::blame::Strikes;
use crate::rdma::sysfs::Sysfs;
use crate::rdma::{self, PortDriver, trial};

/// The longest that the first writes to the peers may take.
const LONGEST_TRIAL: Duration = Duration::from_secs(40);

pub struct LibfabricProvider;

impl Provider for LibfabricProvider {
    fn probe(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        demand: Demand,
        facts: &mut Facts,
    ) -> Result<Option<Box<dyn Trial>>> {
        probe::probe(bootstrap, request, demand, facts)
    }

    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal> {
        proxied::open(bootstrap, setup, LibfabricConnector::default())
    }
}

/// All ranks call it together.
pub fn has_any_rank_efa(bootstrap: &mut Bootstrap) -> Result<bool> {
    Ok(bootstrap.all_gather(&!Sysfs::of_host().efa_adapters().is_empty())?.contains(&true))
}

#[derive(Default)]
struct LibfabricConnector {
    strikes: Strikes,
}

impl Connector for LibfabricConnector {
    fn connect(&self, bootstrap: &mut Bootstrap, request: &Request) -> Result<Opened, Refusal> {
        let domains = choice::choose(bootstrap, request.device)?;
        let first = domains.offer(0).ok().map(|offer| &offer.domain);
        let adapter = first.map(|domain| Sysfs::of_host().adapter(choice::adapter_of(domain)));
        let cores = adapter.and_then(|adapter| affinity::cores_near(&adapter));
        let connect = |bootstrap: &mut Bootstrap, request: &Request, index| {
            let limits = (&self.strikes, trial_timeout(request));
            trial::connect_and_try(
                bootstrap,
                request,
                limits,
                domains.is_near,
                |bootstrap, gpu_direct| {
                    self.connect_port(bootstrap, request, domains.offer(index), gpu_direct)
                },
            )
        };
        let opened = rdma::connect_ports(bootstrap, request, domains.count, cores, connect)?;
        self.strikes.clear();
        let is_staged = request.device.kind() == DeviceKind::Cuda && opened.wire.is_on_host();
        if request.wire.is_none() && is_staged {
            warn_once(
                bootstrap,
                "staging RDMA through host memory, which is slower, as libfabric does not take the GPU's \
                 memory or its device is far from the GPU; `ferry doctor` says which",
            );
        }
        tracing::info!(
            rank = bootstrap.rank(),
            domain = first,
            ports = domains.count,
            gpu_direct = !opened.wire.is_on_host(),
            "the link is libfabric"
        );
        Ok(opened)
    }
}

impl LibfabricConnector {
    fn connect_port(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        offer: Result<&Offer, String>,
        gpu_direct: bool,
    ) -> Result<Fabric, Refusal> {
        let mut prepared = Prepared::new(bootstrap, request, offer, gpu_direct)?;
        let failed = |&rank: &usize| Some((rank, prepared.ranks[rank].as_ref().err()?.clone()));
        if let Some((rank, cause)) = bootstrap.present().iter().find_map(failed) {
            return Err(Refusal::Unusable { rank, cause });
        }
        let failures = prepared.connect(bootstrap.rank(), request).into_iter();
        self.strikes.judge(
            bootstrap,
            request.rail,
            failures.filter_map(|(peer, cause)| Some((peer, cause?))).collect(),
        )?;
        Ok(prepared.fabric.expect("every rank has an endpoint"))
    }
}

/// The peers must still be waiting in the bootstrap when a rank gives up.
fn trial_timeout(request: &Request) -> Duration {
    LONGEST_TRIAL.min(request.timeout / 2)
}

/// A rank's endpoint, before it knows the addresses of its peers.
struct Prepared {
    fabric: Result<Fabric, String>,
    /// Each rank's description of itself, or why it has no endpoint.
    ranks: Vec<Result<PeerInfo, String>>,
}

impl Prepared {
    /// All ranks call it together. With `gpu_direct`, wire memory is on the GPU if the provider takes it.
    fn new(
        bootstrap: &mut Bootstrap,
        request: &Request,
        offer: Result<&Offer, String>,
        gpu_direct: bool,
    ) -> Result<Self> {
        let fabric = offer.and_then(|offer| {
            let endpoint = open(offer, request, gpu_direct)
                .map_err(|cause| format!("{}: {cause}", offer.domain))?;
            Ok(Fabric::new(endpoint, bootstrap.rank()))
        });
        let info = fabric.as_ref().map_err(Clone::clone).and_then(Fabric::info);
        Ok(Self { fabric, ranks: bootstrap.all_gather(&info)? })
    }

    fn is_on_gpu(&self) -> bool {
        self.fabric.as_ref().is_ok_and(|fabric| !fabric.wire().is_on_host())
    }

    /// Returns the peers that this rank cannot address.
    fn connect(&mut self, rank: usize, request: &Request) -> Failures {
        let failure = |&peer: &usize| match (&mut self.fabric, &self.ranks[peer]) {
            (Ok(fabric), Ok(theirs)) => {
                fabric.connect(peer, theirs).err().map(|cause| (peer, Some(cause)))
            }
            (Err(cause), _) => {
                Some((peer, Some(format!("libfabric does not work on rank {rank}: {cause}"))))
            }
            (_, Err(_)) => Some((peer, None)),
        };
        request.peers.iter().filter_map(failure).collect()
    }
}

/// An endpoint with the regions that [`Fabric`] needs.
fn open(offer: &Offer, request: &Request, gpu_direct: bool) -> Result<Endpoint, String> {
    let (device, mut endpoint) = (request.device, Endpoint::open(offer, request.peers.len())?);
    let mut register = |memory: Result<WireMemory>| {
        let memory = memory.map_err(|error| error.to_string())?;
        let gpu = interop::capabilities(device).ordinal.filter(|_| !memory.is_on_host());
        endpoint.register(memory, gpu)
    };
    let is_on_gpu = request.wire.is_none()
        && gpu_direct
        && offer.takes_gpu_memory()
        && register(WireMemory::on_gpu(device, request.wire_bytes))
            .inspect_err(|cause| {
                tracing::info!("libfabric does not take the GPU's memory: {cause}")
            })
            .is_ok();
    if !is_on_gpu {
        register(request.wire_on_host())?;
    }
    register(WireMemory::on_host(device, 2))?;
    Ok(endpoint)
}
