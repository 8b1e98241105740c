//! A layer whose blocks lie in a sparse file at their offsets on the disk.
//!
//! The file has no tables, so a new layer costs nothing to make, and a write of whole blocks copies
//! nothing. A bitmap in memory says which blocks the layer has. In a snapshot, a list of extents
//! behind the last block says that.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, RwLock};

use turnstile_sys as sys;

use super::place::{Place, ReadDisk, Run, at_most};
use super::table::Table;
use crate::virtio::Buffers;
use crate::virtio::block::image::Image;

/// The unit of copying on a write.
pub(super) const BLOCK: u64 = 4096;

const BLOCKS_PER_WORD: u64 = 64;

/// An extent is stored as its first byte and the byte after its last, both little-endian.
const EXTENT_BYTES: usize = 16;
const EXTENTS_PER_READ: usize = 4096;

pub(super) struct Sparse {
    image: Arc<Image>,
    capacity: u64,
    /// A bit for each block that the layer has. No bit is ever cleared.
    present: Table,
    /// Held exclusively to copy a block up, and shared by the writes that the copy could overwrite.
    copying: RwLock<()>,
}

impl Sparse {
    /// A layer that has no block yet, whatever `image` holds.
    pub(super) fn new(image: Arc<Image>, capacity: u64) -> Self {
        let present = Table::new(capacity.div_ceil(BLOCK * BLOCKS_PER_WORD));
        Self { image, capacity, present, copying: RwLock::default() }
    }

    /// Reads a layer whose file [`write_extents`] has completed.
    pub(super) fn load(image: Arc<Image>, capacity: u64) -> io::Result<Self> {
        let damaged = || io::Error::other("its list of extents is damaged");
        let layer = Self::new(image, capacity);
        let mut offset = capacity.next_multiple_of(BLOCK);
        let size = layer.image.size();
        if size < offset || !(size - offset).is_multiple_of(EXTENT_BYTES as u64) {
            return Err(damaged());
        }
        let mut previous_end = 0;
        while offset < size {
            let mut bytes = vec![0; at_most(size - offset, EXTENTS_PER_READ * EXTENT_BYTES)];
            layer.image.read_bytes(offset, &mut bytes)?;
            offset += bytes.len() as u64;
            for bounds in bytes.as_chunks().0.as_chunks().0 {
                let [start, end] = bounds.map(u64::from_le_bytes);
                let extent = start..end;
                let is_in_order = previous_end <= start && start < end && end <= capacity;
                if !is_in_order || layer.whole_blocks(&extent) != extent {
                    return Err(damaged());
                }
                layer.mark(&extent);
                previous_end = end;
            }
        }
        Ok(layer)
    }

    #[inline]
    pub(super) fn lookup(&self, offset: u64, len: usize) -> Run {
        let first = offset / BLOCK;
        let is_present = self.has(first);
        let mut end = first + 1;
        while end * BLOCK < offset + len as u64 {
            let word = self.present.get(end / BLOCKS_PER_WORD);
            let left_in_word = BLOCKS_PER_WORD - end % BLOCKS_PER_WORD;
            let different = if is_present { !word } else { word } >> (end % BLOCKS_PER_WORD);
            if different != 0 {
                end += u64::from(different.trailing_zeros());
                break;
            }
            end += left_in_word;
        }
        let place = if is_present { Place::Data(offset) } else { Place::Below };
        Run { place, len: at_most(end * BLOCK - offset, len) }
    }

    /// Whether a write of `range` needs nothing from the layers below.
    pub(super) fn needs_no_copy(&self, range: &Range<u64>) -> bool {
        self.blocks_to_copy(range).next().is_none()
    }

    pub(super) fn write(&self, offset: u64, buffers: &Buffers, disk: ReadDisk) -> io::Result<()> {
        let range = offset..offset + buffers.len() as u64;
        self.change(&range, disk, || self.image.write(offset, buffers))
    }

    pub(super) fn write_zeroes(&self, range: &Range<u64>, disk: ReadDisk) -> io::Result<()> {
        let len = range.end - range.start;
        self.change(range, disk, || self.image.write_zeroes(range.start, len, true))
    }

    /// The blocks stay in the layer as holes, so that a snapshot can drop what they hide.
    pub(super) fn discard(&self, range: &Range<u64>) -> io::Result<()> {
        let blocks = self.whole_blocks(range);
        let _no_copying = sys::read(&self.copying);
        if !blocks.is_empty() && self.image.punch_hole(blocks.start, blocks.end - blocks.start)? {
            self.mark(&blocks);
        }
        Ok(())
    }

    fn change(
        &self,
        range: &Range<u64>,
        disk: ReadDisk,
        write: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        for block in self.blocks_to_copy(range) {
            self.copy_up(block, disk)?;
        }
        let _no_copying = sys::read(&self.copying);
        write()?;
        self.mark(range);
        Ok(())
    }

    /// The blocks that `range` covers in part, and that the layer does not have.
    fn blocks_to_copy(&self, range: &Range<u64>) -> impl Iterator<Item = u64> {
        let cuts = [range.start, range.end].into_iter();
        let cuts = cuts.filter(|cut| !cut.is_multiple_of(BLOCK) && *cut != self.capacity);
        cuts.map(|cut| cut / BLOCK).filter(|block| !self.has(*block))
    }

    fn copy_up(&self, block: u64, disk: ReadDisk) -> io::Result<()> {
        let range = block * BLOCK..self.capacity.min((block + 1) * BLOCK);
        let mut bytes = vec![0; at_most(range.end - range.start, usize::MAX)];
        // The layers below never change, so this slow step needs no lock.
        disk(range.start, &mut bytes)?;
        let _no_writes = sys::write(&self.copying);
        if !self.has(block) {
            self.image.write_bytes(range.start, &bytes)?;
            self.mark(&range);
        }
        Ok(())
    }

    /// The part of `range` that is whole blocks. The disk's last block may be short.
    fn whole_blocks(&self, range: &Range<u64>) -> Range<u64> {
        let end = if range.end == self.capacity { range.end } else { range.end / BLOCK * BLOCK };
        range.start.next_multiple_of(BLOCK)..end
    }

    #[inline]
    fn has(&self, block: u64) -> bool {
        self.present.get(block / BLOCKS_PER_WORD) >> (block % BLOCKS_PER_WORD) & 1 == 1
    }

    /// Notes that the layer has every block that `range` touches.
    fn mark(&self, range: &Range<u64>) {
        let mut block = range.start / BLOCK;
        let end = range.end.div_ceil(BLOCK);
        while block < end {
            let first_bit = block % BLOCKS_PER_WORD;
            let count = (end - block).min(BLOCKS_PER_WORD - first_bit);
            let bits = u64::MAX >> (BLOCKS_PER_WORD - count) << first_bit;
            self.present.set_bits(block / BLOCKS_PER_WORD, bits);
            block += count;
        }
    }
}

/// Makes a layer of a file that has the data of `extents`, which are whole blocks in order.
pub(super) fn write_extents(file: &File, capacity: u64, extents: &[Range<u64>]) -> io::Result<()> {
    let start = capacity.next_multiple_of(BLOCK);
    let bounds = extents.iter().flat_map(|extent| [extent.start, extent.end]);
    file.set_len(start)?;
    file.write_all_at(&bounds.flat_map(u64::to_le_bytes).collect::<Vec<_>>(), start)
}
