//! Pinging the path to one peer.
//!
//! Times here are those of the rank's own clock, which stands still while its process is stopped.

use std::time::Duration;

/// The periods that follow from a group's timeout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Periods {
    /// Between two pings of a peer.
    pub(crate) ping: Duration,
    /// A ping that is unanswered for this long makes the path stalled. It is well below the 30 s
    /// after which a silent connection ends, so that the other ranks see a host stall before one of
    /// them loses it.
    pub(crate) stall: Duration,
    /// How long a stall is remembered: two timeouts, unless that is over 80 s. TCP backs off, so an
    /// accusation that was sent during a stall can arrive long after the stall has ended.
    pub(crate) memory: Duration,
    /// A ping that is unanswered for this long makes the path cut.
    pub(crate) cut: Duration,
}

impl Periods {
    pub(crate) fn of(timeout: Duration) -> Self {
        // A busy host may delay an answer, however short the timeout is.
        let cut = timeout.max(Duration::from_secs(1));
        let stall = (cut / 4).min(Duration::from_secs(10));
        Self { ping: (cut / 12).min(Duration::from_millis(500)), stall, memory: 8 * stall, cut }
    }

    /// The periods for a newcomer, for which a healthy group must not pause long.
    pub(crate) fn for_newcomer(self) -> Self {
        let Self { ping, cut, .. } = Self::of(Duration::ZERO);
        Self { ping, cut, ..self }
    }
}

/// The path to one peer. It has at most one ping under way, so a stopped peer's socket never fills.
#[derive(Debug, Default)]
pub(crate) struct Path {
    last_ping: Option<Duration>,
    is_unanswered: bool,
    last_stalled: Option<Duration>,
    /// Whether the connection has ended.
    pub(crate) has_ended: bool,
}

impl Path {
    /// Whether to send a ping now. If so, it counts as sent.
    pub(crate) fn take_ping(&mut self, now: Duration, periods: &Periods) -> bool {
        let is_due = !self.is_unanswered
            && !self.has_ended
            && self.last_ping.is_none_or(|sent| now - sent >= periods.ping);
        if is_due {
            (self.last_ping, self.is_unanswered) = (Some(now), true);
        }
        is_due
    }

    pub(crate) fn handle_answer(&mut self) {
        self.is_unanswered = false;
    }

    /// For how long the peer has owed an answer.
    pub(crate) fn silence(&self, now: Duration) -> Duration {
        let sent = self.last_ping.filter(|_| self.is_unanswered && !self.has_ended);
        sent.map_or(Duration::ZERO, |sent| now - sent)
    }

    /// Whether the path is stalled or has lately been. It must be asked often, to notice a stall.
    pub(crate) fn has_stalled(&mut self, now: Duration, periods: &Periods) -> bool {
        if self.silence(now) >= periods.stall {
            self.last_stalled = Some(now);
        }
        self.last_stalled.is_some_and(|last| now - last < periods.memory)
    }

    /// Like `has_stalled`, but for a while longer: until the peers that saw the same stall have
    /// stopped reporting it.
    pub(crate) fn remembers_stall(&self, now: Duration, periods: &Periods) -> bool {
        self.last_stalled.is_some_and(|last| now - last < periods.memory * 3 / 2)
    }

    pub(crate) fn is_cut(&self, now: Duration, periods: &Periods) -> bool {
        self.has_ended || self.silence(now) >= periods.cut
    }
}
