//! The verbs link for `ferry doctor`: it takes the steps in `setup.rs`, explains each choice, and
//! goes on past a rank or a pair that fails.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::Result;
use ferry_executor::{Device, WireMemory};

use super::adapter::Adapter;
use super::addresses::Addresses;
use super::choice::{Shortlist, describe, distance, is_near};
use super::explain;
use super::library::library;
use super::options::Options;
use super::setup::{Prepared, Selection};
use crate::driver::Request;
use crate::probe::{
    Choice, Demand, Facts, Failures, Finding, Inspection, Inventory, NicFacts, Status, Trial,
    TrialLink,
};
use crate::rdma::ports::neighbours;

/// See [`Provider::inspect`](crate::Provider::inspect).
pub fn inspect(rank: &Inspection, facts: &mut Facts) {
    let selection = select(rank.settings, rank.device, rank.local_rank);
    facts.inventory.port = selection.explain_port();
    facts.inventory.gid = selection.explain_gid(None, &[]);
    facts.nic =
        NicFacts { adapter: selection.adapter(), nearness: selection.nearness(), registered: None };
}

/// See [`Provider::probe`](crate::Provider::probe).
pub fn probe(
    bootstrap: &mut Bootstrap,
    request: &Request,
    demand: Demand,
    facts: &mut Facts,
) -> Result<Option<Box<dyn Trial>>> {
    let mut selection = select(bootstrap.settings(), request.device, neighbours(bootstrap).1);
    let any_has_port = selection.share_out(bootstrap)?.iter().any(Result::is_ok);
    let nearness = selection.nearness();
    let registered = nearness.is_ok().then(|| selection.register_on_gpu(request));
    let prepared = selection.prepare(bootstrap, request, registered == Some(Ok(())))?;

    facts.inventory.port = selection.explain_port();
    facts.inventory.gid = selection.explain_gid(Some(&prepared), request.peers);
    facts.inventory.wire_memory = match (&registered, &nearness) {
        (Some(Err(_)), _) => Choice::new("host", "the adapter refuses the GPU's memory"),
        (_, Ok(why)) => Choice::new("gpu", why),
        (_, Err(why)) => Choice::new("host", why),
    };
    facts.nic = NicFacts { adapter: selection.adapter(), nearness, registered };

    // Where no rank has a port, TCP is simply the cluster's link. But a variable that is refused
    // ends a group's set-up even there. A rank has no peers only if there is one node.
    let is_wanted = demand != Demand::Unused && !request.peers.is_empty();
    let is_tried = is_wanted && (demand == Demand::Required || any_has_port);
    let is_fatal = is_tried || (is_wanted && selection.options.is_err());
    facts.findings.push(match &prepared.verbs {
        Ok(_) => Finding::new(Status::Ok, "verbs", "the adapter opens, and takes wire memory"),
        Err(cause) => {
            let status = if is_fatal { Status::Failed } else { Status::Warning };
            Finding::new(status, "verbs", format!("not usable: {cause}"))
                .advise(advice(&selection, &facts.inventory))
        }
    });
    if !is_tried {
        return Ok(None);
    }
    let nominal_gbps = nominal_gbps(bootstrap, &prepared);
    Ok(Some(Box::new(VerbsTrial { selection, prepared: Some(prepared), nominal_gbps })))
}

fn select(settings: &Settings, device: &Device, local_rank: usize) -> Selection {
    let options = Options::read(settings).map_err(|error| error.to_string());
    Selection::of_host(options, device, local_rank)
}

/// What to do about a rank that has no queue pairs.
fn advice(selection: &Selection, Inventory { port, gid, .. }: &Inventory) -> &'static str {
    match (&port.value, &gid.value) {
        _ if selection.options.is_err() => "correct the variable",
        (None, _) => {
            "between nodes, verbs need an active InfiniBand or RoCE port; FERRY_LINK=tcp does without"
        }
        (_, None) => "unset the variable that is named, or give the port's interface an address",
        _ => {
            "verbs need rdma-core with the adapter's provider, /dev/infiniband, and room to lock memory"
        }
    }
}

/// For each rank, the GB/s of its port, divided among the ranks that use that port.
fn nominal_gbps(bootstrap: &Bootstrap, Prepared { ranks, .. }: &Prepared) -> Vec<Option<f64>> {
    let port = |rank: usize| {
        Some((bootstrap.places()[rank].host, &ranks[rank].as_ref().ok()?.addresses.port))
    };
    let ports: Vec<_> = (0..ranks.len()).map(port).collect();
    let sharers = |own| ports.iter().filter(|other| **other == Some(own)).count() as f64;
    ports.iter().map(|&own| Some(f64::from(own?.1.gbps) / 8.0 / sharers(own?))).collect()
}

impl Selection {
    /// The rank's port, with the variables and the rules that chose it.
    pub fn explain_port(&self) -> Choice {
        let ((_, port), Shortlist { ports: best, mut reasons, .. }) =
            match (self.chosen(), self.best()) {
                (Ok(chosen), Ok(best)) => (chosen, best),
                (Err(cause), _) | (_, Err(cause)) => return Choice::none(cause),
            };
        if best.len() > 1 {
            reasons
                .push(format!("one of {} equal ports, which a host's ranks share out", best.len()));
        }
        if let [_, others @ ..] = &self.ports()[..]
            && !others.is_empty()
        {
            let others: Vec<String> = others.iter().map(ToString::to_string).collect();
            reasons.push(format!(
                "a group also stripes over {}, which is not tried here",
                others.join(", ")
            ));
        }
        Choice::new(port, reasons.join("; "))
    }

    /// The GID that the rank uses with the first of `peers` that it can be paired with.
    pub fn explain_gid(&self, prepared: Option<&Prepared>, peers: &[usize]) -> Choice {
        let Ok((options, port)) = self.chosen() else { return Choice::none("there is no port") };
        let own = match Addresses::of(&self.sysfs, options, port.clone()) {
            Ok(own) => own,
            Err(cause) => return Choice::none(cause),
        };
        let paired = peers.iter().find_map(|&peer| {
            let theirs = &prepared?.ranks[peer].as_ref().ok()?.addresses;
            Addresses::pair((0, &own), (peer, theirs)).ok()
        });
        let gid = paired.map_or(*own.first(), |[own, _]| own.gid);
        let value = format!("{} {}", gid.index, gid.address.to_canonical());
        Choice::new(value, own.reason_for(&gid, options))
    }

    /// Where the adapter lies on PCIe, and the `NET_GDR_LEVEL` that judges it. It is an error if
    /// the adapter is too far from the GPU for GPUDirect RDMA.
    pub fn nearness(&self) -> Result<String, String> {
        let (options, port) = self.chosen().map_err(|_| "there is no port")?;
        let gpu = Some(self.gpu.as_deref().ok_or("the rank has no GPU")?);
        let (distance, by_file) = distance(&self.sysfs, options, gpu, port);
        let place = describe(distance, by_file);
        let level = options.gpu_direct_setting.as_ref();
        let level = level.map_or("the default level, PXB,".to_owned(), ToString::to_string);
        match is_near(&self.sysfs, options, gpu, port) {
            true => Ok(format!("the adapter is {place}, which {level} admits")),
            false => Err(format!("the adapter is {place}, which {level} does not admit")),
        }
    }

    /// The name of the rank's adapter, and the name of its kernel driver.
    pub fn adapter(&self) -> Option<(String, Option<String>)> {
        let (_, port) = self.chosen().ok()?;
        Some((port.adapter.clone(), self.sysfs.driver(&port.adapter)))
    }

    /// Checks that the adapter registers the GPU's memory. [`Selection::prepare`] only logs why
    /// not.
    fn register_on_gpu(&self, request: &Request) -> Result<(), String> {
        let (options, port) = self.chosen()?;
        let memory = WireMemory::on_gpu(request.device, request.wire_bytes);
        let memory = memory.map_err(|error| error.to_string())?;
        Adapter::open(library()?, &port.adapter, 0)?.register(memory, options.relaxed).map(drop)
    }
}

struct VerbsTrial {
    selection: Selection,
    /// The queue pairs for the next `connect`, which takes them.
    prepared: Option<Prepared>,
    nominal_gbps: Vec<Option<f64>>,
}

impl Trial for VerbsTrial {
    fn connect(
        &mut self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        progress: &dyn Fn(),
    ) -> Result<(Option<TrialLink>, Failures)> {
        let prepared = self.prepared.take().expect("each attempt has been prepared");
        let paths = prepared.ranks[bootstrap.rank()].as_ref().map_or(1, |own| own.queue_pairs);
        let mut connecting = self.selection.begin_connecting(bootstrap, request, prepared)?;
        let (mut failures, mut left) = (Failures::new(), request.peers.iter());
        // Linux takes a second over each address that does not answer. The ranks synchronise now
        // and then, so that none times out on a rank that has many such peers.
        while bootstrap.all_gather(&(left.len() > 0))?.contains(&true) {
            progress();
            let start = Instant::now();
            while start.elapsed() < (request.timeout / 4).min(Duration::from_secs(10))
                && let Some(&peer) = left.next()
            {
                failures.extend(connecting.connect(peer).err().map(|cause| (peer, cause)));
            }
        }
        let (Ok(verbs), Ok(options)) = (connecting.prepared.verbs, &self.selection.options) else {
            return Ok((None, failures));
        };
        let ends: BTreeMap<_, _> =
            verbs.connections.iter().map(|(&peer, to)| (peer, to.ends.clone())).collect();
        let sysfs = self.selection.sysfs.clone();
        let link = TrialLink {
            wire: verbs.wire.memory.clone(),
            driver: Box::new(verbs),
            device: request.device.clone(),
            doorbell: request.doorbell.clone(),
            paths,
            awaits_arrivals: false,
            timeout: options.trial_timeout(request.timeout),
            explain_silence: Box::new(move |peer, waited| {
                explain::silence(&ends[&peer], waited, &sysfs.state(&ends[&peer][0].port))
            }),
        };
        Ok((Some(link), failures))
    }

    fn move_to_host(&mut self, bootstrap: &mut Bootstrap, request: &Request) -> Result<()> {
        self.prepared = Some(self.selection.prepare(bootstrap, request, false)?);
        Ok(())
    }

    fn nominal_gbps(&self) -> Option<&[Option<f64>]> {
        Some(&self.nominal_gbps)
    }
}
