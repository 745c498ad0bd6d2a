//! What the charts share: an SVG page of rows, with text and bars.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Sizes in pixels.
const FONT: u32 = 15;
pub const CHARACTER: u32 = 8;
pub const ROW: u32 = 24;
pub const MARGIN: u32 = 12;

pub const BLUE_BAR: RGBColor = RGBColor(0x1b, 0x6c, 0xa8);
pub const ORANGE_BAR: RGBColor = RGBColor(0xd9, 0x82, 0x2b);
pub const TRACK: RGBColor = RGBColor(0xe6, 0xe6, 0xe6);

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The SVG text of a page with a row for each of `notes`, and below them `rows` that `fill` draws.
pub fn page(
    width: u32,
    notes: &[String],
    rows: usize,
    fill: impl FnOnce(&[Area]) -> Result<()>,
) -> Result<String> {
    let (mut svg, rows) = (String::new(), notes.len() + rows);
    {
        let size = (width + 2 * MARGIN, rows as u32 * ROW + 2 * MARGIN);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let rows = page.margin(MARGIN, MARGIN, MARGIN, MARGIN).split_evenly((rows, 1));
        let (head, table) = rows.split_at(notes.len());
        head.iter().zip(notes).try_for_each(|(row, note)| write(row, note, 0))?;
        fill(table)?;
        page.present()?;
    }
    Ok(svg)
}

pub fn bar(cell: &Area, length: f64, colour: RGBColor) -> Result<()> {
    Ok(cell.draw(&Rectangle::new(
        [(0, 4), (length.round() as i32, ROW as i32 - 4)],
        colour.filled(),
    ))?)
}

pub fn write(area: &Area, text: &str, left: u32) -> Result<()> {
    let style = TextStyle::from(("sans-serif", FONT)).pos(Pos::new(HPos::Left, VPos::Center));
    Ok(area.draw_text(text, &style, (left as i32, ROW as i32 / 2))?)
}
