//! The report of `ferry balance`.

use std::fmt;

use anyhow::Result;
use ferry_balance::ExpertMap;
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    /// The file that the load comes from.
    pub load: String,
    experts: usize,
    ranks: usize,
    nodes: usize,
    /// With the experts evenly and in order.
    pub before: Loads,
    pub after: Loads,
    slots: Vec<Vec<usize>>,
}

#[derive(Serialize)]
pub struct Loads {
    load_per_rank: Vec<f64>,
    /// The largest load of a rank over the mean, and the same for the nodes' mean loads.
    pub hottest_rank: f64,
    hottest_node: f64,
}

impl Loads {
    fn new(map: &ExpertMap, load: &[f64], nodes: &[usize]) -> Result<Self> {
        let load_per_rank = map.load_per_rank(load, nodes)?;
        let mean_of = |rows: &[f64]| rows.iter().sum::<f64>() / rows.len() as f64;
        let of_node = |node| {
            mean_of(
                &load_per_rank[nodes.partition_point(|&it| it < node)
                    ..nodes.partition_point(|&it| it <= node)],
            )
        };
        let mean = mean_of(&load_per_rank);
        Ok(Self {
            hottest_rank: load_per_rank.iter().copied().fold(0.0, f64::max) / mean,
            hottest_node: nodes.iter().copied().map(of_node).fold(0.0, f64::max) / mean,
            load_per_rank,
        })
    }

    /// Each rank's load over the mean.
    pub fn ratios(&self) -> impl Iterator<Item = f64> {
        let mean = self.load_per_rank.iter().sum::<f64>() / self.load_per_rank.len() as f64;
        self.load_per_rank.iter().map(move |rows| rows / mean)
    }
}

impl Report {
    /// `nodes` has the node of each rank, in ascending order.
    pub fn new(name: String, load: &[f64], nodes: &[usize], map: &ExpertMap) -> Result<Self> {
        let default = ExpertMap::in_order(load.len(), nodes.len())?;
        Ok(Self {
            load: name,
            experts: load.len(),
            ranks: nodes.len(),
            nodes: nodes.last().map_or(0, |last| last + 1),
            before: Loads::new(&default, load, nodes)?,
            after: Loads::new(map, load, nodes)?,
            slots: map.slots().to_vec(),
        })
    }

    pub fn shape(&self) -> String {
        let Self { experts, ranks, nodes, slots, .. } = self;
        let slots: usize = slots.iter().map(Vec::len).sum();
        format!(
            "{experts} experts in {slots} slots, on {ranks} ranks in {nodes} node{}",
            if *nodes == 1 { "" } else { "s" }
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { load, before, after, .. } = self;
        writeln!(f, "load      {load}\nshape     {}\n", self.shape())?;
        writeln!(f, "{:14}{:>8}{:>8}   experts", "over the mean", "before", "after")?;
        for (rank, (before, after)) in before.ratios().zip(after.ratios()).enumerate() {
            let experts: Vec<String> = self.slots[rank].iter().map(usize::to_string).collect();
            writeln!(f, "rank {rank:<9}{before:8.2}{after:8.2}   {}", experts.join(" "))?;
        }
        writeln!(f, "{:14}{:8.2}{:8.2}", "hottest rank", before.hottest_rank, after.hottest_rank)?;
        writeln!(f, "{:14}{:8.2}{:8.2}", "hottest node", before.hottest_node, after.hottest_node)
    }
}
