//! The physical memory behind a rank's own window.

use std::sync::Arc;

use ferry_core::abi::WindowHeader;
use ferry_core::{Result, WindowLayout};

use crate::arena::Arena;
use crate::backend::{DeviceKind, Location, Pages, Region, Work};
use crate::device::Device;
use crate::mapping::Mapping;
use crate::status::StatusBlock;
use crate::window::WindowOptions;

/// One group's use of an arena. Each tensor that the group has lent holds a reference to it.
pub struct Lender {
    pub arena: Arc<Arena>,
}

/// The pages of a window, in the order of their addresses.
pub struct Backing {
    /// All before the arena, or with far data only the header and its tables.
    pub base: Box<dyn Pages>,
    far_data: Option<Box<dyn Pages>>,
    /// `None` if the arena's size is 0.
    pub lender: Option<Arc<Lender>>,
}

impl Backing {
    /// Allocates the pages for `layout`, for the group that has `status`.
    pub fn allocate(
        device: &Device,
        layout: &WindowLayout,
        options: &WindowOptions,
        status: &Arc<StatusBlock>,
    ) -> Result<Self> {
        let (memory, end) = (device.virtual_memory(), layout.arena.start);
        let seam = if options.has_far_data { layout.staging.start } else { end };
        let base = memory.allocate(seam, options.header_location())?;
        let far_data = (seam < end).then(|| memory.allocate(end - seam, Location::Far));
        let join = || Arena::join(device, layout.arena.len(), options, status);
        Ok(Self {
            base,
            far_data: far_data.transpose()?,
            lender: match layout.arena.is_empty() {
                true => None,
                false => Some(Arc::new(Lender { arena: join()? })),
            },
        })
    }

    /// Maps the pages as `window`, and waits until its header is zeros.
    ///
    /// # Safety
    ///
    /// Nothing may be using the window.
    pub unsafe fn install(&self, device: &Device, window: &Mapping) -> Result<()> {
        let arena = self.lender.as_ref().map(|lender| &lender.arena.pages);
        let mut offset = 0;
        for pages in [&self.base].into_iter().chain(&self.far_data).chain(arena) {
            // SAFETY: the caller's promise.
            unsafe { window.map(offset, &**pages)? };
            offset += pages.bytes();
        }
        // A new memfd is zeros already, and takes memory only where it is used.
        if device.kind() != DeviceKind::Cpu {
            let mut queue = device.queue();
            // SAFETY: the header is in the window, which outlives the wait.
            unsafe { queue.submit(&Work::fill(window.address(), 0, size_of::<WindowHeader>()))? };
            queue.backend.synchronize()?;
        }
        Ok(())
    }
}
