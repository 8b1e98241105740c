//! Copies of an image, of a disk, or of a disk's upper layers, for snapshots.
//!
//! A copy keeps holes, and shares the source's blocks where the file system has reflinks. Nothing may
//! write to the source meanwhile.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, copy_file_range, seek};
use rustix::io::Errno;

use super::place::{Place, at_most};
use super::sparse::{self, BLOCK};
use super::stack::Stack;
use crate::virtio::block::geometry::shrunk;
use crate::virtio::block::image::Image;

/// A layer is asked about no more than this at once, since those below may cut its answer short.
const LOOKUP_BYTES: usize = 64 << 20;

const BUFFER_BYTES: usize = 1 << 20;

static ZERO_BLOCK: [u8; 4096] = [0; _];

impl Stack {
    /// Makes the empty file `to` a raw image of the disk.
    pub fn save_whole(&self, to: &File) -> io::Result<()> {
        to.set_len(self.shape().capacity)?;
        self.copy(0..self.shape().capacity, to)
    }

    /// Makes the empty file `to` one layer that stands for those from `lowest` up.
    pub fn save_layers(&self, lowest: usize, to: &File) -> io::Result<()> {
        let extents = self.extents_in(&(lowest..self.layers().len()))?;
        sparse::write_extents(to, self.shape().capacity, &extents)?;
        for extent in extents {
            self.copy(extent, to)?;
        }
        Ok(())
    }

    /// How many bytes of the disk these layers answer for.
    pub fn bytes_in(&self, layers: Range<usize>) -> io::Result<u64> {
        Ok(self.extents_in(&layers)?.iter().map(|extent| extent.end - extent.start).sum())
    }

    /// The blocks of which these layers have any part.
    fn extents_in(&self, layers: &Range<usize>) -> io::Result<Vec<Range<u64>>> {
        let capacity = self.shape().capacity;
        let mut extents: Vec<Range<u64>> = Vec::new();
        let mut offset = 0;
        while offset < capacity {
            let piece =
                self.find(layers.clone(), offset, at_most(capacity - offset, LOOKUP_BYTES))?;
            let start = offset / BLOCK * BLOCK;
            offset += piece.len as u64;
            if piece.place != Place::Below {
                let end = offset.next_multiple_of(BLOCK).min(capacity);
                match extents.last_mut() {
                    Some(last) if last.end >= start => last.end = end,
                    _ => extents.push(start..end),
                }
            }
        }
        Ok(extents)
    }

    /// Copies a range of the disk to the same offsets of `to`, which has holes there.
    fn copy(&self, mut range: Range<u64>, to: &File) -> io::Result<()> {
        while !range.is_empty() {
            let piece =
                self.find(self.all(), range.start, at_most(range.end - range.start, LOOKUP_BYTES))?;
            match piece.place {
                Place::Data(from) => {
                    let image = self.layers()[piece.layer].image();
                    copy_data(image, from..from + piece.len as u64, to, range.start)?;
                }
                Place::Compressed => {
                    let mut bytes = vec![0; piece.len];
                    self.read_bytes(range.start, &mut bytes)?;
                    write_sparsely(&bytes, to, range.start)?;
                }
                Place::Zeroes | Place::Below => {}
            }
            range.start += piece.len as u64;
        }
        Ok(())
    }
}

/// Makes the empty file `to` a copy of `image`.
pub fn copy_image(image: &Image, to: &File) -> io::Result<()> {
    to.set_len(image.size())?;
    copy_data(image, 0..image.size(), to, 0)
}

/// Copies `range` of `image`, but for its holes, to `to_offset` in `to`.
fn copy_data(image: &Image, range: Range<u64>, to: &File, to_offset: u64) -> io::Result<()> {
    // What has been cut off would pass for a hole.
    image.check_not_shrunk(range.end, &mut 0)?;
    let mut offset = range.start;
    while let Some(data) = next_data(image, offset..range.end) {
        let destination = |from: u64| to_offset + (from - range.start);
        offset = copy_in_kernel(image, &data, to, destination(data.start))?;
        let mut buffer = vec![0; at_most(data.end - offset, BUFFER_BYTES)];
        while offset < data.end {
            let bytes = &mut buffer[..at_most(data.end - offset, BUFFER_BYTES)];
            image.read_bytes(offset, bytes)?;
            write_sparsely(bytes, to, destination(offset))?;
            offset += bytes.len() as u64;
        }
    }
    Ok(())
}

/// The first part of `range` that is no hole. A file that cannot tell has no holes.
fn next_data(image: &Image, range: Range<u64>) -> Option<Range<u64>> {
    let start = match seek(image.file(), SeekFrom::Data(range.start)) {
        Ok(start) => start,
        Err(Errno::NXIO) => return None,
        Err(_) => range.start,
    };
    if start >= range.end {
        return None;
    }
    // The search for a hole may run to the end of a large file, which is not worth a short range.
    if range.end - start <= BUFFER_BYTES as u64 / 16 {
        return Some(start..range.end);
    }
    let hole = seek(image.file(), SeekFrom::Hole(start)).unwrap_or(range.end);
    Some(start..hole.clamp(start + 1, range.end))
}

/// Returns how far it came. The kernel copies neither from a block device nor between file systems.
fn copy_in_kernel(image: &Image, range: &Range<u64>, to: &File, mut at: u64) -> io::Result<u64> {
    let mut from = range.start;
    while from < range.end {
        let len = at_most(range.end - from, usize::MAX);
        match copy_file_range(image.file(), Some(&mut from), to, Some(&mut at), len) {
            Ok(0) => return Err(shrunk()),
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::XDEV | Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM) => {
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(from)
}

/// Writes the blocks of `bytes` that are not all zeroes.
fn write_sparsely(bytes: &[u8], to: &File, offset: u64) -> io::Result<()> {
    let mut start = 0;
    let mut end = 0;
    for block in bytes.chunks(ZERO_BLOCK.len()) {
        if block == &ZERO_BLOCK[..block.len()] {
            to.write_all_at(&bytes[start..end], offset + start as u64)?;
            start = end + block.len();
        }
        end += block.len();
    }
    to.write_all_at(&bytes[start..end], offset + start as u64)
}
