//! Direct I/O for requests that the kernel would refuse, through an aligned buffer of ours.
//!
//! Falling back to the page cache would be simpler, but Linux does not keep that coherent with
//! direct writes that are in flight nearby.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::geometry::{Geometry, shrunk};
use crate::virtio::Buffers;

const CHUNK_BYTES: usize = 256 << 10;

/// What to write.
pub(super) enum Source<'a> {
    Guest(&'a Buffers),
    Bytes(&'a [u8]),
    Zeroes(usize),
}

/// The buffer, which is allocated on first use.
#[derive(Debug, Default)]
pub(super) struct Bounce(Vec<u8>);

/// The whole blocks around one piece of a request.
struct Chunk<'a> {
    blocks: &'a mut [u8],
    offset: u64,
    /// Where in `blocks` the piece lies.
    piece: std::ops::Range<usize>,
}

impl Chunk<'_> {
    /// Reads the blocks, of which the last may reach past the end of the file.
    fn load(&mut self, file: &File, geometry: &Geometry) -> io::Result<()> {
        let len = file.read_at(self.blocks, self.offset)?;
        let reaches_end = self.offset + len as u64 >= geometry.size;
        if len < self.blocks.len() && !reaches_end {
            return Err(shrunk());
        }
        self.blocks[len..].fill(0);
        Ok(())
    }

    fn store(&self, file: &File, geometry: &Geometry) -> io::Result<()> {
        file.write_all_at(self.blocks, self.offset)?;
        let size = geometry.size;
        if !geometry.grows && self.offset + self.blocks.len() as u64 > size {
            file.set_len(size)?;
        }
        Ok(())
    }
}

impl Bounce {
    /// Reads `len` bytes, and gives `deliver` each piece with the number of bytes before it.
    pub(super) fn read(
        &mut self,
        file: &File,
        geometry: &Geometry,
        offset: u64,
        len: usize,
        mut deliver: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.for_each_chunk(geometry, offset, len, |mut chunk, done| {
            chunk.load(file, geometry)?;
            deliver(done, &chunk.blocks[chunk.piece])
        })
    }

    pub(super) fn write(
        &mut self,
        file: &File,
        geometry: &Geometry,
        offset: u64,
        source: &Source,
    ) -> io::Result<()> {
        let len = match source {
            Source::Guest(buffers) => buffers.len(),
            Source::Bytes(bytes) => bytes.len(),
            Source::Zeroes(len) => *len,
        };
        self.for_each_chunk(geometry, offset, len, |mut chunk, done| {
            if chunk.piece.len() < chunk.blocks.len() {
                chunk.load(file, geometry)?;
            }
            let piece = &mut chunk.blocks[chunk.piece.clone()];
            match source {
                Source::Guest(buffers) => buffers.read_exact_at(done, piece)?,
                Source::Bytes(bytes) => piece.copy_from_slice(&bytes[done..][..piece.len()]),
                Source::Zeroes(_) => piece.fill(0),
            }
            chunk.store(file, geometry)
        })
    }

    /// Calls `visit` with each chunk of the range, and the bytes of the range before it.
    fn for_each_chunk(
        &mut self,
        geometry: &Geometry,
        offset: u64,
        len: usize,
        mut visit: impl FnMut(Chunk, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let direct = geometry.direct;
        let block = direct.map_or(1, |direct| direct.offset as usize);
        let memory_alignment = direct.map_or(1, |direct| direct.memory as usize);
        let chunk_len = CHUNK_BYTES.max(block);
        self.0.resize(chunk_len + memory_alignment, 0);
        let address = self.0.as_ptr().addr();
        let buffer = &mut self.0[address.next_multiple_of(memory_alignment) - address..];

        let mut done = 0;
        while done < len {
            let position = offset + done as u64;
            let lead = usize::try_from(position % block as u64).map_err(io::Error::other)?;
            let piece = lead..chunk_len.min(lead + len - done);
            let step = piece.len();
            let blocks = &mut buffer[..piece.end.next_multiple_of(block)];
            visit(Chunk { blocks, offset: position - lead as u64, piece }, done)?;
            done += step;
        }
        Ok(())
    }
}
