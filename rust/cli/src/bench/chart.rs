//! `ferry bench --chart`: a row for each point and a column for each call. A bar's length is the
//! percent of the roofline, and its label the time.

use anyhow::Result;

use super::report::{Line, Report};
use crate::drawing::{Area, BLUE_BAR, CHARACTER, MARGIN, ORANGE_BAR, ROW, TRACK, bar, page, write};
use crate::selection::Memory;

/// Sizes in pixels: a full bar, and the room to its right for its label.
const BAR: u32 = 130;
const LABEL: u32 = 75;

/// The SVG text for `points`, each of which has a name. There must be at least one.
pub fn draw(points: &[(String, Report)]) -> Result<String> {
    let notes = notes(points);
    let width_of = |text: &String| CHARACTER * text.chars().count() as u32;
    let names = points.iter().map(|(name, _)| width_of(name)).max().unwrap_or(0) + MARGIN;
    let mut calls = Vec::new();
    for name in points.iter().flat_map(|(_, report)| report.transfers()).map(Line::name) {
        if !calls.contains(&name) {
            calls.push(name);
        }
    }
    let width =
        notes.iter().map(width_of).fold(names + calls.len() as u32 * (BAR + LABEL), u32::max);
    page(width, &notes, 1 + points.len(), |table| {
        let column = |row, index: usize| {
            Area::clone(row).shrink((names + index as u32 * (BAR + LABEL), 0), (BAR + LABEL, ROW))
        };
        for (index, call) in calls.iter().enumerate() {
            write(&column(&table[0], index), call, 0)?;
        }
        for (row, (name, report)) in table[1..].iter().zip(points) {
            write(row, name, 0)?;
            for (index, call) in calls.iter().enumerate() {
                if let Some(line) = report.transfers().find(|line| line.name() == *call) {
                    draw_bar(&column(row, index), line)?;
                }
            }
        }
        Ok(())
    })
}

/// What all points have in common, and how to read the bars.
fn notes(points: &[(String, Report)]) -> Vec<String> {
    let mut facts = points[0].1.facts();
    facts.retain(|fact| points.iter().all(|(_, report)| report.facts().contains(fact)));
    vec![facts.join(", "), "A full bar is the speed of a plain copy of the same bytes.".to_owned()]
}

fn draw_bar(cell: &Area, line: &Line) -> Result<()> {
    let colour = if line.memory == Memory::Lent { BLUE_BAR } else { ORANGE_BAR };
    // A small batch stays in the cache, and can beat the copy.
    for (percent, colour) in [(100.0, TRACK), (line.roofline.min(100.0), colour)] {
        bar(cell, f64::from(BAR) * percent / 100.0, colour)?;
    }
    let decimals = usize::from(line.us < 100.0);
    write(cell, &format!("{:.decimals$} µs", line.us), BAR + 5)
}
