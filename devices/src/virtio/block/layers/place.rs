//! What a layer answers when it is asked for a range of the disk.

use std::io;

/// Where a layer has some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// The bytes are in the layer's file, from this offset on.
    Data(u64),
    Zeroes,
    /// The bytes are in a compressed cluster of qcow2.
    Compressed,
    /// The layer does not have the bytes. Below the lowest layer are zeroes.
    Below,
}

/// The start of a range, as far as it lies in one place. It is never empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) place: Place,
    pub(super) len: usize,
}

/// Fills a buffer with what the disk has at an offset, for a layer that must copy it before a write.
pub(super) type ReadDisk<'a> = &'a dyn Fn(u64, &mut [u8]) -> io::Result<()>;

/// The smaller of a distance on the disk and a length in memory.
pub(super) fn at_most(distance: u64, len: usize) -> usize {
    usize::try_from(distance).map_or(len, |distance| distance.min(len))
}
