//! Keeps connections out of forked children, such as a data loader's workers. Peers learn of this
//! process's death when its sockets close, and a child's copy would keep them open.
//!
//! The fork handler runs in a child that has lost all other threads, and with them any lock that
//! they held, those of parking_lot's global table included. So it uses only atomics and system
//! calls.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, dup3};

/// The descriptors to keep from children: a bit for each number below Linux's usual limit.
static WITHHELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

type Handler = Option<unsafe extern "C" fn()>;

unsafe extern "C" {
    fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int;
}

/// Keeps `fd` out of forked children until [`release`], which must come before `fd` is closed.
pub(super) fn withhold(fd: BorrowedFd<'_>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler makes only system calls.
    REGISTERED.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(replace_in_child)) });
    if let Some((word, bit)) = bit_of(fd) {
        word.fetch_or(bit, SeqCst);
    }
}

pub(super) fn release(fd: BorrowedFd<'_>) {
    if let Some((word, bit)) = bit_of(fd) {
        word.fetch_and(!bit, SeqCst);
    }
}

fn bit_of(fd: BorrowedFd<'_>) -> Option<(&'static AtomicU64, u64)> {
    let number = fd.as_raw_fd() as usize;
    Some((WITHHELD.get(number / 64)?, 1 << (number % 64)))
}

/// Replaces each withheld descriptor with a placeholder. Closing it instead would free its number
/// for reuse, while the child still has the value that owns that number.
unsafe extern "C" fn replace_in_child() {
    let Ok(placeholder) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
    for (index, word) in WITHHELD.iter().enumerate().filter(|(_, word)| word.load(SeqCst) != 0) {
        let bits = word.swap(0, SeqCst);
        for number in (0..64).filter(|bit| bits >> bit & 1 != 0).map(|bit| 64 * index + bit) {
            // SAFETY: a withheld descriptor is open, this is the child's only thread, and
            // `ManuallyDrop` keeps it from being closed here.
            let mut socket = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number as c_int) });
            let _ = dup3(&placeholder, &mut socket, DupFlags::CLOEXEC);
        }
    }
}
