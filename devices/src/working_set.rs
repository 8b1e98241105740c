//! Estimates how many distinct bytes a guest has read, in constant memory for a disk of any size.
//!
//! One byte in each stripe of a file stands for that stripe. The reads that cover such a byte feed
//! a HyperLogLog sketch, which counts each stripe once however often it is read.

use std::f64::consts::LOG2_E;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// A stripe has 256 KiB, so one in 64 reads of 4 KiB reaches the sketch.
const STRIPE_BITS: u32 = 18;

/// 512 registers give a standard error of 4.6%.
const INDEX_BITS: u32 = 9;
const REGISTERS: usize = 1 << INDEX_BITS;

/// 2<sup>64</sup> over the golden ratio. Its multiples spread evenly over all 64-bit numbers.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The sketch of one queue. Any bits are a valid value, and all zeroes an empty one, so a sketch
/// may lie in memory that is shared with another process.
#[derive(Debug)]
#[repr(transparent)]
pub struct WorkingSet([AtomicU8; REGISTERS]);

impl Default for WorkingSet {
    fn default() -> Self {
        Self([const { AtomicU8::new(0) }; REGISTERS])
    }
}

impl WorkingSet {
    /// Notes that `len` bytes of `file` were read from `offset` on. A disk is one file.
    #[inline]
    pub fn record(&self, file: u64, offset: u64, len: u64) {
        let end = offset.saturating_add(len);
        for stripe in offset >> STRIPE_BITS..end.div_ceil(1 << STRIPE_BITS) {
            let key = stripe.wrapping_add(file.wrapping_mul(GOLDEN)).wrapping_mul(GOLDEN);
            // The byte differs from stripe to stripe, or a strided read could hit all or none.
            let sampled_byte = stripe << STRIPE_BITS | key >> (u64::BITS - STRIPE_BITS);
            if (offset..end).contains(&sampled_byte) {
                self.insert(key);
            }
        }
    }

    fn insert(&self, key: u64) {
        let hash = mix(key);
        let register = &self.0[(hash >> (u64::BITS - INDEX_BITS)) as usize];
        let rank = u8::try_from(hash.trailing_zeros() + 1).unwrap_or(u8::MAX);
        if rank > register.load(Relaxed) {
            register.fetch_max(rank, Relaxed);
        }
    }

    /// The distinct bytes that all of `sketches` have seen between them.
    ///
    /// This is the estimator of Ertl's "New cardinality estimation algorithms for HyperLogLog
    /// sketches", which holds for small sets too.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn estimate_bytes(sketches: &[&Self]) -> u64 {
        let mut empty = 0.0;
        let mut sum = 0.0;
        for index in 0..REGISTERS {
            match sketches.iter().map(|sketch| sketch.0[index].load(Relaxed)).max() {
                None | Some(0) => empty += 1.0,
                Some(rank) => sum += 0.5_f64.powi(rank.into()),
            }
        }
        let registers = REGISTERS as f64;
        sum += registers * sigma(empty / registers);
        let stripes = LOG2_E / 2.0 * registers * registers / sum;
        (stripes.round() as u64).saturating_mul(1 << STRIPE_BITS)
    }
}

/// The finalizer of SplitMix64, in which each bit of the result depends on all of `key`.
fn mix(mut key: u64) -> u64 {
    key = (key ^ key >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    key = (key ^ key >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    key ^ key >> 31
}

/// The series x + x² + 2x⁴ + 4x⁸ + ..., which weighs the fraction of registers that are empty.
fn sigma(fraction: f64) -> f64 {
    let mut sum = fraction;
    let mut power = fraction;
    for term in 0..32 {
        power *= power;
        sum += power * 2_f64.powi(term);
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1 << 10;
    const MIB: u64 = 1 << 20;

    #[track_caller]
    fn assert_near(sketches: &[&WorkingSet], bytes: u64) {
        let estimate = WorkingSet::estimate_bytes(sketches);
        assert!(estimate.abs_diff(bytes) <= bytes / 7, "{estimate} for {bytes}");
    }

    #[test]
    fn bytes_count_once_whatever_the_size_of_the_set_and_of_the_reads() {
        for (bytes, len) in [(0, KIB), (8 * MIB, 512), (100 * MIB, 4 * KIB), (1 << 37, 4 * MIB)] {
            let sketch = WorkingSet::default();
            for _ in 0..2 {
                for read in 0..bytes / len {
                    sketch.record(0, (1 << 50) + read * len, len);
                }
                assert_near(&[&sketch], bytes);
            }
        }
    }

    #[test]
    fn the_gaps_of_strided_reads_and_the_tails_of_small_files_do_not_count() {
        let strided = WorkingSet::default();
        let small_files = WorkingSet::default();
        for read in 0..1 << 16 {
            strided.record(0, read * MIB, 4 * KIB);
            small_files.record(read, 0, 4 * KIB);
        }
        assert_near(&[&strided], 256 * MIB);
        assert_near(&[&small_files], 256 * MIB);
    }

    #[test]
    fn what_two_queues_both_read_counts_once() {
        let queues = [WorkingSet::default(), WorkingSet::default()];
        queues[0].record(0, 0, 200 * MIB);
        queues[1].record(0, 100 * MIB, 200 * MIB);
        assert_near(&[&queues[0], &queues[1]], 300 * MIB);
    }

    #[test]
    fn no_range_and_no_register_overflows() {
        let sketch = WorkingSet([const { AtomicU8::new(u8::MAX) }; REGISTERS]);
        sketch.record(u64::MAX, u64::MAX - 1, MIB);
        assert_eq!(WorkingSet::estimate_bytes(&[&sketch]), u64::MAX);
    }
}
