//! A chart is a row of small panels, which read as well on a phone.

mod bars;
mod lines;
mod style;

use anyhow::Result;
pub use bars::Bar;
use itertools::Itertools;
use lines::Line;
use maud::{Markup, PreEscaped, html};
use plotters::style::RGBColor;
use style::COLOURS;

use crate::summary::{Summary, split_point};

pub struct Chart {
    pub title: String,
    pub caption: String,
    /// The names of the lines, or of each bar's parts.
    pub legend: Vec<String>,
    pub panels: Vec<(String, Panel)>,
    /// Whether the bars of all panels share a scale.
    pub has_one_scale: bool,
}

pub enum Panel {
    Bars(Vec<Bar>),
    Lines(Vec<Line>),
}

impl Chart {
    /// Empty panels are left out.
    pub fn new(
        title: &str,
        caption: &str,
        panels: impl IntoIterator<Item = (String, Panel)>,
    ) -> Self {
        let panels = panels.into_iter().filter(|(_, it)| !it.is_empty()).collect();
        Self {
            title: title.into(),
            caption: caption.into(),
            legend: Vec::new(),
            panels,
            has_one_scale: false,
        }
    }

    /// A panel for each figure of `case` that is no curve's, with a bar for each stack.
    pub fn of_case(summary: &Summary<'_>, case: &str) -> Self {
        let figures = summary.figures(case).into_iter().filter(|it| split_point(it).1.is_none());
        Self::new(case, "", figures.map(|it| (it.into(), Panel::of_stacks(summary, case, it))))
    }

    /// A panel for each curve of `case`, with a line for each stack.
    pub fn of_curves(summary: &Summary<'_>, case: &str, title: &str, across: &str) -> Self {
        let points = summary.figures(case).into_iter().map(split_point);
        let names = points.filter(|(_, x)| x.is_some()).map(|(name, _)| name).unique();
        let stacks = summary.stacks();
        let lines = |name| stacks.iter().map(|it| summary.curve(it, case, name)).collect();
        let panels = names.map(|name| (name.into(), Panel::Lines(lines(name))));
        Self::new(title, &format!("Against {across}"), panels).with_legend(&stacks)
    }

    pub fn with_legend(self, names: &[impl ToString]) -> Self {
        Self { legend: names.iter().map(ToString::to_string).collect(), ..self }
    }

    pub fn on_one_scale(self) -> Self {
        Self { has_one_scale: true, ..self }
    }

    /// `note` stands with each panel, so that a copy of one keeps it.
    pub fn draw(&self, note: &Markup) -> Result<Markup> {
        let longest = self.panels.iter().map(|(_, it)| it.extent()).fold(0.0, f64::max);
        let svg = |panel: &Panel| match panel {
            Panel::Bars(it) => {
                bars::draw(it, if self.has_one_scale { longest } else { panel.extent() })
            }
            Panel::Lines(it) => lines::draw(it),
        };
        Ok(html! {
            h3 { (self.title) }
            p { (self.caption) }
            p.legend {
                @for (name, RGBColor(red, green, blue)) in self.legend.iter().zip(COLOURS.iter().cycle()) {
                    span { i style=(format!("background: rgb({red} {green} {blue})")) {} (name) }
                }
            }
            div.panels {
                // The library has escaped the labels.
                @for (title, panel) in &self.panels { figure { figcaption { (title) small { (note) } } (PreEscaped(svg(panel)?)) } }
            }
        })
    }
}

impl Panel {
    pub fn of_stacks(summary: &Summary<'_>, case: &str, figure: &str) -> Self {
        let bar = |stack| Some(Bar::of(stack, summary.spread(stack, case, figure)?));
        Self::Bars(summary.stacks().into_iter().filter_map(bar).collect())
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Bars(bars) => bars.is_empty(),
            Self::Lines(lines) => lines.iter().all(Vec::is_empty),
        }
    }

    fn extent(&self) -> f64 {
        let Self::Bars(bars) = self else { return 0.0 };
        bars.iter().map(Bar::extent).fold(0.0, f64::max)
    }
}
