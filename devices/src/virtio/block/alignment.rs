//! Finds the alignment that direct I/O on an image needs.

use std::fs::File;

use rustix::fs::{AtFlags, SeekFrom, StatxFlags, seek, statx};
use rustix::io::{Errno, pread};

use super::image::DirectAlignment;

/// For a file that takes any read: requests that it would have taken too then go through a buffer.
/// Linux had no larger sectors before it could report them.
const SAFE_ALIGNMENT: u32 = 4096;

const SMALLEST_SECTOR: u32 = 512;
const LARGEST_SECTOR: u32 = 64 << 10;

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

/// Linux says from 6.1 on, and only for some file systems.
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
    let mut buffer = vec![0_u8; 4 * LARGEST_SECTOR as usize];
    let address = buffer.as_ptr().addr();
    let aligned = address.next_multiple_of(2 * LARGEST_SECTOR as usize) - address;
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
    let mut sizes = (SMALLEST_SECTOR.ilog2()..=LARGEST_SECTOR.ilog2()).map(|order| 1 << order);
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
