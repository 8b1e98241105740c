//! Carries the requests of one queue to its shadow, and their replies back.

use std::collections::HashMap;
use std::io;

use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use super::BYTES_PER_QUEUE;
use super::bounce::{BounceBuffers, MAX_MESSAGE_BYTES};
use super::shadow::{ShadowQueue, Table};
use crate::GuestRam;
use crate::virtio::{BrokenRing, Chain, Ring};

/// The size of `fuse_out_header`, which starts with the reply's length and its error.
const REPLY_HEADER_BYTES: u32 = 16;

pub(super) struct RelayedQueue {
    pub(super) shadow: ShadowQueue,
    memory: GuestRam,
    /// Where this queue's part of `memory` starts.
    start: usize,
    buffers: BounceBuffers,
    /// The requests that the server has, by their heads.
    in_flight: HashMap<u16, Request>,
    /// The request that waits for a bounce buffer. No later one is taken meanwhile.
    stalled: Option<Chain>,
    spare_chains: Vec<Chain>,
}

struct Request {
    chain: Chain,
    /// The offsets of its bounce buffer, and of the reply in that.
    buffer: usize,
    reply: usize,
}

impl RelayedQueue {
    /// Also returns the server's end of the shadow queue.
    pub(super) fn new(ring: &Ring, memory: &GuestRam) -> io::Result<(Self, Ring)> {
        let start = usize::from(ring.index()) * BYTES_PER_QUEUE;
        let (shadow, server_ring) = ShadowQueue::new(ring, memory, start as u64)?;
        let queue = Self {
            shadow,
            memory: memory.clone(),
            start,
            buffers: BounceBuffers::default(),
            in_flight: HashMap::new(),
            stalled: None,
            spare_chains: Vec::new(),
        };
        Ok((queue, server_ring))
    }

    pub(super) fn has_work(&self, ring: &Ring) -> bool {
        self.shadow.has_reply() || (self.stalled.is_none() && ring.has_work())
    }

    /// Takes one ring's worth at most, so that no queue keeps the others or a pause waiting.
    pub(super) fn forward_requests(&mut self, ring: &mut Ring) -> io::Result<()> {
        for _ in 0..ring.size() {
            let Some(chain) = self.next_request(ring)? else { break };
            let request_len = chain.readable.len().min(MAX_MESSAGE_BYTES);
            let reply_len = chain.writable.len().min(MAX_MESSAGE_BYTES);
            let len = size_of::<Table>() + request_len + reply_len;
            let Some(buffer) = self.buffers.take(chain.head(), len) else {
                self.stalled = Some(chain);
                break;
            };
            // A window may have nothing behind it. The server then finds the request too short.
            let request = buffer + size_of::<Table>();
            let copied = chain.readable.copy_to(self.slice(request, request_len)?);
            let address = (self.start + buffer) as u64;
            let [copied_len, reply_len] =
                [copied, reply_len].map(|len| len.try_into().unwrap_or(0));
            self.slice(buffer, size_of::<Table>())?
                .copy_from(&ShadowQueue::table(address, copied_len, reply_len));
            self.shadow.offer(chain.head(), address);
            self.shadow.notify();
            self.in_flight.insert(chain.head(), Request { chain, buffer, reply: request + copied });
        }
        ring.announce();
        Ok(())
    }

    fn next_request(&mut self, ring: &mut Ring) -> Result<Option<Chain>, BrokenRing> {
        if self.stalled.is_some() || !ring.has_work() {
            return Ok(self.stalled.take());
        }
        let mut chain = self.spare_chains.pop().unwrap_or_else(|| ring.new_chain());
        match ring.pop(&mut chain) {
            Ok(false) => {}
            Ok(true) if self.in_flight.contains_key(&chain.head()) => {
                return Err(BrokenRing::Overcommitted);
            }
            Ok(true) if !chain.has_stray_buffer() => return Ok(Some(chain)),
            // A malformed chain has no place for a reply, so it goes back empty.
            Ok(true) | Err(BrokenRing::EndlessChain | BrokenRing::ReadableAfterWritable) => {
                ring.push(&chain, 0)?;
            }
            Err(broken) => return Err(broken),
        }
        self.spare_chains.push(chain);
        Ok(None)
    }

    pub(super) fn return_replies(&mut self, ring: &mut Ring) -> io::Result<()> {
        while let Some((head, len)) = self.shadow.take_reply() {
            let Request { chain, reply, .. } = self.finish(head)?;
            let reply = self.slice(reply, (len as usize).min(chain.writable.len()))?;
            if chain.writable.copy_from(reply) == len as usize {
                ring.push(&chain, len)?;
            } else {
                ring.push(&chain, report_fault(&chain))?;
            }
            self.spare_chains.push(chain);
        }
        ring.announce();
        Ok(())
    }

    /// Returns the last replies of a server that has stopped at `position` in the shadow queue, and
    /// puts the requests that it has not taken back on `ring`.
    pub(super) fn settle(&mut self, ring: &mut Ring, position: u16) -> io::Result<()> {
        self.return_replies(ring)?;
        if let Some(chain) = self.stalled.take() {
            ring.put_back(&chain)?;
        }
        while let Some(head) = self.shadow.withdraw_after(position) {
            ring.put_back(&self.finish(head.into())?.chain)?;
        }
        Ok(())
    }

    /// Marks the room for the outstanding replies in the dirty log, which a snapshot may have cleared.
    pub(super) fn mark_dirty(&self, ring: &Ring) {
        let mut copy = ring.new_chain();
        for head in self.in_flight.keys() {
            // A driver that has broken the chain meanwhile harms only its own snapshot.
            let _ = ring.take_again(*head, &mut copy);
        }
    }

    fn finish(&mut self, head: u32) -> io::Result<Request> {
        let request = u16::try_from(head).ok().and_then(|head| self.in_flight.remove(&head));
        let request = request.ok_or_else(|| io::Error::other("the server names no request"))?;
        self.buffers.release(request.buffer);
        Ok(request)
    }

    fn slice(&self, offset: usize, len: usize) -> io::Result<VolatileSlice<'_>> {
        let address = GuestAddress((self.start + offset) as u64);
        self.memory.get_slice(address, len).map_err(io::Error::other)
    }
}

/// Turns a reply that has not all reached the guest's buffers into `EFAULT`, and returns its length.
fn report_fault(chain: &Chain) -> u32 {
    let start = [REPLY_HEADER_BYTES.to_le_bytes(), (-libc::EFAULT).to_le_bytes()];
    chain.writable.write_all_at(0, start.as_flattened()).map_or(0, |()| REPLY_HEADER_BYTES)
}
