//! The libfabric link for `ferry doctor`, which tries each rank's first port.

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;

use super::driver::SILENCE;
use super::library::Offer;
use super::{Prepared, choice, has_any_rank_efa, trial_timeout};
use crate::driver::Request;
use crate::probe::{Choice, Demand, Facts, Failures, Finding, Status, Trial, TrialLink};
use crate::rdma::PortDriver;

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
    let choice = choice::choose(bootstrap, request.device)?;
    let offer = choice.offers.map(|mut offers| offers.swap_remove(0));
    let prepared =
        Prepared::new(bootstrap, request, offer.as_ref().map_err(Clone::clone), choice.is_near)?;

    // Verbs are of no use beside this link, so their lack is no finding.
    facts.findings.retain(|finding| finding.topic != "verbs");
    facts.inventory.gid = Choice::none("libfabric has its own addresses");
    facts.inventory.port = offer.as_ref().map_or_else(Choice::none, |offer| {
        let why = format!(
            "the nearest of libfabric's `{}` provider; a group uses {}",
            offer.provider, choice.count
        );
        Choice::new(&offer.domain, why)
    });
    facts.inventory.wire_memory = match (prepared.is_on_gpu(), choice.is_near) {
        (true, _) => Choice::new("gpu", "libfabric takes the GPU's memory"),
        (false, true) => Choice::new("host", "libfabric does not take the GPU's memory"),
        (false, false) => {
            Choice::new("host", "the rank has no GPU that NET_GDR_LEVEL admits for the device")
        }
    };
    facts.findings.push(match &prepared.fabric {
        Ok(_) => Finding::new(Status::Ok, "libfabric", "an endpoint opens, and takes wire memory"),
        Err(cause) => {
            let status = if request.peers.is_empty() { Status::Warning } else { Status::Failed };
            Finding::new(status, "libfabric", format!("not usable: {cause}")).advise(
                "`fi_info -t FI_EP_RDM` shows what libfabric offers; FERRY_LINK=tcp does without",
            )
        }
    });
    let trial = LibfabricTrial { offer, prepared: Some(prepared) };
    Ok((!request.peers.is_empty()).then(|| Box::new(trial) as Box<dyn Trial>))
}

struct LibfabricTrial {
    offer: Result<Offer, String>,
    /// The endpoint for the next `connect`, which takes it.
    prepared: Option<Prepared>,
}

impl Trial for LibfabricTrial {
    fn connect(
        &mut self,
        _: &mut Bootstrap,
        request: &Request,
        _: &dyn Fn(),
    ) -> Result<(Option<TrialLink>, Failures)> {
        let mut prepared = self.prepared.take().expect("each attempt has been prepared");
        let failures = prepared.connect(request);
        let link = prepared.fabric.ok().map(|fabric| TrialLink {
            wire: fabric.wire().clone(),
            driver: Box::new(fabric),
            device: request.device.clone(),
            doorbell: request.doorbell.clone(),
            paths: 1,
            awaits_arrivals: true,
            timeout: trial_timeout(request),
            explain_silence: Box::new(|peer, waited| {
                format!("a write to rank {peer} did not complete in {waited:.1?}; {SILENCE}")
            }),
        });
        Ok((link, failures))
    }

    fn move_to_host(&mut self, bootstrap: &mut Bootstrap, request: &Request) -> Result<()> {
        let offer = self.offer.as_ref().map_err(Clone::clone);
        self.prepared = Some(Prepared::new(bootstrap, request, offer, false)?);
        Ok(())
    }
}
