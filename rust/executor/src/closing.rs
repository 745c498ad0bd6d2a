//! Closing a window without waiting for anything.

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
    /// Until the device has taken it over, and decides when it goes.
    memory: Option<Arc<dyn Region>>,
    /// The end of the calls that were queued.
    end: Option<Box<dyn Mark>>,
    status: Arc<StatusBlock>,
    _farewell: Option<Box<dyn Send + Sync>>,
}

/// Drops `farewell` once the queued calls have ended: at once, or else on a thread. If
/// `is_patient`, only their own deadlines end them.
pub fn close(
    device: Device,
    memory: Arc<dyn Region>,
    status: Arc<StatusBlock>,
    farewell: Option<Box<dyn Send + Sync>>,
    is_patient: bool,
) {
    let mut closing = Closing {
        device,
        memory: Some(memory),
        end: None,
        status: status.clone(),
        _farewell: farewell,
    };
    if closing.has_drained() {
        return closing.finish();
    }
    // Without a thread the memory leaks, rather than go while it is in use.
    let mut closing = ManuallyDrop::new(Some(closing));
    let wait = move || {
        let (mut closing, start) = (closing.take().expect("it is taken once"), Instant::now());
        while !closing.has_drained() {
            if !is_patient && start.elapsed() > GRACE {
                closing.status.abort();
            }
            thread::sleep(Duration::from_millis(1));
        }
        closing.finish();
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
            // This fails only if the context is lost, and its work with it.
            self.end = queue.join().and_then(|()| queue.backend.mark()).ok();
        }
        self.end.as_ref().is_none_or(|end| end.is_reached())
    }

    fn finish(self) {
        // A graph may still be replayed.
        self.status.abort();
        if let Some(mut queue) = self.device.try_queue() {
            queue.free_closed();
        }
    }
}
