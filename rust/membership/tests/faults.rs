//! Seeded groups and their faults. Times are milliseconds.

use fastrand::Rng;
use ferry_membership::Ranks;

use crate::network::TICK;

pub const TIMEOUT: u64 = 3000;
/// The end of a fault that never ends.
pub const NEVER: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub enum Kind {
    /// The ranks are killed.
    Death(Ranks),
    /// The ranks' processes are stopped.
    Stop(Ranks),
    /// The ranks' callers are busy elsewhere, but their control channels answer.
    Busy(Ranks),
    /// A host's packets are lost, except in the directions that are true.
    Outage { host: usize, sends: bool, receives: bool },
    /// All packets to and from a host take this much longer.
    Delay { host: usize, by: u64 },
    /// These hosts reach only each other.
    Split(Ranks),
    /// The packets from one host to another are lost, and perhaps those back too.
    Path { from: usize, to: usize, is_both_ways: bool },
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub seed: u64,
    /// The host of each rank.
    pub hosts: Vec<usize>,
    pub needs_majority: bool,
    pub faults: Vec<Fault>,
    /// How long TCP retries before it ends a connection. With the default timeout, that is sooner
    /// than the timeout.
    pub give_up: u64,
}

impl Fault {
    pub fn is_active(&self, now: u64) -> bool {
        (self.start..self.end).contains(&now)
    }

    /// Whether it loses the packets from one host to another.
    pub fn blocks(&self, source: usize, target: usize) -> bool {
        match self.kind {
            _ if source == target => false,
            Kind::Outage { host, sends, receives } => {
                source == host && !sends || target == host && !receives
            }
            Kind::Split(ref side) => side.contains(&source) != side.contains(&target),
            Kind::Path { from, to, is_both_ways } => {
                (source, target) == (from, to) || is_both_ways && (source, target) == (to, from)
            }
            _ => false,
        }
    }
}

impl Schedule {
    /// Later faults begin within two timeouts of the first, so many strike during a recovery.
    pub fn new(seed: u64, (fewest, most): (usize, usize)) -> Self {
        let random = &mut Rng::with_seed(seed);
        let ranks = random.usize(fewest..=most);
        let count = random.usize(1..=ranks.min(8).max(ranks / 8));
        let mut hosts: Vec<usize> = (0..ranks)
            .map(|rank| if rank < count { rank } else { random.usize(..count) })
            .collect();
        random.shuffle(&mut hosts);
        let first = random.u64(200..600);
        let mut faults: Vec<Fault> = Vec::new();
        let mut host = random.usize(..count);
        for index in 0..random.usize(1..=4) {
            // Faults often return to the same host, as when a link flaps.
            if random.u8(..3) == 0 {
                host = random.usize(..count);
            }
            let start = first
                + match random.u8(..4) {
                    _ if index == 0 => 0,
                    0 => random.u64(..800),
                    1 => random.u64(TIMEOUT..TIMEOUT + 1200),
                    _ => random.u64(..2 * TIMEOUT),
                };
            let length = match random.u8(..6) {
                0 => NEVER,
                1 => random.u64(..TIMEOUT),
                2 | 3 => random.u64(TIMEOUT - 600..TIMEOUT + 1200),
                _ => random.u64(..3 * TIMEOUT),
            };
            let kind = Self::kind(random, &hosts, host, count);
            let end = match kind {
                Kind::Death(_) => NEVER,
                // A delay that lasted would slow every step, and so has no bound on the time.
                Kind::Delay { .. } => start + length.min(3 * TIMEOUT),
                _ => start.saturating_add(length),
            };
            faults.push(Fault { kind, start, end });
        }
        let give_up = if random.u8(..4) == 0 { 2 * TIMEOUT / 3 } else { 10 * TIMEOUT };
        Self { seed, hosts, needs_majority: random.bool(), faults, give_up }
    }

    fn kind(random: &mut Rng, hosts: &[usize], host: usize, count: usize) -> Kind {
        let on_host: Vec<usize> = (0..hosts.len()).filter(|&rank| hosts[rank] == host).collect();
        let ranks = match random.bool() {
            true => on_host.into_iter().collect(),
            false => random.choice(on_host).into_iter().collect(),
        };
        match random.u8(..10) {
            0 => Kind::Death(ranks),
            1 | 2 => Kind::Stop(ranks),
            3 => Kind::Busy(ranks),
            4 => Kind::Outage { host, sends: false, receives: false },
            5 | 6 => {
                let sends = random.bool();
                Kind::Outage { host, sends, receives: !sends }
            }
            7 => Kind::Delay { host, by: random.u64(..TIMEOUT + 500) },
            8 => Kind::Split(
                (0..count).filter(|&other| other == host || random.u8(..4) == 0).collect(),
            ),
            _ => Kind::Path { from: host, to: random.usize(..count), is_both_ways: random.bool() },
        }
    }

    /// Whether `rank` is dead or stopped, and whether its caller is busy.
    pub fn condition(&self, rank: usize, now: u64) -> (bool, bool) {
        let active = || self.faults.iter().filter(|it| it.is_active(now)).map(|it| &it.kind);
        let is_halted = active().any(|kind| match kind {
            Kind::Death(ranks) | Kind::Stop(ranks) => ranks.contains(&rank),
            _ => false,
        });
        (is_halted, active().any(|kind| matches!(kind, Kind::Busy(ranks) if ranks.contains(&rank))))
    }

    /// The ranks that die in this tick.
    pub fn deaths(&self, now: u64) -> impl Iterator<Item = usize> {
        let begun = self.faults.iter().filter(move |it| it.start.next_multiple_of(TICK) == now);
        let dead = begun
            .filter_map(|it| if let Kind::Death(ranks) = &it.kind { Some(ranks) } else { None });
        dead.flatten().copied()
    }

    /// The ranks of the hosts that no fault touches, if those are most of the hosts.
    pub fn healthy_majority(&self) -> Ranks {
        let mut touched = Ranks::new();
        for fault in &self.faults {
            match &fault.kind {
                Kind::Death(ranks) | Kind::Stop(ranks) | Kind::Busy(ranks) => {
                    touched.extend(ranks.iter().map(|&rank| self.hosts[rank]));
                }
                Kind::Outage { host, .. } | Kind::Delay { host, .. } => touched.extend([host]),
                Kind::Split(side) => touched.extend(side),
                Kind::Path { from, to, .. } => touched.extend([from, to]),
            }
        }
        let is_minority =
            2 * touched.len() < self.hosts.iter().collect::<std::collections::BTreeSet<_>>().len();
        (0..self.hosts.len())
            .filter(|&rank| is_minority && !touched.contains(&self.hosts[rank]))
            .collect()
    }

    /// The hosts at the ends of a path, if its failure is the only fault.
    pub fn single_path(&self) -> Option<[usize; 2]> {
        match self.faults[..] {
            [Fault { kind: Kind::Path { from, to, .. }, .. }] => Some([from, to]),
            _ => None,
        }
    }

    /// When the last fault has begun, or has ended if it ever does. A delay ends as its queue
    /// drains.
    pub fn last_change(&self) -> u64 {
        let last = |fault: &Fault| match (&fault.kind, fault.end) {
            (_, NEVER) => fault.start,
            (Kind::Delay { by, .. }, end) => end + by,
            (_, end) => end,
        };
        self.faults.iter().map(last).max().unwrap_or(0)
    }
}
