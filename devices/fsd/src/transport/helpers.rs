//! Threads for requests that wait for the disk, so that the rest of their queue does not.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use vmm_sys_util::eventfd::EventFd;

use super::Chain;
use crate::fuse::{Dispatcher, Handler};

/// For each queue. They are started when all that exist are busy.
const MAX_THREADS: usize = 16;

/// A request, and when it left its queue.
type Job = (Chain, Instant);

/// A request's head, and the length of its reply.
type Done = (u16, u32);

pub(super) struct Helpers {
    jobs: Sender<Job>,
    done: Receiver<Done>,
    desk: Arc<Desk>,
    threads: usize,
    in_flight: usize,
}

struct Desk {
    jobs: Mutex<Receiver<Job>>,
    done: Sender<Done>,
    wake: Arc<EventFd>,
    dispatcher: Arc<Dispatcher>,
    queue: usize,
}

impl Helpers {
    /// `wake` is signalled whenever there is something to collect.
    pub fn new(dispatcher: Arc<Dispatcher>, queue: usize, wake: Arc<EventFd>) -> Self {
        let ((jobs, inbox), (outbox, done)) = (mpsc::channel(), mpsc::channel());
        let desk = Desk { jobs: Mutex::new(inbox), done: outbox, wake, dispatcher, queue };
        Self { jobs, done, desk: Arc::new(desk), threads: 0, in_flight: 0 }
    }

    /// Whether there is a thread to take one more request, now or later.
    pub fn hire(&mut self) -> bool {
        if self.in_flight >= self.threads
            && self.threads < MAX_THREADS
            && let Ok(handler) = Handler::new(self.desk.dispatcher.clone(), self.desk.queue)
        {
            let desk = self.desk.clone();
            let builder = thread::Builder::new().name(format!("queue{}-io", desk.queue));
            self.threads += usize::from(builder.spawn(move || desk.work(handler)).is_ok());
        }
        self.threads > 0
    }

    pub fn submit(&mut self, chain: Chain, since: Instant) {
        self.in_flight += usize::from(self.jobs.send((chain, since)).is_ok());
    }

    pub fn collect(&mut self) -> Option<Done> {
        let done = (self.in_flight > 0).then(|| self.done.try_recv().ok())??;
        self.in_flight -= 1;
        Some(done)
    }

    /// Waits for a request, unless none is left.
    pub fn await_one(&mut self) -> Option<Done> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        self.done.recv().ok()
    }
}

impl Desk {
    fn work(&self, mut handler: Handler) {
        while let Some((mut chain, since)) = self.next_job() {
            let written = handler.serve(&mut chain, since);
            let _ = self.done.send((chain.head, written));
            let _ = self.wake.write(1);
        }
    }

    fn next_job(&self) -> Option<Job> {
        self.jobs.lock().ok()?.recv().ok()
    }
}
