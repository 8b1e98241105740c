//! A descriptor chain, checked once and turned into host addresses that system calls take.

use std::io;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use libc::iovec;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{GuestAddress, VolatileSlice};

use super::error::BrokenRing;
use crate::{GuestRam, fault};

/// The most buffers in one chain, which is also the most that `readv` takes.
const MAX_BUFFERS: usize = 1024;

/// Marks a part as the guest address of [`crate::RemoteMemory`]. No address of a process has this
/// bit, so a system call refuses such a part with `EFAULT`.
const REMOTE: usize = 1 << 63;

/// Guest memory that is scattered over buffers, seen as one run of bytes: virtio assumes no
/// framing (2.7.4).
pub struct Buffers {
    /// Each is non-empty, and lies within `memory` or is marked [`REMOTE`].
    parts: Vec<iovec>,
    /// How many of `parts` have been taken from the front.
    taken: usize,
    len: usize,
    /// Whether any part lies outside RAM, and so may fault.
    may_fault: bool,
    memory: GuestRam,
}

// SAFETY: the pointers lead into `memory`, which this keeps mapped and any thread may access.
unsafe impl Send for Buffers {}

impl Buffers {
    fn new(memory: GuestRam) -> Self {
        Self { parts: Vec::new(), taken: 0, len: 0, may_fault: false, memory }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether every part lies in RAM, where no access can fault.
    pub fn is_ram(&self) -> bool {
        !self.may_fault
    }

    /// The buffers, for vectored I/O. They stay valid until `self` changes or is dropped.
    ///
    /// Only the kernel may access them, since one that lies in a window may have nothing behind it.
    pub fn iovecs(&self) -> &[iovec] {
        &self.parts[self.taken..]
    }

    /// The pieces of [`Self::iovecs`] that hold the bytes in `range`, as far as there are any.
    #[inline]
    pub fn parts_in(&self, range: Range<usize>) -> impl Iterator<Item = iovec> {
        let mut skip = range.start;
        let mut left = range.len();
        let pieces = self.iovecs().iter().map_while(move |part| {
            if left == 0 {
                return None;
            }
            let skipped = skip.min(part.iov_len);
            let iov_len = left.min(part.iov_len - skipped);
            skip -= skipped;
            left -= iov_len;
            Some(iovec { iov_base: part.iov_base.wrapping_byte_add(skipped), iov_len })
        });
        pieces.filter(|piece| piece.iov_len > 0)
    }

    /// Appends [`Self::parts_in`] to `out`, and joins adjacent ones: guests describe even
    /// contiguous memory page by page, and the host copies long parts faster.
    #[inline]
    pub fn append_iovecs(&self, range: Range<usize>, out: &mut Vec<iovec>) {
        match self.within_first(range.start, range.len()) {
            Some(part) => append_joined(out, part),
            None => {
                for part in self.parts_in(range) {
                    append_joined(out, part);
                }
            }
        }
    }

    /// The `len` bytes at `offset`, if there are any and the first buffer has them all.
    /// Headers nearly always lie so.
    #[inline]
    fn within_first(&self, offset: usize, len: usize) -> Option<iovec> {
        let first = self.parts.get(self.taken)?;
        if len == 0 || offset.checked_add(len)? > first.iov_len {
            return None;
        }
        Some(iovec { iov_base: first.iov_base.wrapping_byte_add(offset), iov_len: len })
    }

    /// Copies from `offset` into `out`, and returns how many bytes there were to copy.
    #[inline]
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> usize {
        match self.within_first(offset, out.len()) {
            Some(part) => self.read_part(part, out),
            None => self.read_parts(offset, out),
        }
    }

    fn read_parts(&self, offset: usize, out: &mut [u8]) -> usize {
        let mut done = 0;
        for part in self.parts_in(offset..offset.saturating_add(out.len())) {
            let copied = self.read_part(part, &mut out[done..][..part.iov_len]);
            done += copied;
            if copied < part.iov_len {
                break;
            }
        }
        done
    }

    /// Copies `bytes` to `offset`, and returns how many there was room for.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> usize {
        match self.within_first(offset, bytes.len()) {
            Some(part) => self.write_part(part, bytes),
            None => self.write_parts(offset, bytes),
        }
    }

    fn write_parts(&self, offset: usize, bytes: &[u8]) -> usize {
        let mut done = 0;
        for part in self.parts_in(offset..offset.saturating_add(bytes.len())) {
            let copied = self.write_part(part, &bytes[done..][..part.iov_len]);
            done += copied;
            if copied < part.iov_len {
                break;
            }
        }
        done
    }

    fn read_part(&self, part: iovec, out: &mut [u8]) -> usize {
        if self.may_fault {
            match (self.memory.remote(), remote_address(part)) {
                (None, _) => return fault::copy_from(part.iov_base.cast(), out),
                (Some(remote), Some(at)) => return remote.read(at, out).map_or(0, |()| out.len()),
                (Some(_), None) => {}
            }
        }
        // SAFETY: the part lies in `self.memory`'s RAM, which is always there, and is only ever
        // accessed as volatile memory or by the kernel.
        unsafe { VolatileSlice::new(part.iov_base.cast(), part.iov_len) }.copy_to(out)
    }

    /// `bytes` must be no longer than `part`.
    fn write_part(&self, part: iovec, bytes: &[u8]) -> usize {
        if self.may_fault {
            match (self.memory.remote(), remote_address(part)) {
                // SAFETY: the part lies within `self.memory`, and has room for `bytes`.
                (None, _) => return unsafe { fault::copy_to(part.iov_base.cast(), bytes) },
                (Some(remote), Some(at)) => {
                    return remote.write(at, bytes).map_or(0, |()| bytes.len());
                }
                (Some(_), None) => {}
            }
        }
        // SAFETY: as in `read_part`.
        unsafe { VolatileSlice::new(part.iov_base.cast(), part.iov_len) }.copy_from(bytes);
        bytes.len()
    }

    /// Fills `target`, which another process may map, and returns how many bytes there were to copy.
    pub(crate) fn copy_to(&self, target: VolatileSlice<'_>) -> usize {
        if self.may_fault {
            let mut bytes = vec![0; target.len()];
            let copied = self.read_at(0, &mut bytes);
            target.copy_from(&bytes[..copied]);
            return copied;
        }
        self.zip_with(target, |own, other| own.copy_to_volatile_slice(other))
    }

    /// Copies `source`, which another process may map, and returns how many bytes there was room for.
    pub(crate) fn copy_from(&self, source: VolatileSlice<'_>) -> usize {
        if self.may_fault {
            let mut bytes = vec![0; source.len()];
            source.copy_to(&mut bytes);
            return self.write_at(0, &bytes);
        }
        self.zip_with(source, |own, other| other.copy_to_volatile_slice(own))
    }

    /// Calls `copy` with each part, which must be RAM, and the same bytes of `other`.
    fn zip_with(
        &self,
        other: VolatileSlice<'_>,
        copy: impl Fn(VolatileSlice<'_>, VolatileSlice<'_>),
    ) -> usize {
        let mut done = 0;
        for part in self.parts_in(0..other.len()) {
            let Ok(piece) = other.subslice(done, part.iov_len) else { break };
            // SAFETY: as in `read_part`.
            copy(unsafe { VolatileSlice::new(part.iov_base.cast(), part.iov_len) }, piece);
            done += part.iov_len;
        }
        done
    }

    /// Like [`Self::read_at`], but fails unless `out` is filled. A buffer in a window may have
    /// nothing behind it.
    pub(crate) fn read_exact_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        require_whole(self.read_at(offset, out), out)
    }

    /// Like [`Self::write_at`], but fails unless all of `bytes` is copied.
    pub(crate) fn write_all_at(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        require_whole(self.write_at(offset, bytes), bytes)
    }

    pub(crate) fn fill_with_zeroes(&self, range: Range<usize>) -> io::Result<()> {
        static ZEROES: [u8; 16 << 10] = [0; _];
        for offset in range.clone().step_by(ZEROES.len()) {
            self.write_all_at(offset, &ZEROES[..ZEROES.len().min(range.end - offset)])?;
        }
        Ok(())
    }

    /// Calls `visit` with the bytes in `range` as buffers of their own.
    pub(crate) fn with_range<T>(&self, range: Range<usize>, visit: impl FnOnce(&Self) -> T) -> T {
        if range == (0..self.len) {
            return visit(self);
        }
        let parts: Vec<_> = self.parts_in(range).collect();
        let len = parts.iter().map(|part| part.iov_len).sum();
        let memory = self.memory.clone();
        visit(&Self { parts, taken: 0, len, may_fault: self.may_fault, memory })
    }

    /// Removes the first `N` bytes and returns a copy, which the guest can no longer change.
    pub fn take_front<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        if self.read_at(0, &mut bytes) < N {
            return None;
        }
        let mut left = N;
        while left > 0
            && let Some(part) = self.parts.get_mut(self.taken)
        {
            let step = left.min(part.iov_len);
            part.iov_base = part.iov_base.wrapping_byte_add(step);
            part.iov_len -= step;
            self.taken += usize::from(part.iov_len == 0);
            left -= step;
        }
        self.len -= N;
        Some(bytes)
    }

    /// Moves the last byte to `other`, in place of what that held. Returns whether there was one.
    fn move_last_byte(&mut self, other: &mut Self) -> bool {
        other.clear();
        let Some(last) = self.parts[self.taken..].last_mut() else { return false };
        last.iov_len -= 1;
        other
            .parts
            .push(iovec { iov_base: last.iov_base.wrapping_byte_add(last.iov_len), iov_len: 1 });
        other.len = 1;
        other.may_fault = self.may_fault;
        self.len -= 1;
        if last.iov_len == 0 {
            self.parts.pop();
        }
        true
    }

    /// Appends a buffer, and returns whether that lies within the guest's memory.
    #[inline]
    fn push(&mut self, address: GuestAddress, len: usize) -> bool {
        match self.memory.locate(address) {
            Some((start, room)) if (1..=room).contains(&len) => {
                self.parts.push(iovec { iov_base: start.as_ptr().cast(), iov_len: len });
                self.len += len;
                true
            }
            _ => self.push_in_pieces(address, len),
        }
    }

    /// Appends a buffer that is empty, runs from one region of RAM into the next, or is not RAM.
    #[inline(never)]
    fn push_in_pieces(&mut self, mut address: GuestAddress, mut len: usize) -> bool {
        while len > 0
            && let Some((start, room)) = self.memory.locate(address)
        {
            let iov_len = len.min(room);
            self.parts.push(iovec { iov_base: start.as_ptr().cast(), iov_len });
            self.len += iov_len;
            address.0 += iov_len as u64;
            len -= iov_len;
        }
        if len > 0 {
            let Some(start) = self.locate_outside_ram(address, len) else { return false };
            self.parts.push(iovec { iov_base: start.cast(), iov_len: len });
            self.len += len;
            self.may_fault = true;
        }
        true
    }

    #[cold]
    fn locate_outside_ram(&self, address: GuestAddress, len: usize) -> Option<*mut u8> {
        if self.memory.remote().is_none() {
            return self.memory.in_window(address, len);
        }
        let start = usize::try_from(address.0).ok()?;
        if start.checked_add(len)? < REMOTE {
            Some(without_provenance_mut(start | REMOTE))
        } else {
            None
        }
    }

    fn clear(&mut self) {
        self.parts.clear();
        self.taken = 0;
        self.len = 0;
        self.may_fault = false;
    }
}

#[inline]
fn append_joined(out: &mut Vec<iovec>, part: iovec) {
    match out.last_mut() {
        Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == part.iov_base => {
            last.iov_len += part.iov_len;
        }
        _ => out.push(part),
    }
}

fn require_whole(copied: usize, bytes: &[u8]) -> io::Result<()> {
    if copied == bytes.len() { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EFAULT)) }
}

fn remote_address(part: iovec) -> Option<GuestAddress> {
    Some(GuestAddress(part.iov_base.addr().checked_sub(REMOTE)? as u64))
}

/// One request's buffers. It is filled again and again, so that a request allocates nothing.
pub struct Chain {
    head: u16,
    /// What the device may read.
    pub readable: Buffers,
    /// What the device may write.
    pub writable: Buffers,
    status: Buffers,
    stray: bool,
}

impl Chain {
    /// An empty chain, whose buffers will lie in `memory`.
    pub fn new(memory: &GuestRam) -> Self {
        let buffers = || Buffers::new(memory.clone());
        Self { head: 0, readable: buffers(), writable: buffers(), status: buffers(), stray: false }
    }

    /// The index by which the driver knows the request.
    pub fn head(&self) -> u16 {
        self.head
    }

    /// Whether a buffer lay outside the guest's memory. Then only the buffers after it are
    /// kept, which is enough to answer with an error.
    pub fn has_stray_buffer(&self) -> bool {
        self.stray
    }

    /// Sets the last writable byte aside for [`Self::write_status`].
    pub fn reserve_status(&mut self) -> Result<(), BrokenRing> {
        let found = self.writable.move_last_byte(&mut self.status);
        if found { Ok(()) } else { Err(BrokenRing::NoStatusByte) }
    }

    /// Writes the byte that [`Self::reserve_status`] set aside.
    pub fn write_status(&self, status: u8) {
        self.status.write_at(0, &[status]);
    }

    /// Takes the buffers of `descriptors`. [`Self::head`] is valid even after an error.
    #[inline]
    pub fn fill(
        &mut self,
        head: u16,
        descriptors: impl Iterator<Item = Descriptor>,
    ) -> Result<(), BrokenRing> {
        self.head = head;
        self.stray = false;
        self.readable.clear();
        self.writable.clear();
        self.status.clear();
        let mut writing = false;
        for descriptor in descriptors.take(MAX_BUFFERS) {
            if writing && !descriptor.is_write_only() {
                return Err(BrokenRing::ReadableAfterWritable);
            }
            writing = descriptor.is_write_only();
            if writing {
                self.writable.memory.mark_dirty(descriptor.addr(), descriptor.len() as usize);
            }
            let buffers = if writing { &mut self.writable } else { &mut self.readable };
            if !buffers.push(descriptor.addr(), descriptor.len() as usize) {
                buffers.clear();
                self.stray = true;
            }
            if !descriptor.has_next() {
                return Ok(());
            }
        }
        // The chain loops, or its walk has stopped at a bad index or a bad table.
        Err(BrokenRing::EndlessChain)
    }
}
