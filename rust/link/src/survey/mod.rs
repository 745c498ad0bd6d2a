//! What `ferry doctor` asks of the links: what a rank would choose and why, what its host lacks, and
//! how each pair of nodes fares.
//!
//! A group's set-up ends at the first failure. A survey takes the same steps on the same drivers,
//! but ends only if the meeting does.

mod facts;
mod host;
pub(crate) mod line;
mod plan;
mod sockets;
#[cfg(test)]
mod tests;
mod transfers;

use std::path::Path;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::{Error, Result, Topology};
use ferry_executor::{Device, DeviceKind, Gpu, WireMemory, interop};

pub use self::facts::{Choice, Finding, Inventory, Pair, Status, Update};
use self::host::Host;
use self::transfers::{Totals, Transfers, try_out};
use crate::connect::Request;
use crate::doorbell::Doorbell;
use crate::signals::GpuSignals;
use crate::signals::gdrcopy_switch;
use crate::verbs::survey::{Prepared, Station};
use crate::{Link, gdrcopy, nvshmem};

const SYSFS: &str = "/sys";

/// What a rank would bring to a group.
#[derive(Clone, Copy)]
pub struct Brief<'a> {
    /// The rank's own.
    pub device: &'a Device,
    /// What the group asks for. It is the same on all ranks.
    pub link: Link,
    /// Of the group's wire memory, which verbs register whole.
    pub wire_bytes: usize,
    /// That of the meeting's steps.
    pub timeout: Duration,
}

/// One rank's part of a survey.
pub struct Survey<'a> {
    brief: Brief<'a>,
    topology: &'a Topology,
    peers: Vec<usize>,
    rail: Vec<usize>,
    doorbell: Doorbell,
    station: Station,
    /// `None` if verbs are not to be tried between nodes.
    prepared: Option<Prepared>,
}

/// What a rank can tell that has met no others.
pub fn alone(brief: &Brief, local_rank: usize) -> (Inventory, Vec<Finding>) {
    let (settings, gpu) =
        (Settings::from_env(), interop::capabilities(brief.device).pci_address.as_deref());
    let station = Station::new(Path::new(SYSFS), &settings, gpu, local_rank);
    let unmet = || Choice::none("the ranks have not met");
    let (port, gid) = (station.port(), station.gid(None, &[]));
    let findings = host(brief, &settings, &station, None).findings();
    (Inventory { port, gid, wire_memory: unmet(), tcp_address: unmet() }, findings)
}

fn host<'a>(
    brief: &Brief,
    settings: &'a Settings,
    station: &Station,
    registered: Option<Result<(), String>>,
) -> Host<'a> {
    let has_gpu = brief.device.kind() == DeviceKind::Cuda;
    let export = |memory: WireMemory| memory.dma_buf().transpose().map(drop);
    let dma_buf = match has_gpu {
        true => {
            WireMemory::on_gpu(brief.device, 1).and_then(export).map_err(|error| error.to_string())
        }
        false => Err("it takes a GPU".to_owned()),
    };
    let gdrapi = gdrcopy::Library::open(gdrcopy::NAME).and_then(|found| {
        found.map(drop).ok_or_else(|| format!("{} does not load", gdrcopy::NAME))
    });
    let map =
        |gpu: Gpu| match gpu.within(|| GpuSignals::map(brief.device, 1).map(|own| own.is_some())) {
            Ok(Ok(true)) => Ok(()),
            Ok(Ok(false)) => Err("the library cannot use its driver".to_owned()),
            Ok(Err(cause)) => Err(cause),
            Err(error) => Err(error.to_string()),
        };
    let is_on = gdrcopy_switch(settings).is_none();
    Host {
        root: Path::new("/"),
        settings,
        has_gpu,
        adapter: station.adapter(),
        nearness: station.nearness(),
        registered,
        dma_buf,
        gdrapi,
        gdr_mapped: Gpu::of(brief.device).filter(|_| is_on).map(map),
        nvshmem: nvshmem::Library::find(settings).map(|library| library.version),
        needs_nvshmem: brief.link == Link::Nvshmem,
        wire_bytes: brief.wire_bytes,
    }
}

impl<'a> Survey<'a> {
    /// Takes stock, and opens the rank's adapter. All ranks call it together.
    pub fn begin(
        bootstrap: &mut Bootstrap,
        topology: &'a Topology,
        brief: Brief<'a>,
    ) -> Result<(Self, Inventory, Vec<Finding>)> {
        let (rank, gpu) =
            (bootstrap.rank(), interop::capabilities(brief.device).pci_address.as_deref());
        let doorbell =
            Doorbell::new().map_err(|error| Error::Setup { rank, cause: error.to_string() })?;
        let (station, any_has_port) = Station::among(bootstrap, Path::new(SYSFS), gpu)?;
        let (peers, rail) = (plan::peers(topology, rank), topology.rail(rank));
        let mut survey = Self { brief, topology, peers, rail, doorbell, station, prepared: None };
        let (station, request) = (&survey.station, survey.request());

        let nearness = station.nearness();
        let registered = nearness.is_ok().then(|| station.register_on_gpu(&request));
        let prepared = station.prepare(bootstrap, &request, registered == Some(Ok(())))?;
        let wire_memory = match (&registered, nearness) {
            (Some(Err(_)), _) => Choice::new("host", "the adapter refuses the GPU's memory"),
            (_, Ok(why)) => Choice::new("gpu", why),
            (_, Err(why)) => Choice::new("host", why),
        };
        let tcp_address =
            bootstrap.address().map_or_else(Choice::none, |(own, why)| Choice::new(own, why));
        let (port, gid) = (station.port(), station.gid(Some(&prepared), &survey.peers));

        // Where no rank has a port, TCP is simply the cluster's link.
        let are_asked_for = brief.link != Link::Tcp && topology.nodes() > 1;
        let are_tried = are_asked_for && (brief.link == Link::Verbs || any_has_port);
        let is_fatal = are_tried || (are_asked_for && station.refusal().is_some());
        let mut findings = vec![match prepared.failure() {
            None => Finding::new(Status::Ok, "verbs", "the adapter opens, and takes wire memory"),
            Some(cause) => {
                let status = if is_fatal { Status::Failed } else { Status::Warning };
                let advice = match (&port.value, &gid.value) {
                    _ if station.refusal().is_some() => "correct the variable",
                    (None, _) => {
                        "between nodes, verbs need an active InfiniBand or RoCE port; FERRY_LINK=tcp does without"
                    }
                    (_, None) => {
                        "unset the variable that is named, or give the port's interface an address"
                    }
                    _ => {
                        "verbs need rdma-core with the adapter's provider, /dev/infiniband, and room to lock memory"
                    }
                };
                Finding::new(status, "verbs", format!("not usable: {cause}")).advise(advice)
            }
        }];
        findings.extend(host(&brief, bootstrap.settings(), station, registered).findings());
        survey.prepared = Some(prepared).filter(|_| are_tried);
        Ok((survey, Inventory { port, gid, wire_memory, tcp_address }, findings))
    }

    /// Tries the pairs over the links that a group would try. All ranks call it together. `source`
    /// names what has asked for the brief's link.
    pub fn transfer(
        mut self,
        bootstrap: &mut Bootstrap,
        source: &str,
        tell: &dyn Fn(Update),
    ) -> Result<()> {
        if self.topology.nodes() == 1 {
            tell(Update::Link(Choice::none("one node needs no link")));
            return Ok(());
        }
        let verbs = self.prepared.take().map(|prepared| self.over_verbs(bootstrap, prepared, tell));
        let (asked, verbs) = (self.brief.link, verbs.transpose()?);
        let (link, why) = match (asked, verbs) {
            (Link::Tcp | Link::Verbs, _) => (asked, ""),
            (Link::Auto, None) => (Link::Tcp, ", and no rank has an RDMA port"),
            (Link::Auto, Some(Totals { on_rails: 1.., .. })) => {
                (Link::Tcp, ", and verbs fail between some ranks")
            }
            (Link::Auto, Some(Totals { failed: 1.., .. })) => (
                Link::Verbs,
                ", and verbs work along the rails; across them they fail, so low-latency mode takes TCP",
            ),
            (Link::Auto, Some(_)) => (Link::Verbs, ", and verbs pass their trial on all ranks"),
            _ => (asked, "; the pairs are tried over the other links"),
        };
        tell(Update::Link(Choice::new(link, format!("{source}{why}"))));
        let falls_back = asked == Link::Auto && verbs.is_some_and(|totals| totals.failed > 0);
        // The control channel needs TCP between nodes, whatever carries the tokens.
        let peers = (&self.peers[..], &self.rail[..]);
        let connected = sockets::connect(bootstrap, self.brief.device, peers, self.brief.timeout)?;
        let tried = try_out(bootstrap, peers, connected)?;
        let mut transfers = self.transfers(bootstrap, Link::Tcp, tell);
        match link == Link::Tcp || falls_back {
            true => transfers.finish(tried).map(drop),
            false => transfers.report_trial(&tried.failures),
        }
    }

    fn over_verbs(
        &self,
        bootstrap: &mut Bootstrap,
        prepared: Prepared,
        tell: &dyn Fn(Update),
    ) -> Result<Totals> {
        let (request, nominal) = (self.request(), prepared.nominal_gbps(bootstrap));
        let attempt = |bootstrap: &mut Bootstrap, prepared| {
            let connected = self.station.connect(bootstrap, &request, prepared, tell)?;
            try_out(bootstrap, (&self.peers, &self.rail), connected)
        };
        let mut tried = attempt(bootstrap, prepared)?;
        // As the link does. If that mends nothing, the other pairs are timed with GPUDirect.
        if tried.totals.in_trial && tried.totals.on_gpu {
            let prepared = self.station.prepare(bootstrap, &request, false)?;
            let again = attempt(bootstrap, prepared)?;
            let mended = tried.totals.failed.saturating_sub(again.totals.failed);
            if mended > 0 {
                let detail = format!(
                    "{mended} of the pairs fail with it and work without, so a group puts all wire \
                     memory on the host"
                );
                let advice = "turn off PCIe ACS, and the IOMMU or its translation; \
                              FERRY_NET_GDR_LEVEL=0 saves the first trial";
                tell(Update::Finding(
                    Finding::new(Status::Warning, "gpudirect", detail).advise(advice),
                ));
                tried = again;
            }
        }
        let totals = tried.totals;
        let pairs = self.transfers(bootstrap, Link::Verbs, tell).finish(tried)?;
        against_ports(&pairs, &nominal)
            .into_iter()
            .for_each(|finding| tell(Update::Finding(finding)));
        Ok(totals)
    }

    fn transfers<'b>(
        &'b self,
        bootstrap: &'b mut Bootstrap,
        link: Link,
        tell: &'b dyn Fn(Update),
    ) -> Transfers<'b> {
        Transfers::new(bootstrap, self.topology, link, self.brief.timeout, tell)
    }

    fn request(&self) -> Request<'_> {
        Request {
            device: self.brief.device,
            peers: &self.peers,
            rail: &self.rail,
            wire_bytes: self.brief.wire_bytes.max(line::WIRE_BYTES),
            doorbell: &self.doorbell,
            timeout: self.brief.timeout,
            wire: None,
        }
    }
}

/// If all pairs are slow, none stands out. `nominal` has the GB/s of each rank's share of its port.
fn against_ports(pairs: &[Pair], nominal: &[Option<f64>]) -> Option<Finding> {
    let share = |pair: &Pair| {
        let ([one, other], gbps) = (pair.ranks.map(|rank| nominal[rank]), pair.gbps?);
        Some(gbps[0].min(gbps[1]) / one?.min(other?))
    };
    let typical = plan::typical(pairs.iter().filter_map(share)).filter(|&share| share < 0.25)?;
    let detail = format!("the typical pair reaches {:.1}% of its ports' rate", 100.0 * typical);
    let advice =
        "look for other traffic, drops or pauses on the switches, a narrow PCIe link, or PCIe ACS";
    Some(Finding::new(Status::Warning, "speed", detail).advise(advice))
}
