//! A rank's group, which any thread may call, one at a time.

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use ferry::interop::{self, GroupExt};
use ferry::{DType, Error, Group};
use ferry_core::abi;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::arena::Block;
use crate::errors::raise;
use crate::signals;
use crate::tensors::{Object, Reader};

#[pyclass(frozen, module = "ferry_ep._native")]
pub struct NativeGroup {
    /// `None` once closed. It is taken only without the GIL.
    group: Mutex<Option<Group>>,
    pub reader: Reader,
    /// A forked child shares the group's sockets, and must leave them alone.
    process: u32,
    #[pyo3(get)]
    nodes: Vec<usize>,
    #[pyo3(get)]
    sms: usize,
    #[pyo3(get)]
    arena_bytes: usize,
    library_ns: AtomicU64,
}

/// What the methods of [`Group`] with these names say.
#[pyclass(frozen, get_all, module = "ferry_ep._native")]
pub struct State {
    masked: Vec<usize>,
    has_failed: bool,
    has_reported: bool,
    is_awaited: bool,
}

/// The stream to run on, and the SM budget, or 0 for the group's own.
#[derive(Clone, Copy, FromPyObject)]
pub struct Site(usize, usize);

impl NativeGroup {
    pub fn new(group: Group, reader: Reader) -> Self {
        let (nodes, sms, arena_bytes) = (group.nodes(), group.sms(), group.arena_bytes());
        Self {
            group: Mutex::new(Some(group)),
            reader,
            process: process::id(),
            nodes,
            sms,
            arena_bytes,
            library_ns: AtomicU64::new(0),
        }
    }

    /// Queues a call. If that fails, the group has told the peers, and the error says so.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        site: Site,
        call: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        let mut peers_know = false;
        let outcome = self.queue(py, site, |group| call(group).inspect_err(|_| peers_know = true));
        outcome.inspect_err(|error| _ = error.value(py).setattr("_peers_know", peers_know))
    }

    /// Queues any work.
    pub fn queue<T: Send>(
        &self,
        py: Python<'_>,
        Site(stream, sms): Site,
        work: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        self.with_group(py, |group| {
            // SAFETY: as where the device was made.
            unsafe { interop::move_to_stream(group.device(), stream as _)? };
            group.set_sms(if sms == 0 { self.sms } else { sms.min(abi::MAX_CHANNELS as usize) })?;
            work(group)
        })
    }

    /// An id out of range becomes a warning, since only one rank sees it, and at no fixed call.
    fn with_group<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Group) -> ferry::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = signals::wait(py, || {
            let mut group = self.lock();
            let group =
                group.as_mut().ok_or_else(|| Error::invalid("the group", "it is closed"))?;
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

    fn lock(&self) -> MutexGuard<'_, Option<Group>> {
        self.group.lock().unwrap_or_else(PoisonError::into_inner)
    }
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

    fn barrier(&self, py: Python<'_>, site: Site) -> PyResult<()> {
        self.call(py, site, Group::barrier)
    }

    /// It raises no failure of the group's, and so must not take one as reported.
    fn refuse(&self, py: Python<'_>, site: Site) {
        let _ = signals::wait(py, || {
            let Some(group) = &mut *self.lock() else { return };
            // SAFETY: as where the device was made.
            if unsafe { interop::move_to_stream(group.device(), site.0 as _) }.is_ok() {
                group.refuse();
            }
        });
    }

    /// `site` has the stream on which graphs were replayed.
    fn synchronize(&self, py: Python<'_>, site: Site) -> PyResult<()> {
        let unrouted = self.call(py, site, |group| match group.synchronize() {
            Err(error @ Error::ExpertOutOfRange { .. }) => Ok(Some(error)),
            other => other.map(|()| None),
        })?;
        unrouted.map_or(Ok(()), |error| warn(py, &error))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.with_group(py, |_| Ok(()))
    }

    fn recover(&self, py: Python<'_>, site: Site, step: u64) -> PyResult<u64> {
        self.queue(py, site, |group| group.recover(step))
    }

    fn set_masked(&self, py: Python<'_>, site: Site, ranks: Vec<usize>, to: bool) -> PyResult<()> {
        self.queue(py, site, |group| group.set_masked(&ranks, to))
    }

    /// It raises no failure of the group's.
    fn state(&self, py: Python<'_>) -> PyResult<State> {
        let read = || {
            self.lock().as_ref().map(|group| State {
                masked: group.masked(),
                has_failed: group.has_failed(),
                has_reported: group.has_reported(),
                is_awaited: group.is_awaited(),
            })
        };
        signals::wait(py, read)?.ok_or_else(|| raise(Error::invalid("the group", "it is closed")))
    }

    /// `None` if the arena has no room.
    fn lend(&self, py: Python<'_>, bytes: usize) -> PyResult<Option<Block>> {
        self.with_group(py, |group| Ok(group.try_lend(bytes, 1, DType::U8)?.map(Block::new)))
    }

    fn is_lent(&self, py: Python<'_>, tensor: &Object) -> PyResult<bool> {
        let tensor = self.reader.read("the tensor", tensor)?;
        self.with_group(py, |group| Ok(group.is_lent(&tensor)))
    }

    /// Calls that are still queued get `patience` seconds before the group goes, as the process
    /// may end then. A call that another thread is in keeps the group.
    fn close(&self, py: Python<'_>, patience: f64) {
        if signals::is_nested() || self.process != process::id() {
            return;
        }
        py.detach(|| {
            let end = Instant::now() + Duration::from_secs_f64(patience);
            loop {
                let is_late = Instant::now() >= end;
                match self.group.try_lock() {
                    Ok(mut group) if is_late || interop::is_idle(&self.reader.device) => {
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
        match self.group.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            Some(group) if self.process == process::id() => signals::release(group),
            inherited => mem::forget(inherited),
        }
    }
}
