//! The collective steps, on a link in memory whose pairs go wrong in chosen ways.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Rendezvous};
use ferry_core::Topology;
use ferry_executor::{Device, WireMemory};
use ferry_link::probe::{Failures, Status, TRIAL_WIRE_BYTES, TrialLink};
use ferry_link::{Doorbell, Driver, Event, HostWire, Link, Put};
use googletest::prelude::*;

use crate::plan::{self, Ranks};
use crate::traffic;
use crate::transfers::{Totals, Transfers, try_out};
use crate::update::Pair;

/// What happens to the puts of one rank for another.
#[derive(Clone, Copy)]
enum Fault {
    Breaks,
    /// It loses all after so many.
    Silent(usize),
    /// It delivers the signals without the bytes.
    Hollow,
    Slow,
}

struct Fabric {
    rank: usize,
    wires: Vec<HostWire>,
    inboxes: Vec<(Sender<Event>, Doorbell)>,
    inbox: Receiver<Event>,
    faults: BTreeMap<Ranks, Fault>,
}

impl Fabric {
    fn tell(&self, rank: usize, event: Event) {
        let _ = self.inboxes[rank].0.send(event);
        self.inboxes[rank].1.ring();
    }
}

impl Driver for Fabric {
    fn post(&mut self, put: Put) {
        let (rank, peer, mut bytes) = (self.rank, put.peer, put.bytes);
        match self.faults.get_mut(&[rank, peer]) {
            Some(Fault::Breaks) => {
                return self.tell(rank, Event::Broken { peer, cause: "it broke".into() });
            }
            Some(Fault::Silent(0)) => return,
            Some(Fault::Silent(left)) => *left -= 1,
            Some(Fault::Hollow) => bytes = 0,
            Some(Fault::Slow) if bytes > 0 => thread::sleep(Duration::from_millis(50)),
            _ => {}
        }
        let from = self.wires[rank].read(put.from..put.from + bytes);
        self.wires[peer].write(put.to..put.to + bytes, |to| to.copy_from_slice(from));
        self.tell(peer, Event::Arrived { peer: rank, signal: put.signal });
        self.tell(rank, Event::Sent(put.number));
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        events.extend(self.inbox.try_iter());
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        doorbell.wait([], timeout);
    }
}

/// What rank 0 learns.
fn run_transfers(sizes: &[usize], faults: &[(Ranks, Fault)]) -> (Totals, Vec<Pair>) {
    let (topology, timeout) = (&Topology::of_sizes(sizes).unwrap(), Duration::from_secs(6));
    let ranks = 0..topology.ranks();
    let wire = |_| HostWire::new(WireMemory::on_host(&Device::cpu(), TRIAL_WIRE_BYTES).unwrap());
    let wires: Vec<HostWire> = ranks.clone().map(wire).collect();
    let channel = |(sender, inbox)| ((sender, Doorbell::new().unwrap()), inbox);
    let (inboxes, own): (Vec<_>, Vec<_>) = ranks.map(|_| channel(mpsc::channel())).unzip();
    let work = |(rendezvous, inbox): (Rendezvous, Receiver<Event>)| {
        let (rank, faults) = (rendezvous.rank(), faults.iter().copied().collect());
        let link = TrialLink {
            driver: Box::new(Fabric {
                rank,
                wires: wires.clone(),
                inboxes: inboxes.clone(),
                inbox,
                faults,
            }),
            wire: wires[rank].memory().clone(),
            device: Device::cpu(),
            doorbell: inboxes[rank].1.clone(),
            paths: 2,
            awaits_arrivals: false,
            timeout: Duration::from_secs(2),
            explain_silence: Box::new(|_, waited| format!("nothing in {waited:?}")),
        };
        let mut bootstrap = Bootstrap::open(rendezvous, Duration::from_secs(60)).unwrap();
        let peers = (&plan::peers(topology, rank)[..], &topology.rail(rank)[..]);
        let tried = try_out(&mut bootstrap, peers, (Some(link), Failures::new())).unwrap();
        (
            tried.totals,
            Transfers::new(&mut bootstrap, topology, Link::Verbs, timeout, &drop)
                .finish(tried)
                .unwrap(),
        )
    };
    thread::scope(|scope| {
        let ranks = Rendezvous::threads(topology.ranks()).into_iter().zip(own);
        let mut threads: Vec<_> = ranks.map(|rank| scope.spawn(|| work(rank))).collect();
        threads.swap_remove(0).join().unwrap()
    })
}

fn failed(pairs: &[Pair]) -> Vec<(Ranks, &str)> {
    let failed = pairs.iter().filter(|pair| pair.status == Status::Failed);
    failed.map(|pair| (pair.ranks, pair.detail.as_deref().unwrap_or_default())).collect()
}

#[gtest]
fn no_bad_pair_hides_another() {
    let faults = [
        ([1, 0], Fault::Breaks),
        ([0, 2], Fault::Silent(0)),
        ([3, 1], Fault::Silent(5)),
        ([2, 4], Fault::Hollow),
        ([4, 3], Fault::Slow),
    ];
    let (totals, pairs) = run_transfers(&[1; 5], &faults);
    expect_eq!((totals.failed, totals.on_rails, pairs.len()), (2, 2, 10));
    expect_that!(
        failed(&pairs),
        elements_are![
            eq(&([0, 1], "it broke")),
            eq(&([0, 2], "nothing in 2s")),
            eq(&([1, 3], "nothing in 3s")),
            predicate(|(ranks, cause): &(Ranks, &str)| {
                *ranks == [2, 4] && cause.ends_with("bytes from rank 2 arrived wrong")
            }),
        ]
    );
    let timed = pairs.iter().filter_map(|pair| pair.gbps).filter(|gbps| gbps[0] * gbps[1] > 0.0);
    expect_eq!(timed.count(), 6);
    let Pair { ranks, status, gbps, .. } = pairs[9];
    expect_eq!((ranks, status), ([3, 4], Status::Warning));
    // 16 KiB in 50 ms.
    expect_le!(gbps.unwrap()[1], 0.00033);
}

#[gtest]
fn a_fabric_whose_rails_are_not_joined_is_told_from_a_broken_one() {
    let (totals, pairs) =
        run_transfers(&[2, 2], &[([0, 3], Fault::Breaks), ([2, 1], Fault::Breaks)]);
    expect_eq!((totals.failed, totals.on_rails), (2, 0));
    expect_eq!(failed(&pairs), [([0, 3], "it broke"), ([1, 2], "it broke")]);
}

/// Reports each put as sent, and never an arrival.
struct OneWay(Vec<Event>);

impl Driver for OneWay {
    fn post(&mut self, put: Put) {
        self.0.push(Event::Sent(put.number));
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        events.append(&mut self.0);
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        doorbell.wait([], timeout);
    }
}

#[gtest]
fn a_trial_waits_for_the_puts_of_the_peer_if_the_link_asks_for_that() {
    let failures = |awaits_arrivals| {
        let mut link = TrialLink {
            driver: Box::new(OneWay(Vec::new())),
            wire: WireMemory::on_host(&Device::cpu(), TRIAL_WIRE_BYTES).unwrap(),
            device: Device::cpu(),
            doorbell: Doorbell::new().unwrap(),
            paths: 2,
            awaits_arrivals,
            timeout: Duration::from_secs(1),
            explain_silence: Box::new(|_, _| "nothing came".to_owned()),
        };
        traffic::try_out(&mut link, &[1])
    };
    expect_eq!(failures(false), Failures::new());
    expect_eq!(failures(true), Failures::from([(1, Some("nothing came".to_owned()))]));
}
