//! Meetings and control channels over both transports. Ranks that use sockets are threads here.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{process, thread};

use ferry_core::Result as Outcome;
use googletest::prelude::*;
use rustix::fs::{MemfdFlags, fstat, memfd_create};
use rustix::net::{self, AddressFamily, SendFlags, SocketType};

use crate::{Departure, Meeting, Rendezvous, Watcher, unix};

const PATIENT: Duration = Duration::from_secs(60);

fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

fn both_transports(ranks: usize) -> [Vec<Rendezvous>; 2] {
    let name = unique_name();
    let sockets = (0..ranks).map(|rank| Rendezvous::processes(&name, "secret", rank, ranks));
    [Rendezvous::threads(ranks), sockets.collect()]
}

/// Each rank's result, with errors as their messages.
fn run<T: Send>(
    tickets: impl IntoIterator<Item = Rendezvous>,
    timeout: Duration,
    work: impl Fn(usize, Meeting) -> Outcome<T> + Sync,
) -> Vec<std::result::Result<T, String>> {
    thread::scope(|scope| {
        let rank = |ticket: Rendezvous| {
            scope.spawn(|| work(ticket.rank(), Meeting::open(ticket, timeout)?))
        };
        let threads: Vec<_> = tickets.into_iter().map(rank).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap().map_err(|error| error.to_string()))
            .collect()
    })
}

#[gtest]
fn every_rank_gets_every_value_and_descriptor() {
    for tickets in both_transports(5) {
        let results = run(tickets, PATIENT, |rank, mut meeting| {
            // Larger than a socket's buffer.
            let values = meeting.all_gather(&rank.to_string().repeat(300_000))?;
            let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(rank as u64).unwrap();
            let mut sizes = vec![rank as i64; 5];
            meeting.exchange_fds(file.as_fd(), |peer, fd| {
                sizes[peer] = fstat(fd).unwrap().st_size;
                Ok(())
            })?;
            meeting.all_gather(&())?;
            let are_whole = (0..5).all(|peer| values[peer] == peer.to_string().repeat(300_000));
            Ok((are_whole, sizes))
        });
        expect_eq!(results, vec![Ok((true, vec![0, 1, 2, 3, 4])); 5]);
    }
}

#[gtest]
fn a_rank_that_fails_gives_its_cause_to_all() {
    for tickets in both_transports(3) {
        let open = Barrier::new(3);
        let results = run(tickets, PATIENT, |rank, mut meeting| {
            open.wait();
            if rank != 1 {
                return meeting.all_gather(&rank).map(drop);
            }
            meeting.fail("no memory");
            Ok(())
        });
        let told = Err("set-up (call 0) needs rank 1, which failed: no memory".to_owned());
        expect_eq!(results, [told.clone(), Ok(()), told]);
    }
}

#[gtest]
fn a_rank_that_never_comes_is_named() {
    for mut tickets in both_transports(2) {
        let _absent = tickets.pop();
        let results = run(tickets, Duration::from_millis(100), |_, _| Ok(()));
        expect_that!(results[0], err(contains_substring("waiting for rank 1 to join")));
    }
}

#[gtest]
fn ranks_with_different_counts_or_secrets_are_told() {
    let meet = |secret, ranks, timeout| {
        let name = unique_name();
        let tickets = [
            Rendezvous::processes(&name, "one", 0, 2),
            Rendezvous::processes(&name, secret, 1, ranks),
        ];
        run(tickets, timeout, |_, _| Ok(()))
    };
    expect_that!(
        meet("one", 3, PATIENT),
        each(err(contains_substring("disagree on the number of ranks")))
    );
    expect_that!(
        meet("two", 2, Duration::from_secs(2)),
        each(err(contains_substring("different secret")))
    );
}

#[gtest]
fn a_stranger_harms_nothing() {
    let name = unique_name();
    let join = |rank| {
        run([Rendezvous::processes(&name, "secret", rank, 2)], PATIENT, |_, mut meeting| {
            meeting.all_gather(&rank)
        })
    };
    thread::scope(|scope| {
        let first = scope.spawn(|| join(0));
        let _strangers = [&[][..], b"GET /", &[0xff; 4096]].map(|bytes| {
            let socket = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
            while net::connect(&socket, &unix::address(&name, 0).unwrap()).is_err()
                && !first.is_finished()
            {
                thread::sleep(Duration::from_millis(1));
            }
            net::send(&socket, bytes, SendFlags::NOSIGNAL).unwrap();
            socket
        });
        expect_eq!([join(1), first.join().unwrap()], [[Ok(vec![0, 1])], [Ok(vec![0, 1])]]);
    });
}

struct Recorder(mpsc::Sender<(usize, Departure)>, Option<&'static str>);

impl Watcher for Recorder {
    fn peer_left(&self, rank: usize, departure: Departure) {
        let _ = self.0.send((rank, departure));
    }

    fn failure(&self) -> Option<String> {
        self.1.map(str::to_owned)
    }
}

#[gtest]
fn the_control_channel_says_how_each_peer_left() {
    for tickets in both_transports(3) {
        let open = Barrier::new(3);
        let results = run(tickets, PATIENT, |rank, meeting| {
            open.wait();
            let (sender, departures) = mpsc::channel();
            let _control = meeting
                .into_control(Arc::new(Recorder(sender, (rank == 2).then_some("it broke"))))?;
            let mut heard: Vec<_> =
                (0..[2, 0, 1][rank]).map(|_| departures.recv_timeout(PATIENT).unwrap()).collect();
            heard.sort_by_key(|(peer, _)| *peer);
            Ok(heard)
        });
        expect_eq!(
            results[0],
            Ok(vec![(1, Departure::Closed), (2, Departure::Failed("it broke".to_owned()))])
        );
    }
}
