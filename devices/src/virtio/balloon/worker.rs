//! The balloon's thread.
//!
//! The statistics queue works backwards (5.5.6.3): the device keeps the driver's one buffer, and
//! gives it back to ask for newer figures. At a suspension that buffer goes back on the available
//! ring, so the next thread takes it again, also in a restored VM.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use turnstile_sys as sys;

use super::Status;
use super::pages::Reclaimer;
use super::statistics::GuestStatistics;
use crate::virtio::{Chain, EpollWaiter, QueueThread, Ring, Spawner, StopSignal};

const INFLATE_QUEUE: u16 = 0;
const DEFLATE_QUEUE: u16 = 1;
/// Drivers number only the queues of the features that they accepted, whatever 5.5.2 lists. The
/// reporting queue comes next, or here if there are no statistics.
const STATISTICS_QUEUE: u16 = 2;

/// The [`EpollWaiter`]'s source for a stop. Each doorbell's source is its ring's index.
const STOP: u16 = 63;

const STATISTICS_INTERVAL: Duration = Duration::from_secs(1);

/// Starts a thread that serves `rings`, of which there is at least one.
pub(super) fn spawn(
    spawner: &Spawner,
    rings: Vec<Ring>,
    reclaimer: Reclaimer,
    has_statistics: bool,
    status: Arc<Mutex<Status>>,
) -> io::Result<QueueThread<(Vec<Ring>, Reclaimer)>> {
    let waiter = EpollWaiter::new()?;
    let mut worker = Worker { rings, reclaimer, has_statistics, status, held: None, current: 0 };
    QueueThread::spawn(spawner, move |stop| {
        if let Err(error) = sys::catch_panic(|| worker.run(&waiter, stop)) {
            worker.rings[worker.current].fail(&error);
        }
        (worker.rings, worker.reclaimer)
    })
}

struct Worker {
    rings: Vec<Ring>,
    reclaimer: Reclaimer,
    has_statistics: bool,
    status: Arc<Mutex<Status>>,
    held: Option<HeldBuffer>,
    /// Which of `rings` has its turn, and so takes the blame for a failure.
    current: usize,
}

/// The statistics buffer, between the driver's answer and the device's next question.
struct HeldBuffer {
    chain: Chain,
    /// The position of its ring in [`Worker::rings`].
    ring: usize,
    due: Instant,
}

impl Worker {
    fn run(&mut self, waiter: &EpollWaiter, stop: &StopSignal) -> io::Result<()> {
        waiter.watch(stop.waker().fd(), STOP)?;
        for ring in &self.rings {
            waiter.watch(ring.doorbell(), ring.index())?;
        }
        let mut chain = self.rings[0].new_chain();
        while !stop.is_requested() {
            let mut has_work = false;
            for position in 0..self.rings.len() {
                self.current = position;
                if self.has_statistics && self.rings[position].index() == STATISTICS_QUEUE {
                    has_work |= self.serve_statistics()?;
                } else {
                    has_work |= self.serve_pages(&mut chain)?;
                }
            }
            if !has_work {
                self.sleep(waiter)?;
            }
        }
        if let Some(held) = self.held.take()
            && stop.should_drain()
        {
            self.rings[held.ring].put_back(&held.chain)?;
        }
        Ok(())
    }

    /// Answers one request of the current ring, and returns whether more are waiting.
    fn serve_pages(&mut self, chain: &mut Chain) -> io::Result<bool> {
        let ring = &mut self.rings[self.current];
        if ring.pop(chain)? {
            let arrived = Instant::now();
            let returned = match ring.index() {
                DEFLATE_QUEUE => self.reclaimer.deflate(&chain.readable),
                _ if chain.has_stray_buffer() => {
                    Err(io::Error::other("a buffer lies outside the guest's memory"))
                }
                INFLATE_QUEUE => self.reclaimer.inflate(&chain.readable),
                _ => self.reclaimer.report(&chain.writable),
            };
            match returned {
                Ok(bytes) => ring.counters().bytes_written.add(bytes),
                Err(error) => ring.counters().record_error(&error),
            }
            ring.counters().requests.add(1);
            ring.push(chain, 0)?;
            ring.announce();
            ring.counters().latency.record(arrived.elapsed());
        }
        Ok(ring.arm_doorbell())
    }

    /// Asks for new figures if that is due, or takes them. Returns whether a buffer is waiting.
    fn serve_statistics(&mut self) -> io::Result<bool> {
        let ring = &mut self.rings[self.current];
        if let Some(held) = self.held.take_if(|held| held.due <= Instant::now()) {
            ring.counters().requests.add(1);
            ring.push(&held.chain, 0)?;
            ring.announce();
        }
        if self.held.is_some() {
            return Ok(false);
        }
        let mut chain = ring.new_chain();
        if !ring.pop(&mut chain)? {
            return Ok(ring.arm_doorbell());
        }
        sys::lock(&self.status).guest = Some(GuestStatistics::parse(&chain.readable));
        let due = Instant::now() + STATISTICS_INTERVAL;
        self.held = Some(HeldBuffer { chain, ring: self.current, due });
        Ok(false)
    }

    fn sleep(&self, waiter: &EpollWaiter) -> io::Result<()> {
        let ready = waiter.sleep(self.held.as_ref().map(|held| held.due - Instant::now()))?;
        for ring in &self.rings {
            if ready.has(ring.index()) {
                ring.take_kicks();
            }
        }
        Ok(())
    }
}
