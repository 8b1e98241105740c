//! The system calls on an image's file.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, RwLock};

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use turnstile_sys as sys;

use super::geometry::{Geometry, shrunk};
use super::unaligned::{Bounce, Source};
use crate::virtio::Buffers;

/// An open, locked file or block device.
#[derive(Debug)]
pub struct Image {
    file: File,
    geometry: Geometry,
    read_only: bool,
    /// Held exclusively to patch part of a block, and shared by the writes that could race with it.
    bounce: RwLock<Bounce>,
    flush_failure: Mutex<Option<Errno>>,
}

impl Image {
    pub(super) fn new(file: File, geometry: Geometry, read_only: bool) -> Self {
        Self {
            file,
            geometry,
            read_only,
            bounce: RwLock::default(),
            flush_failure: Mutex::default(),
        }
    }

    /// An image of a file that is about to be written for the first time.
    pub(super) fn empty(file: File) -> Self {
        Self::new(file, Geometry::default(), false).growing()
    }

    /// Lets writes go past the end of the file.
    pub(super) fn growing(mut self) -> Self {
        self.geometry.grows = !self.read_only;
        self
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The image's size in bytes when it was opened.
    pub fn size(&self) -> u64 {
        self.geometry.size
    }

    pub(super) fn current_size(&self) -> io::Result<u64> {
        Ok(rustix::fs::seek(&self.file, SeekFrom::End(0))?)
    }

    /// The bytes at the end that do not fill a sector, and that the guest does not see.
    pub fn unused_tail(&self) -> u64 {
        self.geometry.size - self.geometry.capacity
    }

    pub(super) fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Whether writes are refused.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Whether the image is a block device, or lies on a file system that is known to be local.
    pub(super) fn is_local(&self) -> bool {
        const LOCAL: [libc::c_long; 5] = [
            libc::EXT4_SUPER_MAGIC,
            libc::XFS_SUPER_MAGIC,
            libc::BTRFS_SUPER_MAGIC,
            libc::F2FS_SUPER_MAGIC,
            libc::TMPFS_MAGIC,
        ];
        self.geometry.is_device || self.file_system().is_some_and(|kind| LOCAL.contains(&kind))
    }

    /// The magic number of the file system that holds the image's name.
    pub(super) fn file_system(&self) -> Option<libc::c_long> {
        rustix::fs::fstatfs(&self.file).ok().map(|status| status.f_type)
    }

    /// Whether the kernel takes `buffers` as they are.
    pub(super) fn is_aligned(&self, offset: u64, buffers: &Buffers) -> bool {
        self.geometry.direct.is_none_or(|alignment| {
            offset.is_multiple_of(alignment.offset.into())
                && buffers.iovecs().iter().all(|part| {
                    part.iov_base.addr().is_multiple_of(alignment.memory as usize)
                        && part.iov_len.is_multiple_of(alignment.offset as usize)
                })
        })
    }

    /// Whether a guest that keeps to its block size can still write part of a host block.
    pub(super) fn expects_partial_blocks(&self) -> bool {
        self.geometry.direct.is_some_and(|direct| direct.offset > self.geometry.logical_block)
    }

    /// Reads from the page cache alone, and returns whether that held everything.
    pub(super) fn read_cached(&self, offset: u64, buffers: &Buffers) -> Result<bool, Errno> {
        match self.vectored(libc::SYS_preadv2, offset, buffers.iovecs(), libc::RWF_NOWAIT) {
            Ok(len) => Ok(len == buffers.len()),
            Err(Errno::AGAIN) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Fills `buffers` from `offset`.
    pub(super) fn read(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        if self.is_aligned(offset, buffers) {
            self.transfer(libc::SYS_preadv2, offset, buffers)
        } else {
            let deliver = |done, piece: &[u8]| buffers.write_all_at(done, piece);
            sys::write(&self.bounce).read(
                &self.file,
                &self.geometry,
                offset,
                buffers.len(),
                deliver,
            )
        }
    }

    /// Fills `out` from `offset`, whatever their alignment.
    pub fn read_bytes(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        if self.geometry.direct.is_none() {
            return match self.file.read_exact_at(out, offset) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(shrunk()),
                outcome => outcome,
            };
        }
        // The bounce buffer takes what lies past the size at the start for zeroes.
        self.check_not_shrunk(offset + out.len() as u64, &mut 0)?;
        sys::write(&self.bounce).read(
            &self.file,
            &self.geometry,
            offset,
            out.len(),
            |done, piece| {
                out[done..][..piece.len()].copy_from_slice(piece);
                Ok(())
            },
        )
    }

    /// Writes `bytes` at `offset`, whatever their alignment.
    pub(super) fn write_bytes(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if self.geometry.direct.is_none() {
            return self.file.write_all_at(bytes, offset);
        }
        sys::write(&self.bounce).write(&self.file, &self.geometry, offset, &Source::Bytes(bytes))
    }

    /// Writes `buffers` at `offset`.
    pub(super) fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        if !self.is_aligned(offset, buffers) {
            return sys::write(&self.bounce).write(
                &self.file,
                &self.geometry,
                offset,
                &Source::Guest(buffers),
            );
        }
        let _no_patching = self.geometry.direct.map(|_| sys::read(&self.bounce));
        self.transfer(libc::SYS_pwritev2, offset, buffers)
    }

    /// Makes every completed write stable.
    ///
    /// After one failure all flushes fail. Linux reports a lost write once and then marks its page
    /// clean, so a later success would vouch for data that is gone.
    pub fn flush(&self) -> io::Result<()> {
        let mut failure = sys::lock(&self.flush_failure);
        let flushed = rustix::fs::fdatasync(&self.file);
        *failure = failure.or(flushed.err());
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Gives the range's space back, and returns whether the host could.
    pub(super) fn punch_hole(&self, offset: u64, len: u64) -> io::Result<bool> {
        self.fallocate(FallocateFlags::PUNCH_HOLE, offset, len)
    }

    /// Makes the range read as zeroes, by the cheapest means that the host has.
    pub(super) fn write_zeroes(&self, offset: u64, len: u64, may_unmap: bool) -> io::Result<()> {
        if may_unmap && self.punch_hole(offset, len)?
            || self.fallocate(FallocateFlags::ZERO_RANGE, offset, len)?
        {
            return Ok(());
        }
        let len = usize::try_from(len).map_err(io::Error::other)?;
        sys::write(&self.bounce).write(&self.file, &self.geometry, offset, &Source::Zeroes(len))
    }

    /// A write past the end would grow a shrunken file again, and what was cut off would then
    /// read as zeroes instead of failing. `known_size` lets writes in quick succession share one
    /// look at the size.
    pub(super) fn check_not_shrunk(&self, end: u64, known_size: &mut u64) -> io::Result<()> {
        if end > *known_size && !self.geometry.is_device {
            *known_size = self.current_size()?;
        }
        if end <= *known_size || self.geometry.is_device { Ok(()) } else { Err(shrunk()) }
    }

    /// Returns whether the host could do it.
    fn fallocate(&self, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        // Zeroing part of a block goes through the page cache, even beside direct writes.
        let _no_patching = self.geometry.direct.map(|_| sys::write(&self.bounce));
        match rustix::fs::fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, offset, len) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS | Errno::BUSY) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Moves all of `buffers`, in as many calls as it takes.
    fn transfer(&self, call: libc::c_long, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let mut done = self.vectored(call, offset, buffers.iovecs(), 0)?;
        while done < buffers.len() {
            // Rare, so one buffer at a time will do. The next call gives the reason for the stop.
            let part = buffers.parts_in(done..buffers.len()).next();
            match self.vectored(call, offset + done as u64, part.as_slice(), 0)? {
                0 => return Err(shrunk()),
                len => done += len,
            }
        }
        Ok(())
    }

    /// `preadv2` or `pwritev2`, on buffers of the guest's.
    ///
    /// These are raw calls because a Rust slice may not point to memory that the guest changes, and
    /// because libc's wrappers pay for thread cancellation on each call.
    fn vectored(
        &self,
        call: libc::c_long,
        offset: u64,
        parts: &[libc::iovec],
        flags: libc::c_int,
    ) -> Result<usize, Errno> {
        let fd = libc::c_long::from(self.file.as_raw_fd());
        let flags = libc::c_long::from(flags);
        // SAFETY: every caller takes `parts` from a `Buffers` that it borrows for the call, so they
        // lie within mapped guest memory, to which no Rust reference exists.
        let moved = unsafe {
            match parts {
                // This call spares the kernel a copy of the list: a tenth of a small write's time.
                [part] if call == libc::SYS_pwritev2 => {
                    libc::syscall(libc::SYS_pwrite64, fd, part.iov_base, part.iov_len, offset)
                }
                _ => libc::syscall(call, fd, parts.as_ptr(), parts.len(), offset, 0_u64, flags),
            }
        };
        usize::try_from(moved)
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}
