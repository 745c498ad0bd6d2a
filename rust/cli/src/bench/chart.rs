//! `ferry bench --chart`: a row for each point and a column for each call. A bar's length is the
//! percent of the roofline, and its label the time.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::{Line, Report};
use crate::selection::Memory;

/// Sizes in pixels.
const FONT: u32 = 15;
const CHARACTER: u32 = 8;
const ROW: u32 = 24;
const BAR: u32 = 130;
/// Right of the bars, for their labels.
const LABEL: u32 = 75;
const MARGIN: u32 = 12;

const LENT: RGBColor = RGBColor(0x1b, 0x6c, 0xa8);
const CALLER: RGBColor = RGBColor(0xd9, 0x82, 0x2b);
const TRACK: RGBColor = RGBColor(0xe6, 0xe6, 0xe6);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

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
    let rows = (notes.len() + 1 + points.len()) as u32;

    let mut svg = String::new();
    {
        let size = (width + 2 * MARGIN, rows * ROW + 2 * MARGIN);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let rows = page.margin(MARGIN, MARGIN, MARGIN, MARGIN).split_evenly((rows as usize, 1));
        let (head, table) = rows.split_at(notes.len());
        head.iter().zip(&notes).try_for_each(|(row, note)| write(row, note, 0))?;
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
        page.present()?;
    }
    Ok(svg)
}

/// What all points have in common, and how to read the bars.
fn notes(points: &[(String, Report)]) -> Vec<String> {
    let mut facts = points[0].1.facts();
    facts.retain(|fact| points.iter().all(|(_, report)| report.facts().contains(fact)));
    vec![facts.join(", "), "A full bar is the speed of a plain copy of the same bytes.".to_owned()]
}

fn draw_bar(cell: &Area, line: &Line) -> Result<()> {
    let colour = if line.memory == Memory::Lent { LENT } else { CALLER };
    // A small batch stays in the cache, and can beat the copy.
    for (percent, colour) in [(100.0, TRACK), (line.roofline.min(100.0), colour)] {
        let end = (f64::from(BAR) * percent / 100.0).round() as i32;
        cell.draw(&Rectangle::new([(0, 4), (end, ROW as i32 - 4)], colour.filled()))?;
    }
    let decimals = usize::from(line.us < 100.0);
    write(cell, &format!("{:.decimals$} µs", line.us), BAR + 5)
}

fn write(area: &Area, text: &str, left: u32) -> Result<()> {
    let style = TextStyle::from(("sans-serif", FONT)).pos(Pos::new(HPos::Left, VPos::Center));
    Ok(area.draw_text(text, &style, (left as i32, ROW as i32 / 2))?)
}
