//! Chooses the address at which a rank accepts TCP connections from the ranks of other nodes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ferry_core::{Error, Result};

use crate::settings::{Family, NameList, Settings};

/// This host's interfaces that are up, with each of their addresses.
pub(crate) fn list() -> Vec<(String, IpAddr)> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // A loopback's state is "unknown".
    let is_up = |interface: &if_addrs::Interface| interface.is_oper_up() || interface.is_loopback();
    interfaces.filter(is_up).map(|interface| (interface.name.clone(), interface.ip())).collect()
}

/// Chooses among `interfaces`. `rendezvous_ip` is this rank's own address on its connection to the
/// rendezvous, and so is known to work.
pub(crate) fn choose(
    settings: &Settings,
    interfaces: &[(String, IpAddr)],
    rendezvous_ip: Option<IpAddr>,
    is_one_host: bool,
) -> Result<IpAddr> {
    explain(settings, interfaces, rendezvous_ip, is_one_host).map(|(address, _)| address)
}

/// Like [`choose`], but also returns the variable or the rule that decided.
pub(crate) fn explain(
    settings: &Settings,
    interfaces: &[(String, IpAddr)],
    rendezvous_ip: Option<IpAddr>,
    is_one_host: bool,
) -> Result<(IpAddr, String)> {
    let forced = settings.shared("SOCKET_FAMILY", Some("BOOTSTRAP_UID_SOCK_FAMILY"));
    let family = forced.map(|setting| setting.family()).transpose()?;
    let is_usable = |address: &IpAddr| {
        family.is_none_or(|family| Family::of(*address) == family)
            && !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
    };
    // The ranks' families must match, and all have reached the rendezvous in its family.
    let preferred = rendezvous_ip.map_or(Family::V4, Family::of);
    let best = |is_wanted: &dyn Fn(&str) -> bool, rank: &dyn Fn(&str) -> u8| {
        let candidates =
            interfaces.iter().filter(|(name, address)| is_wanted(name) && is_usable(address));
        let best = candidates
            .min_by_key(|(name, address)| (rank(name), Family::of(*address) != preferred));
        best.map(|(_, address)| *address)
    };
    let none = |name: &str, what: String| {
        let all: Vec<String> =
            interfaces.iter().map(|(name, address)| format!("{name} {address}")).collect();
        let family = forced.map(|setting| format!(" with {setting}")).unwrap_or_default();
        Error::invalid(
            name,
            format!("no interface fits {what}{family}; this host has {}", all.join(", ")),
        )
    };
    let because = |rule: &str| {
        let rule = forced.map_or(rule.to_owned(), |setting| format!("{rule}, with {setting}"));
        move |address| (address, rule)
    };

    if let Some(setting) = settings.shared("SOCKET_IFNAME", Some("BOOTSTRAP_UID_SOCK_IFNAME")) {
        let list = NameList::parse(setting)?;
        let found = best(&|name| list.admits(name, None), &|name| (name == "lo").into());
        let found = found.map(because(&setting.to_string()));
        return found.ok_or_else(|| none(&setting.name, setting.to_string()));
    }
    if is_one_host {
        let loopback = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
        let own = loopback[usize::from(family.unwrap_or(preferred) == Family::V6)];
        return Ok(because("all ranks are on one host")(own));
    }
    let rank = |name: &str| match name {
        _ if name.starts_with("ib") => 0,
        _ if name.starts_with("docker") => 2,
        "lo" => 3,
        _ if name.starts_with("virbr") => 4,
        _ => 1,
    };
    (rendezvous_ip.filter(|address| !address.is_loopback() && is_usable(address)))
        .map(because("the way to the rendezvous"))
        .or_else(|| best(&|_| true, &rank).map(because("the first of ib*, then of the others")))
        .ok_or_else(|| none("FERRY_SOCKET_IFNAME", "the defaults".to_owned()))
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn chosen(variables: &[(&str, &str)], rendezvous_ip: &str, is_one_host: bool) -> String {
        let interfaces = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "fe80::1"),
            ("eth0", "2001:db8::1"),
            ("eth0", "192.0.2.1"),
            ("ib0", "198.51.100.1"),
        ]
        .map(|(name, address)| (name.to_owned(), address.parse().unwrap()));
        choose(
            &Settings::new(variables.to_vec()),
            &interfaces,
            rendezvous_ip.parse().ok(),
            is_one_host,
        )
        .map_or_else(|error| error.to_string(), |address| address.to_string())
    }

    #[gtest]
    fn by_default_it_is_the_way_to_the_rendezvous() {
        expect_eq!(chosen(&[], "192.0.2.1", false), "192.0.2.1");
        // A host's own name often stands for a loopback address.
        expect_eq!(chosen(&[], "127.0.1.1", false), "198.51.100.1");
        expect_eq!(chosen(&[], "", true), "127.0.0.1");
        expect_eq!(chosen(&[], "::1", true), "::1");
    }

    #[gtest]
    fn the_variables_have_no_fallback() {
        expect_eq!(
            chosen(&[("NCCL_SOCKET_IFNAME", "^docker,ib")], "198.51.100.1", false),
            "192.0.2.1"
        );
        expect_eq!(chosen(&[("NCCL_SOCKET_IFNAME", "eth")], "2001:db8::9", false), "2001:db8::1");
        expect_eq!(
            chosen(&[("NCCL_SOCKET_FAMILY", "AF_INET6")], "192.0.2.1", false),
            "2001:db8::1"
        );
        expect_that!(
            chosen(&[("NCCL_SOCKET_IFNAME", "=eth")], "192.0.2.1", false),
            starts_with(
                "NCCL_SOCKET_IFNAME: no interface fits NCCL_SOCKET_IFNAME==eth; \
                 this host has lo 127.0.0.1,"
            )
        );
    }
}
