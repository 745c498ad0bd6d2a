//! A [`Group`] for Python. Any thread may call it, and calls take turns.

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use ferry::interop::{self, GroupExt};
use ferry::{DType, Error, Group};
use ferry_core::abi;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::arena::Block;
use crate::errors::raise;
use crate::signals;
use crate::tensors::{Object, Reader};

#[pyclass(frozen, module = "ferry_ep._native")]
pub struct NativeGroup {
    /// `None` once closed. A call may wait while it has the lock, so nobody locks it with the GIL
    /// held.
    group: Mutex<Option<Group>>,
    pub reader: Reader,
    /// The process that joined. A forked child shares the group's sockets, and must leave them
    /// alone.
    process: u32,
    #[pyo3(get)]
    nodes: Vec<usize>,
    #[pyo3(get)]
    sms: usize,
    /// The largest SM budget that a call can have.
    #[pyo3(get)]
    most_sms: usize,
    /// The SM budget that the group was made with, unless that is the default.
    chosen_sms: Option<usize>,
    #[pyo3(get)]
    arena_bytes: usize,
    library_ns: AtomicU64,
}

/// The results of the methods of [`Group`] and [`GroupExt`] that have these names.
#[pyclass(frozen, get_all, module = "ferry_ep._native")]
pub struct State {
    masked: Vec<usize>,
    has_failed: bool,
    has_reported: bool,
    is_awaited: bool,
}

/// The raw stream to run on, and the SM budget, or 0 for the group's own.
#[derive(Clone, Copy, FromPyObject)]
pub struct LaunchConfig(usize, usize);

impl NativeGroup {
    pub fn new(mut group: Group, reader: Reader) -> ferry::Result<Self> {
        let (nodes, sms, arena_bytes) = (group.nodes(), group.sms(), group.arena_bytes());
        let chosen_sms = group.chosen_sms();
        // The group lowers a budget to its largest. Every call sets its own budget.
        group.set_sms(abi::MAX_CHANNELS as usize)?;
        Ok(Self {
            most_sms: group.sms(),
            chosen_sms,
            group: Mutex::new(Some(group)),
            reader,
            process: process::id(),
            nodes,
            sms,
            arena_bytes,
            library_ns: AtomicU64::new(0),
        })
    }

    /// Queues a collective call. If the call fails, the group has told the peers already. The
    /// exception's `_peers_know` records that, so that the Python code does not tell them again.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        launch: LaunchConfig,
        call: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        let mut peers_know = false;
        let outcome =
            self.queue(py, launch, |group| call(group).inspect_err(|_| peers_know = true));
        outcome.inspect_err(|error| _ = error.value(py).setattr("_peers_know", peers_know))
    }

    /// Queues work on the given stream, with the given SM budget.
    pub fn queue<T: Send>(
        &self,
        py: Python<'_>,
        LaunchConfig(stream, sms): LaunchConfig,
        work: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        self.with_group(py, |group| {
            // SAFETY: torch's streams are in the primary context, and are never destroyed.
            unsafe { interop::move_to_stream(group.device(), stream as _)? };
            match if sms == 0 { self.chosen_sms } else { Some(sms) } {
                Some(sms) => group.set_sms(sms.min(abi::MAX_CHANNELS as usize))?,
                None => group.unset_sms(),
            }
            work(group)
        })
    }

    /// Runs `work` without the GIL, and then raises any fault of the group's.
    ///
    /// An expert id out of range becomes a warning instead. Only one rank sees it, and at no fixed
    /// call, so an exception would put that rank out of step with its peers.
    fn with_group<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = signals::wait(py, || {
            let mut group = self.group.lock();
            let group = group.as_mut().ok_or_else(closed)?;
            let start = Instant::now();
            let outcome = work(group);
            self.library_ns.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
            outcome.map(|result| (result, group.check()))
        })?;
        match outcome.map_err(raise)? {
            (result, Ok(())) => Ok(result),
            (result, Err(error @ Error::ExpertOutOfRange { .. })) => {
                warn(py, &error).map(|()| result)
            }
            (_, Err(error)) => Err(raise(error)),
        }
    }
}

fn closed() -> Error {
    Error::invalid("the group", "it is closed")
}

fn warn(py: Python<'_>, error: &Error) -> PyResult<()> {
    PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(error.to_string())?, 1)
}

#[pymethods]
impl NativeGroup {
    /// The time spent in the library so far, for `benchmarks/host_time.py`.
    #[getter]
    fn library_ns(&self) -> u64 {
        self.library_ns.load(Ordering::Relaxed)
    }

    fn barrier(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<()> {
        self.call(py, launch, Group::barrier)
    }

    /// Tells the peers that this rank will not make its next call. It avoids `with_group`, which
    /// would mark a fault as reported although this raises none.
    fn refuse(&self, py: Python<'_>, launch: LaunchConfig) {
        let _ = signals::wait(py, || {
            let Some(group) = &mut *self.group.lock() else { return };
            // SAFETY: torch's streams are in the primary context, and are never destroyed.
            if unsafe { interop::move_to_stream(group.device(), launch.0 as _) }.is_ok() {
                group.refuse();
            }
        });
    }

    /// Waits for Ferry's calls and for the stream in `launch`, on which graphs may have been
    /// replayed.
    fn synchronize(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<()> {
        let unrouted = self.call(py, launch, |group| match group.synchronize() {
            Err(error @ Error::ExpertOutOfRange { .. }) => Ok(Some(error)),
            other => other.map(|()| None),
        })?;
        unrouted.map_or(Ok(()), |error| warn(py, &error))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.with_group(py, |_| Ok(()))
    }

    fn recover(&self, py: Python<'_>, launch: LaunchConfig, step: u64) -> PyResult<u64> {
        self.queue(py, launch, |group| group.recover(step))
    }

    fn set_masked(
        &self,
        py: Python<'_>,
        launch: LaunchConfig,
        ranks: Vec<usize>,
        to: bool,
    ) -> PyResult<()> {
        self.queue(py, launch, |group| group.set_masked(&ranks, to))
    }

    /// Unlike the other methods, this works on a group that has failed.
    fn state(&self, py: Python<'_>) -> PyResult<State> {
        let read = || {
            self.group.lock().as_ref().map(|group| State {
                masked: group.masked(),
                has_failed: group.has_failed(),
                has_reported: group.has_reported(),
                is_awaited: group.is_awaited(),
            })
        };
        signals::wait(py, read)?.ok_or_else(|| raise(closed()))
    }

    /// A block of the arena, or `None` if the arena has no room. It raises no fault of the group's,
    /// since a dispatch allocates its output before the call that would recover from that fault.
    fn lend(&self, py: Python<'_>, bytes: usize) -> PyResult<Option<Block>> {
        let lend = || self.group.lock().as_ref().ok_or_else(closed)?.try_lend(bytes, 1, DType::U8);
        Ok(signals::wait(py, lend)?.map_err(raise)?.map(Block::new))
    }

    fn is_lent(&self, py: Python<'_>, tensor: &Object) -> PyResult<bool> {
        let tensor = self.reader.read("the tensor", tensor)?;
        self.with_group(py, |group| Ok(group.is_lent(&tensor)))
    }

    /// Drops the group. The process may be about to exit, so queued calls first get `timeout`
    /// seconds to end. If another thread is still inside a call after that time, the group stays
    /// open.
    fn close(&self, py: Python<'_>, timeout: f64) {
        if signals::is_nested() || self.process != process::id() {
            return;
        }
        py.detach(|| {
            let end = Instant::now() + Duration::from_secs_f64(timeout);
            loop {
                let is_late = Instant::now() >= end;
                match self.group.try_lock() {
                    Some(mut group) if is_late || interop::is_idle(&self.reader.device) => {
                        return drop(group.take());
                    }
                    _ if is_late => return,
                    _ => {}
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

impl Drop for NativeGroup {
    fn drop(&mut self) {
        match self.group.get_mut().take() {
            Some(group) if self.process == process::id() => signals::release(group),
            inherited => mem::forget(inherited),
        }
    }
}
