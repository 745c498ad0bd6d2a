//! The proxy's logic, as a state machine without I/O or a clock. The `handle_*` methods take what
//! has happened, and `poll_action` says what to do.
//!
//! Most of it concerns peers that leave. The control channel and the link each notice that, in
//! either order. A peer is declared gone only when its last puts are in, because kernels then stop
//! waiting for it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ferry_bootstrap::Departure;
use ferry_core::abi::{self, Command};

use crate::driver::{Event, Put};

/// A GPU cannot wake its proxy, which therefore spins for this long after a command, and then naps.
const SPIN: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(100);
/// When only one of the link and the control channel has seen a peer leave, the proxy waits this
/// long for the other.
const SETTLE: Duration = Duration::from_millis(750);
const LONG_SLEEP: Duration = Duration::from_secs(3600);

/// What the state machine has to know of its rank.
#[derive(Clone, Debug)]
pub struct Config {
    pub peers: Vec<usize>,
    pub wire_bytes: u64,
    pub signals: usize,
    /// Whether the rank rings the doorbell after a command, as only a CPU rank can.
    pub is_woken: bool,
    /// See `Driver::reports_ends`.
    pub reports_ends: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Post(Put),
    Raise {
        peer: usize,
        signal: u32,
    },
    /// The puts of the first so many commands have been sent.
    Complete(u64),
    /// The peer will raise no more signals.
    Gone(usize),
    /// Puts to or from the peer are lost, and it is not known to have left.
    Broken {
        peer: usize,
        cause: String,
    },
    /// The link as a whole has failed, with this cause.
    Fail(String),
}

/// What is known of a peer that is leaving.
#[derive(Debug)]
struct Leaving {
    /// When it was first seen to be leaving, or when its last put arrived if that is later.
    since: Instant,
    /// Whether the control channel has reported it.
    is_announced: bool,
    /// Whether more of its puts may be on their way.
    is_awaited: bool,
    /// Whether it has closed its group in good order.
    has_closed: bool,
    /// Why the link to it broke, if it did.
    cause: Option<String>,
}

impl Leaving {
    /// When to stop waiting for it. The last puts of a peer that has closed may take any time.
    fn due(&self) -> Option<Instant> {
        (!(self.has_closed && self.is_awaited)).then(|| self.since + SETTLE)
    }
}

/// The proxy's state machine: which puts are still under way, and which peers are leaving.
#[derive(Debug)]
pub struct Machine {
    config: Config,
    completed: u64,
    /// The commands after the first `completed`: each one's peer, or `None` once its put has been
    /// sent.
    pending: VecDeque<Option<usize>>,
    leaving: BTreeMap<usize, Leaving>,
    last_command: Instant,
    actions: VecDeque<Action>,
    /// The peers that are gone. They stay in `config`, so a command for one is dropped but is no
    /// error.
    gone: Vec<usize>,
}

impl Machine {
    pub fn new(mut config: Config, now: Instant) -> Self {
        config.peers.sort_unstable();
        let (pending, leaving, actions, gone) = Default::default();
        Self { config, completed: 0, pending, leaving, last_command: now, actions, gone }
    }

    /// The number of the next command to read from the queue.
    pub fn next_command(&self) -> u64 {
        self.completed + self.pending.len() as u64
    }

    /// The peer of the oldest put that has not left.
    pub fn bottleneck(&self) -> Option<usize> {
        self.pending.front().copied().flatten()
    }

    /// Whether the command may be taken now. One that must arrive in order waits for all earlier
    /// puts.
    pub fn accepts(&self, command: &Command) -> bool {
        command.tag & abi::TAG_IN_ORDER == 0 || self.pending.is_empty()
    }

    /// Takes the next command, which [`Machine::accepts`] must have accepted.
    pub fn handle_command(&mut self, command: &Command, now: Instant) {
        let Command { from, to, bytes, signal, tag } = *command;
        let peer = (tag % abi::TAG_IN_ORDER) as usize;
        let put = Put {
            number: self.next_command(),
            peer,
            from,
            to,
            bytes,
            signal,
            is_in_order: tag & abi::TAG_IN_ORDER != 0,
        };
        let is_valid = self.config.peers.binary_search(&peer).is_ok()
            && from.max(to).checked_add(bytes).is_some_and(|end| end <= self.config.wire_bytes)
            && (signal as usize) < self.config.signals;
        let is_posted = is_valid && !self.gone.contains(&peer);
        if is_posted {
            self.actions.push_back(Action::Post(put));
        } else if !is_valid {
            self.actions.push_back(Action::Fail(format!(
                "a kernel posted {put:?}; this is a bug in Ferry"
            )));
        }
        self.last_command = now;
        self.pending.push_back(is_posted.then_some(peer));
        self.advance();
    }

    pub fn handle_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Sent(number) => {
                // A put to a peer that is gone has been counted as completed already.
                let index = number.checked_sub(self.completed);
                index.and_then(|index| self.pending.get_mut(index as usize)).map(Option::take);
                self.advance();
            }
            Event::Arrived { peer, signal } if signal as usize >= self.config.signals => {
                let cause = format!(
                    "rank {peer} raised signal {signal}, and there are {}",
                    self.config.signals
                );
                self.actions.push_back(Action::Fail(cause));
            }
            Event::Arrived { peer, signal } => {
                self.leaving.entry(peer).and_modify(|leaving| leaving.since = now);
                self.actions.push_back(Action::Raise { peer, signal });
            }
            Event::Busy => {}
            Event::Ended { peer, is_last } => {
                self.note(peer, now, |leaving| leaving.is_awaited &= !is_last)
            }
            Event::Broken { peer, cause } => self.note(peer, now, |leaving| {
                leaving.is_awaited = false;
                leaving.cause.get_or_insert(cause);
            }),
        }
    }

    /// The control channel says that a peer has left. A peer that has failed keeps its connections
    /// open, so their end is not awaited.
    pub fn handle_departure(&mut self, peer: usize, departure: &Departure, now: Instant) {
        self.note(peer, now, |leaving| {
            leaving.is_announced = true;
            leaving.is_awaited &= !matches!(departure, Departure::Failed(_));
            leaving.has_closed = matches!(departure, Departure::Closed);
        });
    }

    /// A poll of the driver has found nothing. The poll must have begun after the last
    /// [`Machine::handle_departure`], so that it would have found that peer's puts.
    pub fn handle_quiet(&mut self, now: Instant) {
        let is_settled = |_: &usize, leaving: &mut Leaving| {
            leaving.is_announced && !leaving.is_awaited
                || leaving.due().is_some_and(|due| now >= due)
        };
        while let Some((peer, leaving)) = { self.leaving.extract_if(.., is_settled).next() } {
            // A link breaks when its peer dies, and then the death is the cause.
            let cause = leaving.cause.filter(|_| !leaving.is_announced);
            self.actions.extend(cause.map(|cause| Action::Broken { peer, cause }));
            self.actions.push_back(Action::Gone(peer));
            self.gone.push(peer);
            self.pending.iter_mut().for_each(|to| _ = to.take_if(|to| *to == peer));
            self.advance();
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// How long an idle proxy may sleep. Zero means that it spins.
    pub fn sleep_limit(&self, now: Instant) -> Duration {
        let longest = match self.config.is_woken {
            true => LONG_SLEEP,
            false if now < self.last_command + SPIN => Duration::ZERO,
            false => NAP,
        };
        let due = self
            .leaving
            .values()
            .filter_map(|leaving| Some(leaving.due()?.saturating_duration_since(now)));
        due.fold(longest, Duration::min)
    }

    fn note(&mut self, peer: usize, now: Instant, change: impl FnOnce(&mut Leaving)) {
        if !self.gone.contains(&peer) {
            let new = Leaving {
                since: now,
                is_announced: false,
                is_awaited: self.config.reports_ends,
                has_closed: false,
                cause: None,
            };
            change(self.leaving.entry(peer).or_insert(new));
        }
    }

    fn advance(&mut self) {
        let before = self.completed;
        while self.pending.pop_front_if(|peer| peer.is_none()).is_some() {
            self.completed += 1;
        }
        if self.completed > before {
            self.actions.push_back(Action::Complete(self.completed));
        }
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn machine(reports_ends: bool) -> (Machine, Instant) {
        let config = Config {
            peers: vec![7, 3],
            wire_bytes: 100,
            signals: 4,
            is_woken: false,
            reports_ends,
        };
        let now = Instant::now();
        (Machine::new(config, now), now)
    }

    fn command(tag: u32) -> Command {
        Command { from: 90, to: 0, bytes: 10, signal: 3, tag: 5 << abi::TAG_LAP_SHIFT | tag }
    }

    fn actions(machine: &mut Machine) -> Vec<Action> {
        std::iter::from_fn(|| machine.poll_action())
            .filter(|action| !matches!(action, Action::Post(_)))
            .collect()
    }

    #[gtest]
    fn commands_complete_in_order_whatever_order_they_leave_in() {
        let (mut machine, now) = machine(false);
        [3, 7, 3].iter().for_each(|&peer| machine.handle_command(&command(peer), now));
        let first =
            Put { number: 0, peer: 3, from: 90, to: 0, bytes: 10, signal: 3, is_in_order: false };
        expect_eq!(machine.poll_action(), Some(Action::Post(first)));
        let in_order = command(3 | abi::TAG_IN_ORDER);
        for (number, expected) in
            [(1, vec![]), (0, vec![Action::Complete(2)]), (2, vec![Action::Complete(3)])]
        {
            expect_true!(machine.accepts(&command(3)) && !machine.accepts(&in_order));
            machine.handle_event(Event::Sent(number), now);
            expect_eq!(actions(&mut machine), expected);
        }
        expect_true!(machine.accepts(&in_order));
    }

    #[gtest]
    fn nothing_out_of_bounds_is_passed_on() {
        let good = command(3);
        for bad in [
            command(4),
            Command { bytes: 11, ..good },
            Command { to: u64::MAX, ..good },
            Command { signal: 4, ..good },
        ] {
            let (mut machine, now) = machine(false);
            machine.handle_command(&bad, now);
            expect_that!(machine.poll_action(), some(pat!(Action::Fail(anything()))));
        }
        let (mut machine, now) = machine(false);
        machine.handle_event(Event::Arrived { peer: 3, signal: 4 }, now);
        expect_eq!(
            actions(&mut machine),
            [Action::Fail("rank 3 raised signal 4, and there are 4".to_owned())]
        );
    }

    #[gtest]
    fn a_departure_does_not_overtake_the_last_puts() {
        let (mut machine, now) = machine(true);
        machine.handle_command(&command(3), now);
        machine.handle_departure(3, &Departure::Closed, now);
        machine.handle_quiet(now + 9 * SETTLE);
        expect_eq!(machine.sleep_limit(now + 9 * SETTLE), NAP);
        let now = now + 9 * SETTLE;
        machine.handle_event(Event::Arrived { peer: 3, signal: 1 }, now);
        expect_eq!(actions(&mut machine), [Action::Raise { peer: 3, signal: 1 }]);
        machine.handle_event(Event::Ended { peer: 3, is_last: true }, now + SETTLE);
        machine.handle_quiet(now + SETTLE);
        expect_eq!(actions(&mut machine), [Action::Gone(3), Action::Complete(1)]);
        machine.handle_command(&command(3), now);
        expect_eq!(machine.poll_action(), Some(Action::Complete(2)));
    }

    #[gtest]
    fn a_broken_link_is_the_cause_unless_its_peer_has_died() {
        let (mut machine, now) = machine(false);
        for peer in [3, 7] {
            machine.handle_event(Event::Broken { peer, cause: format!("to {peer}") }, now);
        }
        machine.handle_departure(7, &Departure::Died, now + SETTLE / 2);
        machine.handle_quiet(now + SETTLE / 2);
        expect_eq!(actions(&mut machine), [Action::Gone(7)]);
        machine.handle_quiet(now + SETTLE);
        expect_eq!(
            actions(&mut machine),
            [Action::Broken { peer: 3, cause: "to 3".to_owned() }, Action::Gone(3)]
        );
    }

    #[gtest]
    fn it_spins_for_a_second_after_a_command_unless_it_is_woken() {
        let (mut machine, now) = machine(false);
        machine.handle_command(&command(3), now + 5 * SPIN);
        let limits = [5999, 6000]
            .map(|milliseconds| machine.sleep_limit(now + Duration::from_millis(milliseconds)));
        expect_eq!(limits, [Duration::ZERO, Duration::from_micros(100)]);
        machine.config.is_woken = true;
        expect_eq!(machine.sleep_limit(now), LONG_SLEEP);
    }
}
