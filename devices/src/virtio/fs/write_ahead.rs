//! Decides which pages of a new writable DAX mapping are made writable before the guest stores to them.
//!
//! KVM maps a page writable only if the host's own entry for it is, and on a disk that makes the page
//! dirty and gives it a block. But Linux asks for 2 MiB to write a single byte. So pages are dirtied
//! ahead only for a guest that has written every page of the file's previous piece. One page of each
//! piece, the probe, is left for the guest to dirty, which shows whether it still does so.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{SeekFrom, fstat, seek};

use crate::fault::Intent;
use crate::page_cache::Cached;
use crate::window::Window;

/// What Linux maps at a time.
pub(super) const PIECE: u64 = 2 << 20;

/// The probe's place in its piece. No header, trailer or usual stride falls on this page.
const PROBE: Range<u64> = 397 * 4096..398 * 4096;

/// How many pieces in a row the guest must have written before a hole is filled ahead of it. A sparse
/// file thus gets at most an eighth more blocks than the guest has written.
const PIECES_BEFORE_HOLES: u32 = 8;

/// How many writers are followed at once.
const MAX_WRITERS: usize = 16;

/// The writers that a window has had lately, oldest first.
#[derive(Default)]
pub(super) struct WriteAhead(VecDeque<Writer>);

/// A writer's latest piece, which still had a clean page once it was mapped.
struct Writer {
    /// The device and the inode number.
    file: (u64, u64),
    piece: Range<u64>,
    /// How many pieces in a row were written whole before this one.
    written_pieces: u32,
}

impl WriteAhead {
    /// Prepares the piece of `file` from `file_offset` on, which has just been mapped for writing at
    /// `window_offset`. After an error the guest takes its own faults.
    pub fn prepare(
        &mut self,
        window: &Window,
        window_offset: u64,
        file: BorrowedFd<'_>,
        file_offset: u64,
    ) -> io::Result<()> {
        let populate = |part: Range<u64>| {
            window.populate(window_offset + part.start, part.end - part.start, Intent::Write)
        };
        let piece = file_offset..file_offset.saturating_add(PIECE);
        if is_all_dirty(file, &piece)? {
            return populate(0..PIECE);
        }
        let stat = fstat(file)?;
        let id = (stat.st_dev, stat.st_ino);
        let mut written_pieces = 0;
        if let Some(writer) = self.take_writer(id, piece.start)
            && is_all_dirty(file, &writer.piece)?
        {
            written_pieces = writer.written_pieces.saturating_add(1);
        }
        if written_pieces >= PIECES_BEFORE_HOLES || (written_pieces > 0 && !has_hole(file, &piece)?)
        {
            populate(0..PROBE.start)?;
            populate(PROBE.end..PIECE)?;
            // In a large folio the probe turns dirty with its neighbours, and would prove nothing.
            if is_all_dirty(file, &piece)? {
                return populate(PROBE);
            }
        }
        if self.0.len() == MAX_WRITERS {
            self.0.pop_front();
        }
        self.0.push_back(Writer { file: id, piece, written_pieces });
        Ok(())
    }

    /// Removes the writer whose latest piece ends at `offset` in `file`.
    fn take_writer(&mut self, file: (u64, u64), offset: u64) -> Option<Writer> {
        let is_before = |writer: &Writer| writer.file == file && writer.piece.end == offset;
        self.0.remove(self.0.iter().position(is_before)?)
    }
}

fn is_all_dirty(file: BorrowedFd<'_>, piece: &Range<u64>) -> io::Result<bool> {
    Ok(Cached::of(file, piece)?.dirty == PIECE)
}

/// The end of the file counts as a hole.
fn has_hole(file: BorrowedFd<'_>, piece: &Range<u64>) -> io::Result<bool> {
    Ok(seek(file, SeekFrom::Hole(piece.start))? < piece.end)
}
