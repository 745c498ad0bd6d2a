//! Nodes that span hosts, as the trays of an NVL72 rack do. The ranks run on the CPU, and a double
//! stands in for NVML and for the driver's fabric handles.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{io, process};

use anyhow::{Context, Result, ensure};
use ferry::interop::{self, Domain, FabricDouble, FabricHandle};
use ferry::{Device, Error, Group, Link};
use ferry_scenarios::layer;
use ferry_scenarios::tour::Tour;
use ferry_test_support::{Executor, Job};
use googletest::prelude::gtest;

use crate::cluster::{Cluster, Family, job};
use crate::replacement::{Loss, Story};
use crate::work::Work;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Defect {
    None,
    /// NVML does not know the GPU's domain.
    Unregistered,
    /// The process has no IMEX channel.
    NoChannel,
    /// The IMEX service refuses every import.
    NoService,
    /// An import gives a copy, so reads work and writes are lost.
    LosesWrites,
}

/// A handle has the exporter's process, file descriptor and clique.
struct Fabric {
    clique: u32,
    defect: Defect,
}

impl Fabric {
    fn device(clique: u32, defect: Defect) -> Device {
        interop::cpu_on_fabric(Arc::new(Self { clique, defect }))
    }

    fn fail_if(&self, is_broken: bool, call: &str) -> ferry::Result<()> {
        let error = || Error::Device { call: call.to_owned(), cause: "not permitted".to_owned() };
        if is_broken { Err(error()) } else { Ok(()) }
    }
}

impl FabricDouble for Fabric {
    fn domain(&self) -> ferry::Result<Option<Domain>> {
        self.fail_if(self.defect == Defect::Unregistered, "NVML")?;
        Ok(Some(Domain { cluster_uuid: u128::MAX - 72, clique: self.clique }))
    }

    fn export(&self, fd: BorrowedFd<'_>) -> ferry::Result<FabricHandle> {
        self.fail_if(self.defect == Defect::NoChannel, "export")?;
        let mut words = [0_u32; 16];
        words[..3].copy_from_slice(&[process::id(), fd.as_raw_fd() as u32, self.clique]);
        Ok(bytemuck::cast(words))
    }

    fn import(&self, handle: &FabricHandle) -> ferry::Result<OwnedFd> {
        let [process, fd, clique, ..]: [u32; 16] = bytemuck::cast(*handle);
        self.fail_if(self.defect == Defect::NoService || clique != self.clique, "import")?;
        let open = || {
            let path = format!("/proc/{process}/fd/{fd}");
            let mut file = OpenOptions::new().read(true).write(true).open(path)?;
            if self.defect == Defect::LosesWrites {
                let flags = rustix::fs::MemfdFlags::CLOEXEC;
                let mut copy = File::from(rustix::fs::memfd_create("copy", flags)?);
                io::copy(&mut file, &mut copy)?;
                file = copy;
            }
            io::Result::Ok(file.into())
        };
        open()
            .map_err(|error| Error::Device { call: "import".to_owned(), cause: error.to_string() })
    }
}

const SIZES: [usize; 4] = [2, 1, 1, 1];
const HOSTS: [usize; 5] = [0, 0, 1, 2, 3];

#[derive(Clone, Copy, Debug)]
struct Case {
    cliques: [u32; 5],
    /// Only the last rank has it.
    defect: Defect,
    setting: &'static str,
    is_withheld: bool,
    nodes: [usize; 5],
    /// Words of the one warning, or of every rank's error if the setting requires the domain.
    message: &'static str,
}

#[gtest]
fn a_domain_is_one_node_or_its_hosts_are_nodes_and_one_rank_says_why() -> Result<()> {
    let whole = Case {
        cliques: [0; 5],
        defect: Defect::None,
        setting: "2",
        is_withheld: false,
        nodes: [0; 5],
        message: "",
    };
    let apart = |defect, message| Case { defect, message, nodes: HOSTS, ..whole };
    let cases = [
        whole,
        Case { cliques: [0, 0, 1, 0, 1], nodes: [0, 0, 1, 0, 1], ..whole },
        apart(Defect::NoChannel, "/dev/nvidia-caps-imex-channels"),
        apart(Defect::NoService, "nvidia-imex-ctl"),
        apart(Defect::LosesWrites, "does not get what rank 4 writes"),
        Case { nodes: [0, 0, 0, 0, 1], ..apart(Defect::Unregistered, "NVML") },
        Case {
            cliques: [0, 0, 0, 1, 1],
            nodes: [0, 0, 0, 1, 2],
            ..apart(Defect::NoChannel, "rank 4")
        },
        Case { setting: "0", ..apart(Defect::NoChannel, "") },
        Case {
            setting: "1",
            ..apart(Defect::NoChannel, "NCCL_MNNVL_ENABLE=1 makes that an error")
        },
        Case { is_withheld: true, ..apart(Defect::None, "has not been given allow_mnnvl=True") },
        Case { is_withheld: true, setting: "1", ..whole },
    ];
    let job = |case: &Case| job(&SIZES).variable("NCCL_MNNVL_ENABLE", |_| case.setting.to_owned());
    Job::each(&cases, 3, job, |case, job| {
        let must_fail = case.setting == "1" && case.defect != Defect::None;
        let (_cluster, job) = Cluster::start(job, &SIZES, Family::V4)?;
        let processes = job.run(|_, rendezvous| {
            let log = tracing_subscriber::fmt().with_env_filter("ferry::setup=warn");
            log.with_writer(io::stderr).init();
            let (rank, tour) = (rendezvous.rank(), Tour::new(5));
            let defect = if rank == 4 { case.defect } else { Defect::None };
            let options = match tour.options().link(Link::Tcp) {
                options if case.is_withheld => interop::without_mnnvl(options, "allow_mnnvl=True"),
                options => options,
            };
            let joined =
                Group::join(&Fabric::device(case.cliques[rank], defect), rendezvous, &options);
            if must_fail {
                let error = joined.err().context("it has joined")?.to_string();
                ensure!(error.contains(case.message), "{error}");
                return Ok(());
            }
            let group = &mut joined?;
            ensure!(group.nodes() == case.nodes, "its nodes are {:?}", group.nodes());
            group.suspend().and_then(|()| group.resume())?;
            tour.check_rank(group)
        })?;
        processes.iter().try_for_each(|process| process.check())?;
        let warnings: Vec<&str> = processes.iter().flat_map(|it| it.errors.lines()).collect();
        let is_right = match warnings[..] {
            [] => must_fail || case.message.is_empty(),
            [one] => !case.message.is_empty() && one.contains(case.message),
            _ => false,
        };
        ensure!(is_right, "the warnings are {warnings:#?}");
        Ok(())
    })
}

/// Each of the 18 trays is a host, whose four ranks are threads.
#[gtest]
fn an_nvl72_rack_is_one_node() -> Result<()> {
    let job = Job::new(Executor::CPU, 18, 4).bootstrap_at("127.0.0.1");
    let (_cluster, job) = Cluster::start(job, &[1; 18], Family::V4)?;
    job.check(|_, rendezvous| {
        let work = Work::new(72);
        let work =
            Work { layer: layer::Scenario { staging_bytes: 128 << 10, ..work.layer }, ..work };
        let group =
            &mut Group::join(&Fabric::device(0, Defect::None), rendezvous, &work.options())?;
        ensure!(group.nodes() == [0; 72] && group.link().is_none(), "{:?}", group.nodes());
        (0..3).try_for_each(|step| work.check(group, step))
    })
}

/// The last host has the newcomer. In the second case, the ranks that form the group are on one host.
#[gtest]
fn a_spare_tray_of_the_domain_takes_a_place_in_its_node() -> Result<()> {
    let cases = [(Loss::Killed, [1, 2, 1]), (Loss::Absent, [2, 1, 1])];
    // Both jobs meet at the same address, by which their invitations are named too.
    Job::each(
        &cases,
        1,
        |(_, sizes)| job(sizes),
        |&(loss, sizes), job| {
            let (_cluster, job) = Cluster::start(job, &sizes, Family::V4)?;
            let story = Story { nodes: &[0; 3], lost: &[2], loss, link: Link::Tcp };
            let device = || Fabric::device(0, Defect::None);
            story.check(&job.run(|_, process| story.play(&device(), process.rank()))?)
        },
    )
}
