//! What the balloon's owner, its thread and the vCPUs all see.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GuestStatistics, Hinting};

/// The balloon's state, and what the guest last said of its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Whether a driver has started the device, and not reset it since.
    pub is_active: bool,
    /// The balloon's size.
    pub size: Size,
    /// How often the guest is asked for its statistics, if the balloon has any.
    pub statistics_interval: Option<Duration>,
    /// The guest's latest statistics, if it has sent any.
    pub guest: Option<GuestStatistics>,
    /// The commands of free page hinting, if the balloon has it.
    pub hinting: Option<Hinting>,
    /// What the device has served. A restored device counts from zero.
    pub counts: Counts,
}

/// The size of a balloon, in units of [`PAGE_BYTES`](super::PAGE_BYTES).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// The pages that the host asks for.
    pub target_pages: u32,
    /// The pages that the driver says it has given.
    pub actual_pages: u32,
}

/// The driver's requests, by their queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The lists of pages for the balloon.
    pub inflate: RequestCounts,
    /// The lists of pages out of the balloon.
    pub deflate: RequestCounts,
    /// The sets of statistics.
    pub statistics: RequestCounts,
    /// The free page hints of a current run.
    pub hints: RequestCounts,
    /// The free page reports.
    pub reports: RequestCounts,
    /// The times that the device could not start.
    pub activation_failures: u64,
    /// The times that a queue was given up, because the driver had broken it.
    pub queue_failures: u64,
}

/// The requests of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestCounts {
    /// All requests, with those that failed.
    pub requests: u64,
    /// The requests that failed.
    pub failures: u64,
    /// The memory that the requests gave back to the host.
    pub freed_bytes: u64,
}

impl RequestCounts {
    pub(super) fn record(&mut self, freed_bytes: &io::Result<u64>) {
        self.requests += 1;
        match freed_bytes {
            Ok(bytes) => self.freed_bytes = self.freed_bytes.wrapping_add(*bytes),
            Err(_) => self.failures += 1,
        }
    }
}
