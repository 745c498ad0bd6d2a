//! When a put leaves and arrives on a modelled link. It has no clock of its own.

use std::time::{Duration, Instant};

/// The rate and the latency of a modelled link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkModel {
    /// What each rank's port carries in each direction, in megabits a second.
    pub megabits: u32,
    /// The time that a put without bytes takes to arrive, in nanoseconds.
    pub latency_ns: u32,
}

impl LinkModel {
    /// An NDR InfiniBand port for each rank.
    pub const DEFAULT: Self = Self { megabits: 400_000, latency_ns: 5_000 };

    pub(super) fn latency(self) -> Duration {
        Duration::from_nanos(self.latency_ns.into())
    }

    pub(super) fn time_for(self, bytes: u64) -> Duration {
        Duration::from_nanos((bytes * 8000).div_ceil(self.megabits.into()))
    }
}

/// One direction of a rank's port, which carries puts one after another.
#[derive(Default)]
pub(super) struct Port {
    busy_until: Option<Instant>,
}

impl Port {
    /// When the last byte of a put has passed, if the first could pass at `ready`. A put without bytes
    /// does not queue, because on verbs it has a queue pair of its own.
    pub(super) fn pass(&mut self, model: LinkModel, ready: Instant, bytes: u64) -> Instant {
        if bytes == 0 {
            return ready;
        }
        let end = self.busy_until.map_or(ready, |busy| busy.max(ready)) + model.time_for(bytes);
        *self.busy_until.insert(end)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn puts_queue_at_the_rate_and_empty_ones_overtake_them() {
        let (mut port, start) = (Port::default(), Instant::now());
        let mut pass = |ready_us, bytes| {
            let ready = start + Duration::from_micros(ready_us);
            (port.pass(LinkModel::DEFAULT, ready, bytes) - start).as_nanos()
        };
        expect_eq!(pass(0, 1_000_000), 20_000);
        expect_eq!(pass(1, 500_000), 30_000);
        expect_eq!(pass(2, 0), 2_000);
        expect_eq!(pass(100, 50), 100_001);
    }
}
