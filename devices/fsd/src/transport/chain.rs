//! A request's buffers. The descriptors are read once, so the guest cannot change them midway.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use libc::iovec;
use rustix::io::Errno;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

use super::memory::Memory;
use crate::lending::Borrower;

/// The most that `preadv` takes, and four times what the largest request needs.
const MAX_DESCRIPTORS: usize = 1024;

#[derive(Clone, Copy)]
enum Place {
    Ram(*mut u8),
    /// A guest-physical address outside RAM, such as in a DAX window.
    Elsewhere(u64),
}

/// Scattered guest memory as one run of bytes, since virtio assumes no framing (2.7.4).
pub(crate) struct Buffers {
    parts: Vec<(Place, usize)>,
    len: usize,
    iovecs: Vec<iovec>,
    memory: Arc<Memory>,
}

// SAFETY: the pointers lead into `memory`, which this keeps mapped for any thread.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills `out` from `offset` on.
    pub fn read(&self, offset: usize, mut out: &mut [u8]) -> io::Result<()> {
        for (place, len) in cut(&self.parts, self.range(offset, out.len())?) {
            let piece;
            (piece, out) = out.split_at_mut(len);
            match place {
                // SAFETY: the part lies in `self.memory`, which is only accessed as volatile.
                Place::Ram(start) => drop(unsafe { VolatileSlice::new(start, len) }.copy_to(piece)),
                Place::Elsewhere(address) => self.borrower()?.read(address, piece)?,
            }
        }
        Ok(())
    }

    /// Stores all of `bytes` at `offset`.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) -> io::Result<()> {
        for (place, len) in cut(&self.parts, self.range(offset, bytes.len())?) {
            let piece;
            (piece, bytes) = bytes.split_at(len);
            match place {
                // SAFETY: the part lies in `self.memory`, which is only accessed as volatile.
                Place::Ram(start) => unsafe { VolatileSlice::new(start, len) }.copy_from(piece),
                Place::Elsewhere(address) => self.borrower()?.write(address, piece)?,
            }
        }
        Ok(())
    }

    /// `len` bytes from `offset` on, for a system call. `None` if they are not all in RAM.
    pub fn iovecs(&mut self, offset: usize, len: usize) -> io::Result<Option<&[iovec]>> {
        self.iovecs.clear();
        for (place, iov_len) in cut(&self.parts, self.range(offset, len)?) {
            let Place::Ram(start) = place else { return Ok(None) };
            match self.iovecs.last_mut() {
                // Guests describe even contiguous memory page by page.
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == start.cast() => {
                    last.iov_len += iov_len;
                }
                _ => self.iovecs.push(iovec { iov_base: start.cast(), iov_len }),
            }
        }
        Ok(Some(&self.iovecs))
    }

    fn range(&self, offset: usize, len: usize) -> io::Result<Range<usize>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len);
        Ok(offset..end.ok_or(Errno::INVAL)?)
    }

    fn borrower(&self) -> io::Result<&Borrower> {
        Ok(self.memory.borrower.as_deref().ok_or(Errno::FAULT)?)
    }

    /// A buffer may run from one region into the next.
    fn push(&mut self, GuestAddress(mut address): GuestAddress, mut left: usize) {
        self.len += left;
        while left > 0 {
            let in_ram = self.memory.ram.find_region(GuestAddress(address)).and_then(|region| {
                let offset = usize::try_from(address - region.start_addr().0).ok()?;
                let start = region.as_ptr().wrapping_add(offset);
                Some((Place::Ram(start), left.min(region.size() - offset)))
            });
            let (place, len) = in_ram.unwrap_or((Place::Elsewhere(address), left));
            self.parts.push((place, len));
            address = address.saturating_add(len as u64);
            left -= len;
        }
    }

    fn clear(&mut self) {
        self.parts.clear();
        self.len = 0;
    }
}

/// The pieces of `parts` that hold the bytes in `range`.
fn cut(parts: &[(Place, usize)], range: Range<usize>) -> impl Iterator<Item = (Place, usize)> {
    let (mut skip, mut left) = (range.start, range.len());
    let pieces = parts.iter().map_while(move |&(place, len)| {
        let skipped = skip.min(len);
        let taken = (left > 0).then(|| left.min(len - skipped))?;
        skip -= skipped;
        left -= taken;
        let place = match place {
            Place::Ram(start) => Place::Ram(start.wrapping_add(skipped)),
            Place::Elsewhere(address) => Place::Elsewhere(address.saturating_add(skipped as u64)),
        };
        Some((place, taken))
    });
    pieces.filter(|&(_, len)| len > 0)
}

/// It is filled again and again, so that a read or a write allocates nothing.
pub(crate) struct Chain {
    pub(super) head: u16,
    pub request: Buffers,
    pub reply: Buffers,
}

impl Chain {
    pub fn new(memory: &Arc<Memory>) -> Self {
        let buffers =
            || Buffers { parts: Vec::new(), len: 0, iovecs: Vec::new(), memory: memory.clone() };
        Self { head: 0, request: buffers(), reply: buffers() }
    }

    /// A chain that does not end, or is out of order (2.7.4.2), leaves no buffers at all.
    pub fn fill(&mut self, head: u16, descriptors: impl Iterator<Item = Descriptor>) {
        self.head = head;
        self.clear();
        let mut replying = false;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            if replying && !descriptor.is_write_only() {
                break;
            }
            replying = descriptor.is_write_only();
            let buffers = if replying { &mut self.reply } else { &mut self.request };
            buffers.push(descriptor.addr(), descriptor.len() as usize);
            if !descriptor.has_next() {
                return;
            }
        }
        self.clear();
    }

    fn clear(&mut self) {
        self.request.clear();
        self.reply.clear();
    }
}
