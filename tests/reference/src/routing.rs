//! Which experts every token of a group names, and where those experts live.

use std::ops::Range;

/// The items of `part` when `items` are split evenly and in order, the first parts taking the
/// remainder.
pub fn even_split(items: usize, parts: usize, part: usize) -> Range<usize> {
    let size = |part| items / parts + usize::from(part < items % parts);
    let begin = (0..part).map(size).sum();
    begin..begin + size(part)
}

/// One token of the group. Tokens sort as dispatched rows do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    /// Its source rank.
    pub rank: usize,
    /// Its row on that rank.
    pub index: usize,
}

/// The top-k ids of every rank.
#[derive(Clone, Debug)]
pub struct Routing {
    topk: usize,
    ids: Vec<Vec<i64>>,
    rank_of_expert: Vec<usize>,
}

impl Routing {
    /// `ids` has a row-major `[tokens, topk]` table for each rank. An id outside `0..experts` goes
    /// nowhere.
    pub fn new(experts: usize, topk: usize, ids: Vec<Vec<i64>>) -> Self {
        assert!(ids.iter().all(|table| table.len() % topk == 0), "a token needs {topk} ids");
        let ranks = ids.len();
        let rank_of_expert = (0..ranks)
            .flat_map(|rank| even_split(experts, ranks, rank).map(move |_| rank))
            .collect();
        Self { topk, ids, rank_of_expert }
    }

    /// What is left once some ranks are `masked`: they have no tokens, and the slots that name their
    /// experts are unused.
    #[must_use]
    pub fn without(&self, masked: &[usize]) -> Self {
        let rank_of = |id: i64| usize::try_from(id).ok().and_then(|id| self.rank_of_expert.get(id));
        let kept =
            |&id: &i64| if rank_of(id).is_some_and(|rank| masked.contains(rank)) { -1 } else { id };
        let table = |(rank, ids): (usize, &Vec<i64>)| match masked.contains(&rank) {
            true => Vec::new(),
            false => ids.iter().map(kept).collect(),
        };
        Self { ids: self.ids.iter().enumerate().map(table).collect(), ..self.clone() }
    }

    /// Ranks in the group.
    pub fn ranks(&self) -> usize {
        self.ids.len()
    }

    /// Experts in the group.
    pub fn experts(&self) -> usize {
        self.rank_of_expert.len()
    }

    /// Slots of a token.
    pub fn topk(&self) -> usize {
        self.topk
    }

    /// The ids of `rank`, as they were given.
    pub fn ids(&self, rank: usize) -> &[i64] {
        &self.ids[rank]
    }

    /// How many tokens start on `rank`.
    pub fn token_count(&self, rank: usize) -> usize {
        self.ids[rank].len() / self.topk
    }

    /// The tokens of `rank`, in order.
    pub fn tokens(&self, rank: usize) -> impl Iterator<Item = Token> + use<> {
        (0..self.token_count(rank)).map(move |index| Token { rank, index })
    }

    /// Every token, by rank and then by index.
    pub fn all_tokens(&self) -> impl Iterator<Item = Token> {
        (0..self.ranks()).flat_map(|rank| self.tokens(rank))
    }

    /// The experts that live on `rank`.
    pub fn local_experts(&self, rank: usize) -> Range<usize> {
        even_split(self.experts(), self.ranks(), rank)
    }

    /// The rank that `expert` lives on.
    pub fn rank_of(&self, expert: usize) -> usize {
        self.rank_of_expert[expert]
    }

    /// The expert that a slot names, if it names one.
    pub fn expert(&self, token: Token, slot: usize) -> Option<usize> {
        let id = self.ids[token.rank][token.index * self.topk + slot];
        usize::try_from(id).ok().filter(|&expert| expert < self.experts())
    }

    /// `(slot, expert)` for each slot that names an expert.
    pub fn routed_slots(&self, token: Token) -> impl Iterator<Item = (usize, usize)> {
        (0..self.topk).filter_map(move |slot| Some((slot, self.expert(token, slot)?)))
    }

    /// The experts that `token` reaches, once each, in the order of their first slots.
    pub fn experts_of(&self, token: Token) -> Vec<usize> {
        let mut experts = Vec::new();
        for (_, expert) in self.routed_slots(token) {
            if !experts.contains(&expert) {
                experts.push(expert);
            }
        }
        experts
    }

    /// Those of [`Routing::experts_of`] that live on `rank`.
    pub fn experts_on(&self, token: Token, rank: usize) -> Vec<usize> {
        self.experts_of(token).into_iter().filter(|&expert| self.rank_of(expert) == rank).collect()
    }

    /// Whether `token` goes to `rank`.
    pub fn reaches(&self, token: Token, rank: usize) -> bool {
        self.routed_slots(token).any(|(_, expert)| self.rank_of(expert) == rank)
    }

    /// The ranks that `token` goes to, in rank order.
    pub fn expert_ranks(&self, token: Token) -> Vec<usize> {
        (0..self.ranks()).filter(|&rank| self.reaches(token, rank)).collect()
    }

    /// The same ranks, in the order of the last slot that each serves.
    pub fn expert_ranks_by_slot(&self, token: Token) -> Vec<usize> {
        let mut ranks = self.expert_ranks(token);
        ranks.sort_by_key(|&rank| {
            self.routed_slots(token).filter(|&(_, expert)| self.rank_of(expert) == rank).max()
        });
        ranks
    }

    /// How many tokens `source` sends to `expert_rank`.
    pub fn tokens_sent(&self, source: usize, expert_rank: usize) -> usize {
        self.tokens(source).filter(|&token| self.reaches(token, expert_rank)).count()
    }

    /// The weight of the row that `token` has with `expert`: that of the first slot that names it,
    /// plus those of the later ones in order. `weights` has the token's `topk` weights.
    pub fn row_weight(&self, token: Token, expert: usize, weights: &[f32]) -> f32 {
        self.routed_slots(token)
            .filter(|&(_, named)| named == expert)
            .map(|(slot, _)| weights[slot])
            .reduce(|sum, weight| sum + weight)
            .unwrap_or(0.0)
    }

    /// `(token, slot, id)` of each id of `rank` that is neither -1 nor an expert.
    pub fn out_of_range(&self, rank: usize) -> Vec<(usize, usize, i64)> {
        let valid = -1..self.experts() as i64;
        (self.ids[rank].iter().enumerate())
            .filter(|(_, id)| !valid.contains(id))
            .map(|(flat, &id)| (flat / self.topk, flat % self.topk, id))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn the_first_parts_take_the_remainder() {
        let ranges = |items| (0..3).map(|part| even_split(items, 3, part)).collect::<Vec<_>>();
        expect_eq!(ranges(256), [0..86, 86..171, 171..256]);
        expect_eq!(ranges(2), [0..1, 1..2, 2..2]);
    }

    #[gtest]
    fn a_repeated_expert_is_reached_once_with_both_weights() {
        let routing = Routing::new(4, 5, vec![vec![3, -1, 0, 3, 4], vec![]]);
        let token = Token { rank: 0, index: 0 };
        expect_eq!(routing.experts_of(token), [3, 0]);
        expect_eq!(routing.expert_ranks(token), [0, 1]);
        expect_eq!(routing.expert_ranks_by_slot(token), [0, 1]);
        let other = Routing::new(4, 3, vec![vec![0, 3, 1], vec![]]);
        expect_eq!(other.expert_ranks_by_slot(token), [1, 0]);
        expect_eq!(routing.row_weight(token, 3, &[1.0, 2.0, 4.0, 8.0, 16.0]), 9.0);
        expect_eq!(routing.out_of_range(0), [(0, 4, 4)]);
    }
}
