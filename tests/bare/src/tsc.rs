//! The host's time-stamp counter. A guest's runs at the same rate unless its VMM scales it.

use std::arch::x86_64::_rdtsc;
use std::thread;
use std::time::{Duration, Instant};

/// The counter's value.
pub fn tsc() -> u64 {
    // SAFETY: Linux lets user space read the counter.
    unsafe { _rdtsc() }
}

/// Measures the counter's rate, which takes a tenth of a second.
pub fn tsc_khz() -> u64 {
    let (start, first) = read_both_clocks();
    thread::sleep(Duration::from_millis(100));
    let (end, last) = read_both_clocks();
    let khz = u128::from(last - first) * 1_000_000 / (end - start).as_nanos();
    khz.try_into().unwrap_or(u64::MAX)
}

/// Takes the closest of several pairs, in case the thread is preempted within one.
fn read_both_clocks() -> (Instant, u64) {
    let pairs = (0..8).map(|_| (tsc(), Instant::now(), tsc()));
    let (_, instant, cycles) =
        pairs.min_by_key(|(before, _, after)| after - before).expect("there are eight");
    (instant, cycles)
}
