//! Keeps connections out of forked children, such as a data loader's workers. A copy there would
//! hide this process's death from its peers.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, dup3};

/// A bit for each descriptor below Linux's usual limit. A child cannot take a lock.
static WITHHELD: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

type Handler = Option<unsafe extern "C" fn()>;

unsafe extern "C" {
    fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int;
}

/// Until [`release`], which must come before the descriptor is closed.
pub(super) fn withhold(fd: BorrowedFd<'_>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler makes only system calls.
    REGISTERED.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(cover_all)) });
    if let Some((word, bit)) = place_of(fd) {
        word.fetch_or(bit, SeqCst);
    }
}

pub(super) fn release(fd: BorrowedFd<'_>) {
    if let Some((word, bit)) = place_of(fd) {
        word.fetch_and(!bit, SeqCst);
    }
}

fn place_of(fd: BorrowedFd<'_>) -> Option<(&'static AtomicU64, u64)> {
    let number = fd.as_raw_fd() as usize;
    Some((WITHHELD.get(number / 64)?, 1 << (number % 64)))
}

/// The numbers stay taken, since the child still has the values that own them.
unsafe extern "C" fn cover_all() {
    let Ok(cover) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
    for (index, word) in WITHHELD.iter().enumerate().filter(|(_, word)| word.load(SeqCst) != 0) {
        let bits = word.swap(0, SeqCst);
        for number in (0..64).filter(|bit| bits >> bit & 1 != 0).map(|bit| 64 * index + bit) {
            // SAFETY: it is open, this is the child's only thread, and it is not closed here.
            let mut socket = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number as c_int) });
            let _ = dup3(&cover, &mut socket, DupFlags::CLOEXEC);
        }
    }
}
