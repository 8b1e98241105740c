//! The fixed fields of a qcow2 header, checked before imago sees the file.
//!
//! imago does not tell these fields, would take encrypted clusters for plain ones, and would leak the
//! clusters of bitmaps. `docs/interop/qcow2.txt` of QEMU has the layout.

use std::io;
use std::ops::Range;

use crate::virtio::block::image::Image;

const MAGIC: u32 = u32::from_be_bytes(*b"QFI\xfb");
const LEN: usize = 104;

// The incompatible features.
const DIRTY: u64 = 1 << 0;
const CORRUPT: u64 = 1 << 1;
const DATA_FILE: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;

/// QEMU's limits on the two tables that are read whole.
const MAX_L1_BYTES: u64 = 32 << 20;
const MAX_REFCOUNT_TABLE_BYTES: u64 = 8 << 20;

/// 256 TiB in clusters of 64 KiB.
const MAX_CLUSTERS: u64 = 1 << 32;

pub(super) const ENTRY_BYTES: u64 = 8;

pub(super) struct Header {
    pub(super) cluster_size: u64,
    /// The size of the disk.
    pub(super) size: u64,
    /// Where the L1 table is in the file.
    pub(super) l1: Range<u64>,
    /// Whether an L2 entry can say that its cluster is zeroes, as from version 3 on.
    pub(super) has_zero_flag: bool,
}

impl Header {
    pub(super) fn read(image: &Image) -> io::Result<Self> {
        let mut bytes = [0; LEN];
        image.read_bytes(0, &mut bytes)?;
        Self::parse(&bytes, image).map_err(io::Error::other)
    }

    fn parse(bytes: &[u8; LEN], image: &Image) -> Result<Self, String> {
        let word = |offset: usize| u32::from_be_bytes(bytes.as_chunks().0[offset / 4]);
        let long = |offset: usize| u64::from_be_bytes(bytes.as_chunks().0[offset / 8]);
        let version = word(4);
        let cluster_bits = word(20);
        let size = long(24);
        let is_encrypted = word(32) != 0;
        let l1_bytes = u64::from(word(36)) * ENTRY_BYTES;
        let l1_offset = long(40);
        let refcount_table_clusters = u64::from(word(56));
        let has_snapshots = word(60) != 0;
        let incompatible = if version == 2 { 0 } else { long(72) };
        let has_bitmaps = version != 2 && long(88) != 0;

        if word(0) != MAGIC {
            return Err("is not a qcow2 image".into());
        }
        let lacks = |what: &str| {
            Err(format!(
                "{what}, which Turnstile does not read; rewrite it with `qemu-img convert`"
            ))
        };
        if !matches!(version, 2 | 3) {
            return lacks(&format!("is qcow version {version}"));
        } else if is_encrypted {
            return lacks("is encrypted");
        } else if incompatible & DATA_FILE != 0 {
            return lacks("has an external data file");
        } else if incompatible & COMPRESSION_TYPE != 0 {
            return lacks("is compressed with zstd");
        } else if incompatible & EXTENDED_L2 != 0 {
            return lacks("has subclusters");
        } else if incompatible & (DIRTY | CORRUPT) != 0 {
            return Err("is marked dirty or corrupt; repair it with `qemu-img check -r all`".into());
        }
        if !image.is_read_only() && (has_snapshots || has_bitmaps) {
            return Err("has internal snapshots or bitmaps, and so is only read; \
                        add `,ro`, `,ephemeral` or `,overlay=FILE`"
                .into());
        }

        let damaged = || "has a damaged header, or is cut short".to_owned();
        if !(9..=21).contains(&cluster_bits) {
            return Err(damaged());
        }
        let cluster_size: u64 = 1 << cluster_bits;
        let clusters = size.div_ceil(cluster_size);
        let l1 = l1_offset..l1_offset.checked_add(l1_bytes).ok_or_else(damaged)?;
        if clusters > MAX_CLUSTERS
            || l1_bytes > MAX_L1_BYTES
            || l1_bytes / ENTRY_BYTES < clusters.div_ceil(cluster_size / ENTRY_BYTES)
            || l1.end > image.size()
            || refcount_table_clusters * cluster_size > MAX_REFCOUNT_TABLE_BYTES
        {
            return Err(damaged());
        }
        Ok(Self { cluster_size, size, l1, has_zero_flag: version == 3 })
    }
}
