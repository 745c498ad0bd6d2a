//! Weighing sets of ranks by their hosts, since a fault usually takes a whole host.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::report::Ranks;

/// The host of each rank.
#[derive(Debug)]
pub(crate) struct Hosts(pub(crate) Vec<usize>);

impl Hosts {
    /// The group's ranks, less `masked`.
    pub(crate) fn all_but(&self, masked: &Ranks) -> impl Iterator<Item = usize> + Clone {
        (0..self.0.len()).filter(|rank| !masked.contains(rank))
    }

    /// On how many hosts `ranks` are.
    pub(crate) fn spanned_by(&self, ranks: impl IntoIterator<Item = usize>) -> usize {
        ranks.into_iter().map(|rank| self.0[rank]).collect::<BTreeSet<_>>().len()
    }

    /// Whether `is_in` picks the larger side of `whole`. That is the side on more hosts, or else
    /// the one with more ranks, or else the one with the lowest rank. So two sides that have no
    /// rank in common are never both the larger.
    pub(crate) fn is_larger_side(
        &self,
        whole: impl Iterator<Item = usize>,
        is_in: impl Fn(&usize) -> bool,
    ) -> bool {
        let (side, rest): (Vec<usize>, Vec<usize>) = whole.partition(is_in);
        let weight = |ranks: &[usize]| {
            let lowest = ranks.iter().min().copied();
            (self.spanned_by(ranks.iter().copied()), ranks.len(), Reverse(lowest))
        };
        weight(&side) > weight(&rest)
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn hosts_count_before_ranks_and_the_lowest_rank_breaks_a_tie() {
        let is_larger = |hosts: &[usize], side: &[usize]| {
            Hosts(hosts.to_vec()).is_larger_side(0..hosts.len(), |rank| side.contains(rank))
        };
        expect_true!(is_larger(&[0, 0, 0, 1, 2], &[3, 4]));
        expect_false!(is_larger(&[0, 0, 0, 1, 2], &[0, 1, 2]));
        expect_true!(is_larger(&[0, 1, 1], &[1, 2]));
        expect_true!(is_larger(&[0, 1, 0, 1], &[0, 2]));
        expect_false!(is_larger(&[0, 1, 0, 1], &[1, 3]));
    }
}
