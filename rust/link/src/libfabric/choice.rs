//! Which of libfabric's domains a rank takes.

use std::net::IpAddr;

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;
use ferry_executor::{Device, DeviceKind, interop};

use super::library::{Offer, library};
use crate::rdma::pcie::{self, ANYWHERE, NamedTopology};
use crate::rdma::ports::{fair_share, neighbours, spread, wanted_ports};
use crate::rdma::sysfs::{Port, Sysfs};

/// A rank's domains.
pub struct Domains {
    /// One for each port, or why there is none. All ranks have as many.
    pub offers: Result<Vec<Offer>, String>,
    pub count: usize,
    /// Whether they are near enough to the rank's GPU for GPUDirect RDMA.
    pub is_near: bool,
}

impl Domains {
    /// The domain of the port with this index, or why the rank has none.
    pub fn offer(&self, index: usize) -> Result<&Offer, String> {
        self.offers.as_ref().map(|offers| &offers[index]).map_err(Clone::clone)
    }
}

/// The EFA devices that are nearest to the GPU with this PCI address, and their distance from it.
/// `domains` are libfabric's names for them.
pub fn nearest(
    sysfs: &Sysfs,
    topology: Option<&NamedTopology>,
    gpu: Option<&str>,
    domains: &[&str],
) -> (Vec<Port>, u32) {
    let distance = |domain: &str| sysfs.distance(topology, gpu, adapter_of(domain)).0;
    let least = domains.iter().map(|domain| distance(domain)).min().unwrap_or(ANYWHERE);
    let best = domains.iter().filter(|domain| distance(domain) == least);
    let port = |domain: &&str| Port {
        adapter: (*domain).to_owned(),
        number: 1,
        is_infiniband: false,
        gbps: 0,
    };
    (best.map(port).collect(), least)
}

/// The name that sysfs has for the device of an EFA domain.
pub fn adapter_of(domain: &str) -> &str {
    domain.trim_end_matches("-rdm")
}

/// All ranks call it together.
pub fn choose(bootstrap: &mut Bootstrap, device: &Device) -> Result<Domains> {
    let (sysfs, settings) = (Sysfs::of_host(), bootstrap.settings());
    let within = pcie::GpuDirectLevel::read(settings)?.within(&sysfs);
    let (wanted, address) = (wanted_ports(settings)?, bootstrap.address()?.0);
    let has_gpu = device.kind() == DeviceKind::Cuda;
    let offers = usable_offers(has_gpu && within > 0, !sysfs.efa_adapters().is_empty(), address);

    let domains: Vec<&str> = offers.iter().flatten().map(|offer| &*offer.domain).collect();
    let (topology, gpu) =
        (pcie::read_topology(settings)?, interop::capabilities(device).pci_address.as_deref());
    let (best, distance) = nearest(&sysfs, topology.as_ref(), gpu, &domains);
    let (all, (neighbours, local_rank)) = (bootstrap.all_gather(&best)?, neighbours(bootstrap));
    let host: Vec<&[Port]> = neighbours.iter().map(|&rank| &all[rank][..]).collect();
    let is_near = has_gpu && within > 0 && distance <= within;
    let own = wanted.unwrap_or(if is_near { fair_share(&best, &host) } else { 1 });
    let count = bootstrap.all_gather(&own)?.into_iter().min().unwrap_or(1);
    let taken = spread(&host, count).swap_remove(local_rank);
    let offers = offers.map(|offers| {
        let offer_of = |port: &&Port| offers.iter().find(|offer| offer.domain == port.adapter);
        taken.iter().filter_map(offer_of).cycle().take(count).cloned().collect()
    });
    Ok(Domains { offers, count, is_near })
}

/// One offer for each domain of one provider, and at least one. On a host with EFA that provider is
/// `efa`, and otherwise the library's favourite. A provider over sockets has a domain for each network
/// interface, of which only the one with the rank's `address` counts.
fn usable_offers(for_gpu: bool, has_efa: bool, address: IpAddr) -> Result<Vec<Offer>, String> {
    let library = library()?;
    // The fabric `efa-direct` leaves to its caller much that the fabric `efa` does.
    let suits =
        |offer: &Offer| offer.fabric != "efa-direct" && (!has_efa || offer.provider == "efa");
    let suitable =
        |for_gpu| library.offers(for_gpu).map(|all| Vec::from_iter(all.into_iter().filter(suits)));
    let with_gpu = for_gpu.then(|| suitable(true).ok()).flatten().filter(|it| !it.is_empty());
    let mut offers = with_gpu.map_or_else(|| suitable(false), Ok)?;
    let provider = offers.first().map(|offer| offer.provider.clone()).ok_or(
        "its host has EFA, but its libfabric has no `efa` provider that FI_PROVIDER admits; use the EFA installer's",
    )?;
    offers.retain(|offer| offer.provider == provider);

    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let interface = interfaces.iter().find(|interface| interface.ip() == address);
    let is_own = |offer: &Offer| {
        interface.is_some_and(|it| it.name == offer.domain) && offer.is_ipv6() == address.is_ipv6()
    };
    if offers.iter().any(is_own) {
        offers.retain(is_own);
    }
    let mut seen = std::collections::BTreeSet::new();
    offers.retain(|offer| seen.insert(offer.domain.clone()));
    Ok(offers)
}
