//! What the doctor has learnt so far, and its JSON.

use std::collections::BTreeMap;

use anyhow::Result;
use ferry_link::probe::{Choice, Finding, Inventory, Status};
use serde::{Deserialize, Serialize};

use crate::update::{Pair, Update};
use crate::words;

/// One rank's row of the report.
#[derive(Serialize, Deserialize)]
pub struct Rank {
    /// `None` if the launcher's variables are refused.
    pub rank: Option<usize>,
    /// `None` if the ranks could not reach each other.
    pub node: Option<usize>,
    pub host: String,
    pub device: Choice,
    pub peer_access: Choice,
    #[serde(flatten)]
    pub network: Inventory,
}

#[derive(Default)]
pub struct Report {
    pub ranks: Vec<Rank>,
    /// Each finding with the ranks that have it. A finding about the whole job has no ranks.
    pub findings: BTreeMap<Finding, Vec<usize>>,
    /// The pairs, by link and ranks.
    pub pairs: BTreeMap<(String, [usize; 2]), Pair>,
    /// The link that a group would use. It is `None` until the transfers have shown that.
    pub link: Option<Choice>,
}

#[derive(Serialize)]
struct Json<'a> {
    status: Status,
    link: Option<&'a Choice>,
    ranks: &'a [Rank],
    findings: Vec<Shared<'a>>,
    pairs: Vec<&'a Pair>,
}

#[derive(Serialize)]
struct Shared<'a> {
    #[serde(flatten)]
    finding: &'a Finding,
    ranks: &'a [usize],
}

impl Report {
    pub fn add_ranks(&mut self, ranks: Vec<(Rank, Vec<Finding>)>) {
        for (rank, findings) in ranks {
            findings.into_iter().for_each(|finding| self.add_finding(rank.rank, finding));
            self.ranks.push(rank);
        }
    }

    pub fn add_finding(&mut self, rank: Option<usize>, finding: Finding) {
        self.findings.entry(finding).or_default().extend(rank);
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::Step => {}
            Update::Pair(pair) => drop(self.pairs.insert((pair.link.clone(), pair.ranks), pair)),
            Update::Finding(finding) => self.add_finding(None, finding),
            Update::Link(link) => self.link = Some(link),
        }
    }

    /// The worst of all findings and pairs.
    pub fn status(&self) -> Status {
        let findings = self.findings.keys().map(|finding| finding.status);
        findings.chain(self.pairs.values().map(|pair| pair.status)).max().unwrap_or(Status::Ok)
    }

    /// A count of the failures, such as `3 pairs failed`, if there are any.
    pub fn failure(&self) -> Option<String> {
        let pairs = self.pairs.values().filter(|pair| pair.status == Status::Failed).count();
        let checks =
            self.findings.keys().filter(|finding| finding.status == Status::Failed).count();
        let counts = [(pairs, "pair"), (checks, "check")].into_iter().filter(|part| part.0 > 0);
        let counts: Vec<String> = counts.map(|(count, noun)| words::count(count, noun)).collect();
        // Only rank 0 prints the report, and a rank whose settings are wrong should learn that too.
        let settings: String = (self.findings.iter())
            .filter(|(finding, _)| finding.status == Status::Failed && finding.topic == "settings")
            .map(|(finding, ranks)| {
                format!("; on {}, {}", words::named("rank", ranks), finding.detail)
            })
            .collect();
        (!counts.is_empty()).then(|| format!("{} failed{settings}", counts.join(" and ")))
    }

    pub fn json(&self) -> Result<String> {
        let json = Json {
            status: self.status(),
            link: self.link.as_ref(),
            ranks: &self.ranks,
            findings: self
                .findings
                .iter()
                .map(|(finding, ranks)| Shared { finding, ranks })
                .collect(),
            pairs: self.pairs.values().collect(),
        };
        Ok(serde_json::to_string(&json)? + "\n")
    }
}
