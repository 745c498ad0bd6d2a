//! The devices that play the ranks, each rank a thread.

use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, ensure};
use ferry::{Device, Error, Group, GroupOptions, Rendezvous};
use serde::Serialize;

use crate::options::{DeviceChoice, Options};

pub struct Machine {
    /// 0 for the CPU executor.
    pub gpus: usize,
    sms: Option<usize>,
}

pub struct Rank {
    pub group: Group,
    /// The same ranks on the CPU. Its barrier leaves the GPU idle, and ends if a rank fails.
    pub host: Group,
}

/// What a group ran on.
#[derive(Clone, Debug, Serialize)]
pub struct Hardware {
    device: String,
    device_name: String,
    gpus: usize,
    /// `None` on the CPU.
    sms: Option<usize>,
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sms {
            Some(sms) => {
                writeln!(f, "device    {} x {}, {sms} SMs per rank", self.gpus, self.device_name)
            }
            None => writeln!(f, "device    CPU, one thread per rank"),
        }
    }
}

impl Machine {
    pub fn new(options: &Options) -> Result<Self> {
        let gpus = match options.device {
            DeviceChoice::Cpu => 0,
            DeviceChoice::Auto => {
                Device::cuda_count().context("the GPU is unusable; try --device cpu")?
            }
            DeviceChoice::Cuda => Device::cuda(0).and_then(|_| Device::cuda_count())?,
        };
        Ok(Self { gpus, sms: options.sms })
    }

    /// Ranks go round the GPUs.
    pub fn device(&self, rank: usize) -> ferry::Result<Device> {
        if self.gpus == 0 { Ok(Device::cpu()) } else { Device::cuda(rank % self.gpus) }
    }

    /// Refuses a job that cannot fit in the host's memory, where allocating would succeed and using
    /// the pages would get the process killed. `on_devices` counts too if those are the CPU.
    pub fn check_memory(&self, on_host: usize, on_devices: usize) -> Result<()> {
        let system = rustix::system::sysinfo();
        let total = (system.totalram + system.totalswap) * u64::from(system.mem_unit);
        let needed = (on_host + if self.gpus == 0 { on_devices } else { 0 }) as u64;
        ensure!(
            needed <= total,
            "this shape needs {needed} bytes of memory, and the host has {total}"
        );
        Ok(())
    }

    pub fn run<T: Send>(
        &self,
        ranks: usize,
        options: GroupOptions,
        work: impl Fn(&mut Rank) -> Result<T> + Sync,
    ) -> Result<(Hardware, Vec<T>)> {
        let options = &self.sms.into_iter().fold(options, GroupOptions::sms);
        let devices =
            (0..ranks).map(|rank| self.device(rank)).collect::<ferry::Result<Vec<_>>>()?;
        let (device, device_name) = (devices[0].kind().to_string(), devices[0].name().to_owned());
        let on_host = GroupOptions::default().arena_bytes(0).staging_bytes(64 << 10);
        let tickets = Rendezvous::threads(ranks).into_iter().zip(Rendezvous::threads(ranks));
        let outcomes = in_parallel(devices.into_iter().zip(tickets), |(device, tickets)| {
            let host = Group::join(&Device::cpu(), tickets.0, &on_host)?;
            let mut rank = Rank { host, group: Group::join(&device, tickets.1, options)? };
            Ok((rank.group.sms(), work(&mut rank)?))
        })?;
        let (sms, results): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
        let hardware = Hardware {
            device,
            device_name,
            gpus: self.gpus.min(ranks),
            sms: (self.gpus > 0).then_some(sms[0]),
        };
        Ok((hardware, results))
    }
}

/// Runs `work` on a thread for each item. Of several errors it returns a cause before its echoes.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    let mut outcomes: Vec<Result<T>> = thread::scope(|scope| {
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a rank panicked"))))
            .collect()
    });
    let is_echo = |error: &anyhow::Error| {
        matches!(
            error.downcast_ref(),
            Some(Error::PeerLeft { .. } | Error::PeerRefused { .. } | Error::Setup { .. })
        )
    };
    if let Some(cause) =
        outcomes.iter().position(|outcome| outcome.as_ref().is_err_and(|error| !is_echo(error)))
    {
        outcomes.swap(0, cause);
    }
    outcomes.into_iter().collect()
}
