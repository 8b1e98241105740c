//! A panel of lines.

use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;
use plotters::prelude::*;

use super::style::{COLOURS, WIDTH};

const HEIGHT: u32 = 240;

/// An axis is logarithmic if its ends are further apart than this factor.
const WIDEST_LINEAR: f64 = 20.0;

pub type Line = Vec<(f64, f64)>;

struct Axis {
    is_logarithmic: bool,
    range: Range<f64>,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = values.minmax().into_option().unwrap_or_default();
        if low > 0.0 && high > WIDEST_LINEAR * low {
            Self { is_logarithmic: true, range: low.log10() - 0.1..high.log10() + 0.1 }
        } else {
            Self { is_logarithmic: false, range: 0.0..if high > 0.0 { 1.05 * high } else { 1.0 } }
        }
    }

    fn place(&self, value: f64) -> f64 {
        if self.is_logarithmic { value.log10() } else { value }
    }

    /// A logarithmic axis names only the powers of ten.
    fn label(&self, place: f64) -> String {
        let value = match self.is_logarithmic {
            true if (place - place.round()).abs() > 1e-6 => return String::new(),
            true => 10_f64.powf(place.round()),
            false => place,
        };
        let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
        let (unit, suffix) = units.into_iter().find(|(it, _)| value >= *it).unwrap_or((1.0, ""));
        format!("{}{suffix}", (value / unit * 1e3).round() / 1e3)
    }
}

/// Returns SVG.
pub fn draw(lines: &[Line]) -> Result<String> {
    let points = || lines.iter().flatten();
    let across = Axis::over(points().map(|it| it.0));
    let up = Axis::over(points().map(|it| it.1));
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, HEIGHT)).into_drawing_area();
        let mut layout = ChartBuilder::on(&area);
        layout.margin_top(8).margin_right(20).x_label_area_size(24).y_label_area_size(52);
        let mut chart = layout.build_cartesian_2d(across.range.clone(), up.range.clone())?;
        let label_across = |it: &f64| across.label(*it);
        let label_up = |it: &f64| up.label(*it);
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).label_style(("sans-serif", 15));
        mesh.x_labels(7)
            .y_labels(7)
            .x_label_formatter(&label_across)
            .y_label_formatter(&label_up)
            .draw()?;
        for (line, colour) in lines.iter().zip(COLOURS.iter().cycle()) {
            let places: Vec<_> =
                line.iter().map(|(x, y)| (across.place(*x), up.place(*y))).collect();
            chart.draw_series(places.iter().map(|it| Circle::new(*it, 3, colour.filled())))?;
            chart.draw_series([PathElement::new(places, colour.stroke_width(2))])?;
        }
        area.present()?;
    }
    Ok(svg)
}
