//! What a host has and lacks for the faster paths, from its `/proc`, `/sys` and `/dev`.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::path::Path;

use ferry_bootstrap::{Setting, Settings};
use ferry_executor::{Device, DeviceKind, WireMemory};
use ferry_link::GdrCopyFacts;
use ferry_link::probe::{Finding, NicFacts, Status};

const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_ADMIN: u32 = 21;

/// Any of these shows a module that lets an adapter register GPU memory by its address.
const PEER_MEMORY: [&str; 3] =
    ["sys/module/nvidia_peermem", "sys/module/nv_peer_mem", "sys/kernel/mm/memory_peers/nv_mem"];
const GET_PEER_MEMORY: &str = "use NVIDIA's open kernel modules with Linux 5.12 and rdma-core 34 \
                               or later, or load nvidia-peermem";

/// What the checks of a rank's host work from.
pub struct Host<'a> {
    /// The folder that has `proc`, `sys` and `dev`.
    pub root: &'a Path,
    pub settings: &'a Settings,
    pub has_gpu: bool,
    pub nic: NicFacts,
    /// Whether the GPU's driver exports its memory as a dma-buf.
    pub dma_buf: Result<(), String>,
    pub gdrcopy: GdrCopyFacts,
    /// The wire memory that a rank of a default group registers.
    pub wire_bytes: usize,
}

impl<'a> Host<'a> {
    /// The real host. It asks the GPU's driver and GDRCopy for what the files do not show.
    pub fn probe(
        device: &Device,
        settings: &'a Settings,
        nic: NicFacts,
        wire_bytes: usize,
    ) -> Self {
        let has_gpu = device.kind() == DeviceKind::Cuda;
        let export = |memory: WireMemory| memory.dma_buf().transpose().map(drop);
        let dma_buf = match has_gpu {
            true => {
                WireMemory::on_gpu(device, 1).and_then(export).map_err(|error| error.to_string())
            }
            false => Err("it takes a GPU".to_owned()),
        };
        let gdrcopy = GdrCopyFacts::probe(device, settings);
        Self { root: Path::new("/"), settings, has_gpu, nic, dma_buf, gdrcopy, wire_bytes }
    }

    pub fn findings(&self) -> Vec<Finding> {
        vec![self.memlock(), self.gpu_direct(), self.gdrcopy(), self.ibgda()]
    }

    fn memlock(&self) -> Finding {
        let found = |status, detail: String| Finding::new(status, "memlock", detail);
        let limits = self.field("proc/self/limits", "Max locked memory").unwrap_or_default();
        let soft = limits.split_whitespace().next().unwrap_or("unknown");
        let Ok(limit) = soft.parse::<usize>() else {
            let status = if soft == "unlimited" { Status::Ok } else { Status::Warning };
            return found(status, format!("the limit on locked memory is {soft}"));
        };
        let detail = format!("a process may lock {limit} bytes");
        if self.is_capable(CAP_IPC_LOCK) {
            return found(Status::Ok, format!("{detail}, but CAP_IPC_LOCK lifts that"));
        }
        // Queues are locked too, and low-latency mode adds to wire memory.
        let status = if limit >= 2 * self.wire_bytes { Status::Ok } else { Status::Warning };
        let finding = found(
            status,
            format!("{detail}, and verbs take {} or more for each rank", self.wire_bytes),
        );
        match status {
            Status::Ok => finding,
            _ => finding.advise(
                "lift it with `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or \
                 LimitMEMLOCK=infinity in the unit of the launcher's daemon",
            ),
        }
    }

    fn gpu_direct(&self) -> Finding {
        let module = if self.has_peer_memory() { "loaded" } else { "not loaded" };
        let dma_buf = match &self.dma_buf {
            Ok(()) => "the GPU's driver exports dma-buf".to_owned(),
            Err(cause) => format!("there is no dma-buf ({cause})"),
        };
        let means = format!("nvidia-peermem is {module}, and {dma_buf}");
        let cause = match (&self.nic.registered, &self.nic.nearness) {
            (Some(Ok(())), _) => {
                let detail = format!("the adapter takes the GPU's memory; {means}");
                return Finding::new(Status::Ok, "gpudirect", detail);
            }
            (Some(Err(cause)), _) => format!("the adapter refuses the GPU's memory: {cause}"),
            (None, Err(cause)) => cause.clone(),
            (None, Ok(_)) => "it was not tried".to_owned(),
        };
        let is_far = self.has_gpu && self.nic.adapter.is_some() && self.nic.nearness.is_err();
        let is_refused = self.nic.registered.is_some() && !self.has_peer_memory();
        let advice = [
            (!self.has_gpu || self.nic.adapter.is_none(), "it needs a GPU and an RDMA adapter"),
            (is_far, "pick a nearer adapter (verbs: FERRY_IB_HCA), or set FERRY_NET_GDR_LEVEL=SYS"),
            (is_refused || !self.can_register(), GET_PEER_MEMORY),
            (self.nic.registered.is_some(), "the kernel's log may say more"),
        ];
        let advice: Vec<&str> = advice.iter().filter(|part| part.0).map(|part| part.1).collect();
        let finding =
            Finding::new(Status::Warning, "gpudirect", format!("not used, as {cause}; {means}"));
        Finding { advice: (!advice.is_empty()).then(|| advice.join("; ")), ..finding }
    }

    /// Each part of GDRCopy that is missing, with the advice for it.
    fn gdrcopy_lacks(&self) -> Vec<(String, &'static str)> {
        let library =
            self.gdrcopy.library.clone().err().map(|cause| (cause, "install GDRCopy's library"));
        let device = OpenOptions::new().read(true).write(true).open(self.root.join("dev/gdrdrv"));
        let driver = device.err().map(|error| match error.kind() {
            ErrorKind::NotFound if !self.root.join("sys/module/gdrdrv").exists() => {
                ("the gdrdrv module is not loaded".to_owned(), "install and load gdrdrv")
            }
            ErrorKind::NotFound => (
                "gdrdrv is loaded, but there is no /dev/gdrdrv".to_owned(),
                "create /dev/gdrdrv, or pass it to the container",
            ),
            _ => (
                format!("/dev/gdrdrv does not open: {error}"),
                "let this user read and write /dev/gdrdrv",
            ),
        });
        library.into_iter().chain(driver).collect()
    }

    fn gdrcopy(&self) -> Finding {
        let (causes, cures): (Vec<_>, Vec<_>) = self.gdrcopy_lacks().into_iter().unzip();
        let works = |detail| Finding::new(Status::Ok, "gdrcopy", detail);
        let (cause, advice) = match (&self.gdrcopy.turned_off_by, &self.gdrcopy.mapping) {
            (Some(setting), _) => {
                (format!("{setting} turns it off"), format!("unset {}", setting.name))
            }
            (_, Some(Ok(()))) => return works("the GPU sees what is stored through it"),
            _ if !causes.is_empty() => (causes.join(", and "), cures.join("; ")),
            (_, Some(Err(cause))) => {
                (cause.clone(), "install GDRCopy's library and gdrdrv from one release".to_owned())
            }
            (_, None) => return works("its library loads, and /dev/gdrdrv opens"),
        };
        let detail = format!("signals stay in host memory, as {cause}");
        Finding::new(Status::Warning, "gdrcopy", detail).advise(advice)
    }

    /// Checks NVSHMEM's conditions for IBGDA. NVSHMEM rings the NIC's doorbell from the GPU if
    /// NVIDIA's driver lets it map that register, and otherwise from a thread, which is the
    /// CPU-assisted form.
    fn ibgda(&self) -> Finding {
        let is_on = |name| self.settings.get(name).is_some_and(Setting::is_on);
        let is_mlx5 = |driver: &Option<String>| driver.iter().any(|name| name.starts_with("mlx5"));
        let no_dma_buf = self.dma_buf.is_err() || is_on("NVSHMEM_IB_DISABLE_DMABUF");
        let mut lacks = Vec::new();
        lacks.extend((!self.has_gpu).then(|| "the rank has no GPU".to_owned()));
        lacks.extend(match &self.nic.adapter {
            None => Some("there is no port".to_owned()),
            Some((_, driver)) if !is_mlx5(driver) => {
                Some("the adapter's driver is not mlx5".to_owned())
            }
            Some(_) => None,
        });
        if matches!(self.nic.registered, Some(Err(_))) {
            lacks.push("the adapter refuses the GPU's memory".to_owned());
        } else if no_dma_buf && !self.has_peer_memory() {
            lacks.push("there is neither dma-buf nor nvidia-peermem".to_owned());
        }

        let (may_map, driver) = match self.field("proc/driver/nvidia/params", "RegistryDwords:") {
            Some(words) if overrides_peer_mapping(&words) => {
                (true, "the driver has PeerMappingOverride=1")
            }
            Some(_) if self.is_capable(CAP_SYS_ADMIN) => {
                (true, "the driver lacks PeerMappingOverride=1, but CAP_SYS_ADMIN does as well")
            }
            Some(_) => (false, "the driver lacks PeerMappingOverride=1"),
            None => (false, "/proc/driver/nvidia/params does not show the driver's settings"),
        };
        let mut switch = "FERRY_LINK=nvshmem NVSHMEM_IB_ENABLE_IBGDA=1".to_owned();
        if let Some((name, _)) = self.nic.adapter.as_ref().filter(|adapter| is_mlx5(&adapter.1))
            && !name.starts_with("mlx5")
        {
            switch += &format!(" NVSHMEM_HCA_PREFIX={}", name.trim_end_matches(char::is_numeric));
        }
        let mut advice = format!("{switch} turn it on");
        if !may_map {
            advice += "; for the GPU to ring the adapter's doorbell, load the nvidia module with \
                       NVreg_RegistryDwords=\"PeerMappingOverride=1;\", which lets every user map \
                       devices into a GPU";
        }
        let handler = self.settings.get("NVSHMEM_IBGDA_NIC_HANDLER");
        let is_handler =
            |name: &str| handler.is_some_and(|given| given.value.eq_ignore_ascii_case(name));
        if is_handler("cpu") && !self.gdrcopy_lacks().is_empty() {
            lacks.push("NVSHMEM_IBGDA_NIC_HANDLER=cpu needs GDRCopy".to_owned());
        }
        let (status, detail) = match handler {
            _ if !lacks.is_empty() => {
                advice =
                    format!("it needs a GPU, an mlx5 adapter and GPUDirect RDMA; then {advice}");
                (Status::Warning, format!("not usable, as {}; {driver}", lacks.join(", ")))
            }
            Some(setting) if is_handler("cpu") || is_handler("cpu_host_memory") => (
                Status::Warning,
                format!("usable in its CPU-assisted form, for {setting}; {driver}"),
            ),
            _ if may_map => (Status::Ok, format!("usable; {driver}")),
            _ => (Status::Warning, format!("usable in its CPU-assisted form, as {driver}")),
        };
        Finding::new(status, "ibgda", detail).advise(advice)
    }

    fn has_peer_memory(&self) -> bool {
        PEER_MEMORY.iter().any(|path| self.root.join(path).exists())
    }

    fn can_register(&self) -> bool {
        self.dma_buf.is_ok() || self.has_peer_memory()
    }

    /// Whether the process has a capability in the initial user namespace, where drivers check for
    /// it. That namespace is recognised by its mapping of every user id.
    fn is_capable(&self, capability: u32) -> bool {
        let held = self.field("proc/self/status", "CapEff:");
        let held = held.and_then(|bits| u64::from_str_radix(&bits, 16).ok()).unwrap_or(0);
        let users = fs::read_to_string(self.root.join("proc/self/uid_map"));
        let is_first = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        held >> capability & 1 == 1 && users.map_or(true, is_first)
    }

    /// The rest of the line that begins with `name`.
    fn field(&self, file: &str, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join(file)).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    }
}

/// Whether the driver's `RegistryDwords`, a quoted list of `key=value;`, has
/// `PeerMappingOverride=1`.
fn overrides_peer_mapping(words: &str) -> bool {
    let entries = words.trim_matches('"').split(';').filter_map(|entry| entry.split_once('='));
    let mut entries = entries.map(|(key, value)| (key.trim(), value.trim()));
    entries.any(|(key, value)| {
        key.eq_ignore_ascii_case("PeerMappingOverride") && ["1", "0x1"].contains(&value)
    })
}
