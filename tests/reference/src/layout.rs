//! What one rank sends where.

use crate::Routing;

/// Counts of one rank's tokens. A token counts once for each rank, node and expert it reaches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// `[ranks]`.
    pub tokens_per_rank: Vec<i32>,
    /// `[nodes]`.
    pub tokens_per_node: Vec<i32>,
    /// `[experts]`.
    pub tokens_per_expert: Vec<i32>,
    /// `[tokens, ranks]` of 0 or 1.
    pub token_in_rank: Vec<u8>,
}

impl Routing {
    /// The layout of `source`. `node_of_rank` numbers the nodes from 0.
    pub fn layout(&self, source: usize, node_of_rank: &[usize]) -> Layout {
        let nodes = node_of_rank.iter().max().map_or(0, |last| last + 1);
        let mut layout = Layout {
            tokens_per_rank: vec![0; self.ranks()],
            tokens_per_node: vec![0; nodes],
            tokens_per_expert: vec![0; self.experts()],
            token_in_rank: vec![0; self.token_count(source) * self.ranks()],
        };
        for token in self.tokens(source) {
            let mut in_node = vec![false; nodes];
            for expert in self.experts_of(token) {
                layout.tokens_per_expert[expert] += 1;
            }
            for rank in self.expert_ranks(token) {
                layout.tokens_per_rank[rank] += 1;
                layout.token_in_rank[token.index * self.ranks() + rank] = 1;
                in_node[node_of_rank[rank]] = true;
            }
            for (count, reached) in layout.tokens_per_node.iter_mut().zip(in_node) {
                *count += i32::from(reached);
            }
        }
        layout
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_token_counts_once_per_rank_node_and_expert() {
        let routing = Routing::new(6, 3, vec![vec![0, 1, 4, 2, 2, -1], vec![], vec![]]);
        let expected = Layout {
            tokens_per_rank: vec![1, 1, 1],
            tokens_per_node: vec![1, 1],
            tokens_per_expert: vec![1, 1, 1, 0, 1, 0],
            token_in_rank: vec![1, 0, 1, 0, 1, 0],
        };
        expect_eq!(routing.layout(0, &[0, 1, 0]), expected);
    }
}
