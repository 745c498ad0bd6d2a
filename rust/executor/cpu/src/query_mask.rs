//! The twin of `cuda/layout/query_mask.cu`.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use ferry_core::abi;

use crate::memory::{Memory, Place, field};

/// The host finds the root cause of a fault within two seconds.
const ROOT_CAUSE: Duration = Duration::from_secs(3);

pub fn run(memory: Memory, args: &abi::QueryMaskArgs) {
    let (window, ranks) = (memory.place(args.window), args.ranks as usize);
    let status = memory.place(args.status);
    let lost = match field!(window, WindowHeader.failed).atomic().load(Acquire) {
        abi::SUSPENDED => return field!(status, Status.ran_suspended).atomic().store(1, Release),
        0 => None,
        abi::FENCED => Some(args.rank),
        _ => Some(rank_at_fault(status)),
    };
    let masked = field!(window, WindowHeader.membership.masked);
    for (rank, flag) in memory.write::<i32>(args.mask, ranks).iter_mut().enumerate() {
        *flag = (masked.at(rank).get() != 0 || lost == Some(rank as u32)).into();
    }
}

fn rank_at_fault(status: Place<abi::Status>) -> u32 {
    let start = Instant::now();
    while start.elapsed() < ROOT_CAUSE {
        match field!(status, Status.blamed).atomic().load(Acquire) {
            0 => thread::sleep(Duration::from_millis(1)),
            blamed => return blamed - 1,
        }
    }
    field!(status, Status.fault.peer).get()
}
