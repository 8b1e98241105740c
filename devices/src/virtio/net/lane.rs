//! One direction of a pair of queues: its ring, its batches, and what it waits for.

use std::ops::RangeInclusive;
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::tap::TapQueue;
use crate::virtio::{BrokenRing, Ring};

/// The bytes that share an interrupt, before the other direction has its turn. A ring holds more,
/// so the guest sets to work before that is full.
const BATCH: usize = 256 << 10;

/// However short a frame is, it costs about as much as copying this.
const MIN_COST: usize = 4 << 10;

/// Moves frames one way between a ring and the tap.
pub(super) trait Direction: Send {
    /// Moves or drops one frame, if it can. `now` is a recent reading of the clock.
    fn step(&mut self, ring: &mut Ring, tap: &TapQueue, now: Instant) -> Result<Step, BrokenRing>;

    /// Returns the chains of the finished frames, and sees to their interrupt. Doing so for each
    /// frame would pass the used ring's cache lines to and fro with a driver that is reading it.
    fn give_back(&mut self, ring: &mut Ring, now: Instant) -> Result<(), BrokenRing>;

    /// When the next batch must run for the sake of an interrupt that waits, or of another timer.
    fn deadline(&self) -> Option<RangeInclusive<Instant>>;

    /// Puts the chains that it holds between batches back on the ring, for a suspension.
    fn put_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing>;
}

/// What came of [`Direction::step`].
pub(super) enum Step {
    /// A frame of `len` bytes, held `since` then, has been moved or dropped.
    Finished {
        len: usize,
        since: Instant,
    },
    Blocked(Wait),
}

/// What a direction needs before it can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// The queue has more work, and waits only for its next turn.
    Turn,
    /// Buffers from the driver, or the time to give up on them.
    Driver(Option<Instant>),
    /// The tap, to become readable or writable.
    Tap(EventFlags),
    /// The time that a rate limit has set.
    Clock(Instant),
    /// A reset: the ring is broken, or the tap is gone.
    Reset,
}

impl Wait {
    pub(super) fn tap_events(self) -> EventFlags {
        if let Self::Tap(events) = self { events } else { EventFlags::empty() }
    }
}

/// A direction with its ring.
pub(super) struct Lane<D> {
    pub(super) ring: Ring,
    pub(super) direction: D,
    pub(super) wait: Wait,
}

impl<D: Direction> Lane<D> {
    pub(super) fn new(ring: Ring, direction: D) -> Self {
        Self { ring, direction, wait: Wait::Turn }
    }

    /// Does `work` unless the lane has stopped, and stops it if the ring turns out to be broken.
    fn advance(&mut self, work: impl FnOnce(&mut Self) -> Result<Wait, BrokenRing>) {
        if self.wait != Wait::Reset {
            self.wait = work(self).unwrap_or_else(|broken| {
                self.ring.fail(&broken);
                Wait::Reset
            });
        }
    }

    pub(super) fn serve_batch(&mut self, tap: &TapQueue, now: &mut Instant) {
        self.advance(|lane| lane.move_frames(tap, now));
    }

    fn move_frames(&mut self, tap: &TapQueue, now: &mut Instant) -> Result<Wait, BrokenRing> {
        let mut spent = 0;
        let mut wait = Wait::Turn;
        while spent < BATCH && wait == Wait::Turn {
            match self.direction.step(&mut self.ring, tap, *now)? {
                Step::Finished { len, since } => {
                    spent += len.max(MIN_COST);
                    *now = Instant::now();
                    self.ring.counters().latency.record(*now - since);
                }
                Step::Blocked(reason) => wait = reason,
            }
        }
        self.direction.give_back(&mut self.ring, *now)?;
        Ok(wait)
    }

    /// Whether the lane can go on, as far as that shows without a system call.
    pub(super) fn is_ready(&self) -> bool {
        match self.wait {
            Wait::Turn => true,
            Wait::Driver(_) => self.ring.has_work(),
            _ => false,
        }
    }

    /// The earliest and the latest time for the lane's next batch, if nothing happens before.
    pub(super) fn deadline(&self) -> Option<RangeInclusive<Instant>> {
        let own = match self.wait {
            Wait::Reset => return None,
            Wait::Driver(Some(time)) | Wait::Clock(time) => Some(time..=time),
            _ => None,
        };
        sooner(own, self.direction.deadline())
    }

    /// A lane that does not wait for the driver leaves its doorbell silent.
    pub(super) fn arm_doorbell(&mut self) {
        if matches!(self.wait, Wait::Driver(_)) && self.ring.arm_doorbell() {
            self.wait = Wait::Turn;
        }
    }

    pub(super) fn silence_doorbell(&mut self) {
        if self.wait != Wait::Reset {
            self.ring.silence_doorbell();
        }
    }

    /// A lane whose tap is gone has chains to put back too.
    pub(super) fn put_back(&mut self) {
        if let Err(broken) = self.direction.put_back(&mut self.ring) {
            self.ring.fail(&broken);
        }
    }
}

/// The deadline that runs out first.
pub(super) fn sooner(
    one: Option<RangeInclusive<Instant>>,
    other: Option<RangeInclusive<Instant>>,
) -> Option<RangeInclusive<Instant>> {
    [one, other].into_iter().flatten().min_by_key(|window| *window.end())
}
