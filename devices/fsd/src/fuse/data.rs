//! `FUSE_READ` and `FUSE_WRITE`: one system call, and no copy but the kernel's.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use fuse_backend_rs::abi::fuse_abi::{InHeader, ReadIn, WRITE_CACHE, WRITE_KILL_PRIV, WriteIn};
use fuse_backend_rs::api::filesystem::Context;
use libc::{c_int, iovec};
use rustix::io::Errno;
use turnstile_devices::virtio::{Buffers, Chain};

use super::message::{
    IN_HEADER, OUT_HEADER, Outcome, arguments, checked_range, read_request, reply,
};
use crate::share::{OpenFile, Share};

/// The most that a request with buffers outside RAM may carry, which is all that Linux sends.
const MAX_BOUNCE_BYTES: usize = 1 << 20;

type Transfer = unsafe extern "C" fn(c_int, *const iovec, c_int, i64, c_int) -> isize;

/// One thread's list of buffers, which is used again so that a request allocates nothing.
#[derive(Default)]
pub(super) struct DataPath(Vec<iovec>);

// SAFETY: the pointers are used only during the request that put them there.
unsafe impl Send for DataPath {}

impl DataPath {
    pub fn read(
        &mut self,
        file: &OpenFile,
        request: &ReadIn,
        chain: &Chain,
        may_block: bool,
    ) -> io::Result<Outcome> {
        let ReadIn { offset, size, .. } = *request;
        let size = size as usize;
        let range = checked_range(&chain.writable, OUT_HEADER, size)?;
        if !chain.writable.is_ram() {
            let mut bounce = bounce_buffer(size)?;
            let len = rustix::io::pread(&file.fd, &mut bounce[..], offset)?;
            return reply(chain, &bounce[..len]);
        }
        let buffers = self.iovecs(&chain.writable, range);
        if !may_block && file.tells_if_cached.load(Relaxed) {
            match transfer(libc::preadv2, file, buffers, offset, libc::RWF_NOWAIT) {
                Ok(len) if len == size => return Ok(Outcome::Replied(len)),
                // To the guest a short read is the end of the file, so make sure that it is.
                Ok(len) if offset + len as u64 >= file.len()? => return Ok(Outcome::Replied(len)),
                Ok(_) | Err(Errno::AGAIN) => return Ok(Outcome::Deferred),
                Err(Errno::OPNOTSUPP) => file.tells_if_cached.store(false, Relaxed),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(Outcome::Replied(transfer(libc::preadv2, file, buffers, offset, 0)?))
    }

    /// Returns how many bytes were written, or `None` if the write has to be deferred.
    pub fn write(
        &mut self,
        share: &Share,
        header: &InHeader,
        chain: &Chain,
        may_block: bool,
    ) -> io::Result<Option<u32>> {
        const DATA: usize = IN_HEADER + size_of::<WriteIn>();
        let request: WriteIn = arguments(chain)?;
        let file = share.file(request.fh)?;
        let flags = write_flags(&request, &file);
        if !may_block && flags & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0 {
            return Ok(None);
        }
        let size = request.size as usize;
        if request.fuse_flags & WRITE_KILL_PRIV != 0 {
            share.clear_set_id_for_write(&file, &Context::from(header))?;
        }
        if request.fuse_flags & WRITE_CACHE == 0 {
            share.clear_capabilities_for_write(&file)?;
        }
        let write =
            |buffers: &[iovec]| transfer(libc::pwritev2, &file, buffers, request.offset, flags);
        let range = checked_range(&chain.readable, DATA, size)?;
        let len = if chain.readable.is_ram() {
            write(self.iovecs(&chain.readable, range))?
        } else {
            let mut bounce = bounce_buffer(size)?;
            read_request(chain, DATA, &mut bounce)?;
            write(&[iovec { iov_base: bounce.as_mut_ptr().cast(), iov_len: size }])?
        };
        Ok(Some(len.try_into().map_err(io::Error::other)?))
    }

    fn iovecs(&mut self, buffers: &Buffers, range: Range<usize>) -> &[iovec] {
        self.0.clear();
        buffers.append_iovecs(range, &mut self.0);
        &self.0
    }
}

/// The flags for appending and syncing. Files are opened without them, because the guest may
/// change them, and writes its cache back through any handle that it has.
fn write_flags(request: &WriteIn, file: &OpenFile) -> c_int {
    if request.fuse_flags & WRITE_CACHE != 0 {
        return 0;
    }
    let open = request.flags.cast_signed();
    // The pieces of one direct write are in flight together, so only their offsets order them.
    let appends = open & (libc::O_APPEND | libc::O_DIRECT) == libc::O_APPEND;
    let position = if appends && !file.guest_owns_size { libc::RWF_APPEND } else { 0 };
    match open & libc::O_SYNC {
        0 => position,
        libc::O_DSYNC => position | libc::RWF_DSYNC,
        _ => position | libc::RWF_SYNC,
    }
}

fn bounce_buffer(size: usize) -> io::Result<Vec<u8>> {
    if size <= MAX_BOUNCE_BYTES { Ok(vec![0; size]) } else { Err(Errno::INVAL.into()) }
}

fn transfer(
    call: Transfer,
    file: &OpenFile,
    buffers: &[iovec],
    offset: u64,
    flags: c_int,
) -> Result<usize, Errno> {
    // An offset of -1 would mean the file's position.
    let offset = i64::try_from(offset).map_err(|_| Errno::INVAL)?;
    let count = c_int::try_from(buffers.len()).map_err(|_| Errno::INVAL)?;
    // SAFETY: the buffers are guest memory or a bounce buffer, which the caller keeps alive.
    let done = unsafe { call(file.fd.as_raw_fd(), buffers.as_ptr(), count, offset, flags) };
    usize::try_from(done)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
