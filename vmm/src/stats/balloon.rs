//! What the balloon tells of the guest's memory.

use serde::{Deserialize, Serialize};

/// The balloon at one moment. What it has given back to the host is its device's `bytes_written`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Balloon {
    /// The size that the guest is asked to give the balloon.
    pub target_bytes: u64,
    /// The size that the guest says the balloon has.
    pub actual_bytes: u64,
    /// The guest's latest figures, if it has sent any. By default it is asked once a second.
    pub guest: Option<GuestMemory>,
}

/// What a guest says of its memory, which nothing checks. It may leave any figure out. Its counts
/// run from its boot, also in the statistics of a span.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GuestMemory {
    /// The memory that the guest's kernel manages.
    pub total_bytes: Option<u64>,
    /// The memory that is not used for anything.
    pub free_bytes: Option<u64>,
    /// The guest's estimate of what a new program could use without swapping.
    pub available_bytes: Option<u64>,
    /// The memory that caches files.
    pub cache_bytes: Option<u64>,
    /// The bytes read from swap.
    pub swapped_in_bytes: Option<u64>,
    /// The bytes written to swap.
    pub swapped_out_bytes: Option<u64>,
    /// The page faults that needed I/O.
    pub major_faults: Option<u64>,
    /// The page faults that did not. Linux counts the major ones here too.
    pub minor_faults: Option<u64>,
    /// The processes killed for want of memory.
    pub oom_kills: Option<u64>,
    /// The hugetlb pages that the guest has allocated.
    pub hugetlb_allocations: Option<u64>,
    /// The allocations of hugetlb pages that failed.
    pub hugetlb_failures: Option<u64>,
    /// The allocations that had to wait for memory to be reclaimed.
    pub allocation_stalls: Option<u64>,
    /// The memory that was scanned for reclaim in the background.
    pub async_scanned_bytes: Option<u64>,
    /// The memory that was scanned for an allocation that waited.
    pub direct_scanned_bytes: Option<u64>,
    /// The memory that was reclaimed in the background.
    pub async_reclaimed_bytes: Option<u64>,
    /// The memory that was reclaimed for an allocation that waited.
    pub direct_reclaimed_bytes: Option<u64>,
}
