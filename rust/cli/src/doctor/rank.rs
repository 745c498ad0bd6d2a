//! The steps of one rank.

use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Result, anyhow};
use ferry::{DeviceKind, GroupOptions, Link, Rendezvous};
use ferry_bootstrap::Bootstrap;
use ferry_link::survey::{self, Brief, Choice, Finding, Status, Survey, Update};

use super::report::Rank;
use super::seat::Seat;
use super::text::ranges;

/// What a process's first rank tells the main thread.
pub enum News {
    /// All ranks have taken stock. Only rank 0 has what they found.
    Met(Vec<(Rank, Vec<Finding>)>),
    Update(Update),
    /// After the transfers, and if those have ended well, again with rank 0's verdict.
    Ended(Result<()>),
}

/// Only the rank that has `verdict` sends news. That brings what has failed, once the report is out.
pub fn examine(
    seat: Seat,
    ticket: Rendezvous,
    sender: &Sender<News>,
    verdict: Option<Receiver<Option<String>>>,
) {
    let tell = |news| drop(verdict.is_some().then(|| sender.send(news)));
    // Only rank 0 knows who is missing from a step, and may come to it late by half the timeout,
    // from a transfer with that very rank. So the others wait longer.
    let timeout = seat.wishes.timeout;
    let timeout = if ticket.rank() == 0 { timeout } else { timeout.saturating_add(timeout / 2) };
    let mut bootstrap = match Bootstrap::open(ticket, timeout) {
        Ok(bootstrap) => bootstrap,
        Err(error) => return tell(News::Ended(Err(error.into()))),
    };
    tell(News::Update(Update::Step));
    if let Err(error) = take_steps(seat, &mut bootstrap, &tell) {
        bootstrap.fail(&format!("{error:#}"));
        return tell(News::Ended(Err(error)));
    }
    tell(News::Ended(Ok(())));
    let failure = verdict.as_ref().and_then(|verdict| verdict.recv().ok()?);
    tell(News::Ended(match bootstrap.all_gather(&failure) {
        Ok(mut all) => all.swap_remove(0).map_or(Ok(()), |failure| Err(anyhow!(failure))),
        Err(error) => Err(error.into()),
    }));
}

/// For a rank that has met no others.
pub fn alone(seat: Seat) -> (Rank, Vec<Finding>) {
    let Seat { rank, device, wishes, mut findings, .. } = seat;
    let wire_bytes = wire_bytes(vec![1]).expect("the defaults fit two ranks");
    let brief = Brief { device: &device, link: wishes.link, wire_bytes, timeout: wishes.timeout };
    let (network, more) = survey::alone(&brief, seat.local_rank);
    findings.extend(more);
    let peer_access = Choice::none("the ranks have not met");
    (
        Rank { rank, node: None, host: host(), device: seat.device_choice, peer_access, network },
        findings,
    )
}

fn take_steps(mut seat: Seat, bootstrap: &mut Bootstrap, tell: &dyn Fn(News)) -> Result<()> {
    let (rank, link) = (bootstrap.rank(), agree(&mut seat, bootstrap)?);
    let topology = GroupOptions::discover_nodes(bootstrap, &seat.device)?;
    let node = topology.node_of(rank);
    let peer_access = peer_access(&mut seat, bootstrap, topology.ranks_in(node));
    tell(News::Update(Update::Step));

    let Seat { device, device_choice, wishes, mut findings, .. } = seat;
    let sizes = (0..topology.nodes()).map(|node| topology.ranks_in(node).len());
    let brief = Brief {
        device: &device,
        link,
        wire_bytes: wire_bytes(sizes.collect())?,
        timeout: wishes.timeout,
    };
    let (survey, network, more) = Survey::begin(bootstrap, &topology, brief)?;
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
    tell(News::Met(all.into_iter().map(|(_, rank)| rank).collect()));
    Ok(survey.transfer(bootstrap, &wishes.link_source, &|update| tell(News::Update(update)))?)
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Of a default group with nodes of these sizes. A single node is taken for one of two.
fn wire_bytes(mut sizes: Vec<usize>) -> Result<usize> {
    sizes.resize(sizes.len().max(2), sizes[0]);
    Ok(GroupOptions::default().arena_bytes(0).cluster_bytes(&sizes)?.wire)
}

/// A group refuses ranks that differ in these. The checks go on with rank 0's link.
fn agree(seat: &mut Seat, bootstrap: &mut Bootstrap) -> Result<Link> {
    let kind = seat.device_choice.value.is_some().then(|| seat.device.kind().to_string());
    let own = [kind, Some(seat.wishes.link.to_string())];
    let first = bootstrap.all_gather(&own)?.swap_remove(0);
    for ((what, own), first) in ["device", "link"].iter().zip(&own).zip(&first) {
        if let (Some(own), Some(first)) = (own, first)
            && own != first
        {
            let detail = format!("the {what} is {own}, and rank 0 has {first}");
            let advice = "give all ranks the same options, variables and GPUs";
            seat.findings.push(Finding::new(Status::Failed, "settings", detail).advise(advice));
        }
    }
    Ok(first[1].as_deref().unwrap_or_default().parse()?)
}

/// `node` has the ranks that map each other's memory, this one included.
fn peer_access(seat: &mut Seat, bootstrap: &Bootstrap, node: &[usize]) -> Choice {
    let (places, settings) = (bootstrap.places(), bootstrap.settings());
    let own = &places[bootstrap.rank()];
    let on_host = (0..places.len()).filter(|&peer| places[peer].host == own.host);
    let (apart, played): (Vec<usize>, Vec<usize>) =
        on_host.filter(|peer| !node.contains(peer)).partition(|&peer| places[peer] == *own);

    let mut why = match seat.device.kind() {
        DeviceKind::Cuda => "the ranks of its host whose GPUs can map each other's memory",
        _ => "the ranks of its host share memory",
    }
    .to_owned();
    if !played.is_empty() {
        let id = settings.get("FERRY_NODE_ID").or(settings.get("NCCL_HOSTID"));
        let id = id.map_or("another rank's FERRY_NODE_ID", |setting| &setting.name);
        why += &format!(
            ", but {} divides the host",
            if seat.wishes.plays_nodes { "--nodes" } else { id }
        );
    }
    if !apart.is_empty() {
        let disabled = settings.shared("P2P_DISABLE", Some("DISABLE_P2P"));
        let advice = match disabled.filter(|setting| setting.is_on()) {
            Some(setting) => format!("unset {setting}"),
            None => "`nvidia-smi topo -p2p r` shows which GPUs have peer access; a node has at most 64 ranks".to_owned(),
        };
        let detail =
            format!("the link carries tokens to ranks {} of the same host", ranges(&apart));
        seat.findings.push(Finding::new(Status::Warning, "peer_access", detail).advise(advice));
    }
    Choice::new(ranges(node), why)
}
