//! A [`Group`] for Python. Any thread may call it, and calls take turns.

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use ferry::interop::{self, GroupExt, emulation};
use ferry::{Error, Group, HeldBytes};
use ferry_core::abi;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::arena::Arena;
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
    #[pyo3(get)]
    first_step: u64,
    /// The largest SM budget that a call can have.
    #[pyo3(get)]
    most_sms: usize,
    /// The SM budget that the group was made with, unless that is the default.
    chosen_sms: Option<usize>,
    library_ns: AtomicU64,
}

/// The results of the methods of [`Group`] and [`GroupExt`] that have these names.
#[pyclass(frozen, get_all, module = "ferry_ep._native")]
pub struct State {
    masked: Vec<usize>,
    has_failed: bool,
    has_reported: bool,
    is_awaited: bool,
    is_suspended: bool,
}

/// The raw stream to run on, and the SM budget, or 0 for the group's own.
#[derive(Clone, Copy, FromPyObject)]
pub struct LaunchConfig(usize, usize);

impl NativeGroup {
    pub fn new(mut group: Group, reader: Reader) -> ferry::Result<Self> {
        let (nodes, sms) = (group.nodes(), group.sms());
        let chosen_sms = group.chosen_sms();
        // The group lowers a budget to its largest. Every call sets its own budget.
        group.set_sms(abi::MAX_CHANNELS as usize)?;
        Ok(Self {
            most_sms: group.sms(),
            first_step: group.first_step(),
            chosen_sms,
            group: Mutex::new(Some(group)),
            reader,
            process: process::id(),
            nodes,
            sms,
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

    /// Looks at the group without the GIL, and raises none of its faults.
    fn read<T: Send>(&self, py: Python<'_>, read: impl FnOnce(&Group) -> T + Send) -> PyResult<T> {
        signals::wait(py, || self.group.lock().as_ref().map(read))?.ok_or_else(|| raise(closed()))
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
    Error::invalid("the group", "it is closed, so its plans and handles cannot be used any more")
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

    /// Like the next method, this is for `benchmarks/overlap.py`.
    fn begin_rehearsal(&self, py: Python<'_>) -> PyResult<usize> {
        self.with_group(py, |group| {
            emulation::begin_rehearsal(group).map(|()| emulation::REHEARSALS)
        })
    }

    fn play_peers(&self, py: Python<'_>) -> PyResult<()> {
        self.with_group(py, emulation::play_peers)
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

    /// Queues [`GroupExt::query_mask`]. It leaves a fault of the group's for the next call to
    /// raise.
    fn query_mask(&self, py: Python<'_>, launch: LaunchConfig, mask: &Object) -> PyResult<()> {
        let mut mask = self.reader.read("mask_status", mask)?;
        let queue = || {
            let mut group = self.group.lock();
            let group = group.as_mut().ok_or_else(closed)?;
            // SAFETY: torch's streams are in the primary context, and are never destroyed.
            unsafe { interop::move_to_stream(group.device(), launch.0 as _)? };
            group.query_mask(&mut mask)
        };
        signals::wait(py, queue)?.map_err(raise)
    }

    fn invite(&self, py: Python<'_>, rank: usize) -> PyResult<String> {
        self.read(py, |group| group.invite(rank))?.map_err(raise)
    }

    fn admit(&self, py: Python<'_>, launch: LaunchConfig, step: u64) -> PyResult<Vec<usize>> {
        self.queue(py, launch, |group| group.admit(step))
    }

    fn remove(&self, py: Python<'_>, launch: LaunchConfig, ranks: Vec<usize>) -> PyResult<()> {
        let mut has_left = false;
        let outcome = self.queue(py, launch, |group| {
            group.remove(&ranks).inspect(|()| has_left = ranks.contains(&group.rank()))
        });
        // The group of a rank that has left has a fault, which is not this call's.
        if has_left { Ok(()) } else { outcome }
    }

    fn waits(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<Vec<f64>> {
        let waits = self.queue(py, launch, |group| group.waits())?;
        Ok(waits.iter().map(Duration::as_secs_f64).collect())
    }

    /// The rank, and its delay in seconds.
    fn straggler(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<Option<(usize, f64)>> {
        let straggler = self.queue(py, launch, Group::straggler)?;
        Ok(straggler.map(|it| (it.rank, it.delay.as_secs_f64())))
    }

    /// `lent` is the number of tensors that Python has lent for this group, and that are alive.
    fn suspend(&self, py: Python<'_>, launch: LaunchConfig, lent: usize) -> PyResult<()> {
        self.queue(py, launch, |group| group.suspend_counting(lent))
    }

    fn resume(&self, py: Python<'_>, launch: LaunchConfig) -> PyResult<()> {
        self.queue(py, launch, Group::resume)
    }

    /// Like the next two methods, this works on a group that has failed.
    fn state(&self, py: Python<'_>) -> PyResult<State> {
        self.read(py, |group| State {
            masked: group.masked(),
            has_failed: group.has_failed(),
            has_reported: group.has_reported(),
            is_awaited: group.is_awaited(),
            is_suspended: group.is_suspended(),
        })
    }

    fn arena(&self, py: Python<'_>) -> PyResult<Option<Arena>> {
        self.read(py, |group| group.arena().map(Arena))
    }

    /// The fields of [`HeldBytes`], each with its name.
    fn memory(&self, py: Python<'_>) -> PyResult<[(&'static str, usize); 8]> {
        let HeldBytes { signals, staging, eager, low_latency, arena, wire, heap, pinned, .. } =
            self.read(py, Group::memory)?;
        Ok([
            ("signals", signals),
            ("staging", staging),
            ("eager", eager),
            ("low_latency", low_latency),
            ("arena", arena),
            ("wire", wire),
            ("heap", heap),
            ("pinned", pinned),
        ])
    }

    /// Whether torch has captured a call of this group.
    fn is_in_graph(&self, py: Python<'_>) -> PyResult<bool> {
        signals::wait(py, || interop::is_in_foreign_graph(&self.reader.device))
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
