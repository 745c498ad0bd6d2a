//! Which ranks hold each expert, and what load that gives them.

use ferry_core::{Error, EvenSplit, Result, check_experts, check_ranks};

/// Which experts each rank holds. An expert has at least one copy, and at most one on a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertMap {
    experts: usize,
    /// By rank: the expert in each of its slots.
    slots: Vec<Vec<usize>>,
}

impl ExpertMap {
    /// `slots` has, for each rank, the expert in each of its slots.
    pub fn new(experts: usize, slots: Vec<Vec<usize>>) -> Result<Self> {
        check_sizes(experts, slots.len())?;
        let invalid = |problem: String| Err(Error::invalid("the placement", problem));
        let mut last_holder = vec![None; experts];
        for (rank, own) in slots.iter().enumerate() {
            for &expert in own {
                let Some(holder) = last_holder.get_mut(expert) else {
                    return invalid(format!(
                        "rank {rank} holds expert {expert}, but there are {experts}"
                    ));
                };
                if holder.replace(rank) == Some(rank) {
                    return invalid(format!("rank {rank} holds expert {expert} twice"));
                }
            }
        }
        match last_holder.iter().position(Option::is_none) {
            Some(expert) => invalid(format!("no rank holds expert {expert}")),
            None => Ok(Self { experts, slots }),
        }
    }

    /// The placement that a group has by default: evenly and in order, with no spare copies.
    pub fn in_order(experts: usize, ranks: usize) -> Result<Self> {
        check_sizes(experts, ranks)?;
        let split = EvenSplit::new(experts, ranks);
        Self::new(experts, (0..ranks).map(|rank| split.range(rank).collect()).collect())
    }

    /// The number of different experts.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// By rank: the expert in each of its slots.
    pub fn slots(&self) -> &[Vec<usize>] {
        &self.slots
    }

    /// The expert slots that each rank needs: as many as the rank with the most copies has.
    pub fn slots_per_rank(&self) -> usize {
        self.slots.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// The rows that each rank computes, if each expert gets its `load` evenly from all ranks. `nodes` has
    /// the node of each rank.
    ///
    /// A rank deals its tokens evenly to an expert's copies in its own node, or to all if that has none.
    pub fn load_per_rank(&self, load: &[f64], nodes: &[usize]) -> Result<Vec<f64>> {
        check_load(load)?;
        if (load.len(), nodes.len()) != (self.experts, self.slots.len()) {
            let problem = format!(
                "it is of {} experts on {} ranks, and the placement has {} on {}",
                load.len(),
                nodes.len(),
                self.experts,
                self.slots.len()
            );
            return Err(Error::invalid("the load", problem));
        }
        let mut holders = vec![Vec::new(); self.experts];
        for (rank, own) in self.slots.iter().enumerate() {
            own.iter().for_each(|&expert| holders[expert].push(rank));
        }
        let (by_node, mut rows) = (ranks_by_node(nodes), vec![0.0; nodes.len()]);
        for (holders, load) in holders.iter().zip(load) {
            for senders in &by_node {
                let is_near = |holder: &usize| nodes[*holder] == nodes[senders[0]];
                let near: Vec<usize> = holders.iter().copied().filter(is_near).collect();
                let takers = if near.is_empty() { holders } else { &near };
                let each = load * senders.len() as f64 / (nodes.len() * takers.len()) as f64;
                takers.iter().for_each(|&rank| rows[rank] += each);
            }
        }
        Ok(rows)
    }
}

fn check_sizes(experts: usize, ranks: usize) -> Result<()> {
    check_experts(experts)?;
    check_ranks(ranks).map(drop)
}

pub fn check_load(load: &[f64]) -> Result<()> {
    match load.iter().position(|&rows| !(0.0..=1e30).contains(&rows)) {
        Some(expert) => {
            let problem =
                format!("expert {expert} has {}, which is not from 0 to 1e30", load[expert]);
            Err(Error::invalid("the load", problem))
        }
        None => Ok(()),
    }
}

/// The ranks of each node that has any.
pub fn ranks_by_node(nodes: &[usize]) -> Vec<Vec<usize>> {
    let mut ranks: Vec<usize> = (0..nodes.len()).collect();
    ranks.sort_by_key(|&rank| nodes[rank]);
    ranks.chunk_by(|&one, &next| nodes[one] == nodes[next]).map(<[_]>::to_vec).collect()
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn tokens_prefer_the_copies_in_their_own_node() -> googletest::Result<()> {
        // Expert 0 has two copies in node 0, one in node 1, and none in node 2.
        let map = ExpertMap::new(2, vec![vec![0], vec![0], vec![0], vec![], vec![], vec![1]])?;
        let rows = map.load_per_rank(&[36.0, 6.0], &[0, 0, 1, 1, 2, 2])?;
        expect_eq!(rows, [6.0 + 4.0, 6.0 + 4.0, 12.0 + 4.0, 0.0, 0.0, 6.0]);
        Ok(())
    }

    #[gtest]
    fn a_wrong_placement_is_refused_with_its_cause() {
        for (slots, cause) in [
            (vec![vec![0, 1], vec![3]], "rank 1 holds expert 3, but there are 3"),
            (vec![vec![0], vec![1, 2, 1]], "rank 1 holds expert 1 twice"),
            (vec![vec![0], vec![2, 0]], "no rank holds expert 1"),
        ] {
            expect_that!(ExpertMap::new(3, slots), err(displays_as(ends_with(cause))));
        }
    }
}
