//! Where an idle queue's thread sleeps, and how it is stopped.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use turnstile_sys::threads::{Role, Threads};
use turnstile_sys::{self as sys, Event};

use super::{Chain, Ring};
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

const SOURCES: usize = 3;

/// epoll spares each wake-up the set-up that `poll` does.
pub(super) struct Sleeper(OwnedFd);

impl Sleeper {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Ends a sleep whenever `fd` is readable. `source` is under 3.
    pub(super) fn watch(&self, fd: BorrowedFd<'_>, source: usize) -> io::Result<()> {
        Ok(epoll::add(
            &self.0,
            fd,
            epoll::EventData::new_u64(source as u64),
            epoll::EventFlags::IN,
        )?)
    }

    /// Returns which sources are readable.
    pub(super) fn sleep(&self, timeout: Option<Duration>) -> io::Result<[bool; SOURCES]> {
        // Older kernels take no more than 24 days.
        let timeout = timeout
            .and_then(|timeout| Timespec::try_from(timeout.min(Duration::from_secs(3600))).ok());
        let mut events = [MaybeUninit::uninit(); SOURCES];
        match epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            Ok((ready, _)) => Ok(std::array::from_fn(|source| {
                ready.iter().any(|event| event.data.u64() == source as u64)
            })),
            Err(Errno::INTR) => Ok([false; SOURCES]),
            Err(error) => Err(error.into()),
        }
    }
}

/// Tells a [`QueueThread`] to return.
pub(super) struct Stop {
    requested: AtomicBool,
    event: Event,
}

impl Stop {
    pub(super) fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    /// Readable once a stop is requested.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.event.fd()
    }
}

/// Holds each answer back until a limit allows it.
pub(super) struct Pace {
    pub(super) limiter: Arc<Limiter>,
    /// What a request costs, if not the bytes of its answer.
    pub(super) fixed_bytes: Option<u64>,
}

/// A thread that serves queues. Dropping this stops it, and waits for it.
pub(super) struct QueueThread {
    stop: Arc<Stop>,
    thread: Option<JoinHandle<()>>,
}

impl QueueThread {
    pub(super) fn spawn(
        threads: &Threads,
        name: String,
        role: Role,
        work: impl FnOnce(&Stop) + Send + 'static,
    ) -> io::Result<Self> {
        let stop = Arc::new(Stop { requested: AtomicBool::new(false), event: Event::new()? });
        let seen_by_thread = Arc::clone(&stop);
        let thread = threads.spawn(name, role, move || work(&seen_by_thread))?;
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Serves a queue whose requests are few. `answer` returns how many bytes it wrote.
    pub(super) fn answering(
        threads: &Threads,
        name: String,
        role: Role,
        mut ring: Ring,
        pace: Option<Pace>,
        answer: impl FnMut(&mut Chain, &QueueCounters) -> u32 + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn(threads, name, role, move |stop| {
            if let Err(error) = sys::catch_panic(|| answer_in_turn(&mut ring, stop, pace, answer)) {
                ring.fail(&error);
            }
        })
    }
}

impl Drop for QueueThread {
    fn drop(&mut self) {
        self.stop.requested.store(true, Ordering::Release);
        self.stop.event.raise();
        // A panic there has been reported already, and the device is going away.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn answer_in_turn(
    ring: &mut Ring,
    stop: &Stop,
    pace: Option<Pace>,
    mut answer: impl FnMut(&mut Chain, &QueueCounters) -> u32,
) -> io::Result<()> {
    let (mut chain, sleeper) = (ring.new_chain(), Sleeper::new()?);
    sleeper.watch(stop.fd(), 0)?;
    sleeper.watch(ring.doorbell(), 1)?;
    while !stop.is_requested() {
        if ring.pop(&mut chain).map_err(io::Error::other)? {
            let arrived = Instant::now();
            let written = answer(&mut chain, ring.counters());
            if let Some(Pace { limiter, fixed_bytes }) = &pace {
                let due = limiter.book(fixed_bytes.unwrap_or(written.into()), arrived);
                ring.counters().throttled.add((due > arrived).into());
                while Instant::now() < due && !stop.is_requested() {
                    sleeper.sleep(Some(due - Instant::now()))?;
                    ring.take_kicks();
                }
            }
            ring.counters().requests.add(1);
            ring.push(&chain, written).and_then(|()| ring.announce()).map_err(io::Error::other)?;
            ring.counters().latency.record(arrived.elapsed());
        } else if !ring.arm_doorbell().map_err(io::Error::other)? {
            sleeper.sleep(None)?;
            ring.take_kicks();
        }
    }
    Ok(())
}
