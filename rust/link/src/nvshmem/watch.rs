//! Calling NVSHMEM, whose collective calls wait for a dead peer forever, and many of whose errors
//! end the process.

use std::cell::RefCell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, interrupt};

use super::admission::refusal;

/// The longest that a rank waits for its call before it checks on its peers.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How long NVSHMEM's `exit` is held up, for the cause to reach the peers and the caller.
const EXIT_DELAY: Duration = Duration::from_secs(2);

/// Runs `work` on a thread, and returns once it has succeeded on all ranks or failed on any. All
/// ranks call it together. A thread that has not finished by then is abandoned. `task` completes
/// the sentence "NVSHMEM did not ..." in an error.
pub fn watch<T: Send + 'static>(
    bootstrap: &mut Bootstrap,
    task: &str,
    timeout: Duration,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let exits =
        format!("NVSHMEM is ending its process, as it could not {task}, and has printed why");
    let run = move || {
        let last = sender.clone();
        let _notice = ExitNotice::post(move || _ = last.send(Err(exits)));
        let _ = sender.send(work());
    };
    let started = thread::Builder::new().name("ferry-nvshmem".to_owned()).spawn(run);
    let mut outcome = started.err().map(|error| Err(format!("it cannot start a thread: {error}")));
    let start = Instant::now();
    loop {
        let pause = (start.elapsed() / 4).clamp(Duration::from_millis(2), LONGEST_PAUSE);
        match outcome {
            Some(_) => {}
            None if start.elapsed() > timeout => {
                outcome = Some(Err(format!("NVSHMEM did not {task} within {timeout:?}")))
            }
            None if interrupt::is_requested(start.elapsed()) => {
                outcome = Some(Err("it was interrupted".to_owned()))
            }
            None => match receiver.recv_timeout(pause) {
                Ok(result) => outcome = Some(result),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    outcome = Some(Err("it panicked".to_owned()))
                }
            },
        }
        // This also fails at once if a peer has died.
        let own = outcome.as_ref().map(|result| result.as_ref().map(drop).map_err(Clone::clone));
        let all = bootstrap.all_gather(&own)?;
        let failure = |(rank, state): (usize, &Option<Result<(), String>>)| {
            Some(refusal(rank, state.as_ref()?.as_ref().err()?))
        };
        if let Some(error) = all.iter().enumerate().find_map(failure) {
            return Err(error);
        }
        if all.iter().all(Option::is_some) {
            return Ok(outcome.and_then(Result::ok).expect("this rank is one of all"));
        }
    }
}

/// While this guard lives, a call of `exit` on its thread first runs a function. It uses a
/// thread-local, because `exit` drops those before it tears anything down. An `atexit` handler
/// could run too late.
struct ExitNotice;

struct Notify(Option<Box<dyn FnOnce()>>);

thread_local! {
    static ON_EXIT: RefCell<Notify> = const { RefCell::new(Notify(None)) };
}

impl ExitNotice {
    fn post(notify: impl FnOnce() + 'static) -> Self {
        ON_EXIT.with_borrow_mut(|slot| slot.0 = Some(Box::new(notify)));
        Self
    }
}

impl Drop for ExitNotice {
    fn drop(&mut self) {
        ON_EXIT.with_borrow_mut(|slot| slot.0 = None);
    }
}

impl Drop for Notify {
    fn drop(&mut self) {
        if let Some(notify) = self.0.take() {
            notify();
            thread::sleep(EXIT_DELAY);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, process};

    use ferry_bootstrap::Rendezvous;
    use googletest::prelude::{contains_substring, each, eq, expect_eq, expect_that, gtest};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// What each of three ranks makes of `step`.
    fn outcomes(step: impl Fn(Bootstrap) -> Result<usize> + Sync) -> Vec<String> {
        let rank = |rendezvous| match Bootstrap::open(rendezvous, MINUTE).and_then(&step) {
            Ok(value) => value.to_string(),
            Err(error) => error.to_string(),
        };
        thread::scope(|scope| {
            let all = Rendezvous::threads(3).into_iter();
            let threads: Vec<_> = all.map(|rendezvous| scope.spawn(|| rank(rendezvous))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn block() -> Result<usize, String> {
        loop {
            thread::park();
        }
    }

    fn start(
        mut bootstrap: Bootstrap,
        timeout: Duration,
        work: fn(usize) -> Result<usize, String>,
    ) -> Result<usize> {
        let rank = bootstrap.rank();
        watch(&mut bootstrap, "start", timeout, move || work(rank))
    }

    #[gtest]
    fn each_rank_gets_its_own_result_however_late() {
        let slow = |rank| {
            thread::sleep(Duration::from_millis(50 * rank as u64));
            Ok(10 + rank)
        };
        expect_eq!(outcomes(|bootstrap| start(bootstrap, MINUTE, slow)), ["10", "11", "12"]);
    }

    #[gtest]
    fn a_failure_frees_the_ranks_that_wait_for_it() {
        let fails = |rank| if rank == 1 { Err("no adapter".to_owned()) } else { block() };
        let expected = refusal(1, "no adapter").to_string();
        expect_that!(outcomes(|bootstrap| start(bootstrap, MINUTE, fails)), each(eq(&expected)));
    }

    #[gtest]
    fn a_call_that_never_returns_has_a_deadline() {
        let hangs = |rank| if rank == 2 { block() } else { Ok(0) };
        let expected = refusal(2, "NVSHMEM did not start within 500ms").to_string();
        let timeout = |rank| if rank == 2 { Duration::from_millis(500) } else { MINUTE };
        let step = |bootstrap: Bootstrap| {
            let timeout = timeout(bootstrap.rank());
            start(bootstrap, timeout, hangs)
        };
        expect_that!(outcomes(step), each(eq(&expected)));
    }

    #[gtest]
    fn a_peer_that_leaves_is_named_at_once() {
        let step = |bootstrap: Bootstrap| match bootstrap.rank() {
            0 => Ok(0),
            _ => start(bootstrap, MINUTE, |_| block()),
        };
        expect_that!(outcomes(step)[1..].to_vec(), each(contains_substring("needs rank 0")));
    }

    #[gtest]
    fn every_rank_hears_of_an_exit_before_it_happens() -> anyhow::Result<()> {
        const VARIABLE: &str = "FERRY_TEST_EXITS";
        if env::var_os(VARIABLE).is_some() {
            let exits = |rank| if rank == 1 { process::exit(255) } else { block() };
            println!("{:?}", outcomes(|bootstrap| start(bootstrap, MINUTE, exits)));
            block().unwrap();
        }
        let arguments =
            ["--exact", thread::current().name().unwrap(), "--nocapture"].map(str::to_owned);
        let output =
            Command::new(env::current_exe()?).args(arguments).env(VARIABLE, "1").output()?;
        expect_eq!(output.status.code(), Some(255));
        let told = "rank 1 failed: NVSHMEM is ending its process, as it could not start";
        expect_eq!(String::from_utf8(output.stdout)?.matches(told).count(), 3);
        Ok(())
    }
}
