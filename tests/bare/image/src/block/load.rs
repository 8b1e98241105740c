//! A timed load on a disk, alone or with other requests beside it.

use turnstile_bare_common::pattern::{self, SECTOR_BYTES};
use turnstile_bare_common::random::Random;
use turnstile_bare_common::step::{Beside, Load, Operation, Request};

use super::Disk;
use super::slot::{DESCRIPTORS, Slot};
use crate::load::{self, Requests};
use crate::memory::Heap;
use crate::virtio::Queue;

/// A prime, so that stepping by it visits every block once. It is far from a multiple of any power
/// of two, so that successive requests can be neither merged nor read ahead.
const BESIDE_STRIDE: u64 = 2_654_435_761;

pub fn run(disk: &mut Disk, heap: &mut Heap, load: Load) {
    let capacity = disk.description.sectors;
    let timed_sectors = if load.sectors == 0 { capacity } else { load.sectors };
    let beside_sectors = capacity.checked_sub(timed_sectors).expect("the disk is too small");
    let count = load.depth + if load.beside == Beside::Nothing { 0 } else { load.beside_depth };
    let random = Random::new(load.seed);
    let requests = Blocks { load, random, timed_sectors, beside_sectors, beside_block: 0 };
    load::run(&mut disk.queue, heap, requests, load, count);
}

/// A slot, and the request that it last carried.
struct Lane {
    slot: Slot,
    is_timed: bool,
    kind: u32,
    sector: u64,
}

struct Blocks {
    load: Load,
    random: Random,
    timed_sectors: u64,
    beside_sectors: u64,
    beside_block: u64,
}

impl Requests for Blocks {
    type Lane = Lane;

    const DESCRIPTORS: u16 = DESCRIPTORS;

    fn new_lane(&self, index: u16, heap: &mut Heap) -> Lane {
        let is_timed = index < self.load.depth;
        let bytes = if is_timed { self.load.bytes } else { self.load.beside_bytes };
        let room = if is_timed { self.timed_sectors } else { self.beside_sectors };
        let fits = (1..=room).contains(&(bytes / SECTOR_BYTES).into());
        assert!(fits, "requests of {bytes} bytes do not fit in {room} sectors");
        Lane { slot: Slot::new(index, bytes, heap), is_timed, kind: Request::FLUSH, sector: 0 }
    }

    fn submit(&mut self, queue: &mut Queue, Lane { slot, is_timed, kind, sector }: &mut Lane) {
        (*kind, *sector) = if *is_timed { self.next_timed() } else { self.next_beside(*kind) };
        if *kind == Request::WRITE {
            pattern::stamp(slot.data.contents(), *sector, self.load.seed);
        }
        slot.submit(queue, *kind, *sector);
    }

    fn check(&self, Lane { slot, kind, sector, .. }: &mut Lane) {
        slot.assert_succeeded();
        if *kind == Request::READ {
            load::check_read(self.load.check, slot.data.contents(), *sector);
        }
    }
}

impl Blocks {
    fn next_timed(&mut self) -> (u32, u64) {
        let block_sectors = u64::from(self.load.bytes / SECTOR_BYTES);
        let kind = match self.load.operation {
            Operation::Read => Request::READ,
            Operation::Write => Request::WRITE,
        };
        (kind, self.random.below(self.timed_sectors / block_sectors) * block_sectors)
    }

    fn next_beside(&mut self, last_kind: u32) -> (u32, u64) {
        let kind = match (self.load.beside, last_kind) {
            (Beside::Flushes, Request::WRITE) => return (Request::FLUSH, 0),
            (Beside::Reads, _) => Request::READ,
            _ => Request::WRITE,
        };
        let block_sectors = u64::from(self.load.beside_bytes / SECTOR_BYTES);
        let blocks = self.beside_sectors / block_sectors;
        self.beside_block = (self.beside_block + BESIDE_STRIDE) % blocks;
        (kind, self.timed_sectors + self.beside_block * block_sectors)
    }
}
