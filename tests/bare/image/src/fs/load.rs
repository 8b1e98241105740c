//! Timed loads on one file of a share.

use turnstile_bare_common::pattern::{self, SECTOR_BYTES};
use turnstile_bare_common::random::Random;
use turnstile_bare_common::step::{Load, Operation};

use super::fuse::{Request, Results};
use super::slot::{DESCRIPTORS, Slot};
use super::{File, Share};
use crate::load::{self, Requests};
use crate::memory::Heap;
use crate::virtio::Queue;

const SECTOR: u64 = SECTOR_BYTES as u64;

pub fn transfers(share: &mut Share, heap: &mut Heap, load: Load) {
    let bytes = load.bytes.min(share.request_bytes);
    let parts = u16::try_from(load.bytes / bytes).expect("the server's requests are tiny");
    let load = Load { bytes, depth: load.depth * parts, ..load };
    let blocks = extent(&share.file, &load) / u64::from(load.bytes);
    assert!(blocks != 0, "requests of {} bytes do not fit in the file", load.bytes);
    let random = Random::new(load.seed);
    let requests = Transfers { file: share.file, load, random, blocks };
    load::run(&mut share.queue, heap, requests, load, load.depth);
}

pub fn lookups(share: &mut Share, heap: &mut Heap, load: Load) {
    queries(share, heap, load, Query::Lookup);
}

pub fn getattrs(share: &mut Share, heap: &mut Heap, load: Load) {
    queries(share, heap, load, Query::Getattr);
}

/// How many bytes from the file's start `load` covers.
pub(super) fn extent(file: &File, load: &Load) -> u64 {
    if load.sectors == 0 { file.attributes.bytes } else { load.sectors * SECTOR }
}

fn queries(share: &mut Share, heap: &mut Heap, load: Load, query: Query) {
    load::run(&mut share.queue, heap, Queries { file: share.file, query }, load, load.depth);
}

pub(super) fn succeeded(slot: &Slot) -> Results<'_> {
    slot.reply().unwrap_or_else(|errno| panic!("a request failed with error {errno}"))
}

struct Transfers {
    file: File,
    load: Load,
    random: Random,
    blocks: u64,
}

impl Requests for Transfers {
    /// A slot, and the offset of its request.
    type Lane = (Slot, u64);

    const DESCRIPTORS: u16 = DESCRIPTORS;

    fn new_lane(&self, index: u16, heap: &mut Heap) -> Self::Lane {
        (Slot::new(index, self.load.bytes, heap), 0)
    }

    fn submit(&mut self, queue: &mut Queue, (slot, offset): &mut Self::Lane) {
        let Load { operation, bytes, seed, .. } = self.load;
        *offset = self.random.below(self.blocks) * u64::from(bytes);
        if operation == Operation::Write {
            pattern::stamp(slot.data.contents(), *offset / SECTOR, seed);
        }
        let request = Request::Transfer { operation, handle: self.file.handle(), offset: *offset };
        slot.submit(queue, self.file.node, request);
    }

    fn check(&self, (slot, offset): &mut Self::Lane) {
        let bytes = succeeded(slot).transferred(self.load.operation);
        assert!(bytes == self.load.bytes, "the request at {offset} moved {bytes} bytes");
        if self.load.operation == Operation::Read {
            load::check_read(self.load.check, slot.data.contents(), *offset / SECTOR);
        }
    }
}

#[derive(Clone, Copy)]
enum Query {
    Lookup,
    Getattr,
}

struct Queries {
    file: File,
    query: Query,
}

impl Requests for Queries {
    type Lane = Slot;

    const DESCRIPTORS: u16 = DESCRIPTORS;

    fn new_lane(&self, index: u16, heap: &mut Heap) -> Slot {
        Slot::new(index, 0, heap)
    }

    fn submit(&mut self, queue: &mut Queue, slot: &mut Slot) {
        match self.query {
            Query::Lookup => slot.submit(queue, self.file.parent, Request::Lookup(&self.file.name)),
            Query::Getattr => slot.submit(queue, self.file.node, Request::Getattr),
        }
    }

    fn check(&self, slot: &mut Slot) {
        let results = succeeded(slot);
        let (node, attributes) = match self.query {
            Query::Lookup => results.entry(),
            Query::Getattr => (self.file.node, results.attributes()),
        };
        let same = node == self.file.node && attributes == self.file.attributes;
        assert!(same, "the file has become node {node}, with {attributes:?}");
    }
}
