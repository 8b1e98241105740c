//! The thread of one pair of queues. It gives each direction a batch in turn, and then waits for
//! just what they lack, so that neither a full ring nor a dead tap keeps it awake.

use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use turnstile_sys as sys;

use super::lane::{Lane, Wait, sooner};
use super::receive::Receiver;
use super::tap::TapQueue;
use super::transmit::Transmitter;
use super::waiter::Waiter;
use crate::virtio::{Poller, Ring, StopSignal};

/// A pair of the guest's queues, and their queue of the tap.
pub(super) struct Pair {
    pub(super) tap: Arc<TapQueue>,
    pub(super) transmit: Lane<Transmitter>,
    pub(super) receive: Lane<Receiver>,
}

impl Pair {
    pub(super) fn run(mut self, waiter: Waiter, stop: &StopSignal) -> Self {
        if let Err(error) = sys::catch_panic(|| self.serve(waiter, stop)) {
            self.transmit.ring.fail(&error);
        } else if stop.should_drain() {
            self.transmit.put_back();
            self.receive.put_back();
        }
        self
    }

    fn serve(&mut self, mut waiter: Waiter, stop: &StopSignal) -> io::Result<()> {
        waiter.watch(self.rings(), stop)?;
        self.transmit.direction.limiter.wake_on_change(stop.waker());
        self.receive.direction.limiter.wake_on_change(stop.waker());
        if let Some(answers) = &self.receive.direction.answers {
            waiter.watch_metadata(&answers.metadata)?;
        }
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
                waiter.watch_tap(&self.tap, self.tap_events())?;
                let deadline = sooner(self.transmit.deadline(), self.receive.deadline());
                waiter.sleep(self.rings(), stop, deadline)?;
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

    fn rings(&self) -> [&Ring; 2] {
        [&self.transmit.ring, &self.receive.ring]
    }

    fn waits(&self) -> [Wait; 2] {
        [self.transmit.wait, self.receive.wait]
    }

    fn has_ready_lane(&self) -> bool {
        self.transmit.is_ready() || self.receive.is_ready()
    }

    /// What the lanes await of the tap.
    fn tap_events(&self) -> EventFlags {
        self.transmit.wait.tap_events() | self.receive.wait.tap_events()
    }

    fn is_tap_ready(&self) -> bool {
        let awaited = self.tap_events();
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, awaited.contains(EventFlags::IN));
        events.set(PollFlags::OUT, awaited.contains(EventFlags::OUT));
        !events.is_empty()
            && poll(&mut [PollFd::new(&*self.tap, events)], Some(&Timespec::default())) == Ok(1)
    }
}
