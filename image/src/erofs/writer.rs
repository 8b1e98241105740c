//! Fills the file from front to back in large writes, and leaves holes for zeroes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{BLOCK, BLOCK_LEN};

const WINDOW_LEN: usize = 1 << 20;
/// How much is written before the kernel is told to start on it, so that `fsync` has little left.
const WRITEBACK_LEN: u64 = 16 << 20;
/// Leaves room to round the file up, within the 32 bits of a block's address.
const MAX_BLOCKS: u32 = u32::MAX - 1024;

/// Whole blocks in a row.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(super) block: u32,
    /// The bytes in use.
    pub len: u64,
}

impl Extent {
    pub(crate) fn offset(&self) -> u64 {
        u64::from(self.block) * BLOCK
    }
}

pub(crate) struct Writer {
    file: File,
    /// The bytes from `window_start` on, which the file does not have yet.
    window: Vec<u8>,
    window_start: u64,
    writeback_start: u64,
    next_block: u32,
}

impl Writer {
    /// Starts on an empty file. The first block is kept for the superblock.
    pub(crate) fn new(file: File) -> Self {
        let window = vec![0; WINDOW_LEN];
        Self { file, window, window_start: 0, writeback_start: 0, next_block: 1 }
    }

    /// Takes the next blocks for `len` bytes, which are zeroes until they are written.
    pub(crate) fn allocate(&mut self, len: u64) -> io::Result<Extent> {
        let blocks = u32::try_from(len.div_ceil(BLOCK)).unwrap_or(u32::MAX);
        if blocks > MAX_BLOCKS - self.next_block {
            return Err(io::Error::other("the image's files add up to more than 16 TiB"));
        }
        let block = self.next_block;
        self.next_block += blocks;
        Ok(Extent { block, len })
    }

    /// A buffer for up to `len` bytes at `offset`. Offsets must not fall from call to call.
    pub(crate) fn buffer_at(&mut self, offset: u64, len: u64) -> io::Result<&mut [u8]> {
        if offset >= self.window_start + WINDOW_LEN as u64 {
            self.flush()?;
            self.window_start = offset - offset % BLOCK;
            self.start_writeback();
        }
        let start = usize::try_from(offset - self.window_start).map_err(io::Error::other)?;
        let len = usize::try_from(len).unwrap_or(usize::MAX).min(WINDOW_LEN - start);
        Ok(&mut self.window[start..start + len])
    }

    pub(super) fn write_at(&mut self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let buffer = self.buffer_at(offset, bytes.len() as u64)?;
            let part;
            (part, bytes) = bytes.split_at(buffer.len());
            buffer.copy_from_slice(part);
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Gives the file what the window holds, but for its blocks of zeroes.
    fn flush(&mut self) -> io::Result<()> {
        let is_hole = |start: usize| self.window[start..start + BLOCK_LEN] == [0; BLOCK_LEN];
        let mut run_start = 0;
        for start in (0..=WINDOW_LEN).step_by(BLOCK_LEN) {
            if start == WINDOW_LEN || is_hole(start) {
                let run = &self.window[run_start..start];
                self.file.write_all_at(run, self.window_start + run_start as u64)?;
                run_start = start + BLOCK_LEN;
            }
        }
        self.window.fill(0);
        Ok(())
    }

    fn start_writeback(&mut self) {
        let len = self.window_start - self.writeback_start;
        if len < WRITEBACK_LEN {
            return;
        }
        let start = self.writeback_start.cast_signed();
        let flags = libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: The call takes no pointer. It is only a hint: `fsync` reports any failure.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), start, len.cast_signed(), flags) };
        self.writeback_start = self.window_start;
    }

    /// Makes zeroes of `extents`, which no file has any more, and frees their space.
    pub(crate) fn discard(&mut self, mut extents: Vec<Extent>) -> io::Result<()> {
        self.flush()?;
        extents.retain(|extent| extent.len > 0);
        extents.sort_by_key(|extent| extent.block);
        let end = |extent: &Extent| extent.offset() + extent.len.next_multiple_of(BLOCK);
        for run in extents.chunk_by(|first, second| end(first) == second.offset()) {
            self.punch_hole(run[0].offset(), end(&run[run.len() - 1]))?;
        }
        Ok(())
    }

    fn punch_hole(&self, start: u64, end: u64) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(&self.file, flags, start, end - start) {
            Err(Errno::OPNOTSUPP) => {
                for offset in (start..end).step_by(BLOCK_LEN) {
                    self.file.write_all_at(&[0; BLOCK_LEN], offset)?;
                }
                Ok(())
            }
            result => Ok(result?),
        }
    }

    /// Gives up the file, with a size that is a multiple of `alignment`, and that size in blocks.
    pub(super) fn into_file(mut self, alignment: u32) -> io::Result<(File, u32)> {
        self.flush()?;
        let blocks = self.next_block.next_multiple_of(alignment >> super::BLOCK_BITS);
        self.file.set_len(u64::from(blocks) * BLOCK)?;
        Ok((self.file, blocks))
    }
}
