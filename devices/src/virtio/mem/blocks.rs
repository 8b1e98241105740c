//! Which blocks are plugged, and so which slots are present.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{MemOptions, MemorySlots, invalid};
use crate::page_set::{PAGE_SIZE, PageSet, append_run};

/// 32 TiB in blocks of 2 MiB.
const MAX_BLOCKS: u64 = 1 << 24;

/// The blocks are numbered from the start of the device's range.
pub(super) struct Blocks {
    start: u64,
    block_bytes: u64,
    blocks_per_slot: usize,
    plugged: PageSet,
    plugged_count: usize,
    /// What each slot was last made, which after a failure may not be what its blocks call for.
    is_present: Vec<bool>,
    slots: Arc<dyn MemorySlots>,
}

impl Blocks {
    pub(super) fn new(options: &MemOptions, slots: Arc<dyn MemorySlots>) -> io::Result<Self> {
        let MemOptions { ref range, block_bytes, slot_bytes, .. } = *options;
        let len = range.end.saturating_sub(range.start);
        if !block_bytes.is_power_of_two() || block_bytes < PAGE_SIZE as u64 {
            return Err(invalid("the block size must be a power of two, and 4 KiB at least"));
        }
        if slot_bytes == 0 || !slot_bytes.is_multiple_of(block_bytes) {
            return Err(invalid("the slot size must be a multiple of the block size"));
        }
        if len == 0 || !len.is_multiple_of(slot_bytes) {
            return Err(invalid("the total size must be a multiple of the slot size"));
        }
        if !range.start.is_multiple_of(block_bytes) {
            return Err(invalid("the memory must start at a multiple of the block size"));
        }
        if len / block_bytes > MAX_BLOCKS {
            return Err(invalid(format!("the memory must have {MAX_BLOCKS} blocks at most")));
        }
        let count = |bytes: u64| usize::try_from(bytes / block_bytes).map_err(io::Error::other);
        Ok(Self {
            start: range.start,
            block_bytes,
            blocks_per_slot: count(slot_bytes)?,
            plugged: PageSet::new(count(len)?),
            plugged_count: 0,
            is_present: vec![false; count(len)? / count(slot_bytes)?],
            slots,
        })
    }

    /// The `count` blocks from `address` on, if there are any and all are usable.
    pub(super) fn at(&self, address: u64, count: u16, usable_bytes: u64) -> Option<Range<usize>> {
        let offset = address.checked_sub(self.start)?;
        let first = usize::try_from(offset / self.block_bytes).ok()?;
        let blocks = first..first.checked_add(count.into())?;
        if offset.is_multiple_of(self.block_bytes) && self.lies_within(&blocks, usable_bytes) {
            Some(blocks)
        } else {
            None
        }
    }

    /// Whether there are any `blocks`, and all lie in the first `bytes` of the range.
    pub(super) fn lies_within(&self, blocks: &Range<usize>, bytes: u64) -> bool {
        !blocks.is_empty() && blocks.end as u64 <= bytes / self.block_bytes
    }

    /// The guest addresses of `blocks`.
    pub(super) fn addresses(&self, blocks: &Range<usize>) -> Range<u64> {
        self.start + self.bytes(blocks.start)..self.start + self.bytes(blocks.end)
    }

    pub(super) fn bytes(&self, blocks: usize) -> u64 {
        blocks as u64 * self.block_bytes
    }

    pub(super) fn slot_bytes(&self) -> u64 {
        self.bytes(self.blocks_per_slot)
    }

    pub(super) fn plugged_bytes(&self) -> u64 {
        self.bytes(self.plugged_count)
    }

    pub(super) fn plugged_runs(&self) -> Vec<Range<usize>> {
        self.plugged.runs()
    }

    pub(super) fn count_plugged(&self, blocks: &Range<usize>) -> usize {
        blocks.clone().filter(|block| self.plugged.contains(*block)).count()
    }

    /// Plugs `blocks`, of which none is plugged. After an error none is.
    pub(super) fn plug(&mut self, blocks: &Range<usize>) -> io::Result<()> {
        self.change(blocks, true)?;
        self.plugged_count += blocks.len();
        Ok(())
    }

    /// Unplugs `blocks`, of which all are plugged, and after an error still are. Returns the runs to
    /// discard. A slot that has gone is there whole, since a guest can touch its unplugged blocks too.
    pub(super) fn unplug(&mut self, blocks: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
        self.change(blocks, false)?;
        self.plugged_count -= blocks.len();
        let mut unused = Vec::new();
        for slot in self.slots_of(blocks) {
            let mut run = self.blocks_of(slot);
            if self.is_present[slot] {
                run = run.start.max(blocks.start)..run.end.min(blocks.end);
            }
            append_run(&mut unused, run);
        }
        Ok(unused)
    }

    fn change(&mut self, blocks: &Range<usize>, is_plugged: bool) -> io::Result<()> {
        let changed = self.set(blocks, is_plugged);
        if changed.is_err() {
            // The first error is the one to report. The next change of a slot tries it again.
            let _ = self.set(blocks, !is_plugged);
        }
        changed
    }

    fn set(&mut self, blocks: &Range<usize>, is_plugged: bool) -> io::Result<()> {
        if is_plugged {
            self.plugged.insert(blocks.clone());
        } else {
            self.plugged.remove(blocks.clone());
        }
        for slot in self.slots_of(blocks) {
            let is_needed = self.plugged.intersects(self.blocks_of(slot));
            if self.is_present[slot] != is_needed {
                self.slots.set_present(self.addresses(&self.blocks_of(slot)), is_needed)?;
                self.is_present[slot] = is_needed;
            }
        }
        Ok(())
    }

    fn slots_of(&self, blocks: &Range<usize>) -> Range<usize> {
        blocks.start / self.blocks_per_slot..blocks.end.div_ceil(self.blocks_per_slot)
    }

    fn blocks_of(&self, slot: usize) -> Range<usize> {
        slot * self.blocks_per_slot..(slot + 1) * self.blocks_per_slot
    }
}
