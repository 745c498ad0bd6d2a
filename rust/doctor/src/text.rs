//! The report as text. What many ranks have in common is said once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ferry_link::probe::{Choice, Status};

use crate::report::{Rank, Report};
use crate::update::Pair;
use crate::words::{count, named};

type Column = (&'static str, fn(&Rank) -> &Choice);

const CHOICES: [Column; 6] = [
    ("device", |rank| &rank.device),
    ("peer access", |rank| &rank.peer_access),
    ("port", |rank| &rank.network.port),
    ("GID", |rank| &rank.network.gid),
    ("wire memory", |rank| &rank.network.wire_memory),
    ("TCP address", |rank| &rank.network.tcp_address),
];

/// The prefix of a sentence that holds for `ranks`. It is empty if the sentence holds for the whole
/// job.
fn subject(report: &Report, ranks: &[usize]) -> String {
    match ranks.is_empty() || ranks.len() == report.ranks.len() {
        true => String::new(),
        false => format!("{}: ", named("rank", ranks)),
    }
}

fn line(label: &str, text: &str) -> String {
    format!("{label:<13}{text}\n")
}

/// A table with a row for each rank, followed by the reasons for each column's values.
pub fn inventory(report: &Report) -> String {
    let number = |number: Option<usize>| number.map(|number| number.to_string());
    let row = |rank: &Rank| {
        let choices = CHOICES.iter().map(|(_, choice)| choice(rank).value.clone());
        let cells = [number(rank.rank), number(rank.node), Some(rank.host.clone())].into_iter();
        cells.chain(choices).map(|cell| cell.unwrap_or_else(|| "-".to_owned())).collect()
    };
    let names = ["rank", "node", "host"].into_iter().chain(CHOICES.map(|(name, _)| name));
    let mut rows: Vec<Vec<String>> = vec![names.map(str::to_owned).collect()];
    rows.extend(report.ranks.iter().map(row));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        text = text + cells.join("  ").trim_end() + "\n";
    }
    text += "\n";
    for (name, choice) in CHOICES {
        let mut reasons = BTreeMap::<&str, Vec<usize>>::new();
        for rank in &report.ranks {
            reasons.entry(&choice(rank).why).or_default().extend(rank.rank);
        }
        let mut reasons: Vec<_> = reasons.into_iter().collect();
        reasons.sort_by_key(|(_, ranks)| ranks.first().copied());
        for (index, (why, ranks)) in reasons.iter().enumerate() {
            text += &line(if index == 0 { name } else { "" }, &(subject(report, ranks) + why));
        }
    }
    text + "\n"
}

/// The findings with the worst last, the link, and the pairs.
pub fn results(report: &Report) -> String {
    let mut text = String::new();
    for (finding, ranks) in &report.findings {
        let status = ["ok", "warning", "FAILED"][finding.status as usize];
        text += &line(
            status,
            &format!("{}: {}{}", finding.topic, subject(report, ranks), finding.detail),
        );
        text.extend(finding.advice.iter().map(|advice| line("", &format!("-> {advice}"))));
    }
    text += "\n";
    if let Some(Choice { value, why }) = &report.link {
        text += &line("link", &format!("{}: {why}", value.as_deref().unwrap_or("none")));
    }
    let links: BTreeSet<&str> = report.pairs.values().map(|pair| &*pair.link).collect();
    for link in links.into_iter().rev() {
        let pairs: Vec<&Pair> = report.pairs.values().filter(|pair| pair.link == link).collect();
        text += &line(link, &summary(report, &pairs));
        for (status, label) in [(Status::Warning, "slow"), (Status::Failed, "FAILED")] {
            let bad = pairs.iter().copied().filter(|pair| pair.status == status);
            text += &by_culprit(report, label, bad.collect());
        }
    }
    text + &line("result", &report.failure().unwrap_or_else(|| "nothing failed".to_owned()))
}

fn slower(pair: &Pair) -> Option<f64> {
    pair.gbps.map(|[one, other]| one.min(other))
}

fn summary(report: &Report, pairs: &[&Pair]) -> String {
    let nodes = pairs.iter().flat_map(|pair| pair.ranks).map(|rank| report.ranks[rank].node);
    let working = pairs.iter().filter(|pair| pair.status != Status::Failed).count();
    let slow = pairs.iter().filter(|pair| pair.status == Status::Warning).count();
    let text = format!(
        "{working} of {} between {} nodes passed",
        count(pairs.len(), "pair"),
        nodes.collect::<BTreeSet<_>>().len()
    );
    let mut rates: Vec<f64> = pairs.iter().filter_map(|pair| slower(pair)).collect();
    rates.sort_by(f64::total_cmp);
    let Some((least, most)) = rates.first().zip(rates.last()) else { return text };
    let (timed, median) = (rates.len(), rates[rates.len() / 2]);
    format!(
        "{text}; {timed} timed, at {least:.3} to {most:.3} GB/s, median {median:.3}; {slow} slow"
    )
}

/// Lists bad pairs by rank, because one bad rank spoils all of its pairs. The rank that is in the
/// most pairs comes first, with all of its peers and the details of its worst pair.
fn by_culprit(report: &Report, label: &str, pairs: Vec<&Pair>) -> String {
    let mut of_rank = BTreeMap::<usize, BTreeMap<usize, &Pair>>::new();
    for pair in pairs {
        let [one, other] = pair.ranks;
        of_rank.entry(one).or_default().insert(other, pair);
        of_rank.entry(other).or_default().insert(one, pair);
    }
    let mut text = String::new();
    while let Some((&rank, _)) = of_rank.iter().min_by_key(|(_, pairs)| Reverse(pairs.len())) {
        let pairs = of_rank.remove(&rank).unwrap_or_default();
        let rate = |pair: &&Pair| slower(pair).unwrap_or(0.0);
        let Some(worst) =
            pairs.values().copied().min_by(|one, other| rate(one).total_cmp(&rate(other)))
        else {
            break;
        };
        let peers: Vec<usize> = pairs.into_keys().collect();
        of_rank.values_mut().for_each(|pairs| _ = pairs.remove(&rank));
        let nodes: BTreeSet<usize> =
            peers.iter().filter_map(|&peer| report.ranks[peer].node).collect();
        let Rank { node, host, .. } = &report.ranks[rank];
        text += &line(
            label,
            &format!(
                "rank {rank} ({}, {host}) with {} ({})",
                named("node", node.as_slice()),
                named("rank", &peers),
                named("node", &Vec::from_iter(nodes))
            ),
        );
        let rate =
            slower(worst).map(|gbps| format!("down to {gbps:.3} GB/s, ")).unwrap_or_default();
        text += &line("", &(rate + worst.detail.as_deref().unwrap_or_default()));
    }
    text
}
