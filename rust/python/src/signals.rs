//! Waiting without the GIL, and still answering Ctrl-C.

use std::cell::{Cell, RefCell};

use ferry_core::interrupt;
use pyo3::prelude::*;

use crate::errors::invalid;

thread_local! {
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
    /// What a signal's handler has raised meanwhile.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Makes Ferry's waits ask [`is_interrupted`] whether to give up.
pub fn watch() {
    interrupt::watch(is_interrupted);
}

/// Whether a signal's handler has raised. Inside [`wait`] on Python's main thread, it first runs
/// the handlers of any pending signals.
pub fn is_interrupted() -> bool {
    if IS_WAITING.get() && RAISED.with_borrow(Option::is_none) {
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Whether this thread runs Python from inside a call of Ferry's, whose locks it holds.
pub fn is_nested() -> bool {
    IS_WAITING.get()
}

/// Runs `work` without the GIL. What a handler raises meanwhile replaces its result.
pub fn wait<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    if IS_WAITING.replace(true) {
        return Err(invalid("the call", "a signal's handler made it while another call waited"));
    }
    let _done = Done;
    let result = py.detach(work);
    RAISED.take().map_or(Ok(result), Err)
}

struct Done;

impl Drop for Done {
    fn drop(&mut self) {
        IS_WAITING.set(false);
    }
}

/// Drops a value whose destructor may wait for a lock or a peer, without holding the GIL.
pub fn release<T: Send + 'static>(value: T) {
    if is_nested() {
        // The garbage collector has run inside a call, so this thread holds the locks of that call.
        std::thread::spawn(move || drop(value));
    } else {
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
