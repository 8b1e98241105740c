//! A panel of labelled bars.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use turnstile_harness::stats::{Spread, figure};

use super::style::{COLOURS, WIDTH};

const ROW: u32 = 20;
const LABELS: u32 = 124;
const AXIS: u32 = 24;
const MAX_LABEL_CHARS: usize = 17;

pub struct Bar {
    pub label: String,
    pub parts: Vec<f64>,
    /// The lowest and the highest total.
    pub whisker: Option<(f64, f64)>,
}

impl Bar {
    pub fn of(label: impl ToString, spread: Spread) -> Self {
        let whisker = if spread.count > 1 { Some((spread.low, spread.high)) } else { None };
        Self { label: label.to_string(), parts: vec![spread.median], whisker }
    }

    fn total(&self) -> f64 {
        self.parts.iter().sum()
    }

    pub fn extent(&self) -> f64 {
        self.whisker.map_or(0.0, |(_, high)| high).max(self.total())
    }
}

/// Returns SVG.
pub fn draw(bars: &[Bar], longest: f64) -> Result<String> {
    let scale = if longest > 0.0 { longest } else { 1.0 };
    let rows = u32::try_from(bars.len())?;
    let mut svg = String::new();
    {
        let area =
            SVGBackend::with_string(&mut svg, (WIDTH, rows * ROW + AXIS)).into_drawing_area();
        let mut layout = ChartBuilder::on(&area);
        layout.margin_left(LABELS).margin_right(44).x_label_area_size(AXIS);
        let mut chart = layout.build_cartesian_2d(0.0..scale, -f64::from(rows)..0.0)?;
        let font = ("sans-serif", 15).into_font().color(&BLACK);
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().disable_y_axis().max_light_lines(0).bold_line_style(BLACK.mix(0.1));
        mesh.x_labels(4)
            .x_label_style(font.clone())
            .x_label_formatter(&|it| ((it * 1e3).round() / 1e3).to_string())
            .draw()?;

        let plot = chart.plotting_area();
        for (row, bar) in (0..rows).zip(bars) {
            let middle = -f64::from(row) - 0.5;
            let mut start = 0.0;
            for (part, colour) in bar.parts.iter().zip(COLOURS) {
                let corners = [(start, middle + 0.36), (start + part, middle - 0.36)];
                plot.draw(&Rectangle::new(corners, colour.filled()))?;
                start += part;
            }
            if let Some((low, high)) = bar.whisker {
                plot.draw(&PathElement::new(
                    [(low, middle), (high, middle)],
                    BLACK.stroke_width(2),
                ))?;
            }
            for (text, at, side, gap) in [
                (shorten(&bar.label), 0.0, HPos::Right, -5),
                (figure(bar.total()), bar.extent(), HPos::Left, 4),
            ] {
                let (x, y) = plot.map_coordinate(&(at, middle));
                area.draw_text(&text, &font.pos(Pos::new(side, VPos::Center)), (x + gap, y))?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}

/// Runtimes' names differ at their ends.
fn shorten(label: &str) -> String {
    match label.char_indices().rev().nth(MAX_LABEL_CHARS - 1) {
        Some((start @ 1.., _)) => format!("…{}", &label[start..]),
        _ => label.into(),
    }
}
