//! The choice of ports and GIDs, against a fake sysfs tree, and the words for failures.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Rendezvous, Settings};
use googletest::prelude::*;
use tempfile::TempDir;

use super::addresses::{Addresses, flow_label};
use super::choice::is_near;
use super::driver::WriteSizes;
use super::explain;
use super::options::{Options, Relaxed};
use super::setup::Selection;
use crate::driver::Put;
use crate::probe::Choice;
use crate::rdma::sysfs::{Port, Sysfs};

mod machines;

type Variables<'a> = &'a [(&'a str, &'a str)];

/// An address and its type.
const DUAL_STACK: [(&str, &str); 6] = [
    ("fe80::1", "IB/RoCE v1"),
    ("fe80::1", "RoCE v2"),
    ("2001:db8::1", "RoCE v2"),
    ("::ffff:10.1.2.3", "IB/RoCE v1"),
    ("::ffff:10.1.2.3", "RoCE v2"),
    ("::ffff:192.0.2.1", "RoCE v2"),
];

struct Host(TempDir);

fn write(path: impl AsRef<Path>, text: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}

fn options(variables: Variables) -> Options {
    Options::read(&Settings::new(variables.to_vec())).unwrap()
}

impl Host {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs(self.0.path().to_owned())
    }

    /// A device under one of four switches, two to a socket, linked from `link`.
    fn plug(&self, switch: usize, address: &str, link: &Path) {
        let above = format!("devices/pci0000:{switch}0/0000:{switch}0:01.0/0000:{switch}1:00.0");
        let folder = self.0.path().join(above).join(format!("port-{address}/{address}"));
        write(folder.join("numa_node"), &(switch / 2).to_string());
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(folder, link).unwrap();
    }

    /// Eight, two under each switch.
    fn with_gpus(self) -> Self {
        for gpu in 0..8 {
            self.plug(
                gpu / 2,
                &format!("gpu{gpu}"),
                &self.0.path().join(format!("bus/pci/devices/gpu{gpu}")),
            );
        }
        self
    }

    /// `port` has its number, link layer, state and rate.
    fn add(&self, name: &str, switch: usize, port: (u8, &str, &str, u32), gids: &[(&str, &str)]) {
        let adapter = self.sysfs().adapter(name);
        if !adapter.exists() {
            self.plug(switch, name, &adapter.join("device"));
        }
        let folder = adapter.join(format!("ports/{}", port.0));
        write(folder.join("link_layer"), port.1);
        write(folder.join("state"), &format!("4: {}", port.2));
        write(folder.join("rate"), &format!("{} Gb/sec (4X NDR)", port.3));
        for (index, (address, kind)) in gids.iter().chain(&[("::", ""); 12]).enumerate() {
            write(folder.join(format!("gids/{index}")), address);
            write(folder.join(format!("gid_attrs/types/{index}")), kind);
        }
    }

    /// The port that each of `ranks` ranks of this host takes.
    fn ports(&self, ranks: usize, variables: Variables) -> std::result::Result<String, String> {
        let selections = (0..ranks).map(|gpu| selection(self, gpu, variables));
        let name =
            |it: &Selection| it.chosen().map(|(_, port)| port.to_string().replace("mlx5_", ""));
        let names =
            share_out(selections).iter().map(name).collect::<std::result::Result<Vec<_>, _>>();
        Ok(names?.join(" "))
    }
}

/// The selections, once their ranks have met.
fn share_out(selections: impl ExactSizeIterator<Item = Selection>) -> Vec<Selection> {
    let meet = |rendezvous, mut selection: Selection| {
        let mut bootstrap = Bootstrap::open(rendezvous, Duration::from_secs(60)).unwrap();
        selection.share_out(&mut bootstrap).unwrap();
        selection
    };
    thread::scope(|scope| {
        let ranks = Rendezvous::threads(selections.len()).into_iter().zip(selections);
        let threads: Vec<_> = ranks.map(|(at, it)| scope.spawn(move || meet(at, it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

const ACTIVE: (u8, &str, &str, u32) = (1, "Ethernet", "ACTIVE", 400);

fn addresses(
    gids: &[(&str, &str)],
    variables: Variables,
) -> std::result::Result<Addresses, String> {
    let host = Host::new();
    host.add("mlx5_0", 0, ACTIVE, gids);
    Addresses::of(&host.sysfs(), &options(variables), host.sysfs().ports().remove(0))
}

/// The index that each of two ranks takes.
fn indices(
    tables: [&[(&str, &str)]; 2],
    variables: [Variables; 2],
) -> std::result::Result<[usize; 2], String> {
    let (ours, theirs) = (addresses(tables[0], variables[0])?, addresses(tables[1], variables[1])?);
    Ok(Addresses::pair((0, &ours), (8, &theirs))?.map(|end| end.gid.index))
}

#[gtest]
fn eight_gpus_take_the_nearest_of_four_adapters() {
    let host = Host::new().with_gpus();
    (0..4).for_each(|switch| host.add(&format!("mlx5_{}", 3 - switch), switch, ACTIVE, &[]));
    host.add("mlx5_bond_0", 0, (1, "Ethernet", "ACTIVE", 25), &[]);
    host.add("efa_0", 0, (1, "Unknown", "ACTIVE", 800), &[]);
    expect_that!(host.ports(8, &[]), ok(eq("3:1 3:1 2:1 2:1 1:1 1:1 0:1 0:1")));
    // Then the nearest is the one on the same socket.
    expect_that!(
        host.ports(8, &[("NCCL_IB_HCA", "^=mlx5_3,mlx5_0")]),
        ok(eq("2:1 2:1 2:1 2:1 1:1 1:1 1:1 1:1"))
    );
    let mapping = ("NVSHMEM_HCA_PE_MAPPING", "mlx5_0:1:2,mlx5_1:1:2,mlx5_2:1:2,mlx5_3:1:2");
    let enabled = ("NVSHMEM_ENABLE_NIC_PE_MAPPING", "1");
    expect_that!(host.ports(8, &[mapping, enabled]), ok(eq("0:1 0:1 1:1 1:1 2:1 2:1 3:1 3:1")));
    expect_that!(
        host.ports(5, &[enabled, ("NVSHMEM_HCA_LIST", "mlx5_0,mlx5_1")]),
        ok(eq("0:1 1:1 0:1 1:1 0:1"))
    );
}

#[gtest]
fn a_slow_infiniband_adapter_does_not_win_over_roce() {
    let host = Host::new().with_gpus();
    host.add("ibp0", 0, (1, "InfiniBand", "ACTIVE", 100), &[]);
    host.add("mlx5_1", 1, ACTIVE, &[]);
    expect_that!(host.ports(1, &[]), ok(eq("1:1")));
    expect_that!(host.ports(1, &[("NVSHMEM_HCA_PREFIX", "ibp")]), ok(eq("ibp0:1")));
}

#[gtest]
fn the_level_says_which_gpus_an_adapter_reaches() {
    let host = Host::new().with_gpus();
    host.add("mlx5_0", 0, ACTIVE, &[]);
    for (level, gpus) in [("", 2), ("LOC", 0), ("PIX", 2), ("3", 4), ("sys", 8), ("5", 8)] {
        let (options, port) = (options(&[("NCCL_NET_GDR_LEVEL", level)]), &host.sysfs().ports()[0]);
        let reaches =
            |gpu: &usize| is_near(&host.sysfs(), &options, Some(&format!("gpu{gpu}")), port);
        expect_eq!((0..8).filter(reaches).count(), gpus, "{level}");
    }
}

#[gtest]
fn ties_are_spread_over_adapters_and_ports() {
    let host = Host::new().with_gpus();
    for (name, switch) in [("mlx5_0", 0), ("mlx5_1", 0), ("mlx5_2", 1)] {
        [1, 2]
            .into_iter()
            .for_each(|port| host.add(name, switch, (port, "Ethernet", "ACTIVE", 200), &[]));
    }
    expect_that!(host.ports(6, &[]), ok(eq("0:1 1:1 2:1 2:2 0:2 1:2")));
}

#[gtest]
fn the_flows_of_a_connection_have_different_source_ports() {
    // As Linux's `rdma_flow_label_to_udp_sport`.
    let source_port = |label: u32| (label & 0x3fff) ^ (label >> 14) | 0xc000;
    let ports = |rank, peer| (0..8).map(move |index| source_port(flow_label(rank, peer, index)));
    expect_eq!(options(&[]).queue_pairs, 2);
    expect_eq!(ports(0, 8).collect::<BTreeSet<_>>().len(), 8);
    expect_gt!((0..8).flat_map(|rank| ports(rank, rank + 8)).collect::<BTreeSet<_>>().len(), 56);
}

#[gtest]
fn a_dead_port_is_passed_over_or_named() {
    let host = Host::new().with_gpus();
    expect_that!(host.ports(1, &[]), err(eq("its host has no InfiniBand or RoCE adapter")));
    host.add("mlx5_0", 0, (1, "InfiniBand", "DOWN", 400), &[]);
    host.add("mlx5_1", 0, ACTIVE, &[]);
    host.add("mlx5_10", 3, (1, "InfiniBand", "ACTIVE", 400), &[]);
    expect_that!(host.ports(1, &[]), ok(eq("1:1")));
    expect_that!(
        host.ports(1, &[("NCCL_IB_HCA", "mlx5_0")]),
        err(eq(
            "no port that NCCL_IB_HCA=mlx5_0 admits is active: mlx5_0:1 is DOWN, mlx5_1:1 is ACTIVE, mlx5_10:1 is ACTIVE"
        ))
    );
}

#[gtest]
fn a_gid_is_chosen_by_address_and_type() {
    let same = |table: &[(&str, &str)], variables: Variables| {
        indices([table; 2], [variables; 2]).map(|[index, _]| index)
    };
    // A private IPv4 address wins over the link-local and the IPv6 ones that come before it.
    expect_eq!(same(&DUAL_STACK, &[]), Ok(4));
    expect_eq!(same(&DUAL_STACK, &[("NCCL_IB_ADDR_RANGE", "192.0.2")]), Ok(4));
    expect_eq!(same(&DUAL_STACK[..3], &[]), Ok(2));
    expect_eq!(same(&DUAL_STACK[..2], &[]), Ok(1));
    expect_eq!(same(&DUAL_STACK, &[("NCCL_IB_ADDR_FAMILY", "AF_INET6")]), Ok(2));
    expect_eq!(
        same(&DUAL_STACK, &[("NCCL_IB_ADDR_RANGE", "192.0.2.0/24"), ("NCCL_IB_GID_INDEX", "-1")]),
        Ok(5)
    );
    expect_eq!(
        same(
            &DUAL_STACK,
            &[("NVSHMEM_IB_ROCE_VERSION_NUM", "1"), ("NVSHMEM_IB_ADDR_RANGE", "::/0")]
        ),
        Ok(3)
    );
    expect_eq!(
        same(&DUAL_STACK, &[("FERRY_IB_GID_INDEX", "0"), ("NCCL_IB_GID_INDEX", "4")]),
        Ok(0)
    );
    // Each port has its own indices, and the family is one that both have.
    expect_eq!(indices([&DUAL_STACK, &DUAL_STACK[3..]], [&[], &[]]), Ok([4, 1]));
    expect_eq!(indices([&DUAL_STACK, &DUAL_STACK[1..3]], [&[], &[]]), Ok([2, 1]));
}

#[gtest]
fn gids_that_cannot_work_are_named() {
    expect_that!(
        addresses(&DUAL_STACK[1..3], &[("NCCL_IB_GID_INDEX", "3")]),
        err(eq(
            "mlx5_0:1 has no GID for NCCL_IB_GID_INDEX=3; its table has [0 fe80::1 v2, 1 2001:db8::1 v2]"
        ))
    );
    let index: Variables = &[("NCCL_IB_GID_INDEX", "2")];
    expect_that!(
        indices([&DUAL_STACK, &DUAL_STACK[2..]], [index; 2]),
        err(starts_with(
            "rank 0 (mlx5_0:1, GID 2 2001:db8::1, IPv6, RoCE v2) and rank 8 (mlx5_0:1, GID 2 10.1.2.3, IPv4, RoCE v2) \
             have no address family in common"
        ))
    );
}

#[gtest]
fn infiniband_ignores_what_is_meant_for_roce() {
    let host = Host::new();
    host.add(
        "mlx5_0",
        0,
        (1, "InfiniBand", "ACTIVE", 400),
        &[("fe80::2:c903:1:1", "IB/RoCE v1"), ("fe80::", "")],
    );
    let options = options(&[("NCCL_IB_GID_INDEX", "3")]);
    let own = Addresses::of(&host.sysfs(), &options, host.sysfs().ports().remove(0)).unwrap();
    let [end, _] = Addresses::pair((0, &own), (1, &own)).unwrap();
    expect_eq!(end.to_string(), "rank 0 (mlx5_0:1, GID 0 fe80::2:c903:1:1, InfiniBand)");
}

#[gtest]
fn the_variables_reach_the_queue_pairs() {
    let read = options(&[
        ("NCCL_IB_SL", "3"),
        ("NVSHMEM_IB_TRAFFIC_CLASS", "106"),
        ("NCCL_IB_TIMEOUT", "14"),
        ("NCCL_IB_RETRY_CNT", "6"),
        ("NCCL_IB_PKEY", "1"),
        ("NVSHMEM_IB_ENABLE_RELAXED_ORDERING", "false"),
    ]);
    expect_eq!(
        (read.service_level, read.traffic_class, read.pkey_index, read.relaxed),
        (3, 106, 1, Relaxed::Off)
    );
    expect_eq!((read.retry_time().as_millis(), options(&[]).retry_time().as_secs()), (469, 34));
    expect_eq!(options(&[("NCCL_IB_RETRY_CNT", "13")]).retries, 7);
    expect_eq!(
        Options::read(&Settings::new([("NCCL_IB_SL", "16")])).unwrap_err().to_string(),
        "NCCL_IB_SL: \"16\" is not a number from -1 to 15"
    );
}

#[gtest]
fn every_completion_error_has_words() {
    let own = addresses(&DUAL_STACK, &[]).unwrap();
    let ends = Addresses::pair((0, &own), (8, &own)).unwrap();
    for status in 1..=ibverbs_sys::ibv_wc_status::IBV_WC_TM_RNDV_INCOMPLETE {
        expect_that!(
            explain::failure(&ends, status, 0, "ACTIVE"),
            not(contains_substring("unknown"))
        );
    }
    expect_that!(
        explain::failure(&ends, ibverbs_sys::ibv_wc_status::IBV_WC_RETRY_EXC_ERR, 0x81, "DOWN"),
        starts_with(
            "RDMA from rank 0 (mlx5_0:1, GID 4 10.1.2.3, IPv4, RoCE v2) to rank 8 (mlx5_0:1, GID 4 10.1.2.3, IPv4, \
             RoCE v2) failed with status 12 (transport retries exceeded, vendor error 0x81), and mlx5_0:1 is DOWN: no \
             acknowledgement came. Likely causes:"
        )
    );
}

#[gtest]
fn only_the_last_write_of_a_put_has_its_signal() {
    let writes = |bytes, separate_signal_above| {
        let put = Put { from: 10, to: 20, bytes, signal: 7, ..Put::default() };
        let writes = WriteSizes { largest: 100, separate_signal_above }.divide(put, 1000, 0);
        writes.map(|it| (it.from, it.remote_address, it.bytes, it.immediate)).collect::<Vec<_>>()
    };
    expect_eq!(writes(0, 0), [(10, 1020, 0, Some(7))]);
    expect_eq!(writes(50, 50), [(10, 1020, 50, Some(7))]);
    expect_eq!(writes(51, 50), [(10, 1020, 51, None), (10, 1020, 0, Some(7))]);
    expect_eq!(writes(200, u64::MAX), [(10, 1020, 100, None), (110, 1120, 100, Some(7))]);
    expect_eq!(
        writes(101, 50),
        [(10, 1020, 100, None), (110, 1120, 1, None), (10, 1020, 0, Some(7))]
    );
}

#[gtest]
fn routing_is_taken_to_be_adaptive_on_infiniband_unless_a_variable_says_otherwise() {
    let above = |is_infiniband, variables: Variables| {
        let port = Port { adapter: "mlx5_0".into(), number: 1, is_infiniband, gbps: 400 };
        options(variables).separate_signal_above(&port)
    };
    expect_eq!([above(true, &[]), above(false, &[])], [8192, u64::MAX]);
    expect_eq!(above(true, &[("NCCL_IB_ADAPTIVE_ROUTING", "0")]), u64::MAX);
    expect_eq!(above(true, &[("NCCL_IB_ADAPTIVE_ROUTING", "-2")]), 8192);
    expect_eq!(
        above(false, &[("NCCL_IB_ADAPTIVE_ROUTING", "1"), ("NCCL_IB_AR_THRESHOLD", "0")]),
        0
    );
}

fn selection(host: &Host, gpu: usize, variables: Variables) -> Selection {
    Selection::new(host.sysfs(), Ok(options(variables)), Some(&format!("gpu{gpu}")), gpu, |_| true)
}

#[gtest]
fn a_probe_names_the_variable_or_the_rule_behind_a_port() {
    let host = Host::new().with_gpus();
    host.add("mlx5_0", 0, ACTIVE, &[]);
    expect_eq!(
        selection(&host, 7, &[]).explain_port(),
        Choice::new("mlx5_0:1", "the host's only port")
    );
    host.add("mlx5_1", 1, (1, "Ethernet", "DOWN", 400), &[]);
    host.add("mlx5_2", 2, ACTIVE, &[]);
    host.add("mlx5_3", 2, (1, "Ethernet", "ACTIVE", 200), &[]);
    host.add("mlx5_4", 1, (1, "Ethernet", "ACTIVE", 25), &[]);
    let cases: [(usize, Variables, &str, &str); 4] = [
        (
            2,
            &[],
            "mlx5_0:1",
            "mlx5_1:1 is DOWN; much slower ports are passed over; the nearest, on the GPU's NUMA \
             node, under another PCIe root port",
        ),
        (
            4,
            &[("NCCL_IB_HCA", "^mlx5_1,mlx5_4")],
            "mlx5_2:1",
            "NCCL_IB_HCA=^mlx5_1,mlx5_4; the nearest, under the GPU's PCIe switch; the fastest",
        ),
        (
            1,
            &[("NVSHMEM_HCA_PE_MAPPING", "mlx5_0:1:1,mlx5_3:1:1")],
            "mlx5_3:1",
            "NVSHMEM_HCA_PE_MAPPING=mlx5_0:1:1,mlx5_3:1:1",
        ),
        (
            1,
            &[("FERRY_IB_HCA", "mlx5_0,mlx5_2"), ("NVSHMEM_ENABLE_NIC_PE_MAPPING", "1")],
            "mlx5_2:1",
            "FERRY_IB_HCA=mlx5_0,mlx5_2; by local rank, for NVSHMEM_ENABLE_NIC_PE_MAPPING=1",
        ),
    ];
    for (gpu, variables, port, why) in cases {
        expect_eq!(selection(&host, gpu, variables).explain_port(), Choice::new(port, why));
    }
    expect_eq!(
        selection(&host, 0, &[("NCCL_IB_DISABLE", "1")]).explain_port(),
        Choice::none("NCCL_IB_DISABLE=1 turns them off")
    );
}

#[gtest]
fn the_ranks_of_a_host_share_out_its_ports() {
    let host = Host::new().with_gpus();
    (0..4).for_each(|index| host.add(&format!("mlx5_{index}"), index / 2 * 2, ACTIVE, &[]));
    expect_that!(host.ports(8, &[]), ok(eq("0:1 1:1 0:1 1:1 2:1 3:1 2:1 3:1")));
}

#[gtest]
fn a_probe_names_the_variable_or_the_rule_behind_a_gid() {
    let cases: [(usize, Variables, &str, &str); 5] = [
        (6, &[], "4 10.1.2.3", "the first IPv4 GID of RoCE v2"),
        (3, &[], "2 2001:db8::1", "the first IPv6 GID of RoCE v2, as the port has none of IPv4"),
        (
            2,
            &[],
            "1 fe80::1",
            "the first link-local IPv6 GID of RoCE v2, as there is no other; it crosses no router",
        ),
        (
            6,
            &[("NCCL_IB_ADDR_RANGE", "192.0.2.0/24")],
            "5 192.0.2.1",
            "the first IPv4 GID of RoCE v2 with NCCL_IB_ADDR_RANGE=192.0.2.0/24",
        ),
        (
            6,
            &[("NCCL_IB_GID_INDEX", "3")],
            "3 10.1.2.3",
            "NCCL_IB_GID_INDEX=3, which is IPv4 of RoCE v1",
        ),
    ];
    for (entries, variables, gid, why) in cases {
        let host = Host::new();
        host.add("mlx5_0", 0, ACTIVE, &DUAL_STACK[..entries]);
        expect_eq!(selection(&host, 0, variables).explain_gid(None, &[]), Choice::new(gid, why));
    }
}

#[gtest]
fn a_probe_says_whether_the_adapter_is_near_and_what_drives_it() {
    let host = Host::new().with_gpus();
    host.add("ibp0", 0, ACTIVE, &[]);
    symlink("../drivers/mlx5_core", host.sysfs().adapter("ibp0").join("device/driver")).unwrap();
    expect_eq!(selection(&host, 0, &[]).adapter(), Some(("ibp0".into(), Some("mlx5_core".into()))));
    expect_that!(
        selection(&host, 2, &[]).nearness(),
        err(ends_with(
            "under another PCIe root port, which the default level, PXB, does not admit"
        ))
    );
    expect_that!(
        selection(&host, 2, &[("NCCL_NET_GDR_LEVEL", "PHB")]).nearness(),
        ok(ends_with("which NCCL_NET_GDR_LEVEL=PHB admits"))
    );
}
