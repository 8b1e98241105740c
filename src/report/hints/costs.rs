//! Turns counts into time, where no clock has measured it.

use turnstile::Stats;
use turnstile::stats::Thread;

/// An exit that KVM serves takes no less than this, with what it does to the guest's caches.
const MIN_EXIT_NS: u64 = 2_000;

/// A request's way through the guest's driver, the doorbell and the interrupt, in exits' worth.
const EXITS_PER_ROUND_TRIP: u64 = 5;

/// A hint must save this much time, and this part of the run.
const MIN_NOTABLE_NS: u64 = 10_000_000;
const NOTABLE_PERCENT: u64 = 2;

/// One cost, and how to be rid of it.
pub struct Hint {
    /// What took the time, as the subject of "cost".
    pub cause: String,
    pub cost_ns: u64,
    pub advice: String,
}

/// What things cost in one run.
pub struct Costs {
    /// The time of one exit.
    pub exit_ns: u64,
    /// The time of one request, beside what its device or server measures.
    round_trip_ns: u64,
    /// The least time that is worth a hint.
    pub notable_ns: u64,
}

impl Costs {
    pub fn of(stats: &Stats) -> Self {
        // Exits cost many times more on a nested or emulated host, which the mean shows.
        let exit_ns = mean_exit_ns(stats).unwrap_or(0).max(MIN_EXIT_NS);
        let mut round_trip_ns = exit_ns.saturating_mul(EXITS_PER_ROUND_TRIP);
        // A guest that polls or batches makes requests for less.
        if let Some(vcpu_ns) = cpu_ns(stats, "vcpu", |thread| thread.total_ns) {
            round_trip_ns = round_trip_ns.min(vcpu_ns / requests(stats).max(1));
        }
        // The hours that a guest idles must not hide what slowed its work.
        let all_cpu_ns = cpu_ns(stats, "", |thread| thread.total_ns);
        let busy_ns = all_cpu_ns.unwrap_or(u64::MAX).min(stats.elapsed_ns);
        let notable_ns = (busy_ns / 100 * NOTABLE_PERCENT).max(MIN_NOTABLE_NS);
        Self { exit_ns, round_trip_ns, notable_ns }
    }

    /// The whole time of `count` requests, whose device or server took `served_ns` over them.
    pub fn requests_ns(&self, count: u64, served_ns: u64) -> u64 {
        count.saturating_mul(self.round_trip_ns).saturating_add(served_ns)
    }
}

/// `part` over `whole` of `amount`.
pub fn fraction(amount: u64, part: u64, whole: u64) -> u64 {
    let scaled = u128::from(amount) * u128::from(part) / u128::from(whole.max(1));
    u64::try_from(scaled).unwrap_or(u64::MAX)
}

/// The vCPUs' time in the host's kernel for each exit. KVM's polling for an idle vCPU is no cost.
fn mean_exit_ns(stats: &Stats) -> Option<u64> {
    let mut system_ns = cpu_ns(stats, "vcpu", |thread| thread.system_ns)?;
    for name in ["halt_poll_success_ns", "halt_poll_fail_ns"] {
        system_ns = system_ns.saturating_sub(*stats.kvm.as_ref()?.get(name)?);
    }
    system_ns.checked_div(stats.exits.total?)
}

/// One part of the CPU time of the threads whose names start with `prefix`.
fn cpu_ns(stats: &Stats, prefix: &str, part: fn(&Thread) -> u64) -> Option<u64> {
    let threads = stats.threads.as_ref()?.iter().filter(|thread| thread.name.starts_with(prefix));
    Some(threads.map(part).sum())
}

fn requests(stats: &Stats) -> u64 {
    let to_devices = stats.devices.iter().map(|device| device.total.requests);
    let to_shares = stats.shares.iter().filter_map(|share| Some(share.total()?.count));
    to_devices.chain(to_shares).fold(0, u64::saturating_add)
}
