//! The thread of one pair of queues. It gives each direction a batch in turn, and then waits for
//! just what they lack, so that neither a full ring nor a dead tap keeps it awake.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use turnstile_sys as sys;

use super::lane::{Lane, Wait};
use super::receive::Receiver;
use super::tap::TapQueue;
use super::transmit::Transmitter;
use crate::virtio::{Poller, StopSignal};

/// A pair of the guest's queues, and their queue of the tap.
pub(super) struct Pair {
    pub(super) tap: Arc<TapQueue>,
    pub(super) transmit: Lane<Transmitter>,
    pub(super) receive: Lane<Receiver>,
}

impl Pair {
    pub(super) fn run(mut self, stop: &StopSignal) -> Self {
        if let Err(error) = sys::catch_panic(|| self.serve(stop)) {
            self.transmit.ring.fail(&error);
        } else if stop.should_drain() {
            self.transmit.put_back();
            self.receive.put_back();
        }
        self
    }

    fn serve(&mut self, stop: &StopSignal) -> io::Result<()> {
        let mut poller = Poller::default();
        let mut now = Instant::now();
        let mut streamed = false;
        self.silence_doorbells();
        while !stop.is_requested() {
            // In this order, what the host answers at once is received in the same round.
            self.transmit.serve_batch(&self.tap, &mut now);
            self.receive.serve_batch(&self.tap, &mut now);
            streamed |= self.waits().contains(&Wait::Turn);
            // After a whole batch a wake-up costs little beside the work, and the stream's end on
            // the host may be waiting for this CPU.
            if self.has_ready_lane()
                || !mem::take(&mut streamed)
                    && poller.spin(&mut now, || self.has_ready_lane() || self.is_tap_ready())
            {
                continue;
            }
            self.transmit.arm_doorbell();
            self.receive.arm_doorbell();
            if !self.has_ready_lane() {
                self.sleep(stop)?;
            }
            self.silence_doorbells();
            now = Instant::now();
            poller.woke(now);
        }
        Ok(())
    }

    fn silence_doorbells(&mut self) {
        self.transmit.silence_doorbell();
        self.receive.silence_doorbell();
    }

    fn waits(&self) -> [Wait; 2] {
        [self.transmit.wait, self.receive.wait]
    }

    fn has_ready_lane(&self) -> bool {
        self.transmit.is_ready() || self.receive.is_ready()
    }

    fn is_tap_ready(&self) -> bool {
        self.awaited_tap().is_some_and(|tap| poll(&mut [tap], Some(&Timespec::default())) == Ok(1))
    }

    /// The tap, if a lane waits for it. A deleted one is ready whatever is asked of it.
    fn awaited_tap(&self) -> Option<PollFd<'_>> {
        let events = self.transmit.wait.tap_events() | self.receive.wait.tap_events();
        if events.is_empty() {
            None
        } else {
            Some(PollFd::from_borrowed_fd(self.tap.as_fd(), events))
        }
    }

    /// What is awaited changes from one sleep to the next, which would cost epoll a call each time.
    fn sleep(&self, stop: &StopSignal) -> io::Result<()> {
        let rings = [&self.transmit.ring, &self.receive.ring];
        let [transmit, receive, stop] =
            [rings[0].doorbell(), rings[1].doorbell(), stop.waker().fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let sources: &mut [PollFd] = match self.awaited_tap() {
            Some(tap) => &mut [transmit, receive, stop, tap],
            None => &mut [transmit, receive, stop],
        };
        let deadline = self.waits().into_iter().filter_map(Wait::deadline).min();
        let timeout =
            deadline.and_then(|deadline| Timespec::try_from(deadline - Instant::now()).ok());
        retry_on_intr(|| poll(sources, timeout.as_ref()))?;
        for (ring, doorbell) in rings.into_iter().zip(sources) {
            if !doorbell.revents().is_empty() {
                ring.take_kicks();
            }
        }
        Ok(())
    }
}
