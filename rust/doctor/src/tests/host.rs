//! The findings about a host, against a fake tree.

use std::fs;

use ferry_bootstrap::Settings;
use ferry_executor::Device;
use ferry_link::GdrCopyFacts;
use ferry_link::probe::NicFacts;
use googletest::prelude::*;
use tempfile::TempDir;

use crate::host::Host;

type Pairs<'a> = &'a [(&'a str, &'a str)];

const PEER_MEMORY: (&str, &str) = ("sys/module/nvidia_peermem/version", "580.65.06");
const PLAIN_DRIVER: (&str, &str) =
    ("proc/driver/nvidia/params", "RegistryDwords: \"\"\nRegistryDwordsPerDevice: \"\"\n");
const ALL_CAPABILITIES: (&str, &str) = ("proc/self/status", "CapEff:\t000001ffffffffff\n");

/// The finding on `topic` for a GPU with a working mlx5 adapter, after `change`.
fn found(topic: &str, files: Pairs, variables: Pairs, change: impl FnOnce(&mut Host)) -> String {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let settings = &Settings::new(variables.to_vec());
    let mut host = Host {
        root: root.path(),
        settings,
        has_gpu: true,
        nic: NicFacts {
            adapter: Some(("mlx5_0".to_owned(), Some("mlx5_core".to_owned()))),
            nearness: Ok("it is near".to_owned()),
            registered: Some(Ok(())),
        },
        dma_buf: Ok(()),
        gdrcopy: GdrCopyFacts { library: Ok(()), ..GdrCopyFacts::probe(&Device::cpu(), settings) },
        wire_bytes: 32 << 20,
    };
    change(&mut host);
    let finding = host.findings().into_iter().find(|finding| finding.topic == topic).unwrap();
    format!("{:?}: {} -> {}", finding.status, finding.detail, finding.advice.unwrap_or_default())
}

#[gtest]
fn the_soft_limit_on_locked_memory_is_held_against_wire_memory() {
    let memlock = |soft: &str, more: Pairs| {
        let limits = format!(
            "Max open files 1024 4096 files\nMax locked memory  {soft}  unlimited  bytes\n"
        );
        found("memlock", &[&[("proc/self/limits", &*limits)], more].concat(), &[], |_| {})
    };
    expect_eq!(memlock("unlimited", &[]), "Ok: the limit on locked memory is unlimited -> ");
    expect_that!(memlock("4294967296", &[]), starts_with("Ok"));
    expect_that!(
        memlock("65536", &[]),
        starts_with(
            "Warning: a process may lock 65536 bytes, and verbs take 33554432 or more for each rank \
             -> lift it with `ulimit -l unlimited`"
        )
    );
    expect_that!(memlock("65536", &[ALL_CAPABILITIES]), ends_with("CAP_IPC_LOCK lifts that -> "));
    // The root of a user namespace has no say over the host's memory.
    let rootless = [ALL_CAPABILITIES, ("proc/self/uid_map", "   0   1000   1\n")];
    expect_that!(memlock("65536", &rootless), starts_with("Warning"));
}

#[gtest]
fn gpu_direct_is_judged_by_the_adapter_and_explained_by_the_host() {
    expect_eq!(
        found("gpudirect", &[PEER_MEMORY], &[], |host| host.dma_buf = Err("closed".to_owned())),
        "Ok: the adapter takes the GPU's memory; nvidia-peermem is loaded, and there is no dma-buf (closed) -> "
    );
    let refused =
        found("gpudirect", &[], &[], |host| host.nic.registered = Some(Err("EFAULT".into())));
    expect_that!(
        refused,
        all![
            starts_with(
                "Warning: not used, as the adapter refuses the GPU's memory: EFAULT; nvidia-peermem is not loaded"
            ),
            contains_substring("or load nvidia-peermem")
        ]
    );
    let far = |host: &mut Host| {
        (host.nic.nearness, host.nic.registered) = (Err("it is far".into()), None)
    };
    expect_that!(
        found("gpudirect", &[], &[], far),
        all![starts_with("Warning: not used, as it is far"), ends_with("FERRY_NET_GDR_LEVEL=SYS")]
    );
}

#[gtest]
fn gdrcopy_needs_its_library_its_module_and_its_device() {
    let (module, device) = (("sys/module/gdrdrv/version", "2.5"), ("dev/gdrdrv", ""));
    expect_that!(found("gdrcopy", &[module, device], &[], |_| {}), starts_with("Ok"));
    expect_that!(found("gdrcopy", &[module], &[], |_| {}), ends_with("pass it to the container"));
    expect_that!(
        found("gdrcopy", &[], &[], |host| host.gdrcopy.library = Err("no library".to_owned())),
        all![
            contains_substring("as no library, and the gdrdrv module is not loaded"),
            ends_with("install GDRCopy's library; install and load gdrdrv")
        ]
    );
}

#[gtest]
fn gdrcopy_that_is_installed_may_still_be_off_or_broken() {
    let files = [("dev/gdrdrv", "")];
    expect_that!(
        found("gdrcopy", &files, &[("NCCL_GDRCOPY_ENABLE", "0")], |_| {}),
        ends_with("as NCCL_GDRCOPY_ENABLE=0 turns it off -> unset NCCL_GDRCOPY_ENABLE")
    );
    expect_that!(
        found("gdrcopy", &files, &[], |host| host.gdrcopy.mapping =
            Some(Err("gdr_map failed".into()))),
        starts_with("Warning: signals stay in host memory, as gdr_map failed")
    );
}

#[gtest]
fn ibgda_is_usable_assisted_or_unusable() {
    let params = "EnableMSI: 1\nRegistryDwords: \"RMForce=0; PeerMappingOverride=1;\"\n";
    let open = [("proc/driver/nvidia/params", params)];
    expect_eq!(
        found("ibgda", &open, &[], |_| {}),
        "Ok: usable; the driver has PeerMappingOverride=1 -> FERRY_LINK=nvshmem \
         NVSHMEM_IB_ENABLE_IBGDA=1 turn it on"
    );
    expect_that!(found("ibgda", &[PLAIN_DRIVER, ALL_CAPABILITIES], &[], |_| {}), starts_with("Ok"));
    for driver in [PLAIN_DRIVER, (PLAIN_DRIVER.0, "RegistryDwords: \"PeerMappingOverride=0;\"")] {
        expect_that!(
            found("ibgda", &[driver], &[], |_| {}),
            all![
                starts_with("Warning: usable in its CPU-assisted form, as the driver lacks"),
                contains_substring("NVreg_RegistryDwords=\"PeerMappingOverride=1;\"")
            ]
        );
    }
    let named = |name: &'static str, driver: &'static str| {
        found("ibgda", &open, &[], |host| {
            host.nic.adapter = Some((name.into(), Some(driver.into())))
        })
    };
    expect_that!(named("ibp12", "mlx5_core"), ends_with(" NVSHMEM_HCA_PREFIX=ibp turn it on"));
    expect_that!(
        named("erdma_0", "erdma"),
        contains_substring("not usable, as the adapter's driver is not mlx5")
    );
    for (variable, lack) in [
        (("NVSHMEM_IB_DISABLE_DMABUF", "1"), "there is neither dma-buf nor nvidia-peermem"),
        (("NVSHMEM_IBGDA_NIC_HANDLER", "cpu"), "NVSHMEM_IBGDA_NIC_HANDLER=cpu needs GDRCopy"),
    ] {
        expect_that!(
            found("ibgda", &open, &[variable], |_| {}),
            starts_with(format!("Warning: not usable, as {lack}"))
        );
    }
}
