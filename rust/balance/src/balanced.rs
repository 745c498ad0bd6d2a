//! Makes an [`ExpertMap`] from recorded load.

use ferry_core::{Error, Result};

use crate::map::{ExpertMap, check_load, ranks_by_node};
use crate::packing::{Bin, Replica, pack};

/// The pairs of copies that are tried for a swap, among the nodes and again within them. It takes under a
/// second, and limits only groups with many thousands of slots.
const MOST_PAIRS: usize = 1 << 28;

impl ExpertMap {
    /// Places experts that get the given `load`, in rows, on ranks that each have `spare_slots` more than
    /// they need by default. `nodes` has the node of each rank.
    ///
    /// The spare slots go to the experts with the most rows for each copy. The copies are then divided so
    /// as to even out the nodes, and last the ranks of each node. The result depends only on the arguments.
    pub fn balanced(load: &[f64], nodes: &[usize], spare_slots: usize) -> Result<Self> {
        check_load(load)?;
        let (experts, ranks) = (load.len(), nodes.len());
        let default = Self::in_order(experts, ranks)?;
        let most = experts - default.slots()[0].len();
        if spare_slots > most {
            let problem = format!(
                "they are {spare_slots}, but rank 0 lacks only {most} of the {experts} experts"
            );
            return Err(Error::invalid("the spare slots", problem));
        }
        let slots_of = |rank: usize| default.slots()[rank].len() + spare_slots;

        let by_node = ranks_by_node(nodes);
        let node_bin = |ranks: &Vec<usize>| {
            Bin::new(ranks.len(), ranks.iter().copied().map(slots_of).sum(), experts)
        };
        let mut node_bins: Vec<Bin> = by_node.iter().map(node_bin).collect();
        pack(
            replicate(load, by_node.len(), ranks, ranks * spare_slots),
            &mut node_bins,
            MOST_PAIRS,
        );

        let mut slots = vec![Vec::new(); ranks];
        for (ranks, node) in by_node.iter().zip(node_bins) {
            let mut bins: Vec<Bin> =
                ranks.iter().map(|&rank| Bin::new(1, slots_of(rank), experts)).collect();
            pack(node.replicas, &mut bins, MOST_PAIRS / by_node.len());
            for (&rank, bin) in ranks.iter().zip(bins) {
                slots[rank] = bin.replicas.iter().map(|replica| replica.expert).collect();
            }
        }
        // A slot that packing has left empty takes any expert that its rank lacks.
        for (rank, own) in slots.iter_mut().enumerate() {
            let lacking: Vec<usize> = (0..experts)
                .filter(|expert| !own.contains(expert))
                .take(slots_of(rank) - own.len())
                .collect();
            own.extend(lacking);
            own.sort_unstable();
        }
        Self::new(experts, slots)
    }
}

/// One copy of each expert, and `spare` more, with at most `most` of any expert.
fn replicate(load: &[f64], nodes: usize, most: usize, spare: usize) -> Vec<Replica> {
    let mut copies = vec![1; load.len()];
    // Tokens prefer their own node, so once each node has a copy, only one more on each relieves them all.
    let each = |expert: usize, copies: &[usize]| {
        let count = copies[expert];
        load[expert] / if count < nodes { count } else { count - count % nodes } as f64
    };
    for _ in 0..spare {
        let open = (0..load.len()).filter(|&expert| copies[expert] < most);
        let busiest = open.max_by(|&a, &b| {
            each(a, &copies).total_cmp(&each(b, &copies)).then(copies[b].cmp(&copies[a]))
        });
        copies[busiest.expect("no rank has more slots than there are experts")] += 1;
    }
    let of = |expert: usize| {
        vec![Replica { expert, rows: load[expert] / copies[expert] as f64 }; copies[expert]]
    };
    (0..load.len()).flat_map(of).collect()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use googletest::prelude::*;

    use super::*;

    fn hottest(map: &ExpertMap, load: &[f64], nodes: &[usize]) -> f64 {
        let rows = map.load_per_rank(load, nodes).expect("the sizes agree");
        rows.iter().copied().fold(0.0, f64::max) * nodes.len() as f64 / load.iter().sum::<f64>()
    }

    #[gtest]
    fn every_slot_is_filled_whatever_the_shape_and_the_load() -> googletest::Result<()> {
        let mut random = Rng::with_seed(23);
        for _ in 0..500 {
            let (experts, ranks, node_count) =
                (random.usize(1..40), random.usize(1..20), random.usize(1..5));
            let nodes: Vec<usize> = (0..ranks).map(|_| random.usize(..node_count)).collect();
            let load: Vec<f64> =
                (0..experts).map(|_| f64::from(random.u32(..6).pow(random.u32(1..6)))).collect();
            let spare = random.usize(..=experts - experts.div_ceil(ranks));
            let (map, default) =
                (ExpertMap::balanced(&load, &nodes, spare)?, ExpertMap::in_order(experts, ranks)?);
            for (slots, usual) in map.slots().iter().zip(default.slots()) {
                expect_eq!(slots.len(), usual.len() + spare);
            }
            let rows = map.load_per_rank(&load, &nodes)?;
            expect_that!(rows.iter().sum::<f64>(), near(load.iter().sum::<f64>(), 1e-6));
        }
        Ok(())
    }

    /// The best of all placements without copies, by trying each.
    fn optimum(load: &[f64], ranks: usize) -> f64 {
        let rank_of = |code: usize, expert: usize| code / ranks.pow(expert as u32) % ranks;
        let ratio = |code| {
            let slots: Vec<Vec<usize>> = (0..ranks)
                .map(|rank| (0..load.len()).filter(|&it| rank_of(code, it) == rank).collect())
                .collect();
            let is_even = slots.iter().all(|own| own.len() == load.len() / ranks);
            is_even.then(|| {
                hottest(&ExpertMap::new(load.len(), slots).unwrap(), load, &vec![0; ranks])
            })
        };
        (0..ranks.pow(load.len() as u32)).filter_map(ratio).fold(f64::MAX, f64::min)
    }

    #[gtest]
    fn without_spare_slots_it_is_near_the_optimum() -> googletest::Result<()> {
        let mut random = Rng::with_seed(5);
        for _ in 0..20 {
            let load: Vec<f64> = (0..9).map(|_| random.f64().powi(2)).collect();
            let map = ExpertMap::balanced(&load, &[0; 3], 0)?;
            expect_le!(hottest(&map, &load, &[0; 3]), 1.05 * optimum(&load, 3));
        }
        Ok(())
    }

    #[gtest]
    fn a_hot_expert_gets_a_copy_in_each_node() -> googletest::Result<()> {
        let (load, nodes) =
            ([[40.0].as_slice(), &[4.0; 11]].concat(), [0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3]);
        let map = ExpertMap::balanced(&load, &nodes, 1)?;
        let holders = (0..12).filter(|&rank| map.slots()[rank].contains(&0));
        let mut holding_nodes: Vec<usize> = holders.map(|rank| nodes[rank]).collect();
        holding_nodes.sort_unstable();
        holding_nodes.dedup();
        expect_eq!(holding_nodes, [0, 1, 2, 3]);
        expect_le!(hottest(&map, &load, &nodes), 1.2);
        Ok(())
    }
}
