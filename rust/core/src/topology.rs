//! Which ranks share a node.

use crate::{Result, abi, check_limit};

/// The node of every rank. Nodes may be unequal, and their ranks need not be consecutive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    node_of_rank: Vec<usize>,
    nodes: usize,
}

impl Topology {
    /// Ranks with equal `identities` share a node. Nodes are numbered as they first appear.
    pub fn new<T: PartialEq>(identities: &[T]) -> Result<Self> {
        check_limit("the number of ranks", identities.len(), 1, abi::MAX_RANKS)?;
        let mut seen: Vec<&T> = Vec::new();
        let mut number = |identity| {
            seen.iter().position(|other| *other == identity).unwrap_or_else(|| {
                seen.push(identity);
                seen.len() - 1
            })
        };
        let node_of_rank: Vec<usize> = identities.iter().map(&mut number).collect();
        for node in 0..seen.len() {
            let size = node_of_rank.iter().filter(|other| **other == node).count();
            check_limit("the number of ranks in a node", size, 1, abi::MAX_NODE_RANKS)?;
        }
        Ok(Self { node_of_rank, nodes: seen.len() })
    }

    /// All ranks on one node.
    pub fn one_node(ranks: usize) -> Result<Self> {
        check_limit("the number of ranks in a node", ranks, 1, abi::MAX_NODE_RANKS)?;
        Ok(Self { node_of_rank: vec![0; ranks], nodes: 1 })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.node_of_rank.len()
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The node of each rank.
    pub fn node_of_rank(&self) -> &[usize] {
        &self.node_of_rank
    }
}
