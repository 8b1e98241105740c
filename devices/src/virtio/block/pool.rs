//! Threads for the requests that block: flushes, slow writes, and all that io_uring cannot take.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use turnstile_sys::threads::Role;
use turnstile_sys::{self as sys, Event};

use super::Disk;
use super::request::{Outcome, Request};
use super::stall::SleepDetector;

/// Each queue starts up to this many, as it needs them.
const MAX_THREADS: usize = 16;

pub(super) struct Finished {
    pub(super) request: Box<Request>,
    pub(super) outcome: Outcome,
    /// How long it took, if it stalled.
    pub(super) stall: Option<Duration>,
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Box<Request>>,
    idle_threads: usize,
    closed: bool,
}

struct Shared {
    disk: Arc<Disk>,
    write_through: bool,
    jobs: Mutex<Jobs>,
    job_added: Condvar,
    finished: Mutex<VecDeque<Finished>>,
    /// Mirrors `finished`, so that the queue's thread can spin without the lock.
    any_finished: AtomicBool,
    wake: Arc<Event>,
}

impl Shared {
    fn run(&self, request: Box<Request>) {
        let (mut sleeps, start) = (SleepDetector::from_now(), Instant::now());
        let outcome = sys::catch_panic(|| request.execute(&self.disk, self.write_through, &mut 0));
        let stall = Some(start.elapsed()).filter(|took| sleeps.stalled(request.data_len(), *took));
        let mut finished = sys::lock(&self.finished);
        finished.push_back(Finished { request, outcome, stall });
        let already_told = self.any_finished.swap(true, Ordering::SeqCst);
        drop(finished);
        if !already_told {
            self.wake.raise();
        }
    }

    fn next_job(&self) -> Option<Box<Request>> {
        let mut jobs = sys::lock(&self.jobs);
        jobs.idle_threads += 1;
        let mut jobs = (self.job_added)
            .wait_while(jobs, |jobs| jobs.waiting.is_empty() && !jobs.closed)
            .unwrap_or_else(PoisonError::into_inner);
        jobs.idle_threads -= 1;
        if jobs.closed { None } else { jobs.waiting.pop_front() }
    }
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    /// Raises `wake` when [`Self::has_finished`] turns true.
    pub(super) fn new(disk: Arc<Disk>, write_through: bool, wake: Arc<Event>) -> Self {
        let shared = Shared {
            disk,
            write_through,
            jobs: Mutex::default(),
            job_added: Condvar::new(),
            finished: Mutex::default(),
            any_finished: AtomicBool::new(false),
            wake,
        };
        Self { shared: Arc::new(shared), threads: Vec::new() }
    }

    pub(super) fn submit(&mut self, request: Box<Request>) {
        let all_busy = {
            let jobs = sys::lock(&self.shared.jobs);
            jobs.waiting.len() >= jobs.idle_threads
        };
        if all_busy && self.threads.len() < MAX_THREADS {
            self.grow();
        }
        if self.threads.is_empty() {
            // The host has no thread to give. Late is better than never.
            return self.shared.run(request);
        }
        sys::lock(&self.shared.jobs).waiting.push_back(request);
        self.shared.job_added.notify_one();
    }

    pub(super) fn has_finished(&self) -> bool {
        self.shared.any_finished.load(Ordering::SeqCst)
    }

    pub(super) fn take_finished(&mut self) -> Option<Finished> {
        if !self.has_finished() {
            return None;
        }
        let mut finished = sys::lock(&self.shared.finished);
        self.shared.any_finished.store(finished.len() > 1, Ordering::SeqCst);
        finished.pop_front()
    }

    fn grow(&mut self) {
        let shared = Arc::clone(&self.shared);
        let name = format!("{}-io", shared.disk.options.name);
        let thread = self.shared.disk.threads.spawn(name, Role::Storage, move || {
            while let Some(request) = shared.next_job() {
                shared.run(request);
            }
        });
        self.threads.extend(thread);
    }
}

impl Drop for Pool {
    /// Waits for the requests that have started, and forgets the others.
    fn drop(&mut self) {
        sys::lock(&self.shared.jobs).closed = true;
        self.shared.job_added.notify_all();
        for thread in self.threads.drain(..) {
            // A panic there has been reported already, and there is nobody left to answer.
            let _ = thread.join();
        }
    }
}
