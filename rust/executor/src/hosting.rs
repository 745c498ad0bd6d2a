//! A device inside a framework that has its own streams, graphs and signals. None of it is promised
//! to stay.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferry_core::abi::Address;
use ferry_core::{Result, interrupt};

use crate::Device;
use crate::backend::Region;
use crate::pool::{ALIGNMENT, Block, Pool};

/// Returns the address of so many bytes, and what keeps them allocated.
pub type Allocator = dyn Fn(usize) -> Result<(Address, Box<dyn Send + Sync>)> + Send + Sync;

struct Borrowed {
    address: Address,
    bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Region for Borrowed {
    fn address(&self) -> Address {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

#[doc(hidden)]
impl Device {
    /// Moves a device from [`Device::cuda_on_stream`] to another stream, which first waits for the
    /// present one if both are in the same capture or in none.
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn move_to_stream(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue().backend.move_to(stream) }
    }

    /// While the stream's owner captures it, tensors come from `allocator`.
    ///
    /// # Safety
    ///
    /// Its memory must be aligned to 256, and stay valid in every replay of that graph until the
    /// last work that used it there has ended.
    pub unsafe fn allocate_in_captures(&self, allocator: Arc<Allocator>) {
        self.queue().allocator = Some(allocator);
    }

    /// Whether all queued work has ended. It has not if it is being captured.
    pub fn is_idle(&self) -> bool {
        let queue = self.queue();
        !queue.backend.is_capturing() && queue.backend.is_idle()
    }

    /// If interrupts are watched for, waits for one or for the queued work.
    pub fn is_interrupted_before_idle(&self) -> bool {
        if !interrupt::is_watched() || self.queue().backend.is_capturing() {
            return false;
        }
        let (start, mut due) = (Instant::now(), interrupt::INTERVAL);
        while !self.queue().backend.is_idle() {
            let waited = start.elapsed();
            if waited >= due {
                if interrupt::is_requested(waited) {
                    return true;
                }
                due = waited + interrupt::INTERVAL;
            }
            if waited > 10 * interrupt::INTERVAL {
                thread::sleep(Duration::from_micros(100));
            }
        }
        false
    }

    pub(crate) fn borrow_in_capture(&self, bytes: usize) -> Option<Result<Block>> {
        let allocator = {
            let queue = self.queue();
            queue.allocator.clone().filter(|_| queue.backend.is_capturing())?
        };
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT as usize);
        Some(allocator(bytes).map(|(address, _owner)| {
            let pool = Pool::new(Arc::new(Borrowed { address, bytes, _owner }), 0..bytes);
            pool.take(bytes).expect("the region was made for it").borrowed()
        }))
    }
}
