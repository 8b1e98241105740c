//! The place of each cluster of a qcow2 image, as far as it has been looked up.

use crate::virtio::block::layers::place::{Place, Run, at_most};
use crate::virtio::block::layers::table::Table;

// Any other entry is an offset in the file, which is a multiple of 512.
const UNKNOWN: u64 = 0;
const BELOW: u64 = 1;
const ZEROES: u64 = 2;
const COMPRESSED: u64 = 3;

pub(super) struct ClusterMap {
    entries: Table,
    cluster_bits: u32,
}

impl ClusterMap {
    pub(super) fn new(disk_size: u64, cluster_size: u64) -> Self {
        let entries = Table::new(disk_size.div_ceil(cluster_size));
        Self { entries, cluster_bits: cluster_size.ilog2() }
    }

    /// A run of compressed bytes ends with its cluster.
    #[inline]
    pub(super) fn lookup(&self, offset: u64, len: usize) -> Option<Run> {
        let first = offset >> self.cluster_bits;
        let entry = self.entries.get(first);
        let (place, step) = match entry {
            UNKNOWN => return None,
            BELOW => (Place::Below, 0),
            ZEROES => (Place::Zeroes, 0),
            COMPRESSED => (Place::Compressed, 0),
            _ => {
                let within = offset - (first << self.cluster_bits);
                (Place::Data(entry + within), 1 << self.cluster_bits)
            }
        };
        let mut end = first + 1;
        while end << self.cluster_bits < offset + len as u64
            && entry != COMPRESSED
            && self.entries.get(end) == entry + (end - first) * step
        {
            end += 1;
        }
        Some(Run { place, len: at_most((end << self.cluster_bits) - offset, len) })
    }

    /// Records the place of the cluster that starts at `offset`.
    pub(super) fn set(&self, offset: u64, place: Place) {
        let entry = match place {
            Place::Data(host_offset) => host_offset,
            Place::Zeroes => ZEROES,
            Place::Compressed => COMPRESSED,
            Place::Below => BELOW,
        };
        self.entries.set(offset >> self.cluster_bits, entry);
    }
}
