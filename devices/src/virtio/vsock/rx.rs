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
    empty: VecDeque<Chain>,
    spare: Vec<Chain>,
}

impl Rx {
    pub(super) fn new(ring: Ring, guest_cid: u32) -> Self {
        Self { ring, guest_cid, empty: VecDeque::new(), spare: Vec::new() }
    }

    /// Whether [`Self::reserve`] would find a buffer or an error. Cheap enough to spin on.
    pub(super) fn has_buffer(&self) -> bool {
        !self.empty.is_empty() || self.ring.has_work()
    }

    /// Returns whether there is a buffer for the next packet.
    pub(super) fn reserve(&mut self) -> Result<bool, Fault> {
        Ok(!self.empty.is_empty() || self.take_buffer()?)
    }

    /// Where up to `limit` bytes of payload go, over as many buffers as that takes.
    pub(super) fn room_for(&mut self, limit: usize) -> Result<Payloads<'_>, Fault> {
        let mut total_room: usize = self.empty.iter().map(room).sum();
        while total_room < limit && self.take_buffer()? {
            total_room += self.empty.back().map_or(0, room);
        }
        let mut payloads = Payloads::default();
        let mut left = limit;
        for chain in &self.empty {
            let len = room(chain).min(left);
            payloads.add(&chain.writable, Header::LEN..Header::LEN + len);
            left -= len;
        }
        Ok(payloads)
    }

    /// Sends the `len` bytes that were put in [`Self::room_for`], each buffer as a packet under
    /// `header`. With no bytes it sends one packet, in the buffer that [`Self::reserve`] found.
    pub(super) fn send(&mut self, header: Header, mut len: usize) -> Result<(), Fault> {
        while let Some(chain) = self.empty.pop_front() {
            let part = room(&chain).min(len);
            len -= part;
            #[expect(clippy::cast_possible_truncation, reason = "a payload is 64 KiB at most")]
            let [part, written] = [part, Header::LEN + part].map(|len| len as u32);
            chain.writable.write_at(0, &Header { len: part, ..header }.to_guest(self.guest_cid));
            self.ring.counters().requests.add(1);
            self.ring.counters().bytes_read.add(part.into());
            self.ring.push(&chain, written).map_err(Fault::Rx)?;
            self.spare.push(chain);
            if len == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Puts the unused buffers back on the ring, for a suspension.
    pub(super) fn put_back(&mut self) -> Result<(), Fault> {
        self.empty
            .drain(..)
            .rev()
            .try_for_each(|chain| self.ring.put_back(&chain))
            .map_err(Fault::Rx)
    }

    fn take_buffer(&mut self) -> Result<bool, Fault> {
        let mut chain = self.spare.pop().unwrap_or_else(|| self.ring.new_chain());
        if !self.ring.pop(&mut chain).map_err(Fault::Rx)? {
            self.spare.push(chain);
            return Ok(false);
        }
        if chain.has_stray_buffer() || room(&chain) == 0 {
            return Err(Fault::UselessBuffer);
        }
        self.empty.push_back(chain);
        Ok(true)
    }
}

/// How much payload a buffer takes.
fn room(chain: &Chain) -> usize {
    chain.writable.len().saturating_sub(Header::LEN).min(MAX_PAYLOAD)
}
