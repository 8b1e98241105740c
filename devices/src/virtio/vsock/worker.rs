//! The device's thread, from when the driver is ready until the device is suspended or reset.

use std::io;
use std::time::{Duration, Instant};

use turnstile_sys as sys;
use turnstile_sys::threads::{Role, Threads};

use super::POLICY_WITH_CONNECT;
use super::fault::Fault;
use super::router::Router;
use super::rx::Rx;
use super::tx::Tx;
use crate::virtio::{Poller, QueueThread, Ring, Spawner, StopSignal};

/// What the thread leaves when it is suspended.
pub(super) struct Suspended {
    pub router: Router,
    pub rings: Vec<Ring>,
}

/// Starts the thread. Any stop but a suspension closes every connection.
pub(super) fn spawn(
    name: String,
    threads: &Threads,
    router: Router,
    rx: Ring,
    tx: Ring,
    event_ring: Option<Ring>,
) -> io::Result<QueueThread<Option<Suspended>>> {
    let guest_cid = router.host.guest_cid;
    let mut worker =
        Worker { rx: Rx::new(rx, guest_cid), tx: Tx::new(tx, guest_cid), event_ring, router };
    let spawner = Spawner::new(threads, name, Role::Device(&POLICY_WITH_CONNECT));
    let threads = threads.clone();
    QueueThread::spawn(&spawner, move |stop| {
        let outcome = sys::catch_panic(|| worker.run(stop));
        let Worker { rx, tx, event_ring, router } = worker;
        match outcome {
            Ok(()) if stop.should_drain() => {
                let rings = [rx.ring, tx.ring].into_iter().chain(event_ring).collect();
                return Some(Suspended { router, rings });
            }
            Ok(()) => {}
            Err(fault @ (Fault::Rx(_) | Fault::UselessBuffer)) => rx.ring.fail(&fault),
            Err(fault @ (Fault::Tx(_) | Fault::Host(_))) => tx.ring.fail(&fault),
            Err(fault @ Fault::Event(_)) => event_ring.unwrap_or(rx.ring).fail(&fault),
        }
        router.close(&threads);
        None
    })
}

struct Worker {
    rx: Rx,
    tx: Tx,
    event_ring: Option<Ring>,
    router: Router,
}

impl Worker {
    fn run(&mut self, stop: &StopSignal) -> Result<(), Fault> {
        // The router ignores the token of this event, which only has to end a sleep.
        self.router.events.watch(stop.waker().fd())?;
        let rx_doorbell = self.router.events.watch(self.rx.ring.doorbell())?;
        let tx_doorbell = self.router.events.watch(self.tx.ring.doorbell())?;
        if let Some(ring) = &self.event_ring {
            self.router.events.watch(ring.doorbell())?;
        }
        self.advance_transport_reset()?;
        let mut poller = Poller::default();
        self.router.restart_deadlines(Instant::now());
        // A suspension may have come between a caller's arrival and its acceptance.
        self.router.expire_and_accept(Instant::now())?;
        self.silence_doorbells();
        loop {
            let mut now = Instant::now();
            if self.has_ring_work() {
                // A busy guest must not hide the host's sockets or a stop.
                self.router.events.wait(Some(Duration::ZERO))?;
            } else if !poller.spin(&mut now, || self.has_event() || self.has_ring_work()) {
                self.sleep()?;
                now = Instant::now();
                poller.woke(now);
            }
            while let Some((token, flags)) = self.router.events.take() {
                match token {
                    _ if token == rx_doorbell => self.rx.ring.take_kicks(),
                    _ if token == tx_doorbell => self.tx.ring.take_kicks(),
                    _ => self.router.on_event(token, flags, now)?,
                }
            }
            if stop.is_requested() {
                return self.finish(stop);
            }
            self.advance_transport_reset()?;
            self.take_packets(now)?;
            self.router.send_round(&mut self.rx)?;
            self.rx.ring.announce();
            self.router.expire_and_accept(now)?;
        }
    }

    fn advance_transport_reset(&mut self) -> Result<(), Fault> {
        if !self.router.holds_output() {
            return Ok(());
        }
        self.router.transport_reset.advance(self.event_ring.as_mut()).map_err(Fault::Event)
    }

    fn has_event(&mut self) -> bool {
        // A failure comes again in `sleep`, which reports it.
        self.router.events.wait(Some(Duration::ZERO)).unwrap_or(false)
    }

    fn has_ring_work(&self) -> bool {
        self.router.takes_packets() && self.tx.ring.has_work()
            || self.router.has_output() && self.rx.has_buffer()
    }

    /// Asks only for the doorbells that would help. Fresh receive buffers seldom do.
    fn sleep(&mut self) -> Result<(), Fault> {
        let has_work = self.router.takes_packets() && self.tx.ring.arm_doorbell()
            || self.router.has_output() && self.rx.ring.arm_doorbell();
        if has_work {
            self.router.events.wait(Some(Duration::ZERO))?;
        } else {
            if let Some(window) = self.tx.coalescer.deadline() {
                self.router.events.wake_within(window)?;
            }
            let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
            self.router.events.wait(self.router.deadline().map(left))?;
        }
        self.silence_doorbells();
        Ok(())
    }

    fn silence_doorbells(&mut self) {
        self.rx.ring.silence_doorbell();
        self.tx.ring.silence_doorbell();
    }

    fn take_packets(&mut self, now: Instant) -> Result<(), Fault> {
        if self.router.takes_packets() && self.tx.ring.has_work() {
            self.tx.take_batch().map_err(Fault::Tx)?;
            for run in self.tx.runs() {
                self.router.on_packets(run, self.tx.ring.counters())?;
            }
        }
        self.tx.finish_batch(now).map_err(Fault::Tx)
    }

    fn finish(&mut self, stop: &StopSignal) -> Result<(), Fault> {
        // A guest that writes and powers off at once leaves its last packets on the ring.
        for _ in 0..self.tx.ring.size() {
            self.take_packets(Instant::now())?;
        }
        if stop.should_drain() {
            self.tx.coalescer.flush(&mut self.tx.ring);
            self.rx.put_back()?;
            // The next thread watches these anew.
            for fd in [stop.waker().fd(), self.rx.ring.doorbell(), self.tx.ring.doorbell()] {
                self.router.events.unwatch(fd)?;
            }
            if let Some(ring) = &self.event_ring {
                self.router.events.unwatch(ring.doorbell())?;
            }
        }
        Ok(())
    }
}
