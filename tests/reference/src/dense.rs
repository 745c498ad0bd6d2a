//! Dense routing, in which a token has a value for every expert instead of top-k ids.

use crate::{Routing, Token};

impl Routing {
    /// `[tokens, experts]` for one rank: `value` of each token and each of its experts, and zeros
    /// elsewhere.
    pub fn by_expert<T: Clone + Default>(
        &self,
        rank: usize,
        value: impl Fn(Token, usize) -> T,
    ) -> Vec<T> {
        let mut table = vec![T::default(); self.token_count(rank) * self.experts()];
        for token in self.tokens(rank) {
            for expert in self.experts_of(token) {
                table[token.index * self.experts() + expert] = value(token, expert);
            }
        }
        table
    }

    /// The ids that are gathered from this routing's map: each token's experts in ascending order,
    /// and then -1.
    pub fn gathered_from_map(&self) -> Self {
        self.with_slots(|token| {
            let mut ids = self.ascending_experts(token);
            ids.resize(self.topk(), -1);
            ids
        })
    }

    /// The ids that are gathered from this routing's own. A token's experts are sorted among the
    /// slots that first name one, a slot that repeats one is -1, and every other id stays.
    pub fn gathered_from_ids(&self) -> Self {
        self.with_slots(|token| {
            let given = &self.ids(token.rank)[token.index * self.topk()..][..self.topk()];
            let mut experts = self.ascending_experts(token).into_iter();
            let id = |slot: usize| match self.expert(token, slot) {
                None => given[slot],
                Some(_) if given[..slot].contains(&given[slot]) => -1,
                Some(_) => experts.next().expect("each first slot has an expert of its own"),
            };
            (0..self.topk()).map(id).collect()
        })
    }

    fn ascending_experts(&self, token: Token) -> Vec<i64> {
        let mut ids: Vec<_> = self.experts_of(token).into_iter().map(|id| id as i64).collect();
        ids.sort_unstable();
        ids
    }

    fn with_slots(&self, slots: impl Fn(Token) -> Vec<i64>) -> Self {
        let ids = (0..self.ranks()).map(|rank| self.tokens(rank).flat_map(&slots).collect());
        Self::new(self.experts(), self.topk(), ids.collect())
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn gathering_sorts_the_experts_and_names_each_once() {
        let routing = Routing::new(4, 5, vec![vec![3, -1, 3, 9, 0]]);
        expect_eq!(routing.by_expert(0, |_, expert| expert + 1), [1, 0, 0, 4]);
        expect_eq!(routing.gathered_from_map().ids(0).to_vec(), [0, 3, -1, -1, -1]);
        expect_eq!(routing.gathered_from_ids().ids(0).to_vec(), [0, -1, -1, 9, 3]);
    }
}
