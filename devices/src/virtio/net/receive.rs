//! From the tap to the guest (5.1.6.4): one `readv` puts a frame in as many chains as it needs.
//!
//! While the guest has no room or is over its limit, frames queue in the tap, and the host drops
//! those that do not fit there.

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MRG_RXBUF};

use super::buffers::ReceiveBuffers;
use super::lane::{Direction, Step, Wait};
use super::metadata::Answers;
use super::tap::TapQueue;
use super::{HEADER_LEN, MAX_FRAME};
use crate::rate_limit::{Limiter, Reservation};
use crate::virtio::{BrokenRing, Features, Ring};

/// How long a frame waits for the rest of its buffers. A driver may have no more to give, and
/// smaller frames are waiting behind it.
const BUFFER_TIMEOUT: Duration = Duration::from_secs(2);

/// Room for a large frame makes each small one slower to read, so it is given up over about this
/// many. A frame that comes longer than expected is partly copied twice.
const DECAY_FRAMES: usize = 256;

pub(super) struct Receiver {
    buffers: ReceiveBuffers,
    /// The frame that has been read, while it waits for a rate limit or for more buffers.
    held: Option<PendingFrame>,
    /// The longest of the recent frames, by which buffers are kept at hand.
    expected_len: usize,
    knows_checksum_flags: bool,
    pub(super) limiter: Arc<Limiter>,
    /// Only the first queue of an interface with a metadata service has these.
    pub(super) answers: Option<Answers>,
}

#[derive(Clone, Copy)]
struct PendingFrame {
    len: usize,
    since: Instant,
    reservation: Reservation,
}

impl Receiver {
    pub(super) fn new(accepted: Features, limiter: Arc<Limiter>, answers: Option<Answers>) -> Self {
        Self {
            buffers: ReceiveBuffers::new(accepted.has(VIRTIO_NET_F_MRG_RXBUF)),
            held: None,
            expected_len: MAX_FRAME,
            knows_checksum_flags: accepted.has(VIRTIO_NET_F_GUEST_CSUM),
            limiter,
            answers,
        }
    }

    fn read_frame(&mut self, tap: &TapQueue, now: Instant) -> io::Result<usize> {
        if let Some(answers) = &mut self.answers
            && let Some(frame) = answers.next_frame(now)
        {
            return Ok(self.buffers.inject_frame(&frame));
        }
        self.buffers.read_frame(tap)
    }

    fn admit(&mut self, ring: &Ring, len: usize, now: Instant) -> PendingFrame {
        self.expected_len = len.max(self.expected_len - self.expected_len / DECAY_FRAMES);
        let reservation = self.limiter.reserve(wire_len(len), now);
        ring.counters().record_throttling(now, reservation.due);
        *self.held.insert(PendingFrame { len, since: now, reservation })
    }

    fn on_read_error(&mut self, ring: &Ring, error: &io::Error) -> Wait {
        match error.raw_os_error() {
            Some(libc::EAGAIN) => {}
            Some(libc::EBADFD) => {
                ring.counters().record_error(&"the tap has been deleted");
                return Wait::Reset;
            }
            // Buffers with nothing behind them would lose every frame.
            Some(libc::EFAULT) => {
                count_dropped(ring, error);
                self.buffers.give_up();
                return Wait::Turn;
            }
            _ => count_dropped(ring, error),
        }
        Wait::Tap(EventFlags::IN)
    }

    fn deliver(&mut self, ring: &Ring, len: usize) {
        ring.counters().requests.add(1);
        ring.counters().bytes_read.add(wire_len(len));
        // A tap vouches for checksums whatever its offloads are (5.1.6.4.1).
        self.buffers.deliver(len, !self.knows_checksum_flags);
    }
}

impl Direction for Receiver {
    fn step(&mut self, ring: &mut Ring, tap: &TapQueue, now: Instant) -> Result<Step, BrokenRing> {
        self.buffers.refill(ring, self.expected_len)?;
        if let Some(held) = &mut self.held {
            self.limiter.renew(&mut held.reservation, now);
        }
        let PendingFrame { len, since, reservation: Reservation { due, .. } } = match self.held {
            Some(held) => held,
            None if self.buffers.room() == 0 => return Ok(Step::Blocked(Wait::Driver(None))),
            None => match self.read_frame(tap, now) {
                Ok(len) => self.admit(ring, len, now),
                Err(error) => return Ok(Step::Blocked(self.on_read_error(ring, &error))),
            },
        };
        if due > now {
            return Ok(Step::Blocked(Wait::Clock(due)));
        }
        self.buffers.refill(ring, len)?;
        if len > MAX_FRAME {
            count_dropped(ring, &"it is too long");
        } else if len <= self.buffers.room() {
            self.deliver(ring, len);
        } else if self.buffers.can_grow(ring) && now < due + BUFFER_TIMEOUT {
            return Ok(Step::Blocked(Wait::Driver(Some(due + BUFFER_TIMEOUT))));
        } else {
            count_dropped(ring, &"it does not fit the guest's buffers");
        }
        self.held = None;
        Ok(Step::Finished { len, since })
    }

    fn give_back(&mut self, ring: &mut Ring, _now: Instant) -> Result<(), BrokenRing> {
        self.buffers.give_back(ring)?;
        ring.announce();
        Ok(())
    }

    /// The service's timers are of no use while its frames have nowhere to go.
    fn deadline(&self) -> Option<RangeInclusive<Instant>> {
        let time = self.answers.as_ref()?.deadline?;
        if self.held.is_none() && self.buffers.room() > 0 { Some(time..=time) } else { None }
    }

    fn put_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing> {
        if let Some(held) = self.held {
            self.buffers.save_frame(held.len);
        }
        self.buffers.put_back(ring)
    }
}

fn wire_len(len: usize) -> u64 {
    len.saturating_sub(HEADER_LEN) as u64
}

fn count_dropped(ring: &Ring, reason: &dyn Display) {
    ring.counters().requests.add(1);
    ring.counters().record_error(&format_args!("dropped a frame for the guest: {reason}"));
}
