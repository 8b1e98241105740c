//! From the guest to the tap (5.1.6.2): one chain is one frame, and one `writev`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::event::epoll::EventFlags;

use super::lane::{Direction, Step, Wait};
use super::metadata::Filter;
use super::tap::TapQueue;
use super::{HEADER_LEN, MAX_FRAME};
use crate::rate_limit::{Limiter, Reservation};
use crate::virtio::coalesce::Coalescer;
use crate::virtio::{BrokenRing, Chain, Ring};

const MIN_FRAME: usize = HEADER_LEN + libc::ETH_HLEN as usize;

/// The most bytes that share an interrupt. A driver that gets answers has freed them long before.
const BYTES_PER_INTERRUPT: usize = 256 << 10;

pub(super) struct Transmitter {
    chain: Chain,
    /// Set while the frame in `chain` waits for a rate limit, or for room in the tap.
    held: Option<PendingFrame>,
    /// The chains of this batch.
    sent: Vec<Chain>,
    spare: Vec<Chain>,
    coalescer: Coalescer,
    pub(super) limiter: Arc<Limiter>,
    /// Present on an interface with a metadata service.
    filter: Option<Filter>,
}

#[derive(Clone, Copy)]
struct PendingFrame {
    since: Instant,
    reservation: Reservation,
}

impl Transmitter {
    pub(super) fn new(ring: &Ring, limiter: Arc<Limiter>, filter: Option<Filter>) -> Self {
        Self {
            chain: ring.new_chain(),
            held: None,
            sent: Vec::new(),
            spare: Vec::new(),
            coalescer: Coalescer::new(BYTES_PER_INTERRUPT),
            limiter,
            filter,
        }
    }

    /// The frame's length on the wire, if it can be one.
    fn frame_len(&self) -> Option<u64> {
        let len = self.chain.readable.len();
        let is_valid = !self.chain.has_stray_buffer() && (MIN_FRAME..=MAX_FRAME).contains(&len);
        if is_valid { Some((len - HEADER_LEN) as u64) } else { None }
    }

    fn admit(&self, ring: &Ring, now: Instant) -> PendingFrame {
        let reservation = self.limiter.reserve(self.frame_len().unwrap_or(0), now);
        ring.counters().record_throttling(now, reservation.due);
        PendingFrame { since: now, reservation }
    }

    fn send(&mut self, tap: &TapQueue) -> io::Result<u64> {
        let malformed =
            || io::Error::other("the frame is too short, too long or outside the memory");
        let len = self.frame_len().ok_or_else(malformed)?;
        match &mut self.filter {
            Some(filter) => filter.write(&self.chain, tap)?,
            None => tap.write(self.chain.readable.iovecs())?,
        };
        Ok(len)
    }

    /// Returns whether the metadata service has taken the frame, which no rate limit is charged for.
    fn divert(&mut self, now: Instant) -> io::Result<bool> {
        let is_valid = self.frame_len().is_some();
        match &mut self.filter {
            Some(filter) if is_valid => filter.divert(&self.chain, now),
            _ => Ok(false),
        }
    }

    /// Sets the chain aside, to go back with its batch.
    fn finish(&mut self, ring: &Ring, since: Instant) -> Step {
        ring.counters().requests.add(1);
        self.held = None;
        let len = self.chain.readable.len();
        let next = self.spare.pop().unwrap_or_else(|| ring.new_chain());
        self.sent.push(mem::replace(&mut self.chain, next));
        Step::Finished { len, since }
    }
}

impl Direction for Transmitter {
    fn step(&mut self, ring: &mut Ring, tap: &TapQueue, now: Instant) -> Result<Step, BrokenRing> {
        if let Some(held) = &mut self.held {
            self.limiter.renew(&mut held.reservation, now);
        }
        let PendingFrame { since, reservation: Reservation { due, .. } } = match self.held {
            Some(held) => held,
            None if ring.pop(&mut self.chain)? => match self.divert(now) {
                Ok(false) => *self.held.insert(self.admit(ring, now)),
                Ok(true) => return Ok(self.finish(ring, now)),
                Err(error) => {
                    count_dropped(ring, &error);
                    return Ok(self.finish(ring, now));
                }
            },
            None => return Ok(Step::Blocked(Wait::Driver(None))),
        };
        if due > now {
            return Ok(Step::Blocked(Wait::Clock(due)));
        }
        match self.send(tap) {
            Ok(len) => ring.counters().bytes_written.add(len),
            Err(error) => match error.raw_os_error() {
                Some(libc::EAGAIN) => return Ok(Step::Blocked(Wait::Tap(EventFlags::OUT))),
                Some(libc::EIO) => count_dropped(ring, &"the tap is down"),
                Some(libc::EBADFD) => count_dropped(ring, &"the tap has been deleted"),
                _ => count_dropped(ring, &error),
            },
        }
        Ok(self.finish(ring, since))
    }

    fn give_back(&mut self, ring: &mut Ring, now: Instant) -> Result<(), BrokenRing> {
        let bytes = self.sent.iter().map(|chain| chain.readable.len()).sum();
        self.coalescer.complete(ring, self.sent.iter(), bytes, now)?;
        self.spare.append(&mut self.sent);
        Ok(())
    }

    fn deadline(&self) -> Option<RangeInclusive<Instant>> {
        self.coalescer.deadline()
    }

    /// A rate limit charges the held frame again when it is taken anew.
    fn put_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing> {
        self.coalescer.flush(ring);
        if self.held.take().is_some() { ring.put_back(&self.chain) } else { Ok(()) }
    }
}

fn count_dropped(ring: &Ring, reason: &dyn Display) {
    ring.counters().record_error(&format_args!("dropped a frame from the guest: {reason}"));
}
