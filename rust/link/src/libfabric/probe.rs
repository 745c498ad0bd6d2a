//! The libfabric link for `ferry doctor`, which tries and times all of a rank's ports together.

use std::mem;

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;

use super::choice::{self, Domains};
use super::driver::{Fabric, SILENCE};
use super::{Prepared, has_any_rank_efa, trial_timeout};
use crate::driver::Request;
use crate::probe::{Choice, Demand, Facts, Failures, Finding, NicFacts, Status, Trial, TrialLink};
use crate::rdma::sysfs::Sysfs;
use crate::rdma::{self, PortDriver};

/// Why wire memory is on the host.
const REFUSED: &str = "libfabric does not take the GPU's memory";
const FAR: &str = "the rank has no GPU that NET_GDR_LEVEL admits for the device";

/// See [`Provider::probe`](crate::Provider::probe). It says nothing on a cluster that has no use for
/// the link.
pub fn probe(
    bootstrap: &mut Bootstrap,
    request: &Request,
    demand: Demand,
    facts: &mut Facts,
) -> Result<Option<Box<dyn Trial>>> {
    let is_wanted = match demand {
        Demand::Required => true,
        Demand::IfPresent => has_any_rank_efa(bootstrap)?,
        Demand::Unused => false,
    };
    if !is_wanted {
        return Ok(None);
    }
    let domains = choice::choose(bootstrap, request.device)?;
    let ports = prepare(bootstrap, request, &domains, domains.is_near)?;

    // Verbs are of no use beside this link, so their lack is no finding.
    facts.findings.retain(|finding| finding.topic != "verbs");
    facts.inventory.gid = Choice::none("libfabric has its own addresses");
    facts.inventory.port = domains.offer(0).map_or_else(Choice::none, |offer| {
        let why = format!(
            "the nearest of libfabric's `{}` provider; a group uses {}",
            offer.provider, domains.count
        );
        Choice::new(&offer.domain, why)
    });
    facts.inventory.wire_memory = match (ports[0].is_on_gpu(), domains.is_near) {
        (true, _) => Choice::new("gpu", "libfabric takes the GPU's memory"),
        (false, true) => Choice::new("host", REFUSED),
        (false, false) => Choice::new("host", FAR),
    };
    if let Ok(offer) = domains.offer(0) {
        let is_on_gpu = ports[0].fabric.is_ok().then_some(ports[0].is_on_gpu());
        facts.nic = nic_facts(&offer.domain, domains.is_near, is_on_gpu);
    }
    facts.findings.push(match ports.iter().find_map(|port| port.fabric.as_ref().err()) {
        None => Finding::new(Status::Ok, "libfabric", "an endpoint opens, and takes wire memory"),
        Some(cause) => {
            let status = if request.peers.is_empty() { Status::Warning } else { Status::Failed };
            Finding::new(status, "libfabric", format!("not usable: {cause}")).advise(
                "`fi_info -t FI_EP_RDM` shows what libfabric offers; FERRY_LINK=tcp does without",
            )
        }
    });
    let trial = LibfabricTrial { domains, ports };
    Ok((!request.peers.is_empty()).then(|| Box::new(trial) as Box<dyn Trial>))
}

/// The facts about the device of `domain`. `is_on_gpu` says where its endpoint has wire memory, if
/// one has opened.
fn nic_facts(domain: &str, is_near: bool, is_on_gpu: Option<bool>) -> NicFacts {
    let adapter = choice::adapter_of(domain);
    let registered = |is_on_gpu: bool| if is_on_gpu { Ok(()) } else { Err(REFUSED.to_owned()) };
    NicFacts {
        adapter: Some((adapter.to_owned(), Sysfs::of_host().driver(adapter))),
        nearness: match is_near {
            true => Ok("NET_GDR_LEVEL admits the device".to_owned()),
            false => Err(FAR.to_owned()),
        },
        registered: is_on_gpu.filter(|_| is_near).map(registered),
    }
}

/// Opens an endpoint for each port, all on the wire memory of the first. All ranks call it
/// together.
fn prepare(
    bootstrap: &mut Bootstrap,
    request: &Request,
    domains: &Domains,
    gpu_direct: bool,
) -> Result<Vec<Prepared>> {
    let mut ports = vec![Prepared::new(bootstrap, request, domains.offer(0), gpu_direct)?];
    let wire = ports[0].fabric.as_ref().ok().map(|fabric| fabric.wire().clone());
    let request = Request { wire: wire.as_ref(), ..*request };
    for index in 1..domains.count {
        ports.push(Prepared::new(bootstrap, &request, domains.offer(index), false)?);
    }
    Ok(ports)
}

struct LibfabricTrial {
    domains: Domains,
    /// The endpoints for the next `connect`, which takes them.
    ports: Vec<Prepared>,
}

impl Trial for LibfabricTrial {
    /// A pair fails if any of its ports does.
    fn connect(
        &mut self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        _: &dyn Fn(),
    ) -> Result<(Option<TrialLink>, Failures)> {
        let (mut ports, mut failures) = (mem::take(&mut self.ports), Failures::new());
        for port in &mut ports {
            for (peer, cause) in port.connect(bootstrap.rank(), request) {
                let known = failures.entry(peer).or_default();
                *known = known.take().or(cause);
            }
        }
        let fabrics: Option<Vec<Fabric>> = ports.into_iter().map(|port| port.fabric.ok()).collect();
        let link = fabrics.map(|fabrics| TrialLink {
            wire: fabrics[0].wire().clone(),
            // Small puts take the ports in turn.
            paths: fabrics.len(),
            driver: rdma::join_ports(fabrics),
            device: request.device.clone(),
            doorbell: request.doorbell.clone(),
            awaits_arrivals: true,
            timeout: trial_timeout(request),
            explain_silence: Box::new(|peer, waited| {
                format!("a write to rank {peer} did not complete in {waited:.1?}; {SILENCE}")
            }),
        });
        Ok((link, failures))
    }

    fn move_to_host(&mut self, bootstrap: &mut Bootstrap, request: &Request) -> Result<()> {
        self.ports = prepare(bootstrap, request, &self.domains, false)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::{expect_eq, gtest};

    use super::{REFUSED, nic_facts};

    #[gtest]
    fn gpu_direct_is_judged_only_by_an_endpoint_that_has_tried_it() {
        for (is_near, is_on_gpu, registered) in [
            (true, Some(true), Some(Ok(()))),
            (true, Some(false), Some(Err(REFUSED.to_owned()))),
            (true, None, None),
            (false, Some(false), None),
        ] {
            let facts = nic_facts("rdmap79s0-rdm", is_near, is_on_gpu);
            expect_eq!(facts.nearness.is_ok(), is_near);
            expect_eq!(facts.registered, registered);
            expect_eq!(facts.adapter.as_ref().map(|it| it.0.as_str()), Some("rdmap79s0"));
        }
    }
}
