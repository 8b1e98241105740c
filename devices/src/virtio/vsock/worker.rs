//! The device's thread, from when the driver is ready until it resets the device.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use turnstile_sys::threads::{Role, Threads};
use turnstile_sys::{self as sys, Event};

use super::events::Token;
use super::router::Router;
use super::rx::Rx;
use super::tx::Tx;
use super::{Fault, Host};
use crate::virtio::{Poller, Ring};

/// Stops the thread when dropped, which closes every connection.
pub(super) struct WorkerHandle {
    stop: Event,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    pub(super) fn spawn(
        name: String,
        threads: &Threads,
        host: Arc<Host>,
        rx: Ring,
        tx: Ring,
    ) -> io::Result<Self> {
        let (stop, guest_cid, mut router) = (Event::new()?, host.guest_cid, Router::new(host)?);
        let mut worker = Worker {
            stop: router.events.watch(stop.fd())?,
            rx_doorbell: router.events.watch(rx.doorbell())?,
            tx_doorbell: router.events.watch(tx.doorbell())?,
            rx: Rx::new(rx, guest_cid),
            tx: Tx::new(tx, guest_cid),
            router,
        };
        let own_threads = threads.clone();
        let thread = threads.spawn(name, Role::Vsock, move || {
            if let Err(fault) = sys::catch_panic(|| worker.run()) {
                match fault {
                    Fault::Rx(_) | Fault::UselessBuffer => worker.rx.ring.fail(&fault),
                    Fault::Tx(_) | Fault::Host(_) => worker.tx.ring.fail(&fault),
                }
            }
            worker.router.close(&own_threads);
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.stop.raise();
        // A panic there has been reported already, and the device is going away.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    rx: Rx,
    tx: Tx,
    router: Router,
    stop: Token,
    rx_doorbell: Token,
    tx_doorbell: Token,
}

impl Worker {
    fn run(&mut self) -> Result<(), Fault> {
        let mut poller = Poller::default();
        self.silence_doorbells()?;
        loop {
            let mut now = Instant::now();
            if !self.has_work() && !poller.spin(&mut now, || self.has_work()) {
                self.sleep()?;
                now = Instant::now();
                poller.woke(now);
            }
            while let Some((token, flags)) = self.router.events.take() {
                match token {
                    _ if token == self.stop => return self.take_last_packets(),
                    _ if token == self.rx_doorbell => self.rx.ring.take_kicks(),
                    _ if token == self.tx_doorbell => self.tx.ring.take_kicks(),
                    _ => self.router.on_event(token, flags, now)?,
                }
            }
            self.take_packets(now)?;
            self.router.send_round(&mut self.rx)?;
            self.rx.ring.announce().map_err(Fault::Rx)?;
            self.tx.ring.announce().map_err(Fault::Tx)?;
            self.router.keep_house(now)?;
        }
    }

    /// Events come first, so that a busy guest cannot hide the host's sockets or a stop.
    fn has_work(&mut self) -> bool {
        // A failure comes again in `sleep`, which reports it.
        self.router.events.wait(Some(Duration::ZERO)).unwrap_or(false)
            || self.router.takes_packets() && self.tx.ring.has_work()
            || self.router.has_output() && self.rx.has_buffer()
    }

    /// Asks only for the doorbells that would help. Fresh receive buffers seldom do.
    fn sleep(&mut self) -> Result<(), Fault> {
        let has_work = self.router.takes_packets()
            && self.tx.ring.arm_doorbell().map_err(Fault::Tx)?
            || self.router.has_output() && self.rx.ring.arm_doorbell().map_err(Fault::Rx)?;
        if !has_work {
            let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
            self.router.events.wait(self.router.deadline().map(left))?;
        }
        self.silence_doorbells()
    }

    fn silence_doorbells(&mut self) -> Result<(), Fault> {
        self.rx.ring.silence_doorbell().map_err(Fault::Rx)?;
        self.tx.ring.silence_doorbell().map_err(Fault::Tx)
    }

    fn take_packets(&mut self, now: Instant) -> Result<(), Fault> {
        if self.router.takes_packets() && self.tx.ring.has_work() {
            self.tx.take_batch().map_err(Fault::Tx)?;
            for run in self.tx.runs() {
                self.router.on_packets(run, self.tx.ring.counters())?;
            }
            self.tx.finish_batch(now).map_err(Fault::Tx)?;
        }
        Ok(())
    }

    /// A guest that writes and powers off at once leaves its last words on the ring.
    fn take_last_packets(&mut self) -> Result<(), Fault> {
        (0..self.tx.ring.size()).try_for_each(|_| self.take_packets(Instant::now()))
    }
}
