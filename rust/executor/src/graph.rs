//! Work that does not run in the main queue's order: captured as a graph, or overlapped with it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferry_core::{Error, Result};

use crate::backend::Replay;
use crate::capture_guard::CaptureGuard;
use crate::device::Device;
use crate::queue::Kept;

/// Recorded calls. It keeps every tensor, plan and window that they use allocated.
pub struct Graph {
    work: Box<dyn Replay>,
    replayed: Arc<AtomicBool>,
    _kept: Kept,
    device: Device,
}

/// The result of work that runs beside the device's stream.
#[derive(Debug)]
#[must_use = "the stream waits for the work only in `wait`, or at Ferry's next call"]
pub struct Pending<T> {
    value: T,
    device: Device,
}

/// Calls its closure when it is dropped, so that even a panic leaves the device usable.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Device {
    /// Records what `work` queues instead of running it: as a CUDA graph, or as a list of calls on
    /// the CPU.
    ///
    /// The tensors and plans that `work` makes are filled in by each replay. During the capture,
    /// anything that waits for the device is refused, and so is a plan with exact sizes.
    ///
    /// The driver may wait for the process's other work on the GPU when it builds a graph. Ranks
    /// that share a GPU as threads must therefore not wait for each other while one captures.
    pub fn capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        let _guard = CaptureGuard::take(self);
        {
            let mut queue = self.queue();
            if queue.forked {
                return Err(Error::invalid("capture", "it cannot begin inside `overlap`"));
            }
            queue.join_for_host("capture")?;
            queue.backend.begin_capture()?;
            queue.capture = Some(Default::default());
        }
        let mut graph = None;
        let value = {
            let _end = Finally(|| graph = Some(self.end_capture()));
            work()?
        };
        Ok((graph.expect("the capture has ended")?, value))
    }

    /// Queues what `work` does on a second stream, after all that is queued so far. Kernels that
    /// the caller then puts on [`Device::stream`] run beside it.
    ///
    /// The caller's kernels must leave the tensors of `work` alone until [`Pending::wait`]. Ferry's
    /// own next call on this device waits in the same way. On the CPU, `work` simply runs.
    pub fn overlap<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Pending<T>> {
        let _guard = CaptureGuard::take(self);
        {
            let mut queue = self.queue();
            if queue.forked {
                return Err(Error::invalid("overlap", "it cannot be nested"));
            }
            queue.backend.fork()?;
            queue.forked = true;
            queue.overlapped.get_or_insert_default();
        }
        let _leave = Finally(|| {
            let mut queue = self.queue();
            queue.backend.leave_fork();
            queue.forked = false;
        });
        Ok(Pending { value: work()?, device: self.clone() })
    }

    fn end_capture(&self) -> Result<Graph> {
        let mut queue = self.queue();
        let joined = queue.join();
        let (replayed, kept) = queue.capture.take().expect("a capture is under way");
        let work = queue.backend.end_capture();
        joined?;
        Ok(Graph { work: work?, replayed, _kept: kept, device: self.clone() })
    }
}

impl Graph {
    /// Queues the recorded calls again, on the tensors' present contents.
    pub fn replay(&self) -> Result<()> {
        let mut queue = self.device.queue();
        if queue.forked {
            return Err(Error::invalid("replay", "it cannot run inside `overlap`"));
        }
        queue.join_for_host("replay")?;
        // SAFETY: `_kept` holds all the memory that the work uses, except wrapped tensors, for
        // which the caller of `Device::wrap` has vouched.
        unsafe { self.work.replay()? };
        self.replayed.store(true, Ordering::Relaxed);
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}

impl<T> Pending<T> {
    /// Makes the device's stream wait for the work. The host does not.
    pub fn wait(self) -> Result<T> {
        self.device.queue().join()?;
        Ok(self.value)
    }
}

/// The capture, if any, in which the tables of a layout or plan were made.
///
/// Tables made in a capture hold garbage until the graph's first replay. Kernels do not check them,
/// so until then only work of the same capture may use them.
#[derive(Clone, Debug)]
pub struct Origin(Option<Arc<AtomicBool>>);

impl Origin {
    /// The origin of tables that are made on `device` now.
    pub fn of(device: &Device) -> Self {
        Self(device.queue().capture.as_ref().map(|(replayed, _)| replayed.clone()))
    }

    /// Whether work queued on `device` now has the same origin.
    pub fn is_current(&self, device: &Device) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == Self::of(device).0.as_ref().map(Arc::as_ptr)
    }

    /// Refuses tables that will not have been filled when work queued now runs.
    pub fn check(&self, name: &str, device: &Device) -> Result<()> {
        if self.0.as_ref().is_none_or(|replayed| replayed.load(Ordering::Relaxed))
            || self.is_current(device)
        {
            return Ok(());
        }
        Err(Error::invalid(name, "it was made in a graph that has not been replayed yet"))
    }
}
