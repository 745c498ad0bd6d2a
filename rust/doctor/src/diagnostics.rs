//! One rank's diagnostics of the links: it probes each provider, and then sends test traffic over
//! the links that a group would try.

use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::{Error, Result, Topology};
use ferry_executor::Device;
use ferry_link::probe::{
    Choice, Facts, Finding, Inspection, Inventory, Status, TRIAL_WIRE_BYTES, Trial,
};
use ferry_link::{Doorbell, Link, Request, providers};

use crate::host::Host;
use crate::plan;
use crate::transfers::{Totals, Transfers, Tried, try_out};
use crate::update::{Pair, Update};

/// The group that the doctor stands in for, as one rank sees it.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The rank's own device.
    pub device: &'a Device,
    /// The link that the group asks for. It is the same on all ranks.
    pub link: Link,
    /// The size of the group's wire memory, all of which an RDMA adapter must register.
    pub wire_bytes: usize,
    /// The timeout of each step of the bootstrap.
    pub timeout: Duration,
}

/// A rank between its probes and its test traffic.
pub struct Diagnostics<'a> {
    job: Job<'a>,
    topology: &'a Topology,
    peers: Vec<usize>,
    rail: Vec<usize>,
    doorbell: Doorbell,
    /// The links that get test traffic, in the automatic choice's order of preference.
    trials: Vec<(Link, Box<dyn Trial>)>,
}

/// What a rank can find out when it cannot reach the others.
pub fn alone(job: &Job, local_rank: usize) -> (Inventory, Vec<Finding>) {
    let (settings, mut facts) = (&Settings::from_env(), Facts::default());
    for (_, provider, demand) in providers(job.link) {
        provider
            .inspect(&Inspection { device: job.device, settings, local_rank, demand }, &mut facts);
    }
    check_host(job, settings, facts)
}

/// Adds the checks of the host to what the providers have found.
fn check_host(job: &Job, settings: &Settings, facts: Facts) -> (Inventory, Vec<Finding>) {
    let Facts { inventory, nic, mut findings } = facts;
    findings.extend(Host::probe(job.device, settings, nic, job.wire_bytes).findings());
    (inventory, findings)
}

impl<'a> Diagnostics<'a> {
    /// Probes every link, and checks the host. All ranks call it together.
    pub fn begin(
        bootstrap: &mut Bootstrap,
        topology: &'a Topology,
        job: Job<'a>,
    ) -> Result<(Self, Inventory, Vec<Finding>)> {
        let rank = bootstrap.rank();
        let doorbell =
            Doorbell::new().map_err(|error| Error::Setup { rank, cause: error.to_string() })?;
        let (peers, rail) = (plan::peers(topology, rank), topology.rail(rank));
        let mut diagnostics = Self { job, topology, peers, rail, doorbell, trials: Vec::new() };
        let mut facts = Facts::default();
        for (link, provider, demand) in providers(job.link) {
            let trial = provider.probe(bootstrap, &diagnostics.request(), demand, &mut facts)?;
            diagnostics.trials.extend(trial.map(|trial| (link, trial)));
        }
        // A group never tries verbs on hosts with EFA, even if those also have an InfiniBand port.
        if diagnostics.trials.iter().any(|(link, _)| *link == Link::Libfabric) {
            diagnostics.trials.retain(|(link, _)| *link != Link::Verbs);
        }
        let (inventory, findings) = check_host(&job, bootstrap.settings(), facts);
        Ok((diagnostics, inventory, findings))
    }

    /// Sends the test traffic, and says which link a group would use. All ranks call it together.
    /// `source` is the flag or the variable that has asked for the job's link.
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
        // TCP goes last, because how much of it is tested depends on how the others have fared.
        let (tcp, others): (Vec<_>, Vec<_>) =
            self.trials.drain(..).partition(|(link, _)| *link == Link::Tcp);
        let mut outcomes = Vec::new();
        for (link, mut trial) in others {
            outcomes.push((link, self.try_and_time(bootstrap, link, &mut *trial, tell)?));
        }
        let (link, why) = predict_link(self.job.link, &outcomes);
        tell(Update::Link(Choice::new(link, format!("{source}{why}"))));

        // The control channel needs TCP between nodes, whatever carries the tokens. So TCP is
        // always tried, but it is timed only if it would carry tokens.
        let has_failures =
            outcomes.iter().any(|(tried, totals)| *tried == link && totals.failed > 0);
        let carries_tokens = link == Link::Tcp || (self.job.link == Link::Auto && has_failures);
        let (_, mut trial) = tcp.into_iter().next().expect("TCP always has a trial");
        let tried = self.connect_and_try(bootstrap, &mut *trial, tell)?;
        let mut transfers = self.transfers(bootstrap, Link::Tcp, tell);
        match carries_tokens {
            true => transfers.finish(tried).map(drop),
            false => transfers.report_trial(&tried.failures),
        }
    }

    fn connect_and_try(
        &self,
        bootstrap: &mut Bootstrap,
        trial: &mut dyn Trial,
        tell: &dyn Fn(Update),
    ) -> Result<Tried> {
        let connected = trial.connect(bootstrap, &self.request(), &|| tell(Update::Step))?;
        try_out(bootstrap, (&self.peers, &self.rail), connected)
    }

    fn try_and_time(
        &self,
        bootstrap: &mut Bootstrap,
        link: Link,
        trial: &mut dyn Trial,
        tell: &dyn Fn(Update),
    ) -> Result<Totals> {
        let mut tried = self.connect_and_try(bootstrap, trial, tell)?;
        // A group whose trial fails with GPUDirect RDMA tries again without it, and so does the
        // doctor. If that mends no pair, the working pairs are timed with GPUDirect RDMA.
        if tried.totals.in_trial && tried.totals.on_gpu {
            trial.move_to_host(bootstrap, &self.request())?;
            let again = self.connect_and_try(bootstrap, trial, tell)?;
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
        let pairs = self.transfers(bootstrap, link, tell).finish(tried)?;
        if let Some(finding) =
            trial.nominal_gbps().and_then(|nominal| against_ports(&pairs, nominal))
        {
            tell(Update::Finding(finding));
        }
        Ok(totals)
    }

    fn transfers<'b>(
        &'b self,
        bootstrap: &'b mut Bootstrap,
        link: Link,
        tell: &'b dyn Fn(Update),
    ) -> Transfers<'b> {
        Transfers::new(bootstrap, self.topology, link, self.job.timeout, tell)
    }

    fn request(&self) -> Request<'_> {
        Request {
            device: self.job.device,
            peers: &self.peers,
            rail: &self.rail,
            wire_bytes: self.job.wire_bytes.max(TRIAL_WIRE_BYTES),
            doorbell: &self.doorbell,
            timeout: self.job.timeout,
            wire: None,
        }
    }
}

/// The link that a normal-mode group would end up on, and the end of the sentence that says why.
/// `outcomes` has each link that was tried before TCP.
pub fn predict_link(asked: Link, outcomes: &[(Link, Totals)]) -> (Link, String) {
    if asked != Link::Auto {
        let is_tried = asked == Link::Tcp || outcomes.iter().any(|(link, _)| *link == asked);
        let why = if is_tried { "" } else { "; the pairs are tried over the other links" };
        return (asked, why.to_owned());
    }
    match (outcomes.iter().find(|(_, totals)| totals.on_rails == 0), outcomes.last()) {
        (Some(&(link, Totals { failed: 0, .. })), _) => {
            (link, format!(", and the trial of {link} passes on all ranks"))
        }
        (Some(&(link, _)), _) => (
            link,
            format!(
                ", and the trial of {link} passes only along the rails, so low-latency mode \
                 takes TCP"
            ),
        ),
        (None, Some((link, _))) => {
            (Link::Tcp, format!(", and the trial of {link} fails between some ranks"))
        }
        (None, None) => (Link::Tcp, ", and no rank has an RDMA port".to_owned()),
    }
}

/// Warns if the typical pair is far below its ports' rate, because when all pairs are slow none
/// stands out from the others. `nominal` has the GB/s of each rank's part of its port.
pub fn against_ports(pairs: &[Pair], nominal: &[Option<f64>]) -> Option<Finding> {
    let fraction = |pair: &Pair| {
        let ([one, other], gbps) = (pair.ranks.map(|rank| nominal[rank]), pair.gbps?);
        Some(gbps[0].min(gbps[1]) / one?.min(other?))
    };
    let typical =
        plan::typical(pairs.iter().filter_map(fraction)).filter(|&fraction| fraction < 0.25)?;
    let detail = format!("the typical pair reaches {:.1}% of its ports' rate", 100.0 * typical);
    let advice =
        "look for other traffic, drops or pauses on the switches, a narrow PCIe link, or PCIe ACS";
    Some(Finding::new(Status::Warning, "speed", detail).advise(advice))
}
