//! The steps of one rank.

use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, anyhow};
use ferry::interop::diagnostics::discover_nodes;
use ferry::{DeviceKind, GroupOptions, Link, Rendezvous};
use ferry_bootstrap::Bootstrap;
use ferry_link::probe::{Choice, Finding, Status};

use crate::diagnostics::{self, Diagnostics, Job};
use crate::participant::Participant;
use crate::report::Rank;
use crate::update::Update;
use crate::words::ranges;

/// What a process's first rank tells the main thread.
pub enum Message {
    /// All ranks have probed their links and checked their hosts. Only rank 0 has the results.
    Inventory(Vec<(Rank, Vec<Finding>)>),
    Update(Update),
    /// The checks and transfers have ended, or an error has cut them short.
    Ended(Result<()>),
    /// Follows a successful `Ended` once the report has been printed. It has an error if rank 0's
    /// report has a failure, and the process exits with it.
    Exit(Result<()>),
}

/// What only the first rank of a process is given.
pub struct FirstRank {
    /// Once the report has been printed, delivers what has failed in it, if anything.
    pub report_failure: Receiver<Option<String>>,
}

/// Takes one rank through all steps. Only the process's first rank sends messages.
pub fn examine(
    participant: Participant,
    rendezvous: Rendezvous,
    sender: &Sender<Message>,
    first: Option<FirstRank>,
) {
    let tell = |message| drop(first.is_some().then(|| sender.send(message)));
    // Only rank 0 can name a rank that is missing from a step, so it must time out first. It may
    // reach the step half a timeout late, after a transfer with that very rank, so the others wait
    // longer.
    let timeout = participant.config.timeout;
    let timeout =
        if rendezvous.rank() == 0 { timeout } else { timeout.saturating_add(timeout / 2) };
    let mut bootstrap = match Bootstrap::open(rendezvous, timeout) {
        Ok(bootstrap) => bootstrap,
        Err(error) => return tell(Message::Ended(Err(error.into()))),
    };
    tell(Message::Update(Update::Step));
    if let Err(error) = take_steps(participant, &mut bootstrap, &tell) {
        bootstrap.fail(&format!("{error:#}"));
        return tell(Message::Ended(Err(error)));
    }
    tell(Message::Ended(Ok(())));
    let failure = first.as_ref().and_then(|first| first.report_failure.recv().ok()?);
    tell(Message::Exit(match bootstrap.all_gather(&failure) {
        Ok(mut all) => all.swap_remove(0).map_or(Ok(()), |failure| Err(anyhow!(failure))),
        Err(error) => Err(error.into()),
    }));
}

/// Examines a rank that cannot reach the others.
pub fn alone(participant: Participant) -> (Rank, Vec<Finding>) {
    let Participant { rank, device, config, mut findings, .. } = participant;
    let wire_bytes = wire_bytes(vec![1]).expect("the defaults fit two ranks");
    let job = Job { device: &device, link: config.link, wire_bytes, timeout: config.timeout };
    let (network, more) = diagnostics::alone(&job, participant.local_rank);
    findings.extend(more);
    let peer_access = Choice::none("the ranks have not met");
    (
        Rank {
            rank,
            node: None,
            host: host(),
            device: participant.device_choice,
            peer_access,
            network,
        },
        findings,
    )
}

fn take_steps(
    mut participant: Participant,
    bootstrap: &mut Bootstrap,
    tell: &dyn Fn(Message),
) -> Result<()> {
    let (rank, link) = (bootstrap.rank(), agree(&mut participant, bootstrap)?);
    let (topology, warning) = discover_nodes(bootstrap, &participant.device)?;
    let warning = warning.filter(|_| rank == 0);
    participant.findings.extend(warning.map(|it| Finding::new(Status::Warning, "peer_access", it)));
    let node = topology.node_of(rank);
    let peer_access = peer_access(&mut participant, bootstrap, topology.ranks_in(node));
    tell(Message::Update(Update::Step));

    let Participant { device, device_choice, config, mut findings, .. } = participant;
    let sizes = (0..topology.nodes()).map(|node| topology.ranks_in(node).len());
    let job = Job {
        device: &device,
        link,
        wire_bytes: wire_bytes(sizes.collect())?,
        timeout: config.timeout,
    };
    let (diagnostics, network, more) = Diagnostics::begin(bootstrap, &topology, job)?;
    findings.extend(more);
    let own = Rank {
        rank: Some(rank),
        node: Some(node),
        host: host(),
        device: device_choice,
        peer_access,
        network,
    };
    let all = bootstrap.exchange(&[(0, (own, findings))])?;
    tell(Message::Inventory(all.into_iter().map(|(_, rank)| rank).collect()));
    Ok(diagnostics
        .transfer(bootstrap, &config.link_source, &|update| tell(Message::Update(update)))?)
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The wire memory of a default group with nodes of these sizes. A single node needs none, so it is
/// treated as one of two.
fn wire_bytes(mut sizes: Vec<usize>) -> Result<usize> {
    sizes.resize(sizes.len().max(2), sizes[0]);
    Ok(GroupOptions::default().arena_bytes(0).cluster_bytes(&sizes)?.wire)
}

/// Records a failure if the rank's kind of device, its link or its `--nodes` differs from rank 0's,
/// as `ferry run` would refuse that. Returns rank 0's link, with which the checks go on.
fn agree(participant: &mut Participant, bootstrap: &mut Bootstrap) -> Result<Link> {
    let kind =
        participant.device_choice.value.is_some().then(|| participant.device.kind().to_string());
    let nodes =
        participant.config.options.nodes.map_or("none".to_owned(), |nodes| nodes.to_string());
    let own = [kind, Some(participant.config.link.to_string()), Some(nodes)];
    let first = bootstrap.all_gather(&own)?.swap_remove(0);
    for ((what, own), first) in ["the device", "the link", "--nodes"].iter().zip(&own).zip(&first) {
        if let (Some(own), Some(first)) = (own, first)
            && own != first
        {
            let detail = format!("{what} is {own}, and rank 0 has {first}");
            let advice = "give all ranks the same options, variables and GPUs";
            participant
                .findings
                .push(Finding::new(Status::Failed, "settings", detail).advise(advice));
        }
    }
    Ok(first[1].as_deref().unwrap_or_default().parse()?)
}

/// Explains why the rank's node has these ranks, and warns if others of its host are out of its
/// reach.
fn peer_access(participant: &mut Participant, bootstrap: &Bootstrap, node: &[usize]) -> Choice {
    let (places, settings) = (bootstrap.places(), bootstrap.settings());
    let own = &places[bootstrap.rank()];
    let on_host = (0..places.len()).filter(|&peer| places[peer].host == own.host);
    let (apart, emulated): (Vec<usize>, Vec<usize>) =
        on_host.filter(|peer| !node.contains(peer)).partition(|&peer| places[peer] == *own);

    let mut why = match participant.device.kind() {
        _ if node.iter().any(|&peer| places[peer].host != own.host) => {
            "the ranks of its NVLink domain, whose GPUs map each other's memory by fabric handles"
        }
        DeviceKind::Cuda => "the ranks of its host whose GPUs can map each other's memory",
        _ => "the ranks of its host share memory",
    }
    .to_owned();
    if !emulated.is_empty() {
        let id = settings.get("FERRY_NODE_ID").or(settings.get("NCCL_HOSTID"));
        let id = id.map_or("another rank's FERRY_NODE_ID", |setting| &setting.name);
        why += &format!(
            ", but {} divides the host",
            if participant.config.options.nodes.is_some() { "--nodes" } else { id }
        );
    }
    if !apart.is_empty() {
        let disabled = settings.shared("P2P_DISABLE", Some("DISABLE_P2P"));
        let advice = match disabled.filter(|setting| setting.is_on()) {
            Some(setting) => format!("unset {setting}"),
            None => "`nvidia-smi topo -p2p r` shows which GPUs have peer access; a node has at most 72 ranks".to_owned(),
        };
        let detail =
            format!("the link carries tokens to ranks {} of the same host", ranges(&apart));
        participant
            .findings
            .push(Finding::new(Status::Warning, "peer_access", detail).advise(advice));
    }
    Choice::new(ranges(node), why)
}
