//! The balloon's thread.
//!
//! The statistics queue works backwards (5.5.6.3): the device keeps the driver's one buffer, and
//! gives it back to ask for newer figures. At a suspension that buffer goes back on the available
//! ring, so the next thread takes it again, also in a restored VM.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use turnstile_sys as sys;

use super::pages::Reclaimer;
use super::statistics::GuestStatistics;
use super::{Queue, Status};
use crate::virtio::{Chain, EpollWaiter, QueueThread, Ring, Spawner, StopSignal};

/// The [`EpollWaiter`]'s source for a stop or a new interval. Each doorbell's source is its ring's index.
const WAKER: u16 = 63;

/// Starts a thread that serves `rings`, of which there is at least one. `queues` says what each
/// index is for.
pub(super) fn spawn(
    spawner: &Spawner,
    rings: Vec<Ring>,
    reclaimer: Reclaimer,
    queues: Vec<Queue>,
    status: Arc<Mutex<Status>>,
) -> io::Result<QueueThread<(Vec<Ring>, Reclaimer)>> {
    let waiter = EpollWaiter::new()?;
    let mut worker = Worker { rings, reclaimer, queues, status, held: None, current: 0 };
    QueueThread::spawn(spawner, move |stop| {
        if let Err(error) = sys::catch_panic(|| worker.run(&waiter, stop)) {
            sys::lock(&worker.status).counts.queue_failures += 1;
            worker.rings[worker.current].fail(&error);
        }
        (worker.rings, worker.reclaimer)
    })
}

struct Worker {
    rings: Vec<Ring>,
    reclaimer: Reclaimer,
    queues: Vec<Queue>,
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
    taken: Instant,
    /// The interval at that time. Another one makes the question due at once.
    interval: Duration,
}

impl HeldBuffer {
    fn time_left(&self) -> Duration {
        self.interval.saturating_sub(self.taken.elapsed())
    }
}

impl Worker {
    fn run(&mut self, waiter: &EpollWaiter, stop: &StopSignal) -> io::Result<()> {
        waiter.watch(stop.waker().fd(), WAKER)?;
        for ring in &self.rings {
            waiter.watch(ring.doorbell(), ring.index())?;
        }
        let mut chain = self.rings[0].new_chain();
        while !stop.is_requested() {
            let mut has_work = false;
            for position in 0..self.rings.len() {
                self.current = position;
                has_work |= match self.queues.get(usize::from(self.rings[position].index())) {
                    Some(Queue::Statistics) => self.serve_statistics()?,
                    Some(&queue) => self.serve_pages(queue, &mut chain)?,
                    // The driver has enabled the queue of a feature that it refused.
                    None => false,
                };
            }
            if !has_work {
                self.sleep(waiter, stop)?;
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
    fn serve_pages(&mut self, queue: Queue, chain: &mut Chain) -> io::Result<bool> {
        let ring = &mut self.rings[self.current];
        if ring.pop(chain)? {
            let arrived = Instant::now();
            let returned = match queue {
                Queue::Deflate => self.reclaimer.deflate(&chain.readable),
                _ if chain.has_stray_buffer() => {
                    Err(io::Error::other("a buffer lies outside the guest's memory"))
                }
                Queue::Inflate => self.reclaimer.inflate(&chain.readable),
                _ => self.reclaimer.report(&chain.writable),
            };
            let mut status = sys::lock(&self.status);
            match queue {
                Queue::Inflate => status.counts.inflate.record(&returned),
                Queue::Deflate => status.counts.deflate.record(&returned),
                _ => status.counts.reports.record(&returned),
            }
            drop(status);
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
        let interval = sys::lock(&self.status).statistics_interval.unwrap_or(Duration::MAX);
        let is_due =
            |held: &mut HeldBuffer| held.interval != interval || held.time_left().is_zero();
        if let Some(held) = self.held.take_if(is_due) {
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
        let statistics = GuestStatistics::parse(&chain.readable);
        self.held = Some(HeldBuffer { chain, ring: self.current, taken: Instant::now(), interval });
        let mut status = sys::lock(&self.status);
        status.guest = Some(statistics);
        status.counts.statistics.requests += 1;
        Ok(false)
    }

    fn sleep(&self, waiter: &EpollWaiter, stop: &StopSignal) -> io::Result<()> {
        let ready = waiter.sleep(self.held.as_ref().map(HeldBuffer::time_left))?;
        if ready.has(WAKER) {
            stop.waker().take();
        }
        for ring in &self.rings {
            if ready.has(ring.index()) {
                ring.take_kicks();
            }
        }
        Ok(())
    }
}
