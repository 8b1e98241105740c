//! How a cost grows with the size of a table.

use anyhow::{Result, bail};

use crate::claim::Evidence;
use crate::rounds::Rounds;

/// Noise and caches can explain less than this, whatever fits best.
const MIN_GROWTH: f64 = 2.0;

#[derive(Clone, Copy)]
pub enum Shape {
    Constant,
    /// The cost grows no faster than a logarithm.
    Logarithmic,
    Linear,
}

impl Shape {
    fn fits(self, points: &[(f64, f64)]) -> bool {
        match self {
            Self::Constant => !grows(points),
            Self::Logarithmic => !is_linear(points),
            Self::Linear => is_linear(points),
        }
    }
}

/// Tests in each round whether the curve through `points` has the shape that is claimed.
pub fn evidence(what: &str, points: &[(u32, Rounds)], claimed: Shape) -> Result<Evidence> {
    let [(few, first), _, .., (many, last)] = points else {
        bail!("The curve “{what}” has no result at three points.");
    };
    let holds = |round: &u32| {
        let point = |(n, it): &(u32, Rounds)| Some((f64::from(*n), *it.values().get(round)?));
        let curve: Vec<_> = points.iter().map(point).collect::<Option<_>>()?;
        Some((*round, claimed.fits(&curve)))
    };
    Ok(Evidence {
        text: format!("{what}. {first} at {few}, and {} at {many}.", last.spread.with_range()),
        holds: first.values().keys().filter_map(holds).collect(),
        stacks: [first.stack.clone()].into(),
    })
}

/// Fits `a + b·n` and `a + b·ln n` by least squares.
fn is_linear(points: &[(f64, f64)]) -> bool {
    let [linear, logarithmic] = [|n| n, f64::ln].map(|shape| explained(points, shape));
    linear > logarithmic && grows(points)
}

fn grows(points: &[(f64, f64)]) -> bool {
    matches!(points, [first, .., last] if last.1 > MIN_GROWTH * first.1)
}

/// The part of the sum of squares that the best line through the reshaped points accounts for.
fn explained(points: &[(f64, f64)], shape: fn(f64) -> f64) -> f64 {
    let mean = points.iter().map(|(n, _)| shape(*n)).sum::<f64>() / points.len() as f64;
    let centred = || points.iter().map(|(n, cost)| (shape(*n) - mean, cost));
    let covariance: f64 = centred().map(|(x, cost)| x * cost).sum();
    covariance * covariance / centred().map(|(x, _)| x * x).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_told_from_a_logarithm_and_from_a_drift() {
        let is_linear =
            |cost: fn(f64) -> f64| is_linear(&[1e3, 1e4, 1e5, 5e5].map(|n| (n, cost(n))));
        assert!(is_linear(|n| 900.0 + n));
        assert!(!is_linear(|n| n.ln() - 6.0) && !is_linear(|n| 1e6 + n) && !is_linear(|_| 5.0));
        assert!(evidence("", &[], Shape::Linear).is_err());
    }

    #[test]
    fn a_cost_that_grows_is_not_constant_even_if_it_flattens() {
        let curve = [(1e3, 1e3), (5e3, 6e3), (1e4, 8e3), (25e3, 1e4)];
        assert!(Shape::Logarithmic.fits(&curve) && !Shape::Constant.fits(&curve));
        assert!(Shape::Constant.fits(&[(1e3, 1e3), (5e3, 1.1e3), (25e3, 1.25e3)]));
    }
}
