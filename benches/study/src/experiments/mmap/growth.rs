//! How a cost grows with the size of a table.

use anyhow::{Result, bail};

use crate::claim::Evidence;
use crate::rounds::Rounds;

/// Noise and caches can explain less than this, whatever fits best.
const MIN_LINEAR_FACTOR: f64 = 2.0;

/// Tests in each round whether the curve through `points` has the shape that is claimed.
pub fn evidence(what: &str, points: &[(u32, Rounds)], claims_linear: bool) -> Result<Evidence> {
    let [(few, first), _, .., (many, last)] = points else {
        bail!("The curve “{what}” has no result at three points.");
    };
    let holds = |round: &u32| {
        let point = |(n, it): &(u32, Rounds)| Some((f64::from(*n), *it.values().get(round)?));
        let curve: Vec<_> = points.iter().map(point).collect::<Option<_>>()?;
        Some((*round, is_linear(&curve) == claims_linear))
    };
    Ok(Evidence {
        text: format!("{what}. {first} at {few}, and {} at {many}.", last.spread.with_range()),
        holds: first.values().keys().filter_map(holds).collect(),
        stacks: [first.stack.clone()].into(),
    })
}

/// Fits `a + b·n` and `a + b·ln n` by least squares.
fn is_linear(points: &[(f64, f64)]) -> bool {
    let [first, .., last] = points else { return false };
    let [linear, logarithmic] = [|n| n, f64::ln].map(|shape| explained(points, shape));
    linear > logarithmic && last.1 > MIN_LINEAR_FACTOR * first.1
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
        assert!(evidence("", &[], true).is_err());
    }
}
