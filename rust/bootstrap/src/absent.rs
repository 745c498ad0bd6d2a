//! The ranks without which a group starts.

use std::collections::BTreeMap;
use std::iter;

/// For each absent rank, the rank that stands for its node: a present one, or else an absent one
/// that stands for itself.
pub(crate) type Absent = BTreeMap<usize, usize>;

/// Checks what `rank` has declared with `Rendezvous::without`, and follows each chain of ranks that
/// are beside each other to its end.
pub(crate) fn resolve(declared: &Absent, rank: usize, ranks: usize) -> Result<Absent, String> {
    if let Some(other) = declared.keys().chain(declared.values()).find(|&&other| other >= ranks) {
        return Err(format!("its absent ranks name rank {other}, but the group has {ranks} ranks"));
    }
    if declared.contains_key(&rank) {
        return Err("it has declared itself absent".to_owned());
    }
    let beside = |rank: &usize| *declared.get(rank).unwrap_or(rank);
    let resolve = |&absent: &usize| {
        let mut chain = iter::successors(Some(absent), |rank| Some(beside(rank))).take(ranks);
        let end = chain.find(|rank| beside(rank) == *rank).ok_or_else(|| {
            format!(
                "absent rank {absent} has no node, as the ranks that it is beside form a circle; \
                 the first rank of an absent node must be beside itself"
            )
        })?;
        Ok((absent, end))
    };
    declared.keys().map(resolve).collect()
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn chains_end_at_a_present_rank_or_at_the_first_of_an_absent_node() {
        let declared = [(2, 1), (3, 2), (4, 4), (5, 4), (6, 5)].into();
        expect_eq!(resolve(&declared, 0, 7), Ok([(2, 1), (3, 1), (4, 4), (5, 4), (6, 4)].into()));
    }

    #[gtest]
    fn declarations_that_mean_nothing_are_refused() {
        for (declared, cause) in [
            (Absent::from([(4, 0)]), "rank 4, but the group has 4"),
            ([(1, 9)].into(), "rank 9, but the group has 4"),
            ([(0, 1)].into(), "itself absent"),
            ([(1, 2), (2, 1)].into(), "form a circle"),
        ] {
            expect_that!(resolve(&declared, 0, 4), err(contains_substring(cause)));
        }
    }
}
