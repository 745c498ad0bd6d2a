//! Finding a slow rank, from the counts of how long each rank has waited for each other.

use std::time::Duration;

use ferry_core::Result;
use ferry_executor::CaptureGuard;

use crate::group::Group;

/// A shorter delay is taken for noise.
const LEAST_DELAY: Duration = Duration::from_millis(1);

/// The rank that has kept the others waiting. [`Group::straggler`] returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Straggler {
    #[allow(missing_docs)]
    pub rank: usize,
    /// How much longer some rank has waited for this one than this one has for any other.
    pub delay: Duration,
}

impl Group {
    /// Waits for the device, and returns for how long this rank's calls, in both modes, have waited
    /// for each peer since it joined. Graph replays count too.
    ///
    /// The counts are sampled while a call waits, so they miss the first tens of microseconds of each
    /// wait. A rank that waits for several peers at once may count the time for only some of them.
    pub fn waits(&self) -> Result<Vec<Duration>> {
        let traffic = self.state.window.traffic()?;
        Ok(traffic.waited_ns[..self.ranks()].iter().copied().map(Duration::from_nanos).collect())
    }

    /// Names the rank that has kept the others waiting since the last call of this, if one stands
    /// out. All ranks call it together, and get the same answer. It waits for the calls of all ranks.
    pub fn straggler(&mut self) -> Result<Option<Straggler>> {
        let device = self.device().clone();
        let _guard = CaptureGuard::take(&device);
        self.pause("straggler")?;
        let waits = self.waits()?;
        self.waits_compared.resize(waits.len(), Duration::ZERO);
        let since = waits.iter().zip(&self.waits_compared).map(|(now, then)| *now - *then);
        let own: Vec<(usize, Duration)> = since.enumerate().filter(|it| !it.1.is_zero()).collect();
        self.waits_compared = waits;
        self.state.meet("straggler", |bootstrap| {
            // Each rank learns only who has waited for it, so no message grows with ranks squared.
            let waiters = bootstrap.exchange(&own)?;
            let longest = |waits: &[(usize, Duration)]| waits.iter().map(|it| it.1).max();
            let own = [&waiters, &own].map(|waits| longest(waits).unwrap_or_default());
            let all = bootstrap.all_gather(&own)?;
            Ok(straggler_among(bootstrap.present().iter().map(|&rank| (rank, all[rank]))))
        })
    }

    /// Keeps the waits for the old processes of `ranks` from counting against the new.
    pub(crate) fn forget_waits_for(&mut self, ranks: &[usize]) -> Result<()> {
        let waits = self.waits()?;
        self.waits_compared.resize(waits.len(), Duration::ZERO);
        ranks.iter().for_each(|&rank| self.waits_compared[rank] = waits[rank]);
        Ok(())
    }
}

/// Takes each rank with the longest that any peer has waited for it, and the longest that it has
/// waited for any peer.
///
/// A rank that only passes a delay on, as a forwarder does, has waited as long as it was waited for.
/// So has each rank of a group in which all are late in turn.
fn straggler_among(
    ranks: impl Iterator<Item = (usize, [Duration; 2])> + Clone,
) -> Option<Straggler> {
    let longest = ranks.clone().map(|(_, [awaited, _])| awaited).max()?;
    let delays = ranks
        .map(|(rank, [awaited, waited])| Straggler { rank, delay: awaited.saturating_sub(waited) });
    delays.max_by_key(|it| it.delay).filter(|it| it.delay >= LEAST_DELAY.max(longest / 2))
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    fn named(milliseconds: &[[u64; 2]]) -> Option<(usize, u128)> {
        let ranks = milliseconds.iter().map(|rank| rank.map(Duration::from_millis)).enumerate();
        straggler_among(ranks).map(|it| (it.rank, it.delay.as_millis()))
    }

    #[gtest]
    fn the_start_of_a_chain_of_waits_is_named() {
        expect_eq!(named(&[[2, 104], [104, 101], [101, 3]]), Some((2, 98)));
    }

    #[gtest]
    fn nobody_is_named_if_all_wait_alike_or_hardly_at_all() {
        expect_eq!(named(&[[100, 90], [90, 100], [110, 80]]), None);
        expect_eq!(named(&[[0, 0], [0, 0]]), None);
    }
}
