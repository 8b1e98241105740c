//! Where the thread of a pair of queues sleeps.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::metadata::Metadata;
use super::tap::TapQueue;
use crate::virtio::timer::Timer;
use crate::virtio::{EpollWaiter, Ring, StopSignal};

// What can end a sleep, besides the doorbells, whose sources are their rings' positions.
const WAKER: u16 = 2;
const TIMER: u16 = 3;
const TAP: u16 = 4;
const METADATA: u16 = 5;

pub(super) struct Waiter {
    epoll: EpollWaiter,
    timer: Timer,
    /// What the tap is watched for. While frames flow freely, that stays the same.
    tap_events: EventFlags,
}

impl Waiter {
    /// Opens the descriptors. That is done before the thread starts, so that the VM's owner hears
    /// of a host that has none left.
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: EpollWaiter::new()?,
            timer: Timer::new()?,
            tap_events: EventFlags::empty(),
        })
    }

    /// Has the doorbells, the thread's waker and the timer end a sleep.
    pub(super) fn watch(&self, rings: [&Ring; 2], stop: &StopSignal) -> io::Result<()> {
        for (source, ring) in (0..).zip(rings) {
            self.epoll.watch(ring.doorbell(), source)?;
        }
        self.epoll.watch(stop.waker().fd(), WAKER)?;
        self.epoll.watch_edges(self.timer.as_fd(), TIMER)
    }

    /// Has each frame that reaches the metadata service end a sleep.
    pub(super) fn watch_metadata(&self, metadata: &Metadata) -> io::Result<()> {
        self.epoll.watch_edges(metadata.answered.fd(), METADATA)
    }

    /// Has just these `events` of the tap end a sleep.
    pub(super) fn watch_tap(&mut self, tap: &TapQueue, events: EventFlags) -> io::Result<()> {
        if events == self.tap_events {
            return Ok(());
        }
        // A deleted tap is ready whatever is asked of it, so asking for nothing would not do.
        if !self.tap_events.is_empty() {
            self.epoll.unwatch(tap.as_fd())?;
        }
        if !events.is_empty() {
            self.epoll.watch_for(tap.as_fd(), TAP, events)?;
        }
        self.tap_events = events;
        Ok(())
    }

    /// Sleeps until a doorbell, the tap, the waker or some time within `deadline`.
    pub(super) fn sleep(
        &mut self,
        rings: [&Ring; 2],
        stop: &StopSignal,
        deadline: Option<RangeInclusive<Instant>>,
    ) -> io::Result<()> {
        if let Some(window) = deadline {
            self.timer.expire_within(window)?;
        }
        let ready = self.epoll.sleep(None)?;
        if ready.has(WAKER) {
            stop.waker().take();
        }
        for (source, ring) in (0..).zip(rings) {
            if ready.has(source) {
                ring.take_kicks();
            }
        }
        Ok(())
    }
}
