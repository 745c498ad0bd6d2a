//! The verbs link's set-up for a survey. It takes the link's own steps, but goes on past a rank or a
//! pair that fails.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use ferry_bootstrap::{Bootstrap, Settings};
use ferry_core::Result;
use ferry_executor::WireMemory;

use super::adapter::Adapter;
use super::choice::{Addresses, is_near, neighbours, shortlist, spread};
use super::driver::Verbs;
use super::library::library;
use super::options::Options;
use super::sysfs::{Port, Sysfs, describe_distance};
use super::{Card, ask_until, connect, explain, prepare};
use crate::connect::Request;
use crate::survey::line::{Failures, Line};
use crate::survey::{Choice, Update};

/// What a rank can tell of its verbs without opening an adapter.
pub struct Station {
    sysfs: Sysfs,
    gpu: Option<String>,
    /// Or why the variables are refused.
    options: Result<Options, String>,
    /// The best ports and the reasons, or why there is none.
    best: Result<(Vec<Port>, Vec<String>), String>,
    /// Which of those the rank takes.
    taken: usize,
}

/// A rank's queue pairs before they are connected, and every rank's card.
pub struct Prepared {
    verbs: Result<Verbs, String>,
    cards: Vec<Option<Card>>,
}

impl Station {
    /// The rank takes the first of its best ports until it has met its host's others.
    pub fn new(sysfs: &Path, settings: &Settings, gpu: Option<&str>, local_rank: usize) -> Self {
        let sysfs = Sysfs(sysfs.to_owned());
        let options = Options::read(settings).map_err(|error| error.to_string());
        let best = options.clone().and_then(|options| shortlist(&sysfs, &options, gpu, local_rank));
        Self { sysfs, gpu: gpu.map(str::to_owned), options, best, taken: 0 }
    }

    /// All ranks call it together. Also returns whether any of them has a port.
    pub fn among(
        bootstrap: &mut Bootstrap,
        sysfs: &Path,
        gpu: Option<&str>,
    ) -> Result<(Self, bool)> {
        let (neighbours, local_rank) = neighbours(bootstrap);
        let mut station = Self::new(sysfs, bootstrap.settings(), gpu, local_rank);
        let best = bootstrap.all_gather(&station.best.as_ref().ok().map(|best| best.0.clone()))?;
        if let Ok((own, _)) = &station.best {
            let so_far = neighbours[..=local_rank].iter().filter_map(|&rank| best[rank].as_ref());
            let taken = spread(so_far).pop();
            station.taken = own.iter().position(|port| Some(port) == taken).expect("it has one");
        }
        Ok((station, best.iter().any(Option::is_some)))
    }

    /// Why the variables are refused, which ends a group's set-up unless it asks for TCP.
    pub fn refusal(&self) -> Option<&str> {
        self.options.as_ref().err().map(String::as_str)
    }

    pub fn port(&self) -> Choice {
        let (best, mut reasons) = match self.best.clone() {
            Ok(best) => best,
            Err(cause) => return Choice::none(cause),
        };
        if best.len() > 1 {
            reasons
                .push(format!("one of {} equal ports, which a host's ranks share out", best.len()));
        }
        Choice::new(&best[self.taken], reasons.join("; "))
    }

    /// The one for the first of `peers` that it can be paired with.
    pub fn gid(&self, prepared: Option<&Prepared>, peers: &[usize]) -> Choice {
        let Ok((options, port)) = self.chosen() else { return Choice::none("there is no port") };
        let own = match Addresses::of(&self.sysfs, options, port.clone()) {
            Ok(own) => own,
            Err(cause) => return Choice::none(cause),
        };
        let paired = peers.iter().find_map(|&peer| {
            let theirs = &prepared?.cards[peer].as_ref()?.addresses;
            Addresses::pair((0, &own), (peer, theirs)).ok()
        });
        let gid = paired.map_or(*own.first(), |[own, _]| own.gid);
        let value = format!("{} {}", gid.index, gid.address.to_canonical());
        Choice::new(value, own.reason_for(&gid, options))
    }

    /// Where the adapter lies and the level that judges it, as an error if that is too far.
    pub fn nearness(&self) -> Result<String, String> {
        let (options, port) = self.chosen().map_err(|_| "there is no port")?;
        let gpu = Some(self.gpu.as_deref().ok_or("the rank has no GPU")?);
        let place = describe_distance(self.sysfs.distance(gpu, &port.adapter));
        let level = options.gpu_direct_setting.as_ref();
        let level = level.map_or("the default level, PXB,".to_owned(), ToString::to_string);
        match is_near(&self.sysfs, options, gpu, port) {
            true => Ok(format!("the adapter is {place}, which {level} admits")),
            false => Err(format!("the adapter is {place}, which {level} does not admit")),
        }
    }

    /// The rank's adapter, and the kernel's driver of that.
    pub fn adapter(&self) -> Option<(String, Option<String>)> {
        let (_, port) = self.chosen().ok()?;
        Some((port.adapter.clone(), self.sysfs.driver(&port.adapter)))
    }

    /// Whether the adapter takes the GPU's memory. The link only logs why not.
    pub fn register_on_gpu(&self, request: &Request) -> Result<(), String> {
        let (options, port) = self.chosen()?;
        let memory = WireMemory::on_gpu(request.device, request.wire_bytes);
        let memory = memory.map_err(|error| error.to_string())?;
        Adapter::open(library()?, &port.adapter, 0)?.register(memory, options.relaxed).map(drop)
    }

    /// All ranks call it together.
    pub fn prepare(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        gpu_direct: bool,
    ) -> Result<Prepared> {
        let prepared = self.chosen().and_then(|(options, port)| {
            prepare(self.sysfs.clone(), options, port, request, gpu_direct)
        });
        let (verbs, card) = match prepared {
            Ok((verbs, card)) => (Ok(verbs), Some(card)),
            Err(cause) => (Err(cause), None),
        };
        Ok(Prepared { verbs, cards: bootstrap.all_gather(&card)? })
    }

    /// Connects the queue pairs for the `request` that they were prepared for, with all ranks.
    pub fn connect(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        Prepared { mut verbs, cards }: Prepared,
        tell: &dyn Fn(Update),
    ) -> Result<(Option<Line>, Failures)> {
        let rank = bootstrap.rank();
        let paths = cards[rank].as_ref().map_or(1, |card| card.queue_pairs);
        let numbers = verbs.as_ref().map(Verbs::numbers).unwrap_or_default();
        let theirs: BTreeMap<_, _> = bootstrap.exchange(&numbers)?.into_iter().collect();

        let (mut failures, mut left) = (Failures::new(), request.peers.iter());
        let ask_until = ask_until(request);
        // The kernel takes a second over each address that does not answer. The ranks meet now and
        // then, so that none gives up on one that has many such peers.
        while bootstrap.all_gather(&(left.len() > 0))?.contains(&true) {
            tell(Update::Step);
            let start = Instant::now();
            while start.elapsed() < (request.timeout / 4).min(Duration::from_secs(10))
                && let Some(&peer) = left.next()
            {
                let outcome = match (&mut verbs, &self.options, &cards[rank], &cards[peer]) {
                    (Ok(verbs), Ok(options), Some(own), Some(other)) => {
                        let numbers = &theirs[&peer];
                        connect(verbs, options, [own, other], [rank, peer], numbers, ask_until)
                            .map_err(Some)
                    }
                    (Err(cause), ..) => {
                        Err(Some(format!("verbs do not work on rank {rank}: {cause}")))
                    }
                    _ => Err(None),
                };
                failures.extend(outcome.err().map(|cause| (peer, cause)));
            }
        }
        let line = verbs.ok().zip(self.options.as_ref().ok()).map(|(verbs, options)| {
            let ends: BTreeMap<_, _> =
                verbs.connections.iter().map(|(&peer, to)| (peer, to.ends.clone())).collect();
            let sysfs = self.sysfs.clone();
            Line {
                wire: verbs.wire.memory.clone(),
                driver: Box::new(verbs),
                device: request.device.clone(),
                doorbell: request.doorbell.clone(),
                paths,
                patience: options.patience(request.timeout),
                silence: Box::new(move |peer, waited| {
                    explain::silence(&ends[&peer], waited, &sysfs.state(&ends[&peer][0].port))
                }),
            }
        });
        Ok((line, failures))
    }

    fn chosen(&self) -> Result<(&Options, &Port), String> {
        Ok((self.options.as_ref()?, &self.best.as_ref()?.0[self.taken]))
    }
}

impl Prepared {
    /// Why the rank has no queue pairs.
    pub fn failure(&self) -> Option<&str> {
        self.verbs.as_ref().err().map(String::as_str)
    }

    /// For each rank, the GB/s of its port, divided among the ranks that have it.
    pub fn nominal_gbps(&self, bootstrap: &Bootstrap) -> Vec<Option<f64>> {
        let port = |rank: usize| {
            Some((bootstrap.places()[rank].host, &self.cards[rank].as_ref()?.addresses.port))
        };
        let ports: Vec<_> = (0..self.cards.len()).map(port).collect();
        let sharers = |own| ports.iter().filter(|other| **other == Some(own)).count() as f64;
        ports.iter().map(|&own| Some(f64::from(own?.1.gbps) / 8.0 / sharers(own?))).collect()
    }
}
