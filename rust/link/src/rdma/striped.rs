//! A driver made of the drivers of several ports.
//!
//! A large put is cut into a stripe for each port, and a small one takes the next port in turn. Each
//! stripe arrives as a put of its own, whose signal says which put it belongs to. The receiver reports
//! the put once it has all of them.

use std::collections::HashMap;
use std::time::Duration;

use super::PortDriver;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};

/// A smaller put is not worth a second completion.
const LEAST_STRIPED_BYTES: u64 = 64 << 10;
/// Stripes end at multiples of this, so that no two ports write to one cache line.
const ALIGNMENT: u64 = 128;

/// A stripe's signal has its put's signal in this many low bits, and a tag above them. Tag 0 marks a
/// put that is not striped.
const SIGNAL_BITS: u32 = 16;
/// The bits of a stripe's signal, all of which a port must carry.
pub const TAGGED_SIGNAL_BITS: u32 = 21;
const TAGS: u32 = 1 << (TAGGED_SIGNAL_BITS - SIGNAL_BITS);

/// A put that some ports have not sent yet.
struct Sending {
    peer: usize,
    tag: u32,
    /// A bit for each of those ports.
    ports: u32,
}

/// A tag is reused once its put is sent. All stripes of that put are then in the peer's memory, so it
/// does no harm if the peer counts a stripe of the next put towards it.
pub struct Striped<P> {
    ports: Vec<P>,
    next_port: usize,
    /// By put number.
    sending: HashMap<u64, Sending>,
    /// By peer, a bit for each tag in use.
    tags: HashMap<usize, u32>,
    /// By peer and tagged signal, the stripes that have arrived.
    arriving: HashMap<(usize, u32), usize>,
    polled: Vec<Event>,
}

impl<P: PortDriver> Striped<P> {
    pub fn new(ports: Vec<P>) -> Self {
        let (next_port, sending, tags, arriving, polled) = Default::default();
        Self { ports, next_port, sending, tags, arriving, polled }
    }

    fn take_tag(&mut self, peer: usize) -> Option<u32> {
        let used = self.tags.entry(peer).or_insert(1);
        let tag = Some(used.trailing_ones()).filter(|&tag| tag < TAGS)?;
        *used |= 1 << tag;
        Some(tag)
    }

    /// What an event of one port means for the whole put.
    fn merge(&mut self, port: usize, event: Event) -> Option<Event> {
        match event {
            Event::Sent(number) => {
                let Some(sending) = self.sending.get_mut(&number) else { return Some(event) };
                sending.ports &= !(1 << port);
                let Sending { peer, tag, ports: 0 } = *sending else { return None };
                self.sending.remove(&number);
                self.tags.entry(peer).and_modify(|used| *used &= !(1 << tag));
                Some(event)
            }
            Event::Arrived { peer, signal } if signal >> SIGNAL_BITS != 0 => {
                let stripes = self.arriving.entry((peer, signal)).or_default();
                *stripes += 1;
                (*stripes == self.ports.len()).then(|| {
                    self.arriving.remove(&(peer, signal));
                    Event::Arrived { peer, signal: signal % (1 << SIGNAL_BITS) }
                })
            }
            other => Some(other),
        }
    }
}

impl<P: PortDriver> Driver for Striped<P> {
    /// Each port keeps only its own order, so a put that must arrive in order goes over all of them.
    /// Nothing else is under way then, so it always gets a tag.
    fn post(&mut self, put: Put) {
        assert!(put.signal >> SIGNAL_BITS == 0, "no group has that many signals");
        let (count, is_striped) =
            (self.ports.len(), put.is_in_order || put.bytes >= LEAST_STRIPED_BYTES);
        let Some(tag) = is_striped.then(|| self.take_tag(put.peer)).flatten() else {
            self.next_port = (self.next_port + 1) % count;
            return self.ports[self.next_port].post(put);
        };
        self.sending.insert(put.number, Sending { peer: put.peer, tag, ports: (1 << count) - 1 });
        let edge = |index: usize| {
            let even = put.to + put.bytes * index as u64 / count as u64;
            if index == 0 { 0 } else { (even.next_multiple_of(ALIGNMENT) - put.to).min(put.bytes) }
        };
        for (index, port) in self.ports.iter_mut().enumerate() {
            let (offset, signal) = (edge(index), tag << SIGNAL_BITS | put.signal);
            let bytes = edge(index + 1) - offset;
            port.post(Put { from: put.from + offset, to: put.to + offset, bytes, signal, ..put });
        }
    }

    /// The proxy takes an empty poll to mean that nothing has arrived, so this polls again after a
    /// round that has completed no put.
    fn poll(&mut self, events: &mut Vec<Event>) {
        let (mut polled, mut has_news) = (std::mem::take(&mut self.polled), true);
        while has_news && events.is_empty() {
            has_news = false;
            for port in 0..self.ports.len() {
                self.ports[port].poll(&mut polled);
                has_news |= !polled.is_empty();
                events.extend(polled.drain(..).filter_map(|event| self.merge(port, event)));
            }
        }
        self.polled = polled;
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        super::wait(&mut self.ports, doorbell, timeout);
    }
}

#[cfg(test)]
mod tests {
    use ferry_core::{LowLatencyWire, Topology, WireLayout, abi};
    use ferry_executor::WireMemory;
    use googletest::prelude::*;

    use super::*;

    /// Keeps what is posted, and reports what the test gives it.
    #[derive(Default)]
    struct Scripted {
        posted: Vec<Put>,
        events: Vec<Event>,
    }

    impl Driver for Scripted {
        fn post(&mut self, put: Put) {
            self.posted.push(put);
        }

        fn poll(&mut self, events: &mut Vec<Event>) {
            events.append(&mut self.events);
        }

        fn wait(&mut self, _: &Doorbell, _: Duration) {}
    }

    impl PortDriver for Scripted {
        fn wire(&self) -> &WireMemory {
            unreachable!()
        }

        fn paths(&self, _: usize) -> usize {
            1
        }

        fn explain_silence(&self, _: usize, _: Duration) -> String {
            String::new()
        }

        fn explain_lost_bytes(&self, _: usize) -> String {
            String::new()
        }

        fn begin_sleep(&mut self) -> Duration {
            Duration::ZERO
        }
    }

    /// Each put has a signal of its own, so that an early report of one cannot pass for another's.
    #[gtest]
    fn a_put_is_reported_once_when_all_of_its_bytes_have_arrived_in_any_order() {
        for seed in 0..200 {
            let (random, ports) = (&mut fastrand::Rng::with_seed(seed), 2 + seed as usize % 3);
            let [mut sender, mut receiver] =
                [(); 2].map(|()| Striped::new((0..ports).map(|_| Scripted::default()).collect()));
            let put = |number| {
                let (from, to) = (random.u64(..1000), random.u64(..1000));
                let bytes = [0, 300, random.u64(..1 << 20)][random.usize(..3)];
                Put {
                    number,
                    peer: 5,
                    from,
                    to,
                    bytes,
                    signal: number as u32,
                    is_in_order: number == 0,
                }
            };
            let puts: Vec<Put> = (0..150).map(put).collect();
            puts.iter().for_each(|put| sender.post(*put));
            let mut stripes = Vec::new();
            for (port, driver) in sender.ports.iter().enumerate() {
                stripes.extend(driver.posted.iter().map(|stripe| (port, *stripe)));
            }
            for put in &puts {
                let own = stripes.iter().map(|it| it.1).filter(|it| it.number == put.number);
                let end = own.fold(0, |offset, stripe| {
                    expect_eq!((stripe.from, stripe.to), (put.from + offset, put.to + offset));
                    offset + stripe.bytes
                });
                expect_eq!(end, put.bytes);
            }
            expect_eq!(stripes.iter().filter(|it| it.1.number == 0).count(), ports);

            random.shuffle(&mut stripes);
            while let Some((port, Put { number, signal, .. })) = stripes.pop() {
                let is_last = stripes.iter().all(|it| it.1.number != number);
                let mut events = [Vec::new(), Vec::new()];
                sender.ports[port].events.push(Event::Sent(number));
                receiver.ports[port].events.push(Event::Arrived { peer: 1, signal });
                sender.poll(&mut events[0]);
                receiver.poll(&mut events[1]);
                let whole =
                    [Event::Sent(number), Event::Arrived { peer: 1, signal: number as u32 }];
                expect_eq!(events.concat(), if is_last { whole.to_vec() } else { Vec::new() });
            }
            expect_eq!(sender.tags[&5], 1);
        }
    }

    #[gtest]
    fn the_signals_of_the_largest_group_leave_room_for_a_tag() {
        let topology = Topology::of_sizes(&[1; abi::MAX_RANKS as usize]).unwrap();
        let wire = LowLatencyWire { slots: abi::MAX_LOW_LATENCY_SLOTS, ..Default::default() };
        let layout = WireLayout::new(&topology.masking([].into()), 1 << 30, wire);
        expect_lt!(layout.signals, 1 << SIGNAL_BITS);
    }
}
