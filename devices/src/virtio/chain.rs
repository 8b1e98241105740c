//! A descriptor chain, checked once and turned into host addresses that system calls take.

use libc::iovec;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{GuestMemoryBackend, VolatileSlice};

use super::BrokenRing;
use crate::{GuestRam, fault};

/// The most buffers in one chain, which is also the most that `readv` takes.
const MAX_BUFFERS: usize = 1024;

/// Guest memory that is scattered over buffers, seen as one run of bytes: virtio assumes no
/// framing (2.7.4).
pub struct Buffers {
    /// Each is non-empty, and lies within `memory`.
    parts: Vec<iovec>,
    /// How many of `parts` have been taken from the front.
    taken: usize,
    len: usize,
    /// Whether any part lies in a window, and so may fault.
    has_window: bool,
    memory: GuestRam,
}

// SAFETY: the pointers lead into `memory`, which this keeps mapped and any thread may access.
unsafe impl Send for Buffers {}

impl Buffers {
    fn new(memory: GuestRam) -> Self {
        Self { parts: Vec::new(), taken: 0, len: 0, has_window: false, memory }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether no part lies in a window, where an access may fault.
    pub(super) fn is_ram(&self) -> bool {
        !self.has_window
    }

    /// The buffers, for vectored I/O. They stay valid until `self` changes or is dropped.
    ///
    /// Only the kernel may access them, since one that lies in a window may have nothing behind it.
    pub fn iovecs(&self) -> &[iovec] {
        &self.parts[self.taken..]
    }

    /// What is left, from `offset`, of the buffer in which that lies.
    pub fn part_at(&self, offset: usize) -> Option<iovec> {
        self.parts_from(offset).next()
    }

    /// Copies from `offset` into `out`, and returns how many bytes there were to copy.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> usize {
        let mut done = 0;
        for part in self.parts_from(offset) {
            let len = part.iov_len.min(out.len() - done);
            let copied = self.read_part(part, &mut out[done..][..len]);
            done += copied;
            if copied < len || done == out.len() {
                break;
            }
        }
        done
    }

    /// Copies `bytes` to `offset`, and returns how many there was room for.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> usize {
        let mut done = 0;
        for part in self.parts_from(offset) {
            let len = part.iov_len.min(bytes.len() - done);
            let copied = self.write_part(part, &bytes[done..][..len]);
            done += copied;
            if copied < len || done == bytes.len() {
                break;
            }
        }
        done
    }

    fn read_part(&self, part: iovec, out: &mut [u8]) -> usize {
        if self.has_window {
            return fault::copy_from(part.iov_base.cast(), out);
        }
        // SAFETY: the part lies in `self.memory`'s RAM, which is always there, and is only ever
        // accessed as volatile memory or by the kernel.
        unsafe { VolatileSlice::new(part.iov_base.cast(), part.iov_len) }.copy_to(out)
    }

    /// `bytes` must be no longer than `part`.
    fn write_part(&self, part: iovec, bytes: &[u8]) -> usize {
        if self.has_window {
            // SAFETY: the part lies within `self.memory`, and has room for `bytes`.
            return unsafe { fault::copy_to(part.iov_base.cast(), bytes) };
        }
        // SAFETY: as in `read_part`.
        unsafe { VolatileSlice::new(part.iov_base.cast(), part.iov_len) }.copy_from(bytes);
        bytes.len()
    }

    /// Removes the first `N` bytes and returns a copy, which the guest can no longer change.
    pub fn take_front<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        if self.read_at(0, &mut bytes) < N {
            return None;
        }
        let mut left = N;
        while let Some(part) = self.parts.get_mut(self.taken).filter(|_| left > 0) {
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
        (other.len, other.has_window) = (1, self.has_window);
        self.len -= 1;
        if last.iov_len == 0 {
            self.parts.pop();
        }
        true
    }

    fn parts_from(&self, mut offset: usize) -> impl Iterator<Item = iovec> {
        self.iovecs().iter().filter_map(move |part| {
            let skipped = offset.min(part.iov_len);
            offset -= skipped;
            let rest = iovec {
                iov_base: part.iov_base.wrapping_byte_add(skipped),
                iov_len: part.iov_len - skipped,
            };
            (rest.iov_len > 0).then_some(rest)
        })
    }

    /// Appends the descriptor's buffer, and returns whether that lies within the guest's memory.
    fn push(&mut self, descriptor: &Descriptor) -> bool {
        let len = descriptor.len() as usize;
        if len == 0 {
            return true;
        }
        let in_ram = self
            .memory
            .get_slice(descriptor.addr(), len)
            .ok()
            .map(|slice| slice.ptr_guard_mut().as_ptr());
        let Some(start) = in_ram.or_else(|| self.memory.in_window(descriptor.addr(), len)) else {
            return false;
        };
        self.has_window |= in_ram.is_none();
        self.parts.push(iovec { iov_base: start.cast(), iov_len: len });
        self.len += len;
        true
    }

    fn clear(&mut self) {
        self.parts.clear();
        (self.taken, self.len, self.has_window) = (0, 0, false);
    }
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
    pub(super) fn new(memory: &GuestRam) -> Self {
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

    pub(super) fn fill(
        &mut self,
        head: u16,
        descriptors: impl Iterator<Item = Descriptor>,
    ) -> Result<(), BrokenRing> {
        (self.head, self.stray) = (head, false);
        self.readable.clear();
        self.writable.clear();
        self.status.clear();
        let mut writing = false;
        for descriptor in descriptors.take(MAX_BUFFERS) {
            if writing && !descriptor.is_write_only() {
                return Err(BrokenRing::ReadableAfterWritable);
            }
            writing = descriptor.is_write_only();
            let buffers = if writing { &mut self.writable } else { &mut self.readable };
            if !buffers.push(&descriptor) {
                buffers.clear();
                self.stray = true;
            }
            if !descriptor.has_next() {
                return Ok(());
            }
        }
        // virtio-queue ends a chain without a word at a loop, a bad index or a bad table.
        Err(BrokenRing::EndlessChain)
    }
}
