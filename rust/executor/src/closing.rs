//! Closes a window without blocking the caller. The memory stays mapped until the queued calls that
//! use it have ended.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::{Mark, Region};
use crate::device::Device;
use crate::status::StatusBlock;

/// How long calls that are still queued may take before they are aborted.
const GRACE: Duration = Duration::from_secs(2);

struct Closing {
    device: Device,
    /// The window's memory, until it moves to the queue's list of closed windows, which frees it.
    memory: Option<Arc<dyn Region>>,
    /// Marks the end of the calls that were queued.
    end: Option<Box<dyn Mark>>,
    status: Arc<StatusBlock>,
    _keep_alive: Option<Box<dyn Send + Sync>>,
}

/// Closes a window, and drops `keep_alive` once its queued calls have ended. If some are still
/// running, a thread waits for them. It aborts them after [`GRACE`], unless `lets_calls_finish`
/// leaves them to their own timeouts.
pub fn close(
    device: Device,
    memory: Arc<dyn Region>,
    status: Arc<StatusBlock>,
    keep_alive: Option<Box<dyn Send + Sync>>,
    lets_calls_finish: bool,
) {
    let mut closing = Closing {
        device,
        memory: Some(memory),
        end: None,
        status: status.clone(),
        _keep_alive: keep_alive,
    };
    if closing.has_drained() {
        return closing.finish(false);
    }
    // If no thread can be started, the memory must leak rather than be freed while it is in use.
    let mut closing = ManuallyDrop::new(Some(closing));
    let wait = move || {
        let (mut closing, start) = (closing.take().expect("it is taken once"), Instant::now());
        while !closing.has_drained() {
            if !lets_calls_finish && start.elapsed() > GRACE {
                closing.status.abort();
            }
            thread::sleep(Duration::from_millis(1));
        }
        closing.finish(true);
    };
    if let Err(error) = thread::Builder::new().name("ferry-close".to_owned()).spawn(wait) {
        tracing::warn!("aborting a closed group's queued calls, for want of a thread: {error}");
        status.abort();
    }
}

impl Closing {
    fn has_drained(&mut self) -> bool {
        if self.memory.is_some() {
            let queue = self.device.try_queue().filter(|queue| !queue.backend.is_capturing());
            let Some(mut queue) = queue else { return false };
            queue.closed.extend(self.memory.take());
            // These fail only if the context is lost, and its work with it.
            let is_busy = queue.join().is_ok() && !queue.backend.is_idle();
            self.end = is_busy.then(|| queue.backend.mark().ok()).flatten();
        }
        self.end.as_ref().is_none_or(|end| end.is_reached())
    }

    /// `is_late` says that the caller has gone on. It may then replay a graph of its own at any
    /// moment, also while the window's addresses have nothing behind them, so the memory stays.
    fn finish(self, is_late: bool) {
        // A graph of this group may still be replayed, and its kernels must then not wait for
        // peers.
        self.status.abort();
        if let Some(mut queue) = self.device.try_queue()
            && !(is_late && queue.is_in_foreign_graph())
        {
            queue.free_closed();
        }
    }
}
