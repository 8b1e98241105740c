//! What trials measure.

/// A column of results, known by its heading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    pub heading: &'static str,
    pub better: Better,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Better {
    Higher,
    Lower,
}

impl Metric {
    pub const fn gain(heading: &'static str) -> Self {
        Self { heading, better: Better::Higher }
    }

    pub const fn cost(heading: &'static str) -> Self {
        Self { heading, better: Better::Lower }
    }
}

/// What one trial found. What it could not measure is left out.
pub type Readings = Vec<(Metric, f64)>;

/// Three significant digits or more, with thousands set apart.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    let mut text = format!("{value:.decimals$}");
    if decimals == 0 {
        (1..text.len()).rev().skip(2).step_by(3).for_each(|place| text.insert(place, ','));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_grouped() {
        let figures = [0.0, 0.0123, 1.234, 12.34, 123.4, 1234.0, 1_234_567.0].map(figure);
        assert_eq!(figures, ["0", "0.012", "1.23", "12.3", "123", "1,234", "1,234,567"]);
    }
}
