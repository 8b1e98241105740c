//! The configuration space of a disk (5.2.4).

use std::mem::offset_of;

use virtio_bindings::virtio_blk::virtio_blk_config as Config;

use super::{SECTOR_SIZE, Shape};
use crate::virtio::MAX_QUEUE_SIZE;

/// The most sectors that one request may discard or zero: 1 GiB, so that a reset never waits long.
pub(super) const MAX_RANGE_SECTORS: u32 = 1 << 21;

/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = MAX_QUEUE_SIZE as u32 - 2;

/// [`MAX_SEGMENTS`] of this size stay under [`MAX_REQUEST_BYTES`].
const MAX_SEGMENT_BYTES: u32 = 256 << 10;
pub(super) const MAX_REQUEST_BYTES: u64 = 64 << 20;

/// File systems give space back in whole pages at best.
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;

pub(super) fn layout(shape: &Shape, queues: u16) -> Vec<u8> {
    let physical_exponent = (shape.physical_block / shape.logical_block).ilog2();
    let mut config = vec![0; offset_of!(Config, max_secure_erase_sectors)];
    let mut set =
        |offset: usize, value: &[u8]| config[offset..][..value.len()].copy_from_slice(value);
    set(offset_of!(Config, capacity), &(shape.capacity / SECTOR_SIZE).to_le_bytes());
    set(offset_of!(Config, physical_block_exp), &physical_exponent.to_le_bytes()[..1]);
    set(offset_of!(Config, num_queues), &queues.to_le_bytes());
    set(offset_of!(Config, write_zeroes_may_unmap), &[1]);
    for (offset, value) in [
        (offset_of!(Config, size_max), MAX_SEGMENT_BYTES),
        (offset_of!(Config, seg_max), MAX_SEGMENTS),
        (offset_of!(Config, blk_size), shape.logical_block),
        (offset_of!(Config, max_discard_sectors), MAX_RANGE_SECTORS),
        (offset_of!(Config, max_discard_seg), 1),
        (offset_of!(Config, discard_sector_alignment), DISCARD_ALIGNMENT_SECTORS),
        (offset_of!(Config, max_write_zeroes_sectors), MAX_RANGE_SECTORS),
        (offset_of!(Config, max_write_zeroes_seg), 1),
    ] {
        set(offset, &value.to_le_bytes());
    }
    config
}
