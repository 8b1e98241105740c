//! The thread of one pair of queues. It gives each direction a batch in turn, and then waits for
//! just what they lack, so that neither a full ring nor a dead tap keeps it awake.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use turnstile_sys as sys;

use super::tap::TapQueue;
use crate::virtio::sleep::Stop;
use crate::virtio::{BrokenRing, Poller, Ring};

/// The bytes that share an interrupt, before the other direction has its turn. A ring holds more,
/// so the guest sets to work before that is full.
const BATCH: usize = 256 << 10;

/// However short a frame is, it costs about as much as copying this.
const LEAST_COST: usize = 4 << 10;

/// Moves frames one way between a ring and the tap.
pub(super) trait Direction: Send {
    /// Moves or drops one frame, if it can. `now` is a recent reading of the clock.
    fn step(&mut self, ring: &mut Ring, tap: &TapQueue, now: Instant) -> Result<Step, BrokenRing>;

    /// Returns the chains of the finished frames. Doing so for each frame would pass the used ring's
    /// cache lines to and fro with a driver that is reading it.
    fn give_back(&mut self, ring: &mut Ring) -> Result<(), BrokenRing>;
}

/// What came of [`Direction::step`].
pub(super) enum Step {
    /// It is done with a frame of `len` bytes, which it has had `since` then.
    Finished {
        len: usize,
        since: Instant,
    },
    Blocked(Wait),
}

/// What a direction needs before it can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// Only its next turn.
    Turn,
    /// Buffers from the driver, or the time to give up on them.
    Driver(Option<Instant>),
    /// The tap, to become readable or writable.
    Tap(PollFlags),
    /// The time that a rate limit has set.
    Clock(Instant),
    /// A reset: the ring is broken, or the tap is gone.
    Reset,
}

/// A direction with its ring.
pub(super) struct Lane {
    ring: Ring,
    direction: Box<dyn Direction>,
    wait: Wait,
}

impl Lane {
    pub(super) fn new(ring: Ring, direction: impl Direction + 'static) -> Self {
        Self { ring, direction: Box::new(direction), wait: Wait::Turn }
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

    fn serve_batch(&mut self, tap: &TapQueue, now: &mut Instant) -> Result<Wait, BrokenRing> {
        let (mut spent, mut wait) = (0, Wait::Turn);
        while spent < BATCH && wait == Wait::Turn {
            match self.direction.step(&mut self.ring, tap, *now)? {
                Step::Finished { len, since } => {
                    spent += len.max(LEAST_COST);
                    *now = Instant::now();
                    self.ring.counters().latency.record(*now - since);
                }
                Step::Blocked(reason) => wait = reason,
            }
        }
        self.direction.give_back(&mut self.ring)?;
        self.ring.announce()?;
        Ok(wait)
    }

    /// Whether it can go on, as far as that shows without a system call.
    fn is_ready(&self) -> bool {
        match self.wait {
            Wait::Turn => true,
            Wait::Driver(_) => self.ring.has_work(),
            _ => false,
        }
    }

    /// A lane that does not wait for the driver leaves its doorbell silent.
    fn arm_doorbell(&mut self) -> Result<Wait, BrokenRing> {
        let came = matches!(self.wait, Wait::Driver(_)) && self.ring.arm_doorbell()?;
        Ok(if came { Wait::Turn } else { self.wait })
    }

    fn silence_doorbell(&mut self) -> Result<Wait, BrokenRing> {
        self.ring.silence_doorbell().map(|()| self.wait)
    }

    fn deadline(&self) -> Option<Instant> {
        match self.wait {
            Wait::Driver(deadline) => deadline,
            Wait::Clock(deadline) => Some(deadline),
            _ => None,
        }
    }

    fn tap_events(&self) -> PollFlags {
        if let Wait::Tap(events) = self.wait { events } else { PollFlags::empty() }
    }
}

pub(super) struct Worker {
    tap: Arc<TapQueue>,
    lanes: [Lane; 2],
}

impl Worker {
    pub(super) fn new(tap: Arc<TapQueue>, lanes: [Lane; 2]) -> Self {
        Self { tap, lanes }
    }

    pub(super) fn run(mut self, stop: &Stop) {
        if let Err(error) = sys::catch_panic(|| self.serve(stop)) {
            self.lanes[0].ring.fail(&error);
        }
    }

    fn serve(&mut self, stop: &Stop) -> io::Result<()> {
        let (mut poller, mut now) = (Poller::default(), Instant::now());
        self.lanes.iter_mut().for_each(|lane| lane.advance(Lane::silence_doorbell));
        let mut streamed = false;
        while !stop.is_requested() {
            for lane in &mut self.lanes {
                lane.advance(|lane| lane.serve_batch(&self.tap, &mut now));
            }
            streamed |= self.lanes.iter().any(|lane| lane.wait == Wait::Turn);
            // After a whole batch a wake-up costs little beside the work, and the stream's end on
            // the host may be waiting for this CPU.
            if self.has_ready_lane()
                || !mem::take(&mut streamed)
                    && poller.spin(&mut now, || self.has_ready_lane() || self.is_tap_ready())
            {
                continue;
            }
            self.lanes.iter_mut().for_each(|lane| lane.advance(Lane::arm_doorbell));
            if !self.has_ready_lane() {
                self.sleep(stop)?;
            }
            self.lanes.iter_mut().for_each(|lane| lane.advance(Lane::silence_doorbell));
            now = Instant::now();
            poller.woke(now);
        }
        Ok(())
    }

    fn has_ready_lane(&self) -> bool {
        self.lanes.iter().any(Lane::is_ready)
    }

    fn is_tap_ready(&self) -> bool {
        self.awaited_tap().is_some_and(|tap| poll(&mut [tap], Some(&Timespec::default())) == Ok(1))
    }

    /// The tap, if a lane waits for it. A deleted one is ready whatever is asked of it.
    fn awaited_tap(&self) -> Option<PollFd<'_>> {
        let events = self.lanes.iter().map(Lane::tap_events).collect::<PollFlags>();
        (!events.is_empty()).then(|| PollFd::from_borrowed_fd(self.tap.as_fd(), events))
    }

    /// What is awaited changes from one sleep to the next, which would cost epoll a call each time.
    fn sleep(&self, stop: &Stop) -> io::Result<()> {
        let readable = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let [first, second] = self.lanes.each_ref().map(|lane| readable(lane.ring.doorbell()));
        let sources: &mut [PollFd] = match self.awaited_tap() {
            Some(tap) => &mut [first, second, readable(stop.fd()), tap],
            None => &mut [first, second, readable(stop.fd())],
        };
        let timeout = self.lanes.iter().filter_map(Lane::deadline).min().and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        retry_on_intr(|| poll(sources, timeout.as_ref()))?;
        for (lane, doorbell) in self.lanes.iter().zip(sources) {
            if !doorbell.revents().is_empty() {
                lane.ring.take_kicks();
            }
        }
        Ok(())
    }
}
