//! The receive buffers that have been taken off a ring, seen as one run of bytes.
//!
//! A tap does not tell a frame's length before it is read. So chains enough for a likely one are
//! kept at hand, and those that a frame leaves unused serve the next without being parsed again.

use std::collections::VecDeque;
use std::io;

use libc::iovec;

use super::tap::TapQueue;
use super::{HEADER_LEN, MAX_FRAME};
use crate::virtio::{BrokenRing, Chain, Ring};

/// `readv` takes one more, which is for the overflow.
const MAX_PARTS: usize = libc::UIO_MAXIOV as usize - 1;

// Fields of a frame's header (5.1.6).
const FLAGS_OFFSET: usize = 0;
const NUM_BUFFERS_OFFSET: usize = 10;

pub(super) struct ReceiveBuffers {
    /// Whether a frame may span chains.
    mergeable: bool,
    /// Each has room for a header. A ring hands out no more than its size.
    chains: VecDeque<Box<Chain>>,
    /// The bytes in `chains`.
    room: usize,
    /// The chains that are to go back, with the bytes written to each.
    filled: Vec<(Box<Chain>, u32)>,
    #[expect(clippy::vec_box, reason = "chains travel as pointers")]
    spare: Vec<Box<Chain>>,
    /// The iovecs of one read. The vector is kept so that a frame allocates nothing.
    parts: Vec<iovec>,
    /// Takes what the chains cannot, so that a frame is read whole however few they are.
    overflow: Box<[u8]>,
    /// The offset in the last frame from which it went to `overflow`.
    overflow_start: usize,
}

// SAFETY: the pointers in `parts` are used only within the call that put them there.
unsafe impl Send for ReceiveBuffers {}

impl ReceiveBuffers {
    pub(super) fn new(mergeable: bool) -> Self {
        Self {
            mergeable,
            chains: VecDeque::new(),
            room: 0,
            filled: Vec::new(),
            spare: Vec::new(),
            parts: Vec::new(),
            overflow: vec![0; MAX_FRAME].into(),
            overflow_start: 0,
        }
    }

    pub(super) fn room(&self) -> usize {
        self.room
    }

    /// Whether the driver could add to the room for the next frame.
    pub(super) fn can_grow(&self, ring: &Ring) -> bool {
        self.chains.len() < if self.mergeable { ring.size().into() } else { 1 }
    }

    /// Takes chains until `len` bytes would fit. One that is of no use goes back empty.
    pub(super) fn refill(&mut self, ring: &mut Ring, len: usize) -> Result<(), BrokenRing> {
        // A guest could keep up a supply of useless ones.
        for _ in 0..ring.size() {
            if self.room >= len || !self.can_grow(ring) {
                break;
            }
            let mut chain = self.spare.pop().unwrap_or_else(|| Box::new(ring.new_chain()));
            if !ring.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            // 5.1.6.3.1.
            if chain.has_stray_buffer() || chain.writable.len() < HEADER_LEN {
                ring.counters().record_error(&"the guest gave a receive buffer that is of no use");
                ring.push(&chain, 0)?;
                self.spare.push(chain);
            } else {
                self.room += chain.writable.len();
                self.chains.push_back(chain);
            }
        }
        Ok(())
    }

    /// Reads a frame over the last one. A length above [`MAX_FRAME`] may have been cut short.
    pub(super) fn read_frame(&mut self, tap: &TapQueue) -> io::Result<usize> {
        self.parts.clear();
        for chain in &self.chains {
            chain.writable.append_iovecs(0..chain.writable.len(), &mut self.parts);
        }
        self.parts.truncate(MAX_PARTS);
        self.overflow_start = self.parts.iter().map(|part| part.iov_len).sum();
        self.parts.push(iovec {
            iov_base: self.overflow.as_mut_ptr().cast(),
            iov_len: self.overflow.len(),
        });
        // SAFETY: the parts are the guest's memory, which the chains keep mapped, and our own buffer.
        unsafe { tap.read(&self.parts) }
    }

    /// Takes `frame`, which has no header and needs no offload, as if it had just been read.
    pub(super) fn inject_frame(&mut self, frame: &[u8]) -> usize {
        let len = HEADER_LEN + frame.len();
        self.overflow[..HEADER_LEN].fill(0);
        self.overflow[HEADER_LEN..len].copy_from_slice(frame);
        self.overflow_start = 0;
        len
    }

    /// Sets aside the chains of the frame that was read last, for whose `len` bytes there is room.
    pub(super) fn deliver(&mut self, len: usize, clear_flags: bool) {
        if len > self.overflow_start {
            self.copy_overflow(len);
        }
        // Every chain but the last is full (5.1.6.4.1).
        let first = self.filled.len();
        let mut left = len;
        while left > 0
            && let Some(chain) = self.chains.pop_front()
        {
            let share = chain.writable.len().min(left);
            left -= share;
            self.room -= chain.writable.len();
            self.filled.push((chain, share.try_into().unwrap_or(0)));
        }
        let count = u16::try_from(self.filled.len() - first).unwrap_or(0);
        if let Some((chain, _)) = self.filled.get(first) {
            chain.writable.write_at(NUM_BUFFERS_OFFSET, &count.to_le_bytes());
            if clear_flags {
                chain.writable.write_at(FLAGS_OFFSET, &[0]);
            }
        }
    }

    /// Sets all chains aside, empty.
    pub(super) fn give_up(&mut self) {
        self.filled.extend(self.chains.drain(..).map(|chain| (chain, 0)));
        self.room = 0;
    }

    /// Gives the driver what was set aside. All of a frame must appear at once (5.1.6.4.1).
    pub(super) fn give_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing> {
        ring.push_together(self.filled.iter().map(|(chain, written)| (&**chain, *written)))?;
        self.spare.extend(self.filled.drain(..).map(|(chain, _)| chain));
        Ok(())
    }

    /// Moves the frame that was read last, of `len` bytes, out of the chains and into `overflow`.
    pub(super) fn save_frame(&mut self, len: usize) {
        // A longer frame will be dropped anyway.
        let len = len.min(self.overflow.len());
        let in_chains = std::mem::take(&mut self.overflow_start).min(len);
        self.overflow.copy_within(..len - in_chains, in_chains);
        let mut done = 0;
        for chain in &self.chains {
            done += chain.writable.read_at(0, &mut self.overflow[done..in_chains]);
        }
    }

    /// Puts the unused chains back on the ring.
    pub(super) fn put_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing> {
        self.room = 0;
        self.chains.drain(..).rev().try_for_each(|chain| ring.put_back(&chain))
    }

    fn copy_overflow(&self, frame_len: usize) {
        let mut offset = self.overflow_start;
        let mut rest = &self.overflow[..frame_len - offset];
        for chain in &self.chains {
            rest = &rest[chain.writable.write_at(offset, rest)..];
            offset = offset.saturating_sub(chain.writable.len());
        }
    }
}
