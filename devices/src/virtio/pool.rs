//! Threads for the requests that block, so that the rest of their queue does not wait for them.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use turnstile_sys::{self as sys, Event};

use super::thread::Spawner;

/// Each pool starts up to this many threads, as it needs them.
const MAX_THREADS: usize = 16;

/// One queue's background threads, which turn each `Job` into a `Done`. Dropping the pool waits
/// for the jobs that have started, and forgets the others.
pub struct IoPool<Job, Done> {
    shared: Arc<Shared<Job, Done>>,
    spawner: Spawner,
    threads: Vec<JoinHandle<()>>,
    /// Jobs that were submitted, and whose results have not been taken.
    in_flight: usize,
}

struct Shared<Job, Done> {
    jobs: Mutex<Jobs<Job>>,
    job_added: Condvar,
    finished: Mutex<VecDeque<Done>>,
    /// Mirrors `finished`, so that the queue's thread can spin without the lock.
    any_finished: AtomicBool,
    waker: Arc<Event>,
}

struct Jobs<Job> {
    waiting: VecDeque<Job>,
    idle_threads: usize,
    closed: bool,
}

impl<Job: Send + 'static, Done: Send + 'static> IoPool<Job, Done> {
    /// The pool raises `waker` whenever [`Self::has_finished`] turns true.
    pub fn new(spawner: Spawner, waker: Arc<Event>) -> Self {
        let shared = Shared {
            jobs: Mutex::new(Jobs { waiting: VecDeque::new(), idle_threads: 0, closed: false }),
            job_added: Condvar::new(),
            finished: Mutex::default(),
            any_finished: AtomicBool::new(false),
            waker,
        };
        Self { shared: Arc::new(shared), spawner, threads: Vec::new(), in_flight: 0 }
    }

    /// Queues `job`, or gives it back if the host has no thread for it. When all threads are busy,
    /// `new_runner` makes the function with which one more will run its jobs.
    pub fn submit<Runner: FnMut(Job) -> Done + Send + 'static>(
        &mut self,
        job: Job,
        new_runner: impl FnOnce() -> io::Result<Runner>,
    ) -> Result<(), Job> {
        let all_busy = {
            let jobs = sys::lock(&self.shared.jobs);
            jobs.waiting.len() >= jobs.idle_threads
        };
        if all_busy && self.threads.len() < MAX_THREADS {
            let shared = Arc::clone(&self.shared);
            match new_runner().and_then(|runner| self.spawner.spawn(move || shared.work(runner))) {
                Ok(thread) => self.threads.push(thread),
                Err(_) if self.threads.is_empty() => return Err(job),
                // The job waits for one of the threads that exist.
                Err(_) => {}
            }
        }
        self.in_flight += 1;
        sys::lock(&self.shared.jobs).waiting.push_back(job);
        self.shared.job_added.notify_one();
        Ok(())
    }

    /// Whether [`Self::take_finished`] has a result. Cheap enough to spin on.
    pub fn has_finished(&self) -> bool {
        self.shared.any_finished.load(Ordering::SeqCst)
    }

    /// The oldest result, if there is one.
    pub fn take_finished(&mut self) -> Option<Done> {
        if !self.has_finished() {
            return None;
        }
        self.in_flight -= 1;
        let mut finished = sys::lock(&self.shared.finished);
        self.shared.any_finished.store(finished.len() > 1, Ordering::SeqCst);
        finished.pop_front()
    }

    /// Waits for the oldest result, unless no job is in flight. This takes the pool's waker.
    pub fn wait_finished(&mut self) -> Option<Done> {
        while self.in_flight > 0 && !self.has_finished() {
            // After a failure the loop looks again.
            let _ = sys::wait_readable([self.shared.waker.fd()], None);
            self.shared.waker.take();
        }
        self.take_finished()
    }
}

impl<Job, Done> Shared<Job, Done> {
    fn work(&self, mut run: impl FnMut(Job) -> Done) {
        while let Some(job) = self.next_job() {
            let done = run(job);
            let mut finished = sys::lock(&self.finished);
            finished.push_back(done);
            let is_first = !self.any_finished.swap(true, Ordering::SeqCst);
            drop(finished);
            if is_first {
                self.waker.raise();
            }
        }
    }

    fn next_job(&self) -> Option<Job> {
        let mut jobs = sys::lock(&self.jobs);
        jobs.idle_threads += 1;
        let mut jobs = (self.job_added)
            .wait_while(jobs, |jobs| jobs.waiting.is_empty() && !jobs.closed)
            .unwrap_or_else(PoisonError::into_inner);
        jobs.idle_threads -= 1;
        if jobs.closed { None } else { jobs.waiting.pop_front() }
    }
}

impl<Job, Done> Drop for IoPool<Job, Done> {
    fn drop(&mut self) {
        sys::lock(&self.shared.jobs).closed = true;
        self.shared.job_added.notify_all();
        for thread in self.threads.drain(..) {
            // The panic hook has reported a panic already, and there is nobody left to answer.
            let _ = thread.join();
        }
    }
}
