//! The rate of this machine's time-stamp counter, which QEMU shows to the emulated host as it is.
//!
//! Linux would measure the rate against the PIT. On a busy machine that can go so wrong that every
//! timeout on the emulated host ends twenty times too early.

use std::arch::x86_64::_rdtsc;
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for an error of some parts in a million.
const INTERVAL: Duration = Duration::from_millis(10);
const TRIES: usize = 8;

pub(crate) fn khz() -> u128 {
    let (start, ticks_at_start) = read_with_time();
    thread::sleep(INTERVAL);
    let (end, ticks_at_end) = read_with_time();
    u128::from(ticks_at_end.wrapping_sub(ticks_at_start)) * 1_000_000 / (end - start).as_nanos()
}

/// Takes the quickest of some tries, since the thread may be preempted in any one.
fn read_with_time() -> (Instant, u64) {
    let mut tries: [_; TRIES] = std::array::from_fn(|_| {
        let time = Instant::now();
        // SAFETY: every x86-64 processor has the instruction.
        let ticks = unsafe { _rdtsc() };
        (time.elapsed(), time, ticks)
    });
    tries.sort();
    let (_, time, ticks) = tries[0];
    (time, ticks)
}
