//! Where a request's bytes lie while the server has it.

use std::ops::Range;

use super::BYTES_PER_QUEUE;
use super::shadow::RINGS_BYTES;
use crate::virtio::fs::connection::QUEUE_SIZE;

/// Each descriptor has a slot of this size for a small request. Those that wait for a lock are
/// small, and so never keep a large one from finding room.
const SLOT_BYTES: usize = 512;

const POOL_START: usize = RINGS_BYTES + QUEUE_SIZE as usize * SLOT_BYTES;
const CACHE_LINE: usize = 64;

/// The longest request, and the longest reply. Linux's have 1 MiB and their headers.
pub(super) const MAX_MESSAGE_BYTES: usize = 2 << 20;

/// Hands out ranges of one queue's part of the file.
#[derive(Default)]
pub(super) struct BounceBuffers {
    /// The ranges of the pool that are in use, in ascending order.
    taken: Vec<Range<usize>>,
}

impl BounceBuffers {
    /// Takes the lowest range that fits, so that few pages are ever touched.
    pub(super) fn take(&mut self, head: u16, len: usize) -> Option<usize> {
        if len <= SLOT_BYTES {
            return Some(RINGS_BYTES + usize::from(head) * SLOT_BYTES);
        }
        let len = len.next_multiple_of(CACHE_LINE);
        let mut start = POOL_START;
        let mut position = 0;
        while let Some(next) = self.taken.get(position)
            && next.start - start < len
        {
            start = next.end;
            position += 1;
        }
        if start + len > BYTES_PER_QUEUE {
            return None;
        }
        self.taken.insert(position, start..start + len);
        Some(start)
    }

    pub(super) fn release(&mut self, start: usize) {
        if let Ok(position) = self.taken.binary_search_by_key(&start, |range| range.start) {
            self.taken.remove(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_still_takes_small_requests_and_reuses_its_lowest_gap() {
        let mut buffers = BounceBuffers::default();
        let large: Vec<_> = (0..).map_while(|head| buffers.take(head, 1 << 20)).collect();
        assert_eq!(large, [0, 1, 2, 3, 4, 5, 6].map(|index| POOL_START + (index << 20)));
        assert_eq!(buffers.take(QUEUE_SIZE - 1, SLOT_BYTES), Some(POOL_START - SLOT_BYTES));

        for index in [1, 3, 4] {
            buffers.release(large[index]);
        }
        assert_eq!(buffers.take(9, 2 << 20), Some(large[3]));
        assert_eq!(buffers.take(10, 4096), Some(large[1]));
        assert_eq!(buffers.take(11, 1 << 20), None);
    }
}
