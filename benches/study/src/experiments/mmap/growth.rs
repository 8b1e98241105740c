//! How a cost grows with the size of a table.

use std::fmt;

use turnstile_harness::stats::figure;

/// Noise and caches can explain less than this, whatever fits best.
const MIN_LINEAR_FACTOR: f64 = 2.0;

pub struct Growth {
    pub is_linear: bool,
    ends: [(f64, f64); 2],
}

impl Growth {
    /// Fits `a + b·n` and `a + b·ln n` by least squares. That takes three points.
    pub fn fit(points: &[(f64, f64)]) -> Option<Self> {
        let &[first, _, .., last] = points else { return None };
        let [linear, logarithmic] = [|n| n, f64::ln].map(|shape| explained(points, shape));
        let is_linear = linear > logarithmic && last.1 > MIN_LINEAR_FACTOR * first.1;
        Some(Self { is_linear, ends: [first, last] })
    }
}

/// The part of the sum of squares that the best line through the reshaped points accounts for.
fn explained(points: &[(f64, f64)], shape: fn(f64) -> f64) -> f64 {
    let mean = points.iter().map(|(n, _)| shape(*n)).sum::<f64>() / points.len() as f64;
    let centred = || points.iter().map(|(n, cost)| (shape(*n) - mean, cost));
    let covariance: f64 = centred().map(|(x, cost)| x * cost).sum();
    covariance * covariance / centred().map(|(x, _)| x * x).sum::<f64>()
}

impl fmt::Display for Growth {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [(few, low), (many, high)] = self.ends;
        let kind = if self.is_linear { "linear" } else { "logarithmic or better" };
        write!(formatter, "{kind} ({}× from {few} to {many})", figure(high / low))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_told_from_a_logarithm_and_from_a_drift() {
        let is_linear = |cost: fn(f64) -> f64| {
            Growth::fit(&[1e3, 1e4, 1e5, 5e5].map(|n| (n, cost(n)))).unwrap().is_linear
        };
        assert!(is_linear(|n| 900.0 + n));
        assert!(!is_linear(|n| n.ln() - 6.0) && !is_linear(|n| 1e6 + n) && !is_linear(|_| 5.0));
        assert!(Growth::fit(&[(1.0, 1.0), (2.0, 9.0)]).is_none());
    }
}
