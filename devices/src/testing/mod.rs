//! A fake guest and hypervisor, which drive a real device through a real transport without KVM.

#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod guest;
mod hypervisor;
mod queue;

use std::time::{Duration, Instant};

pub use guest::{Guest, Via};
pub use hypervisor::FakeHypervisor;
pub use queue::{Buffer, DriverQueue, Used};

/// Asks until there is an answer. Only a hang takes long enough to fail.
#[track_caller]
pub fn eventually<T>(mut answer: impl FnMut() -> Option<T>) -> T {
    const SPINS: u32 = 20_000;
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(answer) = (0..SPINS).find_map(|_| answer()) {
            return answer;
        }
        assert!(Instant::now() < deadline, "the device never answered");
        std::thread::yield_now();
    }
}

/// Waits until `condition` holds, as [`eventually`] does.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    eventually(|| if condition() { Some(()) } else { None });
}

/// Keeps this thread, and the threads and processes that it starts, to one core.
pub fn keep_to_one_core() {
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
}
