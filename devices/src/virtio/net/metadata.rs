//! Puts the metadata service between the guest and the tap. Any transmit queue may reach it, and
//! it answers on the first receive queue, which is the one that is always in use.
//!
//! The tap gets the device's own copy of each frame's first 64 bytes, so a guest cannot change a
//! destination after the check. Answers count against the receive limit, and requests do not count
//! against the transmit limit.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use libc::iovec;
use turnstile_mmds::{ROUTE_LEN, Route, Server, Settings, Store, route};
use turnstile_sys::{self as sys, Event};
use virtio_bindings::virtio_net::VIRTIO_NET_HDR_F_NEEDS_CSUM;

use super::HEADER_LEN;
use super::tap::TapQueue;
use crate::virtio::Chain;

const HEAD_LEN: usize = HEADER_LEN + ROUTE_LEN;

/// The service of one interface, which the threads of its queues share.
pub(super) struct Metadata {
    address: Ipv4Addr,
    server: Mutex<Server>,
    /// Whether the server may have a frame. It spares the tap's frames the lock.
    may_have_answer: AtomicBool,
    /// Wakes the thread of the first pair of queues.
    pub(super) answered: Event,
}

impl Metadata {
    pub(super) fn new(store: Store, settings: Settings) -> io::Result<Self> {
        Ok(Self {
            address: settings.address,
            server: Mutex::new(Server::new(store, settings)?),
            may_have_answer: false.into(),
            answered: Event::new()?,
        })
    }

    pub(super) fn reset(&self) {
        sys::lock(&self.server).reset();
    }

    fn receive(&self, frame: &[u8], now: Instant) {
        let mut server = sys::lock(&self.server);
        server.receive(frame, now);
        self.may_have_answer.store(true, Ordering::Release);
        drop(server);
        self.answered.raise();
    }
}

/// Sorts the frames of one transmit queue.
pub(super) struct Filter {
    metadata: Arc<Metadata>,
    /// The start of the current frame, with virtio's header. The tap gets this copy, since the
    /// guest could change its own once that has been looked at.
    head: [u8; HEAD_LEN],
    /// The iovecs of one write. The vector is kept so that a frame allocates nothing.
    parts: Vec<iovec>,
}

// SAFETY: the pointers in `parts` are used only within the call that put them there.
unsafe impl Send for Filter {}

impl Filter {
    pub(super) fn new(metadata: Arc<Metadata>) -> Self {
        Self { metadata, head: [0; HEAD_LEN], parts: Vec::new() }
    }

    /// Returns whether the frame in `chain`, whose length has been checked, is for the service,
    /// which then has it. After an error the frame must be dropped.
    pub(super) fn divert(&mut self, chain: &Chain, now: Instant) -> io::Result<bool> {
        let len = chain.readable.len();
        let head = &mut self.head[..len.min(HEAD_LEN)];
        read_exactly(chain, 0, head)?;
        if let Route::Tap { inspected } = route(&head[HEADER_LEN..], self.metadata.address) {
            // The host would write the checksum there, and so could be made to finish an address.
            if checksum_position(&self.head).is_some_and(|position| position < inspected) {
                return Err(io::Error::other("its checksum would overwrite its destination"));
            }
            return Ok(false);
        }
        let mut frame = vec![0; len];
        let (start, rest) = frame.split_at_mut(head.len());
        start.copy_from_slice(head);
        read_exactly(chain, head.len(), rest)?;
        self.metadata.receive(&frame[HEADER_LEN..], now);
        Ok(true)
    }

    /// Writes the frame that [`Self::divert`] has just left for the tap.
    pub(super) fn write(&mut self, chain: &Chain, tap: &TapQueue) -> io::Result<usize> {
        let len = chain.readable.len();
        let head_len = len.min(HEAD_LEN);
        self.parts.clear();
        self.parts.push(iovec { iov_base: self.head.as_mut_ptr().cast(), iov_len: head_len });
        chain.readable.append_iovecs(head_len..len, &mut self.parts);
        tap.write(&self.parts)
    }
}

fn read_exactly(chain: &Chain, offset: usize, out: &mut [u8]) -> io::Result<()> {
    if chain.readable.read_at(offset, out) < out.len() {
        return Err(io::Error::from_raw_os_error(libc::EFAULT));
    }
    Ok(())
}

/// Where in the frame its header asks for a checksum (5.1.6.2), if it does.
fn checksum_position(head: &[u8; HEAD_LEN]) -> Option<usize> {
    let [flags, _, _, _, _, _, start_low, start_high, offset_low, offset_high, ..] = *head;
    if u32::from(flags) & VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 {
        return None;
    }
    let start = u16::from_le_bytes([start_low, start_high]);
    let offset = u16::from_le_bytes([offset_low, offset_high]);
    Some(usize::from(start) + usize::from(offset))
}

/// The service's frames, for the first receive queue.
pub(super) struct Answers {
    pub(super) metadata: Arc<Metadata>,
    /// When the service has to be asked again, even if the guest sends it nothing.
    pub(super) deadline: Option<Instant>,
}

impl Answers {
    pub(super) fn new(metadata: Arc<Metadata>) -> Self {
        Self { metadata, deadline: None }
    }

    pub(super) fn next_frame(&mut self, now: Instant) -> Option<Vec<u8>> {
        let is_due = self.deadline.is_some_and(|deadline| deadline <= now);
        if !is_due && !self.metadata.may_have_answer.load(Ordering::Acquire) {
            return None;
        }
        let mut server = sys::lock(&self.metadata.server);
        let frame = server.next_frame(now);
        self.metadata.may_have_answer.store(frame.is_some(), Ordering::Release);
        self.deadline = if frame.is_none() { server.deadline(now) } else { None };
        frame
    }
}
