//! The guest's memory statistics (5.5.6.3).

use crate::virtio::Buffers;

/// An entry is a 16-bit tag and a 64-bit value.
const ENTRY_LEN: usize = 10;
/// Linux 6.12 sends 16 entries.
const MAX_ENTRIES: usize = 64;

/// What a guest says of its memory. A driver may leave any figure out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuestStatistics {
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

impl GuestStatistics {
    /// Skips unknown tags, as 5.5.6.3.2 demands.
    pub(super) fn parse(buffer: &Buffers) -> Self {
        let mut bytes = [0; MAX_ENTRIES * ENTRY_LEN];
        let len = buffer.read_at(0, &mut bytes);
        let mut statistics = Self::default();
        for &[low, high, value @ ..] in bytes[..len].as_chunks::<ENTRY_LEN>().0 {
            let figure = match u16::from_le_bytes([low, high]) {
                0 => &mut statistics.swapped_in_bytes,
                1 => &mut statistics.swapped_out_bytes,
                2 => &mut statistics.major_faults,
                3 => &mut statistics.minor_faults,
                4 => &mut statistics.free_bytes,
                5 => &mut statistics.total_bytes,
                6 => &mut statistics.available_bytes,
                7 => &mut statistics.cache_bytes,
                8 => &mut statistics.hugetlb_allocations,
                9 => &mut statistics.hugetlb_failures,
                // The rest are from Linux's include/uapi/linux/virtio_balloon.h.
                10 => &mut statistics.oom_kills,
                11 => &mut statistics.allocation_stalls,
                12 => &mut statistics.async_scanned_bytes,
                13 => &mut statistics.direct_scanned_bytes,
                14 => &mut statistics.async_reclaimed_bytes,
                15 => &mut statistics.direct_reclaimed_bytes,
                _ => continue,
            };
            *figure = Some(u64::from_le_bytes(value));
        }
        statistics
    }
}
