//! Joining a running group, in the place of a masked rank. `admission.rs` has the members' side.

use std::sync::Arc;

use ferry_bootstrap::{Applicant, Recovery, Rendezvous};
use ferry_core::{Error, Result, Topology, WireLayout, abi};
use ferry_executor::interop::{capabilities, domain};
use ferry_executor::{Device, Window, WindowOptions, WireMemory};
use ferry_layout::NodeMap;
use ferry_link::{Link, OpenLink, Setup};
use ferry_membership::Request;

use crate::budget::{self, Hardware};
use crate::charter::{Charter, Choices, sizes};
use crate::health::Health;
use crate::options::GroupOptions;
use crate::rank_state::{RankState, ServiceThreads};
use crate::recovery::map_new_memory;

/// Also returns the step at which the members have admitted this rank.
///
/// All that takes time, or that this process can get wrong by itself, comes before it applies. The
/// members pause only for what follows.
pub fn join(
    device: &Device,
    rendezvous: Rendezvous,
    options: &GroupOptions,
) -> Result<(RankState, u64)> {
    let timeout = options.resolved_timeout()?;
    let (applicant, charter): (_, Charter) = Applicant::open(rendezvous, timeout)?;
    let (rank, choices) = (applicant.rank(), Choices::of(options, device, applicant.settings())?);
    let refused = |cause| Error::Setup { rank, cause };
    charter.check(rank, &choices.settings)?;
    let is_beside = |one: usize, other: usize| charter.nodes[one] == charter.nodes[other];
    let whole = options.applied_to(Topology::discover(charter.nodes.len(), is_beside)?);
    let hardware = Hardware::of(capabilities(device), 0);
    budget::check_fits(&hardware, whole.nodes(), &charter.budget).map_err(refused)?;
    let layouts = options.layouts_on(device, &whole, charter.expected_bytes)?;
    charter.check(rank, &sizes(&layouts))?;

    let is_on_fabric = charter.is_on_fabric[rank];
    if is_on_fabric && domain(device)?.is_none() {
        return Err(refused("its node is an NVLink domain, and its GPU is in none".to_owned()));
    }
    let (layout, memory) =
        (layouts.window.clone(), WindowOptions { is_on_fabric, ..choices.window });
    let mut window = Window::create(device, layout, &whole, rank, timeout, memory)?;
    let (ours, theirs) = (window.identity().bytes, charter.window_bytes[rank]);
    if ours != theirs {
        return Err(refused(format!(
            "its window has {ours} bytes, and the group has room for {theirs} as this rank's; give \
             it an arena of the same size as the rank that it replaces, or as the first rank"
        )));
    }
    for &peer in whole.ranks_in(whole.node_of(rank)).iter().filter(|&&peer| peer != rank) {
        window.reserve(whole.local_rank_of(peer), charter.window_bytes[peer] as usize)?;
    }
    let nodes = NodeMap::new(device, &whole)?;
    let kind = charter.link.as_deref().map(|name| name.parse().expect("the protocol is the same"));
    if let Some((Link::Tcp, wire)) = kind.zip(layouts.wire) {
        // Pinning is slow, and the link will reuse memory that was pinned before.
        WireMemory::on_host(device, wire.bytes)?;
    }

    let watch = |hosts| Arc::new(Health::new(rank, timeout, hosts, window.status().clone()));
    let (control, health, newcomers) = applicant.apply(&whole, choices.needs_majority, watch)?;
    let request = Request { step: u64::MAX, unmask: Some(newcomers), ..Request::default() };
    let mut recovery = control.begin_recovery(request).map_err(|error| match error {
        Error::Masked { .. } => refused("the members have gone on without it".to_owned()),
        other => other,
    })?;
    let link = kind.zip(layouts.wire);
    let link = match set_up(&mut recovery, &mut window, &whole, &charter, link, &health) {
        Ok(link) => link,
        Err(error) => {
            recovery.bootstrap.fail_with(&error);
            return Err(error);
        }
    };
    let Recovery { masked, step, .. } = recovery;
    let threads = ServiceThreads { link, control };
    let state = RankState::new(threads, window, health, (whole, nodes), &layouts, charter, masked);
    Ok((RankState { has_seen_admission: true.into(), ..state }, step))
}

/// The steps that the members take in `RankState::restart`.
fn set_up(
    recovery: &mut Recovery,
    window: &mut Window,
    whole: &Topology,
    charter: &Charter,
    link: Option<(Link, WireLayout)>,
    health: &Arc<Health>,
) -> Result<Option<OpenLink>> {
    let (bootstrap, topology) = (&mut recovery.bootstrap, &whole.masking(recovery.masked.clone()));
    window.write_state(topology, &abi::zeroed())?;
    map_new_memory(bootstrap, window, topology, &charter.is_on_fabric, true, true)?;
    let connect = |(kind, layout)| {
        let setup = Setup { window, topology, layout: &layout, observer: health.clone() };
        ferry_link::connect(bootstrap, setup, kind)
    };
    let link = link.map(connect).transpose()?;
    link.iter().for_each(|link| health.watch(link));
    recovery.finish().map(|()| link)
}
