//! Making the guest's disks, and checking them afterwards.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::pattern::{self, SECTOR_BYTES};
use crate::step::Journal;

/// Creates an image of `mebibytes` that holds [`pattern`], with the tag 0.
pub fn create(path: &Path, mebibytes: u64) -> io::Result<()> {
    const MIB: u32 = 1 << 20;
    let mut file = File::create(path)?;
    let mut chunk = vec![0; MIB as usize];
    for index in 0..mebibytes {
        pattern::stamp(&mut chunk, index * u64::from(MIB / SECTOR_BYTES), 0);
        file.write_all(&chunk)?;
    }
    Ok(())
}

/// The numbers of the blocks that a [`Journal`] saw flushed, and that are neither in `image` nor
/// overwritten by later ones. `flushed` is the last count that the guest printed.
pub fn lost_journal_blocks(image: &[u8], flushed: u64) -> Vec<u64> {
    let places: Vec<_> = image.chunks_exact(Journal::BLOCK_BYTES as usize).collect();
    let block_sectors = u64::from(Journal::BLOCK_BYTES / SECTOR_BYTES);
    let mut lost = Vec::new();
    for (place, contents) in (0..flushed).zip(&places) {
        let newest = flushed - 1 - (flushed - 1 - place) % places.len() as u64;
        let mut sectors = contents.chunks(SECTOR_BYTES as usize).zip(place * block_sectors..);
        if !sectors.all(|(data, sector)| pattern::tag(data, sector) > Some(newest)) {
            lost.push(newest);
        }
    }
    lost
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image_with_tags(tags: [u64; 3]) -> Vec<u8> {
        let mut image = vec![0; 3 * 4096];
        for ((block, tag), place) in image.chunks_mut(4096).zip(tags).zip(0..) {
            pattern::stamp(block, place * 8, tag);
        }
        image
    }

    #[test]
    fn a_flushed_block_must_be_there_or_overwritten() {
        let after_five_writes = image_with_tags([4, 5, 3]);
        for flushed in 0..=5 {
            assert_eq!(lost_journal_blocks(&after_five_writes, flushed), []);
        }
        assert_eq!(lost_journal_blocks(&after_five_writes, 6), [5]);
        assert_eq!(lost_journal_blocks(&image_with_tags([1, 0, 0]), 2), [1]);
    }

    #[test]
    fn a_torn_block_is_lost() {
        let mut image = image_with_tags([1, 2, 3]);
        image[4096 + 3584..8192].fill(0);
        assert_eq!(lost_journal_blocks(&image, 3), [1]);
    }
}
