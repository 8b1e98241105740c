//! The receive queue: the guest's empty buffers, and the packets that fill them.

use std::collections::VecDeque;

use super::fault::Fault;
use super::packet::Header;
use super::socket::Payloads;
use crate::virtio::{Chain, Ring};

/// Linux drops a packet with more.
const MAX_PAYLOAD: usize = 64 << 10;

pub(super) struct Rx {
    pub ring: Ring,
    guest_cid: u32,
    /// Buffers off the ring and still empty: a read does not tell beforehand how many it fills.
    empty: VecDeque<Box<Chain>>,
    /// The payload that `empty` has room for.
    room: usize,
    #[expect(clippy::vec_box, reason = "chains travel as pointers")]
    spare: Vec<Box<Chain>>,
    /// The buffers of one [`Self::send`], with the bytes written to each.
    filled: Vec<(Box<Chain>, u32)>,
}

impl Rx {
    pub(super) fn new(ring: Ring, guest_cid: u32) -> Self {
        Self {
            ring,
            guest_cid,
            empty: VecDeque::new(),
            room: 0,
            spare: Vec::new(),
            filled: Vec::new(),
        }
    }

    /// Whether [`Self::reserve`] would find a buffer or an error. Cheap enough to spin on.
    pub(super) fn has_buffer(&self) -> bool {
        !self.empty.is_empty() || self.ring.has_work()
    }

    /// Returns whether there is a buffer for the next packet.
    pub(super) fn reserve(&mut self) -> Result<bool, Fault> {
        Ok(!self.empty.is_empty() || self.take_buffer()?)
    }

    /// The payload that fits the buffer which [`Self::reserve`] found.
    pub(super) fn room_in_next(&self) -> usize {
        self.empty.front().map_or(0, |chain| room(chain))
    }

    /// Where up to `limit` bytes of payload go, over as many buffers as that takes.
    pub(super) fn room_for(&mut self, limit: usize) -> Result<Payloads<'_>, Fault> {
        while self.room < limit && self.take_buffer()? {}
        let mut payloads = Payloads::with_capacity(self.empty.len());
        let mut left = limit;
        for chain in &self.empty {
            let len = room(chain).min(left);
            payloads.add(&chain.writable, Header::LEN..Header::LEN + len);
            left -= len;
            if left == 0 {
                break;
            }
        }
        Ok(payloads)
    }

    /// Sends the `len` bytes that were put in [`Self::room_for`], each buffer as a packet under
    /// `header`. With no bytes it sends one packet, in the buffer that [`Self::reserve`] found.
    pub(super) fn send(&mut self, header: Header, mut len: usize) -> Result<(), Fault> {
        self.ring.counters().bytes_read.add(len as u64);
        while let Some(chain) = self.empty.pop_front() {
            let part = room(&chain).min(len);
            self.room -= room(&chain);
            len -= part;
            #[expect(clippy::cast_possible_truncation, reason = "a payload is 64 KiB at most")]
            let [part, written] = [part, Header::LEN + part].map(|len| len as u32);
            chain.writable.write_at(0, &Header { len: part, ..header }.to_guest(self.guest_cid));
            self.filled.push((chain, written));
            if len == 0 {
                break;
            }
        }
        self.ring.counters().requests.add(self.filled.len() as u64);
        let filled = self.filled.iter().map(|(chain, written)| (&**chain, *written));
        self.ring.push_together(filled).map_err(Fault::Rx)?;
        self.spare.extend(self.filled.drain(..).map(|(chain, _)| chain));
        Ok(())
    }

    /// Puts the unused buffers back on the ring, for a suspension.
    pub(super) fn put_back(&mut self) -> Result<(), Fault> {
        self.room = 0;
        self.empty
            .drain(..)
            .rev()
            .try_for_each(|chain| self.ring.put_back(&chain))
            .map_err(Fault::Rx)
    }

    fn take_buffer(&mut self) -> Result<bool, Fault> {
        let mut chain = self.spare.pop().unwrap_or_else(|| Box::new(self.ring.new_chain()));
        if !self.ring.pop(&mut chain).map_err(Fault::Rx)? {
            self.spare.push(chain);
            return Ok(false);
        }
        if chain.has_stray_buffer() || room(&chain) == 0 {
            return Err(Fault::UselessBuffer);
        }
        self.room += room(&chain);
        self.empty.push_back(chain);
        Ok(true)
    }
}

/// How much payload a buffer takes.
fn room(chain: &Chain) -> usize {
    chain.writable.len().saturating_sub(Header::LEN).min(MAX_PAYLOAD)
}
