//! Stands in for GDRCopy's library in tests. It enforces the documented order and alignment,
//! records each thread's calls, and fails where it is told to.
//!
//! In a process with a CUDA context, the memory is that GPU's and the driver does the stores.
//! Otherwise it is the host's.
#![allow(clippy::missing_safety_doc, reason = "the contracts are those of `gdrapi.h`")]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{mem, ptr};

const PAGE_BYTES: usize = 64 << 10;
const EINVAL: c_int = 22;
/// A mapping is this far from its memory, where a store that skips GDRCopy's copy faults.
const MAPPING_OFFSET: usize = 1 << 60;

static STORES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The call that is to fail, and those made so far.
    static SCRIPT: RefCell<(String, String)> = RefCell::default();
}

pub struct Session {
    pins: usize,
}

pub struct Pin {
    address: usize,
    bytes: usize,
    is_mapped: bool,
    /// A context, and a stream of it.
    gpu: Option<(usize, usize)>,
}

/// Records a call, and says whether it may succeed.
fn record(name: &str, bytes: Option<usize>) -> bool {
    SCRIPT.with_borrow_mut(|(failing, calls)| {
        *calls += &bytes.map_or(format!("{name} "), |bytes| format!("{name}({bytes}) "));
        failing != name
    })
}

/// Calls a function of the CUDA driver with up to four words. `None` if the process has not loaded
/// it.
unsafe fn cuda(name: &CStr, [a, b, c, d]: [usize; 4]) -> Option<c_int> {
    unsafe extern "C" {
        fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    type Call = unsafe extern "C" fn(usize, usize, usize, usize) -> c_int;
    const NOW_IF_LOADED: c_int = 2 | 4;
    // SAFETY: on x86-64 a function ignores the registers that it has no parameter for.
    unsafe {
        let driver = ptr::NonNull::new(dlopen(c"libcuda.so.1".as_ptr(), NOW_IF_LOADED))?;
        let call =
            mem::transmute::<*mut c_void, Option<Call>>(dlsym(driver.as_ptr(), name.as_ptr()))?;
        Some(call(a, b, c, d))
    }
}

/// Forgets this thread's calls, and makes the one with this name fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn double_begin(failing: *const c_char) {
    // SAFETY: the caller passes a string.
    SCRIPT.set((unsafe { CStr::from_ptr(failing) }.to_string_lossy().into_owned(), String::new()));
}

#[unsafe(no_mangle)]
pub extern "C" fn double_calls() -> *const c_char {
    SCRIPT.with_borrow(|(_, calls)| format!("{calls}\0").leak().as_ptr().cast())
}

/// Those of all threads.
#[unsafe(no_mangle)]
pub extern "C" fn double_stores() -> u64 {
    STORES.load(Relaxed)
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_runtime_get_version(major: &mut c_int, minor: &mut c_int) {
    (*major, *minor) = if record("runtime_get_version", None) { (2, 5) } else { (3, 0) };
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_open() -> Option<Box<Session>> {
    record("open", None).then(|| Box::new(Session { pins: 0 }))
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_close(session: Box<Session>) -> c_int {
    record("close", None);
    assert_eq!(session.pins, 0, "closed with memory pinned");
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_pin_buffer(
    session: &mut Session,
    address: usize,
    bytes: usize,
    token: u64,
    space: u32,
    pin: &mut *mut Pin,
) -> c_int {
    assert_eq!((token, space), (0, 0), "tokens are deprecated");
    if !record("pin_buffer", Some(bytes)) {
        return EINVAL;
    }
    let (mut context, mut stream) = (0, 0);
    // SAFETY: both calls write through their pointers. The stream does not wait for the default
    // one.
    unsafe {
        cuda(c"cuCtxGetCurrent", [&raw mut context as usize, 0, 0, 0]);
        cuda(c"cuStreamCreate", [&raw mut stream as usize, 1, 0, 0]);
    }
    session.pins += 1;
    let gpu = (context != 0).then_some((context, stream));
    *pin = Box::into_raw(Box::new(Pin { address, bytes, is_mapped: false, gpu }));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_unpin_buffer(session: &mut Session, pin: Box<Pin>) -> c_int {
    record("unpin_buffer", None);
    assert!(!pin.is_mapped, "unpinned while it is mapped");
    session.pins -= 1;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_map(_: &Session, pin: &mut Pin, host: &mut usize, bytes: usize) -> c_int {
    let is_valid = pin.address.is_multiple_of(PAGE_BYTES) && bytes <= pin.bytes && !pin.is_mapped;
    if !record("map", Some(bytes)) || !is_valid {
        return EINVAL;
    }
    (*host, pin.is_mapped) = (pin.address + MAPPING_OFFSET, true);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn gdr_unmap(_: &Session, pin: &mut Pin, host: usize, bytes: usize) -> c_int {
    record("unmap", Some(bytes));
    assert!(mem::take(&mut pin.is_mapped) && host == pin.address + MAPPING_OFFSET);
    0
}

/// If it is told to fail, it loses the bytes and says nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdr_copy_to_mapping(
    pin: &Pin,
    to: usize,
    from: *const u8,
    bytes: usize,
) -> c_int {
    let to = to - MAPPING_OFFSET;
    assert!(pin.is_mapped && pin.address <= to && to + bytes <= pin.address + pin.bytes);
    if !record("copy_to_mapping", Some(bytes)) {
        return 0;
    }
    STORES.fetch_add(1, Relaxed);
    // SAFETY: the one range is pinned, and the other is the caller's until the copy has ended.
    unsafe {
        let Some((context, stream)) = pin.gpu else {
            ptr::copy(from, to as *mut u8, bytes);
            return 0;
        };
        let statuses = [
            cuda(c"cuCtxPushCurrent_v2", [context, 0, 0, 0]),
            cuda(c"cuMemcpyHtoDAsync_v2", [to, from as usize, bytes, stream]),
            cuda(c"cuStreamSynchronize", [stream, 0, 0, 0]),
            cuda(c"cuCtxPopCurrent_v2", [0; 4]),
        ];
        if statuses == [Some(0); 4] { 0 } else { EINVAL }
    }
}
