//! Signals that the proxy thread writes into GPU memory through GDRCopy. These tests load a
//! stand-in for GDRCopy's library, and Ferry has not run with the real one.

use std::env;
use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};
use ferry::{Group, Link};
use ferry_scenarios::tour::Tour;
use ferry_test_support::{Executor, Job};
use googletest::prelude::gtest;

/// Runs the tour before and after a recovery, with the stand-in loaded and its function `failing`
/// made to fail. `check` gets the names of the functions that this thread called, and the number of
/// stores since set-up.
fn tour(job: Job, failing: &CStr, check: fn(&str, u64) -> bool) -> Result<()> {
    job.check(|device, rendezvous| {
        // SAFETY: the types are those in `rust/link/doubles/gdrapi.rs`.
        unsafe {
            let double = libloading::Library::new(env::var("FERRY_TEST_GDRCOPY")?)?;
            let stores = double.get::<extern "C" fn() -> u64>("double_stores")?;
            double.get::<unsafe extern "C" fn(*const c_char)>("double_begin")?(failing.as_ptr());
            let tour = Tour::new(2);
            let mut group =
                Group::join(&device, rendezvous, &tour.options().link(Link::Tcp).masking(true))?;
            let before = stores();
            tour.check_rank(&mut group)?;
            group.recover(0)?;
            tour.check_rank(&mut group)?;
            let calls = double.get::<extern "C" fn() -> *const c_char>("double_calls")?();
            let (calls, stores) = (CStr::from_ptr(calls).to_str()?, stores() - before);
            ensure!(check(calls, stores), "{stores} stores after {calls:?}");
        }
        Ok(())
    })
}

fn on_gpu() -> Job {
    Job::of_nodes(Executor::CUDA, &[1, 1], 1)
}

/// Makes each a test `name::cuda`.
macro_rules! on_cuda {
    ($($name:ident => $body:expr),* $(,)?) => {$(
        mod $name {
            use super::*;

            #[gtest]
            #[ignore = "needs a GPU"]
            fn cuda() -> Result<()> {
                Executor::CUDA.with_gpu(|_| $body)
            }
        }
    )*};
}

on_cuda! {
    // The rank's own thread stores three times: once to check the mapping, and twice to clear it.
    the_proxy_signals_through_the_mapping => tour(on_gpu(), c"", |calls, stores| {
        calls.matches("copy_to_mapping").count() == 3 && stores > 20
    }),
    without_the_driver_signals_stay_on_the_host => tour(on_gpu(), c"open", |calls, stores| {
        calls.ends_with("open ") && stores == 0
    }),
    a_mapping_that_loses_its_stores_is_given_up => tour(on_gpu(), c"copy_to_mapping", |calls, stores| {
        calls.ends_with("unpin_buffer close ") && stores == 0
    }),
    it_can_be_turned_off => {
        let job = on_gpu().variable("FERRY_GDRCOPY_ENABLE", |_| "0".to_owned());
        tour(job, c"", |calls, _| calls.is_empty())
    },
}
