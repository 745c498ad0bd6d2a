//! TCP between every two ranks: ordered, with retransmissions that back off, and an end for a
//! connection that is silent for too long.

use std::collections::BTreeMap;
use std::mem;

use fastrand::Rng;

use crate::faults::{Kind, Schedule};

/// The step of virtual time, and the latency of a healthy path.
pub const TICK: u64 = 50;
/// Linux's least retransmission timeout.
const FIRST_RETRY: u64 = 200;

/// What ranks send each other. Each two have a control connection and a link.
pub trait Carried {
    /// Says that the control connection has ended.
    const END: Self;

    /// For a packet on the link, the round in which that was connected.
    fn link(&self) -> Option<u64>;
}

pub struct Network<'a, Packet> {
    schedule: &'a Schedule,
    /// What arrives in each tick, with its source and its target.
    arrivals: BTreeMap<u64, Vec<(usize, usize, Packet)>>,
    /// For each source and target: when the last packet of each of their two connections arrives,
    /// and in which round that connection was made.
    last: Vec<[(u64, u64); 2]>,
    /// For each source and target: when the target's connection ends.
    ends: Vec<u64>,
}

impl<'a, Packet: Carried> Network<'a, Packet> {
    pub fn new(schedule: &'a Schedule, random: &mut Rng) -> Self {
        let (hosts, ranks) = (&schedule.hosts, schedule.hosts.len());
        let (last, ends) = (vec![[(0, 0); 2]; ranks * ranks], vec![u64::MAX; ranks * ranks]);
        let mut network = Self { schedule, arrivals: BTreeMap::new(), last, ends };
        for (one, other) in (0..ranks).flat_map(|one| (0..one).map(move |other| (one, other))) {
            let (here, there) = (hosts[one], hosts[other]);
            let silent = schedule
                .faults
                .iter()
                .filter(|it| it.blocks(here, there) || it.blocks(there, here));
            let ends = silent.filter_map(|fault| {
                Some(fault.start + schedule.give_up + random.u64(..500))
                    .filter(|&end| end < fault.end)
            });
            if let Some(end) = ends.min() {
                for (source, target) in [(one, other), (other, one)] {
                    let end = end + random.u64(..300);
                    network.ends[source * ranks + target] = end;
                    network.arrivals.entry(end / TICK).or_default().push((
                        source,
                        target,
                        Packet::END,
                    ));
                }
            }
        }
        network
    }

    pub fn send(&mut self, now: u64, source: usize, target: usize, packet: Packet) {
        let Schedule { hosts, faults, .. } = self.schedule;
        let (here, there, pair) = (hosts[source], hosts[target], source * hosts.len() + target);
        let (mut sent, mut pause) = (now, FIRST_RETRY);
        while faults.iter().any(|fault| fault.is_active(sent) && fault.blocks(here, there)) {
            if sent >= self.ends[pair] {
                sent = u64::MAX / 2;
                break;
            }
            (sent, pause) = (sent + pause, 2 * pause);
        }
        // A delay is a queue, so a packet that is sent after it has ended does not overtake.
        let delayed = faults.iter().map(|fault| match fault.kind {
            Kind::Delay { host, by }
                if sent >= fault.start && (here == host) != (there == host) =>
            {
                sent.min(fault.end) + by
            }
            _ => 0,
        });
        let (connection, round) = packet.link().map_or((0, 0), |round| (1, round));
        let (last, made) = &mut self.last[pair][connection];
        if mem::replace(made, round) != round {
            *last = 0;
        }
        *last = (delayed.fold(sent, u64::max) + TICK).max(*last);
        if *last / TICK < self.ends[pair] / TICK {
            self.arrivals.entry(*last / TICK).or_default().push((source, target, packet));
        }
    }

    pub fn arrivals(&mut self, now: u64) -> Vec<(usize, usize, Packet)> {
        self.arrivals.remove(&(now / TICK)).unwrap_or_default()
    }
}
