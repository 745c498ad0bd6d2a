//! Waking a rank that sleeps in [`crate::wait`]. A GPU only polls, so this has no CUDA twin.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use ferry_core::abi;
use rustix::thread::futex::{self, Flags};

use crate::memory::{Place, field};

/// A value of `WindowHeader::sleeping`: a signal from any peer must wake the rank. Any other value
/// but 0 is the one peer that must, plus one.
pub const ANY_PEER: u32 = u32::MAX;

/// Wakes the rank whose `window` this is, if it sleeps until `peer` signals. Call it after every
/// store to a signal there on behalf of `peer`.
pub fn wake(window: Place<abi::WindowHeader>, peer: usize) {
    let sleeping = field!(window, WindowHeader.sleeping).atomic();
    // This pairs with the fence in `Call::wait`: either the sleeper sees the signal, or this thread
    // sees that it sleeps.
    fence(SeqCst);
    if [ANY_PEER, peer as u32 + 1].contains(&sleeping.load(Relaxed)) {
        sleeping.store(0, Relaxed);
        // If this fails, the rank wakes by itself after a nap.
        let _ = futex::wake(sleeping, Flags::empty(), 1);
    }
}
