//! Tests of the set-up and the control channel with each `InitMethod`. Even the ranks that use
//! sockets are threads here.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{process, thread};

use ferry_core::{Blame, Error, Result as Outcome, Topology, interrupt};
use ferry_membership::{ProbeMessage, Stalls};
use googletest::prelude::*;
use rustix::fs::{MemfdFlags, fstat, memfd_create};
use rustix::net::{self, AddressFamily, SendFlags, SocketType};

use crate::bootstrap::Bootstrap;
use crate::control::Watcher;
use crate::host::Place;
use crate::messenger::Departure;
use crate::rendezvous::Rendezvous;
use crate::sockets;

const TIMEOUT: Duration = Duration::from_secs(60);

fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// An address with a free port, below those that the kernel hands out.
fn free_address(host: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(21000);
    let candidates =
        std::iter::repeat_with(|| format!("{host}:{}", NEXT.fetch_add(1, Ordering::Relaxed)));
    candidates.take(1000).find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

fn every_init_method(ranks: usize) -> [Vec<Rendezvous>; 4] {
    let name = unique_name();
    let sockets = (0..ranks).map(|rank| Rendezvous::processes(&name, "secret", rank, ranks));
    let [v4, v6] = ["localhost", "[::1]"].map(free_address).map(|address| {
        (0..ranks).map(|rank| Rendezvous::hosts(&address, "secret", rank, ranks)).collect()
    });
    [Rendezvous::threads(ranks), sockets.collect(), v4, v6]
}

/// Each rank's result, with errors as their messages.
fn run<T: Send>(
    group: impl IntoIterator<Item = Rendezvous>,
    timeout: Duration,
    work: impl Fn(usize, Bootstrap) -> Outcome<T> + Sync,
) -> Vec<std::result::Result<T, String>> {
    thread::scope(|scope| {
        let rank = |rendezvous: Rendezvous| {
            scope.spawn(|| work(rendezvous.rank(), Bootstrap::open(rendezvous, timeout)?))
        };
        let threads: Vec<_> = group.into_iter().map(rank).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap().map_err(|error| error.to_string()))
            .collect()
    })
}

#[gtest]
fn every_rank_gets_every_value_and_descriptor() {
    for group in every_init_method(5) {
        let results = run(group, TIMEOUT, |rank, mut bootstrap| {
            // Larger than a socket's buffer.
            let values = bootstrap.all_gather(&rank.to_string().repeat(300_000))?;
            let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(rank as u64).unwrap();
            let mut sizes = vec![rank as i64; 5];
            bootstrap.exchange_fds(&[0, 1, 2, 3, 4], file.as_fd(), |peer, fd| {
                sizes[peer] = fstat(fd).unwrap().st_size;
                Ok(())
            })?;
            let received = bootstrap.exchange(&[((rank + 1) % 5, rank), (2, 10 + rank)])?;
            let are_whole = received.contains(&((rank + 4) % 5, (rank + 4) % 5))
                && received.len() == if rank == 2 { 6 } else { 1 }
                && (0..5).all(|peer| values[peer] == peer.to_string().repeat(300_000));
            Ok((are_whole, sizes))
        });
        expect_eq!(results, vec![Ok((true, vec![0, 1, 2, 3, 4])); 5]);
    }
}

#[gtest]
fn a_rank_that_fails_gives_its_cause_to_all() {
    for group in every_init_method(3) {
        let open = Barrier::new(3);
        let results = run(group, TIMEOUT, |rank, mut bootstrap| {
            open.wait();
            if rank != 1 {
                return bootstrap.all_gather(&rank).map(drop);
            }
            bootstrap.fail("no memory");
            Ok(())
        });
        let host = Place::here(None).name;
        let told =
            Err(format!("set-up (call 0) needs rank 1 on {host}, which has failed: no memory"));
        expect_eq!(results, [told.clone(), Ok(()), told]);
    }
}

#[gtest]
fn a_rank_that_never_comes_is_named() {
    for mut group in every_init_method(2) {
        let _absent = group.pop();
        let results = run(group, Duration::from_millis(100), |_, _| Ok(()));
        expect_that!(results[0], err(contains_substring("(call 0): rank 1 did not join")));
    }
}

/// Rank 1 has waited for most of its time when rank 0 begins to wait for rank 2.
#[gtest]
fn a_late_root_is_not_blamed_for_a_rank_that_never_comes() {
    let (timeout, late) = (Duration::from_secs(3), Duration::from_secs(2));
    let done = Barrier::new(3);
    let results = run(Rendezvous::threads(3), timeout, |rank, mut bootstrap| {
        (rank == 0).then(|| thread::sleep(late));
        let outcome = if rank == 2 { Ok(Vec::new()) } else { bootstrap.all_gather(&()) };
        done.wait();
        outcome
    });
    expect_that!(results[..2].to_vec(), each(err(ends_with("rank 2 did not exchange values"))));
}

#[gtest]
fn ranks_with_different_counts_or_secrets_are_told() {
    let meet = |secret, ranks, timeout| {
        let name = unique_name();
        let group = [
            Rendezvous::processes(&name, "one", 0, 2),
            Rendezvous::processes(&name, secret, 1, ranks),
        ];
        run(group, timeout, |_, _| Ok(()))
    };
    expect_that!(
        meet("one", 3, TIMEOUT),
        each(err(contains_substring("disagree on the number of ranks")))
    );
    expect_that!(
        meet("two", 2, Duration::from_secs(2)),
        each(err(contains_substring("different secret")))
    );
}

#[gtest]
fn the_second_process_with_a_rank_is_told_so() {
    let address = free_address("localhost");
    let group = [0, 1, 1].map(|rank| Rendezvous::hosts(&address, "secret", rank, 3));
    let results = run(group, Duration::from_secs(3), |_, _| Ok(()));
    expect_that!(results[0], err(ends_with("it turned away a second rank 1")));
    expect_that!(
        results[1..].to_vec(),
        unordered_elements_are![
            err(contains_substring("rank 1 is taken twice")),
            err(contains_substring("rank 2 did not join"))
        ]
    );
}

thread_local!(static IS_INTERRUPTED: Cell<bool> = const { Cell::new(false) });

#[gtest]
fn an_interrupt_ends_the_wait_for_a_step_and_for_a_connection() {
    interrupt::watch(|| IS_INTERRUPTED.get());
    IS_INTERRUPTED.set(true);
    for mut group in every_init_method(2) {
        let outcome = Bootstrap::open(group.remove(0), TIMEOUT).map(drop);
        expect_eq!(outcome, Err(Error::Aborted { rank: 0, operation: "set-up", call: 0 }));
    }
    IS_INTERRUPTED.set(false);
}

#[gtest]
fn a_stranger_harms_nothing() {
    let (name, address) = (unique_name(), free_address("127.0.0.1"));
    let on_this_host = sockets::address::on_this_host(&name, 0).unwrap();
    for target in [on_this_host, address.parse::<SocketAddr>().unwrap().into()] {
        let family = target.address_family();
        let join = |rank| {
            let rendezvous = match family {
                AddressFamily::UNIX => Rendezvous::processes(&name, "secret", rank, 2),
                _ => Rendezvous::hosts(&address, "secret", rank, 2),
            };
            run([rendezvous], TIMEOUT, |_, mut bootstrap| bootstrap.all_gather(&rank))
        };
        thread::scope(|scope| {
            let first = scope.spawn(|| join(0));
            let _strangers = [&[][..], b"GET /", &[0xff; 4096]].map(|bytes| {
                loop {
                    let socket = net::socket(family, SocketType::STREAM, None).unwrap();
                    if net::connect(&socket, &target).is_ok() || first.is_finished() {
                        net::send(&socket, bytes, SendFlags::NOSIGNAL).unwrap();
                        return socket;
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
            expect_eq!([join(1), first.join().unwrap()], [[Ok(vec![0, 1])], [Ok(vec![0, 1])]]);
        });
    }
}

#[gtest]
fn what_is_wrong_with_a_rendezvous_is_named() {
    let address = free_address("127.0.0.1");
    let alone = |address: &str, secret, rank| {
        let rendezvous = Rendezvous::hosts(address, secret, rank, 2);
        run([rendezvous], Duration::from_millis(300), |_, _| Ok(())).remove(0).unwrap_err()
    };
    expect_that!(
        alone(&address, "s", 1),
        contains_substring(format!("it called rank 0 at {address}: Connection refused"))
    );
    expect_that!(alone(&address, "", 1), ends_with("need a secret"));
    expect_that!(alone("::1:5", "s", 0), ends_with("is not host:port or [IPv6 address]:port"));
    let _taken = TcpListener::bind(&address).unwrap();
    expect_that!(alone(&address, "s", 0), contains_substring("Address already in use"));
}

#[gtest]
fn ranks_connect_to_the_peers_that_they_name() {
    for group in every_init_method(4) {
        let results = run(group, TIMEOUT, |rank, mut bootstrap| {
            let mut streams = bootstrap.connect(&[(rank + 1) % 4, (rank + 3) % 4])?;
            streams.iter().for_each(|(_, stream)| { stream }.write_all(&[rank as u8]).unwrap());
            Ok(streams.iter_mut().all(|(peer, stream)| {
                let mut byte = [9];
                stream.set_nonblocking(false).and_then(|()| stream.read_exact(&mut byte)).unwrap();
                byte == [*peer as u8]
            }) && streams.len() == 2)
        });
        expect_eq!(results, vec![Ok(true); 4]);
    }
}

struct Recorder(mpsc::Sender<(usize, Departure)>, Option<&'static str>);

impl Watcher for Recorder {
    fn peer_left(&self, rank: usize, departure: Departure) {
        let _ = self.0.send((rank, departure));
    }

    fn failure(&self, _: bool) -> Option<Blame> {
        self.1.map(|cause| Blame::failed(3, cause))
    }

    fn alarm(&self, _: Blame) {}

    fn hear(&self, _: usize, _: ProbeMessage) {}

    fn probe_messages(&self) -> Vec<(usize, ProbeMessage)> {
        Vec::new()
    }

    fn masked(&self) {}

    fn is_held_up(&self) -> bool {
        false
    }

    fn note_stalls(&self, _: Stalls) {}
}

/// Rank 0 has no connection to rank 3, and hears of it through rank 1.
#[gtest]
fn the_control_channel_says_how_each_peer_left() {
    let topology = Topology::of_sizes(&[2, 2]).unwrap();
    for group in every_init_method(4) {
        let played = group.into_iter().map(|rendezvous| {
            let node = topology.node_of(rendezvous.rank());
            rendezvous.on_node(&node.to_string())
        });
        let results = run(played, TIMEOUT, |rank, bootstrap| {
            let (sender, departures) = mpsc::channel();
            let watcher = Arc::new(Recorder(sender, (rank == 3).then_some("it broke")));
            let _control = bootstrap.into_control(&topology, false, watcher)?;
            let mut heard = Vec::new();
            while rank == 0 && heard.len() < 3
                || rank == 1 && !heard.iter().any(|(peer, _)| *peer == 3)
            {
                heard.push(departures.recv_timeout(TIMEOUT).unwrap());
            }
            heard.sort_by_key(|(peer, _)| *peer);
            Ok(heard)
        });
        let broke = Departure::failed(3, "it broke");
        expect_eq!(
            results[0],
            Ok(vec![(1, Departure::Closed), (2, Departure::Closed), (3, broke)])
        );
    }
}
