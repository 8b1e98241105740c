//! Who serves a queue, and when.
//!
//! Where a core is spare, the queue's thread does, and polls while the guest is busy. Where none
//! is, that thread would take turns with the vCPU at each doorbell. The vCPU then serves what
//! cannot block on its own thread, in batches, and wakes the queue's thread only for the rest.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use turnstile_sys::threads::Role;
use turnstile_sys::{self as sys, Event};

use super::POLICY;
use super::batching::Batching;
use super::disk::Disk;
use super::mix::RequestMix;
use super::queue::{Fault, Queue};
use super::sigbus::Unblocked;
use super::uring::UringSlot;
use crate::notifier::{KickHandler, Notifier};
use crate::virtio::timer::Timer;
use crate::virtio::{EpollWaiter, IoPool, Poller, QueueThread, Ready, Ring, Spawner, StopSignal};

/// How soon a queue that drains offers io_uring again what the kernel had no memory for.
const DRAIN_RETRY: Duration = Duration::from_millis(10);

// The sources that end a sleep.
const WAKER: u16 = 0;
const DOORBELL: u16 = 1;
const URING: u16 = 2;
const BATCH_TIMER: u16 = 3;

/// A queue, and what decides who serves it. Its thread holds the lock on this unless it sleeps.
struct Worker {
    queue: Queue,
    poller: Poller,
    mix: RequestMix,
    /// Present while vCPUs serve the queue.
    batching: Option<(Batching, Timer)>,
    watches_uring: bool,
    waker: Arc<Event>,
    /// What has gone wrong on a vCPU, for the queue's thread to report.
    fault: Option<Fault>,
}

/// Starts the thread of `ring`, which returns the ring unless that is broken.
pub(super) fn spawn(
    ring: Ring,
    disk: &Arc<Disk>,
    uring: UringSlot,
    write_through: bool,
) -> io::Result<QueueThread<Option<Ring>>> {
    let spawner = |suffix: &str| {
        Spawner::new(
            &disk.threads,
            format!("{}-{suffix}", disk.options.name),
            Role::Device(&POLICY),
        )
    };
    let queue_spawner = spawner(&format!("q{}", ring.index()));
    let pool_spawner = spawner("io");
    let waiter = EpollWaiter::new()?;
    let disk = Arc::clone(disk);
    QueueThread::spawn(&queue_spawner, move |stop| {
        let notifier = Arc::clone(ring.notifier());
        let pool = IoPool::new(pool_spawner, Arc::clone(stop.waker()));
        let worker = Arc::new(Mutex::new(Worker {
            mix: RequestMix::new(ring.counters()),
            queue: Queue::new(ring, Arc::clone(&disk), pool, uring, write_through),
            poller: Poller::default(),
            batching: None,
            watches_uring: false,
            waker: Arc::clone(stop.waker()),
            fault: None,
        }));
        let outcome = sys::catch_panic(|| run(&worker, &notifier, &waiter, stop));
        notifier.set_handler(None);
        let worker = Arc::into_inner(worker)?.into_inner().unwrap_or_else(PoisonError::into_inner);
        let ring = worker.queue.into_ring();
        // The thread that drops the disk may not write to it.
        if let Err(error) = sys::catch_panic(|| disk.stack.settle()) {
            ring.counters().record_write_error(&error);
        }
        if let Err(fault) = outcome {
            ring.fail(&fault);
            return None;
        }
        Some(ring)
    })
}

fn run(
    shared: &Arc<Mutex<Worker>>,
    notifier: &Notifier,
    waiter: &EpollWaiter,
    stop: &StopSignal,
) -> Result<(), Fault> {
    waiter.watch(stop.waker().fd(), WAKER)?;
    waiter.watch(notifier.event().fd(), DOORBELL)?;
    let mut worker = sys::lock(shared);
    worker.queue.disk.limiter.wake_on_change(stop.waker());
    let sigbus = worker.queue.disk.may_be_mapped().then(Unblocked::new);
    loop {
        worker.serve_until_idle(stop, sigbus.as_ref())?;
        if stop.is_requested() {
            // No vCPU may take a request once the lock is free.
            worker.batching = None;
            return if stop.should_drain() { worker.drain(waiter) } else { Ok(()) };
        }
        let was_on_vcpu = worker.batching.is_some();
        let is_on_vcpu = worker.choose_thread(waiter);
        // A batch needs its timer, which `choose_thread` may have just dropped.
        worker.resume_batching()?;
        let timeout = worker.prepare_to_sleep(waiter)?;
        drop(worker);
        if is_on_vcpu != was_on_vcpu {
            notifier.set_handler(if is_on_vcpu { Some(Arc::clone(shared) as _) } else { None });
        }
        let ready = waiter.sleep(timeout)?;
        worker = sys::lock(shared);
        worker.woke(ready)?;
    }
}

impl Worker {
    /// Serves and polls. Returns with the doorbell on, unless the thread must stop.
    fn serve_until_idle(
        &mut self,
        stop: &StopSignal,
        sigbus: Option<&Unblocked>,
    ) -> Result<(), Fault> {
        let queue = &mut self.queue;
        queue.ring.silence_doorbell();
        while !stop.is_requested() {
            queue.serve(sigbus)?;
            let mut now = queue.now;
            if queue.has_work()
                || queue.disk.options.poll && self.poller.spin(&mut now, || queue.has_work())
            {
                queue.now = now;
            } else if queue.ring.arm_doorbell() {
                queue.now = Instant::now();
                self.poller.woke(queue.now);
                queue.ring.silence_doorbell();
            } else {
                break;
            }
        }
        Ok(())
    }

    fn resume_batching(&mut self) -> Result<(), Fault> {
        let queue = &mut self.queue;
        if let Some((batching, timer)) = &mut self.batching
            && let Some(batch) = batching.resume(queue.now)
        {
            timer.expire_at(batch.deadline, queue.now)?;
            if queue.ring.arm_doorbell_after(batch.requests) {
                self.waker.raise();
            }
        }
        Ok(())
    }

    /// Returns for how long the thread may sleep.
    fn prepare_to_sleep(&mut self, waiter: &EpollWaiter) -> io::Result<Option<Duration>> {
        if !self.watches_uring
            && let Some(uring) = self.queue.uring()
        {
            waiter.watch(uring.fd(), URING)?;
            self.watches_uring = true;
        }
        self.queue.thread_sleeps.expect_sleep();
        Ok(self.queue.deadline().map(|it| it.saturating_duration_since(Instant::now())))
    }

    /// Decides whether vCPUs serve the queue from now on, and returns that.
    fn choose_thread(&mut self, waiter: &EpollWaiter) -> bool {
        let ring = &self.queue.ring;
        let suits_vcpu = self.poller.lacks_core()
            && self.queue.disk.may_serve_on_vcpu
            && self.mix.suits_vcpu(ring.counters());
        if suits_vcpu && self.batching.is_none() {
            // A host that is out of descriptors leaves the queue with its thread.
            if let Ok(timer) = Timer::new()
                && waiter.watch_edges(timer.as_fd(), BATCH_TIMER).is_ok()
            {
                ring.log(format_args!("no core is spare, so its vCPU serves what is cached"));
                self.batching = Some((Batching::new(self.queue.now), timer));
            }
        } else if !suits_vcpu && self.batching.take().is_some() {
            ring.log(format_args!("its own thread serves it again"));
        }
        self.batching.is_some()
    }

    fn woke(&mut self, ready: Ready) -> Result<(), Fault> {
        self.queue.woke();
        self.poller.woke(self.queue.now);
        if ready.has(WAKER) {
            self.waker.take();
        }
        if ready.has(DOORBELL) {
            self.queue.ring.take_kicks();
        }
        if let Some((batching, timer)) = &mut self.batching {
            batching.give_up(self.queue.ring.available(), self.queue.now);
            timer.stop()?;
        }
        self.fault.take().map_or(Ok(()), Err)
    }

    /// Takes a doorbell on a vCPU. Returns whether the queue's thread has work to do.
    fn serve_on_vcpu(&mut self) -> Result<bool, Fault> {
        let queue = &mut self.queue;
        queue.ring.counters().notifications.add(1);
        let Some((batching, timer)) = &mut self.batching else { return Ok(true) };
        if self.poller.skip(queue.ring.available()) || !self.mix.suits_vcpu(queue.ring.counters()) {
            return Ok(true);
        }
        let rung = Instant::now();
        let first = queue.ring.next_available();
        queue.now = rung;
        if queue.serve_on_vcpu()? {
            return Ok(true);
        }
        let count = queue.ring.next_available().wrapping_sub(first);
        if queue.ring.has_event_index()
            && let Some(batch) = batching.plan(count, rung, queue.now)
        {
            timer.expire_at(batch.deadline, queue.now)?;
            return Ok(queue.ring.arm_doorbell_after(batch.requests));
        }
        timer.stop()?;
        Ok(queue.ring.arm_doorbell())
    }

    /// Answers every request that has been taken.
    fn drain(&mut self, waiter: &EpollWaiter) -> Result<(), Fault> {
        self.queue.drain()?;
        while self.queue.ring.in_flight() > 0 {
            self.prepare_to_sleep(waiter)?;
            self.woke(waiter.sleep(Some(DRAIN_RETRY))?)?;
            self.queue.drain()?;
        }
        Ok(())
    }
}

impl KickHandler for Mutex<Worker> {
    fn serve(&self) -> bool {
        let Ok(mut worker) = self.try_lock() else { return false };
        if worker.fault.is_some() {
            return false;
        }
        let mut needs_thread = true;
        worker.fault = sys::catch_panic(|| {
            needs_thread = worker.serve_on_vcpu()?;
            Ok(())
        })
        .err();
        if needs_thread {
            // The thread may preempt this one at once, and must not find the lock taken.
            let waker = Arc::clone(&worker.waker);
            drop(worker);
            waker.raise();
        }
        true
    }
}
