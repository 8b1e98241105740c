//! Writes whose fate can be checked after the VMM is killed.

use turnstile_bare_common::line::{Flushed, Line};
use turnstile_bare_common::pattern::{self, SECTOR_BYTES};
use turnstile_bare_common::step::{Journal, Request};

use super::Disk;
use super::slot::Slot;
use crate::console::print;
use crate::memory::Heap;

pub fn run(disk: &mut Disk, heap: &mut Heap, journal: Journal) {
    let block_sectors = u64::from(Journal::BLOCK_BYTES / SECTOR_BYTES);
    let places = disk.description.sectors / block_sectors;
    let mut slot = Slot::new(0, Journal::BLOCK_BYTES, heap);
    for blocks in 1.. {
        let sector = (blocks - 1) % places * block_sectors;
        pattern::stamp(slot.data.contents(), sector, blocks);
        slot.execute(&mut disk.queue, Request::WRITE, sector);
        slot.assert_succeeded();
        if blocks.is_multiple_of(journal.batch.into()) {
            slot.execute(&mut disk.queue, Request::FLUSH, 0);
            slot.assert_succeeded();
            print(Line::Flushed(Flushed { blocks }));
        }
    }
}
