//! An image's size and blocks, and the alignment that direct I/O on it needs.

use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, SeekFrom, StatxFlags, seek, statx};
use rustix::io::{Errno, pread};

/// The unit of the guest's offsets and of the capacity, whatever the disk's own sectors are.
pub const SECTOR_SIZE: u64 = 512;

/// What `O_DIRECT` demands, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct DirectAlignment {
    /// The alignment of each buffer's address.
    pub(super) memory: u32,
    /// The alignment of the file offset, and of each buffer's length.
    pub(super) offset: u32,
}

/// An image's measures when it was opened, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Geometry {
    pub(super) size: u64,
    /// The whole sectors of `size`.
    pub(super) capacity: u64,
    pub(super) logical_block: u32,
    pub(super) physical_block: u32,
    pub(super) is_device: bool,
    /// Whether writes may go past `size`, as in qcow2.
    pub(super) grows: bool,
    pub(super) direct: Option<DirectAlignment>,
}

/// The error for a file that has become shorter than its [`Geometry`] says.
pub(super) fn shrunk() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the image has shrunk")
}

/// The alignment of a file that takes any read, and so reveals none. A value that is too large only
/// costs a copy, and Linux had no larger sectors before it could report them.
const SAFE_ALIGNMENT: u32 = 4096;

const MIN_SECTOR: u32 = 512;
const MAX_SECTOR: u32 = 64 << 10;

/// `file` must be open with `O_DIRECT`.
pub(super) fn direct_alignment(
    file: &File,
    logical_block: u32,
    is_device: bool,
) -> DirectAlignment {
    if let Some(DirectAlignment { memory, offset }) = reported(file) {
        return DirectAlignment { memory, offset: offset.max(logical_block) };
    }
    let alignment = if is_device { logical_block } else { measured(file) };
    DirectAlignment { memory: alignment, offset: alignment }
}

/// Linux reports the alignment from 6.1 on, and only for some file systems.
fn reported(file: &File) -> Option<DirectAlignment> {
    let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let memory = stat.stx_dio_mem_align;
    let offset = stat.stx_dio_offset_align;
    if !memory.is_power_of_two() || !offset.is_power_of_two() {
        return None;
    }
    Some(DirectAlignment { memory, offset })
}

fn measured(file: &File) -> u32 {
    // A file system may fill a read of a hole with zeroes before it looks at the alignment.
    let Ok(data) = seek(file, SeekFrom::Data(0)) else { return SAFE_ALIGNMENT };
    let mut buffer = vec![0_u8; 4 * MAX_SECTOR as usize];
    let address = buffer.as_ptr().addr();
    let aligned = address.next_multiple_of(2 * MAX_SECTOR as usize) - address;
    smallest_accepted(|len| {
        // The address is a multiple of `len`, and of nothing larger.
        let part = &mut buffer[aligned + len as usize..][..len as usize];
        pread(file, part, data).map(drop)
    })
}

/// `read` makes a direct read of so many bytes.
fn smallest_accepted(mut read: impl FnMut(u32) -> Result<(), Errno>) -> u32 {
    // Some file systems serve an unaligned read from the page cache, and so reveal nothing.
    if read(1) != Err(Errno::INVAL) {
        return SAFE_ALIGNMENT;
    }
    let mut sizes = (MIN_SECTOR.ilog2()..=MAX_SECTOR.ilog2()).map(|order| 1 << order);
    sizes.find(|size| read(*size).is_ok()).unwrap_or(SAFE_ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_read_that_a_file_takes_is_its_alignment() {
        let with_sectors_of = |sector: u32| {
            smallest_accepted(|len| if len % sector == 0 { Ok(()) } else { Err(Errno::INVAL) })
        };
        assert_eq!([512, 4096, 16384].map(with_sectors_of), [512, 4096, 16384]);
        assert_eq!(with_sectors_of(1), SAFE_ALIGNMENT);
        assert_eq!(smallest_accepted(|_| Err(Errno::IO)), SAFE_ALIGNMENT);
    }
}
