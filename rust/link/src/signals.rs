//! A copy of a rank's signals in its GPU's memory, where kernels poll them without a trip over
//! PCIe. The proxy stores to it through GDRCopy.

use ferry_bootstrap::{Setting, Settings};
use ferry_core::abi::Address;
use ferry_executor::{Device, Gpu, WireMemory};

use crate::gdrcopy::{self, Library, Mapping};

pub struct GpuSignals {
    /// It comes first, because it must be dropped before the memory.
    mapping: Mapping,
    _memory: WireMemory,
    count: usize,
}

/// The variable that turns GDRCopy off, if one does.
fn gdrcopy_switch(settings: &Settings) -> Option<&Setting> {
    settings.shared("GDRCOPY_ENABLE", None).filter(|setting| !setting.is_on())
}

/// What `ferry doctor` reports of GDRCopy.
pub struct GdrCopyFacts {
    /// The variable that turns GDRCopy off, if one does.
    pub turned_off_by: Option<Setting>,
    /// Whether its library loads.
    pub library: Result<(), String>,
    /// Whether the GPU saw a store through it. `None` without a GPU, or if it is turned off.
    pub mapping: Option<Result<(), String>>,
}

impl GdrCopyFacts {
    /// Tries GDRCopy as a group's set-up would.
    pub fn probe(device: &Device, settings: &Settings) -> Self {
        let turned_off_by = gdrcopy_switch(settings).cloned();
        let library = Library::open(gdrcopy::NAME).and_then(|found| {
            found.map(drop).ok_or_else(|| format!("{} does not load", gdrcopy::NAME))
        });
        let map =
            |gpu: Gpu| match gpu.within(|| GpuSignals::map(device, 1).map(|own| own.is_some())) {
                Ok(Ok(true)) => Ok(()),
                Ok(Ok(false)) => Err("the library cannot use its driver".to_owned()),
                Ok(Err(cause)) => Err(cause),
                Err(error) => Err(error.to_string()),
            };
        let mapping = Gpu::of(device).filter(|_| turned_off_by.is_none()).map(map);
        Self { turned_off_by, library, mapping }
    }
}

impl GpuSignals {
    /// Makes `count` signals of zero. Returns `None` unless there is a GPU and GDRCopy works.
    pub fn new(device: &Device, count: usize, settings: &Settings) -> Option<Self> {
        let gpu = Gpu::of(device).filter(|_| gdrcopy_switch(settings).is_none())?;
        let attempt =
            gpu.within(|| Self::map(device, count)).unwrap_or_else(|error| Err(error.to_string()));
        let signals = attempt.unwrap_or_else(|cause| {
            tracing::warn!(
                "keeping the link's signals in host memory, as GDRCopy does not work: {cause}; \
                 FERRY_GDRCOPY_ENABLE=0 chooses that without this warning"
            );
            None
        });
        tracing::info!(gdrcopy = signals.is_some(), "placed the link's signals");
        signals
    }

    /// Where kernels find the signals.
    pub fn address(&self) -> Address {
        self.mapping.address()
    }

    /// Sets a signal. The GPU sees it after all earlier stores of this thread.
    pub fn set(&self, signal: u32, count: u64) -> Result<(), String> {
        self.mapping.store(signal as usize, &[count])
    }

    pub fn clear(&self) -> Result<(), String> {
        self.mapping.store(0, &vec![0; self.count])
    }

    fn map(device: &Device, count: usize) -> Result<Option<Self>, String> {
        let Some(session) = Library::open(gdrcopy::NAME)?.and_then(Library::connect) else {
            return Ok(None);
        };
        let memory = WireMemory::on_gpu(device, Mapping::room_for(8 * count));
        let memory = memory.map_err(|error| error.to_string())?;
        // SAFETY: the memory has that size, and is dropped after the mapping.
        let mapping = unsafe { session.map(memory.address(), 8 * count)? };
        let signals = Self { mapping, _memory: memory.clone(), count };

        // Read a store back, because a mapping of the wrong memory would otherwise show only as a
        // timeout.
        let (pattern, mut seen) = (fastrand::u64(1..), [0; 8]);
        signals.set(0, pattern)?;
        let offset = (signals.address() - memory.address()) as usize;
        memory.read(device, offset, &mut seen).map_err(|error| error.to_string())?;
        if u64::from_ne_bytes(seen) != pattern {
            return Err("the GPU does not see what is stored through its mapping".to_owned());
        }
        signals.clear().map(|()| Some(signals))
    }
}
