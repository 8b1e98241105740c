//! Latency percentiles in fixed space.

use crate::line::Measured;

/// Each power of two is cut into 2 to this power buckets, so a percentile is at most 1/64 too high.
const PRECISION_BITS: u32 = 6;
const BUCKETS: usize = ((u64::BITS - PRECISION_BITS + 1) << PRECISION_BITS) as usize;

/// Counts of values, in log-linear buckets.
#[derive(Clone, Debug)]
pub struct Histogram {
    counts: [u64; BUCKETS],
    total: u64,
    max: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: [0; BUCKETS], total: 0, max: 0 }
    }
}

impl Histogram {
    /// Counts one value.
    pub fn record(&mut self, value: u64) {
        self.counts[bucket_of(value)] += 1;
        self.total += 1;
        self.max = self.max.max(value);
    }

    /// The value that `per_mille` thousandths of all values do not exceed; 0 if there are none.
    pub fn percentile(&self, per_mille: u64) -> u64 {
        let rank = (self.total * per_mille).div_ceil(1000);
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        bucket.map_or(self.max, |bucket| highest_in(bucket).min(self.max))
    }

    /// The result of a load that took `cycles`, and whose latencies these are.
    pub fn summary(&self, cycles: u64) -> Measured {
        Measured {
            requests: self.total,
            cycles,
            cycles_per_request: cycles / self.total.max(1),
            p50: self.percentile(500),
            p99: self.percentile(990),
            p999: self.percentile(999),
            max: self.max,
            ..Default::default()
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the shift leaves seven bits")]
fn bucket_of(value: u64) -> usize {
    let shift = (value | 1).ilog2().saturating_sub(PRECISION_BITS);
    ((shift as usize) << PRECISION_BITS) + (value >> shift) as usize
}

fn highest_in(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    let leading_bits = (bucket - (shift << PRECISION_BITS)) as u64;
    (leading_bits << shift) | ((1 << shift) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_overstates_by_at_most_a_64th() {
        let edges = (1..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
        for value in edges.chain([0, 12_345, u64::MAX]) {
            assert!(bucket_of(value) < BUCKETS);
            assert!(highest_in(bucket_of(value)) - value <= value / 64, "{value}");
        }
    }

    #[test]
    fn percentiles_go_by_rank() {
        let mut histogram = Histogram::default();
        for (value, times) in [(10, 500), (20, 490), (30, 9), (1_000_001, 1)] {
            for _ in 0..times {
                histogram.record(value);
            }
        }
        let summary = histogram.summary(7000);
        assert_eq!((summary.p50, summary.p99, summary.p999), (10, 20, 30));
        assert_eq!((summary.max, summary.cycles_per_request), (1_000_001, 7));
    }
}
