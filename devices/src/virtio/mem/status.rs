//! What virtio-mem tells its owner.

use std::time::Duration;

/// The sizes of a [`Mem`](super::Mem), and what it has served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Whether a driver has started the device, and not reset it since.
    pub is_active: bool,
    /// The memory that the guest has plugged.
    pub plugged_bytes: u64,
    /// The memory that the host wants the guest to have.
    pub requested_bytes: u64,
    /// How far into the range the guest may plug blocks. This keeps it from making every slot
    /// present with one block in each.
    pub usable_bytes: u64,
    /// What the device has served. A restored device counts from zero.
    pub counts: Counts,
}

/// The driver's requests, by their type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The requests to plug blocks.
    pub plug: RequestCounts,
    /// The requests to unplug blocks.
    pub unplug: RequestCounts,
    /// The requests to unplug everything.
    pub unplug_all: RequestCounts,
    /// The questions whether blocks are plugged.
    pub state: RequestCounts,
    /// All requests, with the malformed ones.
    pub requests: u64,
    /// The requests of no known type, or with no room for an answer.
    pub malformed: u64,
    /// The times that unplugged memory could not be given back to the host.
    pub discard_failures: u64,
    /// The times that the device could not start.
    pub activation_failures: u64,
}

/// The requests of one type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestCounts {
    /// All requests, with those that were refused.
    pub requests: u64,
    /// The requests that were refused.
    pub failures: u64,
    /// The memory that the requests plugged or unplugged.
    pub bytes: u64,
    /// The time of all requests together.
    pub total_time: Duration,
    /// The time of the quickest request.
    pub min_time: Duration,
    /// The time of the slowest request.
    pub max_time: Duration,
}

impl RequestCounts {
    pub(super) fn record(&mut self, has_failed: bool, bytes: u64, time: Duration) {
        self.min_time = if self.requests == 0 { time } else { self.min_time.min(time) };
        self.max_time = self.max_time.max(time);
        self.total_time += time;
        self.requests += 1;
        self.failures += u64::from(has_failed);
        self.bytes = self.bytes.wrapping_add(bytes);
    }
}
