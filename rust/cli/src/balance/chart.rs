//! `ferry balance --chart`: a row for each rank, with its load before and after.

use anyhow::Result;

use super::report::Report;
use crate::drawing::{BLUE_BAR, CHARACTER, MARGIN, ORANGE_BAR, ROW, bar, page, write};

/// Sizes in pixels: the ranks' names, the longest bar, and its label.
const NAMES: u32 = 80;
const BAR: u32 = 220;
const LABEL: u32 = 60;

pub fn draw(report: &Report) -> Result<String> {
    let notes =
        [report.load.clone(), format!("{}. A bar is a rank's load over the mean.", report.shape())];
    let widths = notes.iter().map(|note| CHARACTER * note.chars().count() as u32);
    let width = widths.fold(NAMES + 2 * (BAR + LABEL), u32::max) + MARGIN;
    let longest = report.before.hottest_rank.max(report.after.hottest_rank);
    let ranks = report.before.ratios().count();
    page(width, &notes, 1 + ranks, |rows| {
        (0..ranks).try_for_each(|rank| write(&rows[1 + rank], &format!("rank {rank}"), 0))?;
        let columns = [("before", &report.before, ORANGE_BAR), ("after", &report.after, BLUE_BAR)];
        for (left, (name, loads, colour)) in [NAMES, NAMES + BAR + LABEL].into_iter().zip(columns) {
            write(&rows[0], name, left)?;
            for (row, ratio) in rows[1..].iter().zip(loads.ratios()) {
                let (cell, length) = (
                    row.clone().shrink((left, 0), (BAR + LABEL, ROW)),
                    f64::from(BAR) * ratio / longest,
                );
                bar(&cell, length, colour)?;
                write(&cell, &format!("{ratio:.2}"), length as u32 + 5)?;
            }
        }
        Ok(())
    })
}
