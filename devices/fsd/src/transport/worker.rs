//! The thread that serves one queue.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use turnstile_devices::virtio::{
    BrokenRing, Chain, EpollWaiter, IoPool, Poller, QueueThread, Ring, Spawner, StopSignal,
};

use super::forgets::ForgetBatcher;
use super::waiting::Waiting;
use crate::fuse::{Attempt, Dispatcher, Handler};

/// While more requests wait, replies share an interrupt for this long.
const BATCH: Duration = Duration::from_micros(100);

/// The sources that end a sleep.
const DOORBELL: u16 = 0;
const WAKER: u16 = 1;

/// What a queue's thread does between its last reply and asking for the doorbell.
pub(super) enum Idle {
    Sleep,
    /// A guest that has got a reply may well ask again.
    Poll,
    Gather(ForgetBatcher),
}

/// What a queue's thread leaves for the next one.
pub(super) struct Stopped {
    pub next_available: u16,
    pub waiting: Waiting,
}

/// Serves `ring` until the thread is stopped. By then every request that was taken off the ring has
/// been answered, except those that wait for a lock.
pub(super) fn start(
    ring: Ring,
    waiting: Waiting,
    dispatcher: Arc<Dispatcher>,
    idle: Idle,
) -> io::Result<QueueThread<Stopped>> {
    let name = format!("queue{}", ring.index());
    let pool_spawner = Spawner::plain(format!("{name}-io"));
    let handler = Handler::new(dispatcher, ring.index().into())?;
    let waiter = EpollWaiter::new()?;
    QueueThread::spawn(&Spawner::plain(name), move |stop| {
        let pool = IoPool::new(pool_spawner, stop.waker().clone());
        let mut worker = Worker { chain: ring.new_chain(), ring, handler, pool, waiting, idle };
        let served = worker.serve_until_stopped(&waiter, stop);
        if let Err(error) = served.and(worker.finish_slow_requests()) {
            worker.ring.fail(&error);
        }
        Stopped { next_available: worker.ring.next_available(), waiting: worker.waiting }
    })
}

struct Worker {
    ring: Ring,
    /// The request that was last taken off the ring.
    chain: Chain,
    handler: Handler,
    /// Takes a request with the time when it left the ring, and gives it back with its reply's length.
    pool: IoPool<(Chain, Instant), (Chain, u32)>,
    waiting: Waiting,
    idle: Idle,
}

impl Worker {
    fn serve_until_stopped(&mut self, waiter: &EpollWaiter, stop: &StopSignal) -> io::Result<()> {
        self.serve_restored()?;
        let mut poller = Poller::default();
        waiter.watch_edges(self.ring.doorbell(), DOORBELL)?;
        waiter.watch_edges(stop.waker().fd(), WAKER)?;
        self.ring.silence_doorbell();
        while !stop.is_requested() {
            let has_replied = self.serve_batch()?;
            if self.ring.has_work() {
                continue;
            }
            if has_replied {
                match &mut self.idle {
                    Idle::Sleep => {}
                    Idle::Poll if poller.spin(&mut Instant::now(), || self.ring.has_work()) => {
                        continue;
                    }
                    Idle::Poll => {}
                    Idle::Gather(batcher) => batcher.wait(stop)?,
                }
            }
            if !self.ring.arm_doorbell() {
                waiter.sleep(self.waiting.timeout())?;
                poller.woke(Instant::now());
            }
            self.ring.silence_doorbell();
        }
        Ok(())
    }

    /// Serves the requests that the server of a saved session had taken and not answered.
    fn serve_restored(&mut self) -> Result<(), BrokenRing> {
        for wait in std::mem::take(&mut self.waiting.restored) {
            self.ring.take_again(wait.head, &mut self.chain)?;
            self.serve_request(&mut Instant::now())?;
            if wait.is_interrupted {
                self.waiting.interrupt_latest(wait.head);
            }
        }
        Ok(())
    }

    /// Returns whether the guest got a reply.
    fn serve_batch(&mut self) -> Result<bool, BrokenRing> {
        let next_used = |ring: &Ring| ring.next_available().wrapping_sub(ring.in_flight());
        let used_before = next_used(&self.ring);
        let start = Instant::now();
        let mut now = start;
        while now - start < BATCH {
            match self.ring.pop(&mut self.chain) {
                Ok(false) => break,
                Ok(true) if !self.chain.has_stray_buffer() => self.serve_request(&mut now)?,
                // A malformed chain has no place for a reply, so it goes back empty.
                Ok(true) | Err(BrokenRing::EndlessChain | BrokenRing::ReadableAfterWritable) => {
                    self.ring.push(&self.chain, 0)?;
                    now = Instant::now();
                }
                Err(broken) => return Err(broken),
            }
        }
        while let Some((chain, written)) = self.pool.take_finished() {
            self.ring.push(&chain, written)?;
        }
        self.waiting.retry(&self.handler, &mut self.ring)?;
        self.ring.announce();
        Ok(next_used(&self.ring) != used_before)
    }

    /// `now` says when the request began, and is moved to its end.
    fn serve_request(&mut self, now: &mut Instant) -> Result<(), BrokenRing> {
        match self.handler.try_serve(&self.chain, now) {
            Attempt::Done(written) => return self.ring.push(&self.chain, written),
            // Half the queue stays free, since the request that frees a lock must get through.
            Attempt::Blocked(request)
                if self.waiting.len() >= usize::from(self.ring.size() / 2) =>
            {
                self.ring.push(&self.chain, self.handler.refuse(&self.chain, request))?;
            }
            Attempt::Blocked(request) => {
                let chain = self.take_chain();
                self.waiting.add(chain, request);
            }
            Attempt::Slow => self.serve_slow_request(*now)?,
        }
        *now = Instant::now();
        Ok(())
    }

    /// Hands the request to the pool, or serves it here if the host has no thread to give.
    fn serve_slow_request(&mut self, since: Instant) -> Result<(), BrokenRing> {
        let job = (self.take_chain(), since);
        let new_runner = || {
            let mut handler = self.handler.try_clone()?;
            Ok(move |(chain, since): (Chain, Instant)| {
                let written = handler.serve(&chain, since);
                (chain, written)
            })
        };
        match self.pool.submit(job, new_runner) {
            Ok(()) => Ok(()),
            Err((chain, since)) => self.ring.push(&chain, self.handler.serve(&chain, since)),
        }
    }

    /// Takes the current request, which will be answered later.
    fn take_chain(&mut self) -> Chain {
        std::mem::replace(&mut self.chain, self.ring.new_chain())
    }

    /// After an error the pool's drop waits for the requests that have started.
    fn finish_slow_requests(&mut self) -> io::Result<()> {
        while let Some((chain, written)) = self.pool.wait_finished() {
            self.ring.push(&chain, written)?;
        }
        self.ring.announce();
        Ok(())
    }
}
