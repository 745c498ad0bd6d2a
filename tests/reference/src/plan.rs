//! Which token each dispatched row is. Rows always arrive by source rank, then by source token.

use crate::{Routing, Token};

/// What a rank receives at one row per token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankPlan {
    /// The token of each row.
    pub rows: Vec<Token>,
    /// `[ranks]`: the rows from sources up to and including each.
    pub source_end: Vec<i32>,
    /// `[rows, topk]`: each slot's expert, counted from the rank's first, or -1 if it is not here.
    pub local_ids: Vec<i64>,
    /// `[local experts]`: the tokens that reach each.
    pub rows_per_expert: Vec<i32>,
}

impl RankPlan {
    /// The row that holds `token`.
    pub fn row_of(&self, token: Token) -> Option<usize> {
        self.rows.binary_search(&token).ok()
    }
}

/// A token's row with one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertRow {
    /// The token whose data the row holds.
    pub token: Token,
    /// The expert, counted over the whole group.
    pub expert: usize,
}

/// What a rank receives at one row per token and local expert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertPlan {
    /// Each expert's rows, padded with `None` to a multiple of the alignment.
    pub rows: Vec<Option<ExpertRow>>,
    /// `[local experts + 1]`: where each expert's rows begin, and where the last one's padding ends.
    pub expert_begin: Vec<i32>,
}

impl ExpertPlan {
    /// Keeps only the first `rows` rows, padding included. Returns the others that hold a token.
    pub fn drop_overflow(&mut self, rows: usize) -> Vec<ExpertRow> {
        for begin in &mut self.expert_begin {
            *begin = (*begin).min(rows as i32);
        }
        self.rows.drain(rows.min(self.rows.len())..).flatten().collect()
    }

    /// `[local experts]`: the rows of each, without its padding.
    pub fn rows_per_expert(&self) -> Vec<i32> {
        let rows_of = |ends: &[i32]| &self.rows[ends[0] as usize..ends[1] as usize];
        self.expert_begin
            .windows(2)
            .map(|ends| rows_of(ends).iter().flatten().count() as i32)
            .collect()
    }
}

/// What one local expert receives in low-latency mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackedExpert {
    /// The token of each row.
    pub rows: Vec<Token>,
    /// `[ranks]`: `first row << 32 | rows` of each source.
    pub source_range: Vec<i64>,
}

impl Routing {
    /// What `rank` receives with a row per token.
    pub fn rank_plan(&self, rank: usize) -> RankPlan {
        let local = self.local_experts(rank);
        let rows: Vec<_> = self.all_tokens().filter(|&token| self.reaches(token, rank)).collect();
        let local_id = |token, slot| match self.expert(token, slot) {
            Some(expert) if local.contains(&expert) => (expert - local.start) as i64,
            _ => -1,
        };
        RankPlan {
            source_end: (0..self.ranks())
                .map(|source| rows.iter().filter(|token| token.rank <= source).count() as i32)
                .collect(),
            local_ids: (rows.iter())
                .flat_map(|&token| (0..self.topk()).map(move |slot| local_id(token, slot)))
                .collect(),
            rows_per_expert: (self.tokens_by_expert(rank).iter())
                .map(|tokens| tokens.len() as i32)
                .collect(),
            rows,
        }
    }

    /// What `rank` receives with a row per token and expert.
    pub fn expert_plan(&self, rank: usize, alignment: usize) -> ExpertPlan {
        let mut plan = ExpertPlan { rows: Vec::new(), expert_begin: vec![0] };
        for (expert, tokens) in self.local_experts(rank).zip(self.tokens_by_expert(rank)) {
            plan.rows.extend(tokens.into_iter().map(|token| Some(ExpertRow { token, expert })));
            plan.rows.resize(plan.rows.len().next_multiple_of(alignment), None);
            plan.expert_begin.push(plan.rows.len() as i32);
        }
        plan
    }

    /// The low-latency rows of each local expert of `rank`.
    pub fn packed(&self, rank: usize) -> Vec<PackedExpert> {
        let pack = |rows: Vec<Token>| PackedExpert {
            source_range: (0..self.ranks())
                .map(|source| {
                    let first = rows.iter().filter(|token| token.rank < source).count() as i64;
                    let count = rows.iter().filter(|token| token.rank == source).count() as i64;
                    (first << 32) | count
                })
                .collect(),
            rows,
        };
        self.tokens_by_expert(rank).into_iter().map(pack).collect()
    }

    /// The tokens that reach each local expert of `rank`, in order.
    pub fn tokens_by_expert(&self, rank: usize) -> Vec<Vec<Token>> {
        let local = self.local_experts(rank);
        let mut tokens = vec![Vec::new(); local.len()];
        for token in self.all_tokens() {
            for expert in self.experts_on(token, rank) {
                tokens[expert - local.start].push(token);
            }
        }
        tokens
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    const A: Token = Token { rank: 0, index: 0 };
    const B: Token = Token { rank: 0, index: 2 };
    const C: Token = Token { rank: 1, index: 0 };

    fn routing() -> Routing {
        Routing::new(4, 2, vec![vec![3, 2, 0, 1, 3, 3], vec![0, 3]])
    }

    #[gtest]
    fn rows_arrive_by_source_and_token() {
        let expected = RankPlan {
            rows: vec![A, B, C],
            source_end: vec![2, 3],
            local_ids: vec![1, 0, 1, 1, -1, 1],
            rows_per_expert: vec![1, 3],
        };
        expect_eq!(routing().rank_plan(1), expected);
    }

    #[gtest]
    fn each_expert_is_padded_to_the_alignment() {
        let plan = routing().expert_plan(1, 2);
        let tokens: Vec<_> = plan.rows.iter().map(|row| row.map(|row| row.token)).collect();
        expect_eq!(tokens, [Some(A), None, Some(A), Some(B), Some(C), None]);
        expect_eq!(plan.expert_begin, [0, 2, 6]);
    }

    #[gtest]
    fn the_last_rows_are_dropped() {
        let mut plan = routing().expert_plan(1, 2);
        expect_eq!(plan.drop_overflow(4), [ExpertRow { token: C, expert: 3 }]);
        expect_eq!((plan.rows_per_expert(), plan.expert_begin), (vec![1, 2], vec![0, 2, 4]));
    }

    #[gtest]
    fn packed_rows_know_each_source() {
        let expected = PackedExpert { rows: vec![A, B, C], source_range: vec![2, (2 << 32) | 1] };
        expect_eq!(routing().packed(1)[1], expected);
    }
}
