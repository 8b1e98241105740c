//! Puts the writes to a qcow2 file in an order that any crash may cut short.
//!
//! Nothing in the file may point to a cluster before that cluster's contents and its refcount are
//! stable, and no cluster may be used again while something stable points to it. A crash then at worst
//! leaks clusters. imago writes refcounts and L2 tables in the right order, but syncs nothing between
//! them, and it links a new L2 table into the L1 table before that table's refcount is written. So
//! each change of [`Kind`] gets a sync here, and L1 entries are held back.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::header::Header;
use crate::virtio::block::image::Image;
use crate::virtio::block::layers::place::at_most;
use crate::virtio::block::options::Cache;

/// The bits of an L1 entry that are an L2 table's offset.
const L2_OFFSET: u64 = 0x00ff_ffff_ffff_fe00;

/// Set in an L1 entry whose L2 table has no other user.
const COPIED: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Refcounts, or the contents of a cluster that nothing points to yet.
    Allocation,
    /// An L2 table or an L1 entry.
    Mapping,
    /// An entry of the refcount table, or the header, which points to that table.
    Pointer,
}

pub(super) struct WriteOrder {
    image: Arc<Image>,
    cache: Cache,
    cluster_size: u64,
    l1: Range<u64>,
    l2_tables: BTreeSet<u64>,
    /// The L1 entries that are held back, by their offset in the file.
    held: BTreeMap<u64, Vec<u8>>,
    /// What has been written since the last sync.
    unsynced: Option<Kind>,
}

impl WriteOrder {
    pub(super) fn new(image: Arc<Image>, header: &Header, cache: Cache) -> io::Result<Self> {
        let l1 = header.l1.clone();
        let mut order =
            Self { cache, cluster_size: header.cluster_size, l1, ..Self::unordered(image) };
        if !order.image.is_read_only() {
            let mut entries = vec![0; at_most(order.l1.end - order.l1.start, usize::MAX)];
            order.image.read_bytes(order.l1.start, &mut entries)?;
            order.note_l2_tables(&entries)?;
        }
        Ok(order)
    }

    /// Passes every write on at once, for a file that is no image until it is complete.
    pub(super) fn unordered(image: Arc<Image>) -> Self {
        Self {
            image,
            cache: Cache::Unsafe,
            cluster_size: 0,
            l1: 0..0,
            l2_tables: BTreeSet::new(),
            held: BTreeMap::new(),
            unsynced: None,
        }
    }

    /// Takes one of imago's writes, which are all of metadata.
    pub(super) fn write_metadata(&mut self, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        if self.l1.contains(&offset) {
            self.note_l2_tables(&bytes)?;
            self.held.insert(offset, bytes);
            return Ok(());
        }
        if self.l2_tables.contains(&offset) {
            self.begin(Kind::Mapping)?;
        } else if (bytes.len() as u64) < self.cluster_size {
            self.begin(Kind::Pointer)?;
        } else {
            self.begin(Kind::Allocation)?;
        }
        self.image.write_bytes(offset, &bytes)
    }

    /// Writes the first contents of a data cluster.
    pub(super) fn write_cluster(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.begin(Kind::Allocation)?;
        self.image.write_bytes(offset, bytes)
    }

    /// Writes the L1 entries, and makes everything stable. imago must have written its caches.
    pub(super) fn commit(&mut self) -> io::Result<()> {
        if !self.held.is_empty() {
            self.begin(Kind::Mapping)?;
        }
        for (offset, entry) in &self.held {
            self.image.write_bytes(*offset, entry)?;
        }
        self.held.clear();
        self.sync()
    }

    fn begin(&mut self, kind: Kind) -> io::Result<()> {
        if self.unsynced.is_some_and(|earlier| earlier != kind || kind == Kind::Pointer) {
            self.sync()?;
        }
        self.unsynced = Some(kind);
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        if self.cache == Cache::Writeback {
            self.image.flush()?;
        }
        self.unsynced = None;
        Ok(())
    }

    fn note_l2_tables(&mut self, l1_entries: &[u8]) -> io::Result<()> {
        for entry in l1_entries.as_chunks().0 {
            let entry = u64::from_be_bytes(*entry);
            if entry & L2_OFFSET == 0 {
                continue;
            }
            if entry & COPIED == 0 {
                return Err(damaged_tables());
            }
            self.l2_tables.insert(entry & L2_OFFSET);
        }
        Ok(())
    }
}

pub(super) fn damaged_tables() -> io::Error {
    io::Error::other("the qcow2 tables are damaged; `qemu-img check -r all` may repair them")
}
