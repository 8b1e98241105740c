//! The transmit queue: packets from the guest, taken in batches.

use std::time::Instant;

use super::packet::{Header, Op};
use crate::virtio::coalesce::Coalescer;
use crate::virtio::{BrokenRing, Buffers, Chain, Ring};

/// A batch ends at this much payload, so that the guest gets credit back before it runs out.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_PACKETS: usize = 64;

/// The most payload that shares an interrupt. Linux wakes no writer while half of its socket's
/// send buffer, some 100 KiB, is still on the ring.
const BYTES_PER_INTERRUPT: usize = 32 << 10;

/// A packet whose header has been copied out of the guest's reach.
pub(super) struct Packet {
    pub header: Header,
    chain: Box<Chain>,
}

impl Packet {
    /// What follows the header. It may be longer or shorter than the header says.
    pub(super) fn payload(&self) -> &Buffers {
        &self.chain.readable
    }

    pub(super) fn payload_len(&self) -> usize {
        self.header.len as usize
    }

    /// Whether one write to a socket can carry both this and `next`.
    fn joins(&self, next: &Self) -> bool {
        (self.header.op, next.header.op) == (Op::Data, Op::Data)
            && self.header.ports == next.header.ports
    }
}

pub(super) struct Tx {
    pub ring: Ring,
    pub coalescer: Coalescer,
    guest_cid: u32,
    batch: Vec<Packet>,
    #[expect(clippy::vec_box, reason = "chains travel as pointers")]
    spare: Vec<Box<Chain>>,
}

impl Tx {
    pub(super) fn new(ring: Ring, guest_cid: u32) -> Self {
        Self {
            ring,
            coalescer: Coalescer::new(BYTES_PER_INTERRUPT),
            guest_cid,
            batch: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// Takes packets off the ring, until [`Self::finish_batch`].
    pub(super) fn take_batch(&mut self) -> Result<(), BrokenRing> {
        let mut bytes = 0;
        for _ in 0..BATCH_PACKETS {
            let mut chain = self.spare.pop().unwrap_or_else(|| Box::new(self.ring.new_chain()));
            if bytes >= BATCH_BYTES || !self.ring.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            let header = if chain.has_stray_buffer() { None } else { chain.readable.take_front() };
            match header.and_then(|header| Header::from_guest(&header, self.guest_cid)) {
                Some(header) => {
                    bytes += header.len as usize;
                    self.batch.push(Packet { header, chain });
                }
                None => {
                    let reason = "the guest sent a packet that is unreadable or wrongly addressed";
                    self.ring.counters().record_error(&reason);
                    self.ring.counters().requests.add(1);
                    self.ring.push(&chain, 0)?;
                    self.coalescer.flush(&mut self.ring);
                    self.spare.push(chain);
                }
            }
        }
        Ok(())
    }

    /// The batch in order: data for one connection in runs, and every other packet alone.
    pub(super) fn runs(&self) -> impl Iterator<Item = &[Packet]> {
        self.batch.chunk_by(Packet::joins)
    }

    /// Gives the batch back. After one that is empty, an interrupt may have become due.
    pub(super) fn finish_batch(&mut self, started: Instant) -> Result<(), BrokenRing> {
        let now = if self.batch.is_empty() { started } else { Instant::now() };
        let counters = self.ring.counters();
        let mut bytes = 0;
        for packet in &self.batch {
            counters.requests.add(1);
            counters.latency.record(now - started);
            bytes += packet.payload_len();
        }
        let chains = self.batch.iter().map(|packet| &*packet.chain);
        self.coalescer.complete(&mut self.ring, chains, bytes, now)?;
        self.spare.extend(self.batch.drain(..).map(|packet| packet.chain));
        Ok(())
    }
}
