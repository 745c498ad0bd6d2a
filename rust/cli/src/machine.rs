//! Where the command's ranks run. Without a launcher each rank is a thread of this process. Under
//! torchrun, Slurm or MPI this process is one rank.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread::{self, ScopedJoinHandle};
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, ensure};
use ferry::interop::GroupExt;
use ferry::interop::diagnostics::{resolved_link, resolved_timeout};
use ferry::interop::emulation::for_played_peers;
use ferry::{Device, Error, Group, GroupOptions, Link, Rendezvous};
use ferry_bootstrap::{Bootstrap, Place};
use ferry_core::Topology;
use ferry_reference::even_split;
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MAX_THREADS_ON_A_GPU;
use crate::modelled::{Modelled, NODE_RANKS};
use crate::options::{CommonFlags, DeviceChoice, Mode, Options};
use crate::preflight::Term;

/// This process's devices, and how its ranks are placed on them.
pub struct Machine {
    /// The number of visible GPUs, or 0 for the CPU executor.
    pub gpus: usize,
    /// This process's place in the job, if a launcher has started it. No group joins with this
    /// copy.
    launched: Option<Rendezvous>,
    nodes: Option<usize>,
    link: Option<Link>,
    sms: Option<usize>,
    mode: Mode,
    /// Whether only rank 0 is timed, against peers that are played. Its node's ranks then share the
    /// first GPU, and all others run on the CPU.
    pub plays_peers: bool,
}

/// What the work of one rank is given.
pub struct Rank {
    pub group: Group,
    /// Host-side collectives among the same ranks. They leave the GPU idle, and fail if a rank
    /// does.
    pub bootstrap: Bootstrap,
    /// See [`Machine::plays_peers`].
    pub plays_peers: bool,
}

impl Rank {
    /// Whether the rank only rehearses the calls that another is timed on.
    pub fn is_played(&self) -> bool {
        self.plays_peers && self.group.rank() != 0
    }

    pub fn barrier(&mut self) -> Result<()> {
        Ok(self.bootstrap.all_gather(&()).map(drop)?)
    }
}

/// What a group ran on.
#[derive(Clone, Debug, Serialize)]
pub struct Hardware {
    device: String,
    device_name: String,
    pub gpus: usize,
    #[serde(skip)]
    pub hosts: usize,
    /// `None` on the CPU.
    sms: Option<usize>,
    nodes: usize,
    /// `None` on one node.
    link: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled: Option<Modelled>,
    #[serde(skip)]
    plays_peers: bool,
}

impl Hardware {
    fn of(Rank { group, bootstrap, plays_peers }: &mut Rank, mode: Mode) -> Result<Self> {
        let device = group.device();
        let uuids: BTreeSet<String> = bootstrap
            .all_gather(&ferry::interop::capabilities(device).uuid.to_string())?
            .into_iter()
            .collect();
        let is_gpu = device.kind() == ferry::DeviceKind::Cuda;
        Ok(Self {
            device: device.kind().to_string(),
            device_name: device.name().to_owned(),
            gpus: if is_gpu && !*plays_peers { uuids.len() } else { is_gpu.into() },
            hosts: bootstrap.places().iter().map(|place| place.host).collect::<BTreeSet<_>>().len(),
            sms: is_gpu.then(|| sms_in(mode, group)),
            nodes: group.nodes().into_iter().max().map_or(1, |last| last + 1),
            link: group.link().map(|link| link.to_string()),
            modelled: Modelled::of(group.link()),
            plays_peers: *plays_peers,
        })
    }

    pub fn facts(&self) -> impl Iterator<Item = String> {
        let device = match self.gpus {
            0 => "CPU".to_owned(),
            gpus => format!("{gpus} x {}", self.device_name),
        };
        let sms = self.sms.map(|sms| format!("{sms} SMs a rank"));
        let nodes = self.link_words().map(|link| format!("{} nodes over {link}", self.nodes));
        let played = self.plays_peers.then(|| "one rank timed against played peers".to_owned());
        [Some(device), sms, nodes, played].into_iter().flatten()
    }

    fn link_words(&self) -> Option<String> {
        self.modelled.map(|modelled| modelled.to_string()).or_else(|| self.link.clone())
    }
}

/// The SMs that a rank's kernels use. Without `--sms`, each mode has its own default.
fn sms_in(mode: Mode, group: &Group) -> usize {
    match mode {
        Mode::Normal => group.sms(),
        Mode::LowLatency => group.low_latency_sms(),
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sms {
            Some(sms) => {
                writeln!(f, "device    {} x {}, {sms} SMs per rank", self.gpus, self.device_name)?
            }
            None => writeln!(f, "device    CPU, one thread per rank")?,
        }
        let place =
            if self.hosts == 1 { "one host".to_owned() } else { format!("{} hosts", self.hosts) };
        let link = match self.link_words() {
            Some(link) => link,
            None if self.hosts > 1 => "NVLink".to_owned(),
            None => return Ok(()),
        };
        writeln!(f, "nodes     {} on {place}, over {link}", self.nodes)?;
        if self.plays_peers {
            writeln!(f, "modelled  rank 0 is timed against played peers, without NVLink's limits")?;
        }
        Ok(())
    }
}

impl Machine {
    pub fn new(options: &Options) -> Result<Self> {
        let gpus = count_gpus(options.common.device)?;
        let machine = Self::without_gpus(&options.common, Rendezvous::from_env()?)?;
        let link = options.link_model.apply(machine.link)?;
        let mut machine = Self { gpus, link, sms: options.sms, mode: options.mode, ..machine };
        if machine.is_modelled() {
            ensure!(!machine.is_launched(), "--link model runs in one process, without a launcher");
            let by_ranks = options.common.ranks.map_or(2, |ranks| (ranks / NODE_RANKS).max(2));
            let nodes = *machine.nodes.get_or_insert(by_ranks);
            ensure!(nodes > 1, "--link model needs at least 2 nodes");
            machine.gpus = gpus.min(1);
        }
        machine.device(0)?;
        Ok(machine)
    }

    pub fn is_modelled(&self) -> bool {
        matches!(self.link, Some(Link::Model(_)))
    }

    /// How many of the first of `ranks` run on [`Machine::device`]. Any others run on the CPU.
    pub fn ranks_on_devices(&self, ranks: usize) -> usize {
        ranks.div_ceil(self.nodes.filter(|_| self.plays_peers).unwrap_or(1))
    }

    /// Places the ranks without calling the GPU's driver, which the doctor does not trust to
    /// return.
    pub fn without_gpus(common: &CommonFlags, launched: Option<Rendezvous>) -> Result<Self> {
        if let (Some(rendezvous), Some(ranks)) = (&launched, common.ranks) {
            ensure!(
                ranks == rendezvous.ranks(),
                "--ranks is {ranks}, but the launcher has started {}",
                rendezvous.ranks()
            );
        }
        let (nodes, link) = (common.nodes, common.link);
        Ok(Self {
            gpus: 0,
            launched,
            nodes,
            link,
            sms: None,
            mode: Mode::Normal,
            plays_peers: false,
        })
    }

    /// The number of ranks that the launcher has started. Without a launcher it is `default`,
    /// raised to one rank for each node, or to full nodes if peers are played.
    pub fn default_ranks(&self, default: usize) -> usize {
        let least = self.nodes.unwrap_or(1) * if self.plays_peers { NODE_RANKS } else { 1 };
        self.launched.as_ref().map_or(default.max(least), Rendezvous::ranks)
    }

    /// How many of `ranks` share a GPU, or the host's memory. Under a launcher that is taken to be one
    /// rank to a GPU if the host has several, and otherwise all of them.
    pub fn ranks_on_a_device(&self, ranks: usize) -> usize {
        let ranks = self.ranks_on_devices(ranks);
        if self.is_launched() && self.gpus > 1 { 1 } else { ranks.div_ceil(self.gpus.max(1)) }
    }

    pub fn is_launched(&self) -> bool {
        self.launched.is_some()
    }

    /// Of a job's processes, only the first prints the report.
    pub fn reports(&self) -> bool {
        self.launched.as_ref().is_none_or(|rendezvous| rendezvous.rank() == 0)
    }

    pub fn device(&self, rank: usize) -> ferry::Result<Device> {
        open_device(self.gpus, self.launched.as_ref().map_or(rank, Rendezvous::local_rank))
    }

    /// The ranks of this process, in a job of `ranks`.
    pub fn own_ranks(&self, ranks: usize) -> Range<usize> {
        self.launched.as_ref().map_or(0..ranks, |own| own.rank()..own.rank() + 1)
    }

    /// `options` with `--sms` and `--link`.
    pub fn with_flags(&self, options: GroupOptions) -> GroupOptions {
        let options = self.sms.into_iter().fold(options, GroupOptions::sms);
        let options = if self.plays_peers { for_played_peers(options) } else { options };
        self.link.into_iter().fold(options, GroupOptions::link)
    }

    /// What must be the same on all ranks.
    pub fn terms(&self) -> Result<[Term; 4]> {
        Ok([
            Term::new("--device", if self.gpus == 0 { "cpu" } else { "cuda" }),
            Term::list("--nodes", self.nodes),
            Term::new("--link", resolved_link(&self.with_flags(GroupOptions::default()))?),
            Term::list("--sms", self.sms),
        ])
    }

    /// The nodes that `ranks` will form, provided that the GPUs of a host have peer access. `places`
    /// has the place of each rank under a launcher.
    pub fn topology(&self, ranks: usize, places: Option<&[Place]>) -> Result<Topology> {
        let on_a_gpu =
            if self.gpus == 0 || self.is_launched() { 1 } else { self.ranks_on_a_device(ranks) };
        ensure!(
            on_a_gpu <= MAX_THREADS_ON_A_GPU,
            "{on_a_gpu} ranks would share a GPU as threads, but it has hardware queues for at most \
             {MAX_THREADS_ON_A_GPU}; start them as processes, with a launcher"
        );
        if let Some(nodes) = self.nodes.filter(|_| self.plays_peers) {
            let is_even = ranks.is_multiple_of(nodes);
            ensure!(
                is_even,
                "--link model needs equal nodes, and {nodes} do not divide {ranks} ranks"
            );
        }
        let nodes = self.emulated_nodes(ranks)?;
        Ok(Topology::discover(ranks, |one, other| match &nodes {
            Some(nodes) => {
                nodes[one] == nodes[other]
                    && places.is_none_or(|places| places[one].host == places[other].host)
            }
            None => places.is_none_or(|places| places[one] == places[other]),
        })?)
    }

    /// The node of each rank, if there is `--nodes`.
    fn emulated_nodes(&self, ranks: usize) -> Result<Option<Vec<usize>>> {
        self.nodes.map(|nodes| even_nodes(ranks, nodes)).transpose()
    }

    /// Forms a group, and runs `work` on each of this process's ranks. Returns the results of all
    /// ranks, including those of other processes.
    pub fn run<T: Send + Serialize + DeserializeOwned>(
        &self,
        ranks: usize,
        options: GroupOptions,
        work: impl Fn(&mut Rank) -> Result<T> + Sync,
    ) -> Result<(Hardware, Vec<T>)> {
        let options = &self.with_flags(options);
        // Each rank has one rendezvous for its group, and one for the command's own bootstrap.
        let pairs = self.rendezvous(ranks)?.into_iter().zip(self.rendezvous(ranks)?);
        let with_device = |pair: (Rendezvous, _)| match pair.0.rank() {
            rank if rank < self.ranks_on_devices(ranks) => Ok((self.device(rank)?, pair)),
            _ => Ok((Device::cpu(), pair)),
        };
        let inputs = pairs.map(with_device).collect::<Result<Vec<_>>>()?;
        let mut outcomes = in_parallel(inputs, |(device, (for_group, for_command))| {
            let group = Group::join(&device, for_group, options)?;
            let bootstrap = Bootstrap::open(for_command, resolved_timeout(options)?)?;
            let mut rank = Rank { group, bootstrap, plays_peers: self.plays_peers };
            if rank.is_played() {
                // Rank 0 may take half of the GPU, and its node must fit beside it.
                rank.group.set_sms((32 / self.ranks_on_devices(ranks)).max(1))?;
            }
            match work(&mut rank) {
                Ok(result) => {
                    Ok((Hardware::of(&mut rank, self.mode)?, rank.bootstrap.all_gather(&result)?))
                }
                Err(error) => {
                    rank.bootstrap.fail(&format!("{error:#}"));
                    Err(error)
                }
            }
        })?;
        Ok(outcomes.swap_remove(0))
    }

    /// A rendezvous for each of this process's ranks.
    pub fn rendezvous(&self, ranks: usize) -> Result<Vec<Rendezvous>> {
        let all = match self.launched {
            Some(_) => Rendezvous::from_env()?.into_iter().collect(),
            None => Rendezvous::threads(ranks),
        };
        let Some(nodes) = self.emulated_nodes(ranks)? else { return Ok(all) };
        let place = |rendezvous: Rendezvous| {
            let node = nodes[rendezvous.rank()];
            rendezvous.on_node(&node.to_string())
        };
        Ok(all.into_iter().map(place).collect())
    }
}

/// The node of each rank, if the ranks go to `nodes` nodes evenly and in order.
pub fn even_nodes(ranks: usize, nodes: usize) -> Result<Vec<usize>> {
    ensure!(nodes <= ranks, "{nodes} nodes need at least {nodes} ranks, and there are {ranks}");
    Ok((0..nodes).flat_map(|node| even_split(ranks, nodes, node).map(move |_| node)).collect())
}

/// The number of GPUs to use, or 0 for the CPU executor. `--device cuda` counts at least one, so
/// that opening it gives the error.
pub fn count_gpus(choice: DeviceChoice) -> Result<usize> {
    Ok(match choice {
        DeviceChoice::Cpu => 0,
        DeviceChoice::Auto => {
            Device::cuda_count().context("the GPU is unusable; try --device cpu")?
        }
        DeviceChoice::Cuda => Device::cuda_count()?.max(1),
    })
}

/// Opens a rank's device. The ranks of a host take its GPUs round-robin.
pub fn open_device(gpus: usize, local_rank: usize) -> ferry::Result<Device> {
    if gpus == 0 { Ok(Device::cpu()) } else { Device::cuda(local_rank % gpus) }
}

/// Runs `work` on a thread for each item. If several fail, it prefers an error that is a cause to
/// one that only reports another rank's failure.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    // No thread begins until all have started, since one may wait for another that cannot start.
    let gate = RwLock::new(false);
    let gated = &|item| {
        let have_started = *gate.read();
        ensure!(have_started, "another rank could not start");
        work(item)
    };
    let mut outcomes: Vec<Result<T>> = thread::scope(|scope| {
        let mut have_started = gate.write();
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || gated(item));
        let threads = items.into_iter().map(start).collect::<io::Result<Vec<_>>>()?;
        *have_started = true;
        drop(have_started);
        let join = |thread: ScopedJoinHandle<'_, Result<T>>| {
            thread.join().unwrap_or_else(|_| Err(anyhow!("a rank panicked")))
        };
        io::Result::Ok(threads.into_iter().map(join).collect())
    })
    .context("cannot start a thread for each rank")?;
    let is_echo = |error: &anyhow::Error| {
        matches!(
            error.downcast_ref(),
            Some(Error::PeerLeft { .. } | Error::PeerRefused { .. } | Error::Setup { .. })
        )
    };
    if let Some(cause) =
        outcomes.iter().position(|outcome| outcome.as_ref().is_err_and(|error| !is_echo(error)))
    {
        outcomes.swap(0, cause);
    }
    outcomes.into_iter().collect()
}
