//! The thread that serves one queue.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use turnstile_devices::virtio::Poller;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Chain;
use super::helpers::Helpers;
use super::memory::Memory;
use super::waiting::Waiting;
use crate::fuse::{Attempt, Dispatcher, Handler};

/// While more requests wait, replies share an interrupt for this long.
const BATCH: Duration = Duration::from_micros(100);

/// All that a queue needs to run.
pub(super) struct Ring {
    pub index: usize,
    pub queue: Queue,
    pub memory: Arc<Memory>,
    pub kick: Arc<File>,
    pub call: Option<Arc<File>>,
    pub error: Option<Arc<File>>,
    pub poll: bool,
}

pub(super) struct Running {
    thread: JoinHandle<u16>,
    stopping: Arc<AtomicBool>,
    wake: Arc<EventFd>,
}

impl Running {
    pub fn start(ring: Ring, dispatcher: &Arc<Dispatcher>) -> io::Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let wake = Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?);
        let builder = thread::Builder::new().name(format!("queue{}", ring.index));
        let worker = Worker {
            chain: Chain::new(&ring.memory),
            handler: Handler::new(dispatcher.clone(), ring.index)?,
            helpers: Helpers::new(dispatcher.clone(), ring.index, wake.clone()),
            waiting: Waiting::new(ring.queue.size()),
            stopping: stopping.clone(),
            wake: wake.clone(),
            unannounced: false,
            ring,
        };
        Ok(Self { thread: builder.spawn(|| worker.run())?, stopping, wake })
    }

    /// Answers what was taken off the queue, and returns the index of the next request.
    pub fn stop(self) -> io::Result<u16> {
        self.stopping.store(true, Ordering::Relaxed);
        self.wake.write(1)?;
        self.thread.join().map_err(|_| io::Error::other("a queue's thread failed"))
    }
}

/// The guest or the frontend has left the queue unusable.
struct Broken;

impl From<virtio_queue::Error> for Broken {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

struct Worker {
    ring: Ring,
    chain: Chain,
    handler: Handler,
    helpers: Helpers,
    waiting: Waiting,
    stopping: Arc<AtomicBool>,
    wake: Arc<EventFd>,
    unannounced: bool,
}

impl Worker {
    fn run(mut self) -> u16 {
        if self.serve_until_stopped().is_err() {
            signal(self.ring.error.as_deref());
        }
        while let Some((head, written)) = self.helpers.await_one() {
            let _ = self.complete(head, written);
        }
        while let Some((head, written)) = self.waiting.refuse_one(&self.handler) {
            let _ = self.complete(head, written);
        }
        let _ = self.announce();
        self.ring.queue.next_avail()
    }

    fn serve_until_stopped(&mut self) -> Result<(), Broken> {
        let memory = self.ring.memory.clone();
        let ram = &memory.ram;
        if !self.ring.queue.is_valid(ram) {
            return Err(Broken);
        }
        let used = self.ring.queue.used_idx(ram, Ordering::Acquire)?;
        self.ring.queue.set_next_used(used.0);
        let mut poller = Poller::default();
        self.ring.queue.disable_notification(ram)?;
        while !self.stopping.load(Ordering::Relaxed) {
            let served = self.serve_batch()?;
            if self.has_work()
                || served && self.ring.poll && poller.spin(&mut Instant::now(), || self.has_work())
            {
                continue;
            }
            // 2.7.10: ask for a kick, then look once more.
            if !self.ring.queue.enable_notification(ram)? {
                self.sleep()?;
                poller.woke(Instant::now());
            }
            self.ring.queue.disable_notification(ram)?;
        }
        Ok(())
    }

    /// Returns whether the guest got a reply, after which it may well ask again.
    fn serve_batch(&mut self) -> Result<bool, Broken> {
        let start = Instant::now();
        let mut now = start;
        while now - start < BATCH && self.take_request()? {
            match self.handler.try_serve(&mut self.chain, &mut now) {
                Attempt::Done(written) => self.complete(self.chain.head, written)?,
                Attempt::Blocked(request) => {
                    let chain = self.take_chain();
                    if let Some((head, written)) = self.waiting.add(&self.handler, chain, request) {
                        self.complete(head, written)?;
                    }
                    now = Instant::now();
                }
                Attempt::Slow if self.helpers.hire() => {
                    let chain = self.take_chain();
                    self.helpers.submit(chain, now);
                    now = Instant::now();
                }
                Attempt::Slow => {
                    let written = self.handler.serve(&mut self.chain, now);
                    self.complete(self.chain.head, written)?;
                    now = Instant::now();
                }
            }
        }
        while let Some((head, written)) = self.helpers.collect() {
            self.complete(head, written)?;
        }
        for (head, written) in self.waiting.retry(&self.handler) {
            self.complete(head, written)?;
        }
        let served = self.unannounced;
        self.announce()?;
        Ok(served)
    }

    /// For a request that will be answered later.
    fn take_chain(&mut self) -> Chain {
        std::mem::replace(&mut self.chain, Chain::new(&self.ring.memory))
    }

    fn has_work(&self) -> bool {
        let Ring { queue, memory, .. } = &self.ring;
        !queue.avail_idx(&memory.ram, Ordering::Relaxed).is_ok_and(|i| i.0 == queue.next_avail())
    }

    fn take_request(&mut self) -> Result<bool, Broken> {
        let Ring { queue, memory, .. } = &mut self.ring;
        let Some(descriptors) = queue.iter(&memory.ram)?.next() else { return Ok(false) };
        // Offering descriptors that are in flight would pile up work without bound.
        if queue.next_avail().wrapping_sub(queue.next_used()) > queue.size() {
            return Err(Broken);
        }
        self.chain.fill(descriptors.head_index(), descriptors);
        Ok(true)
    }

    fn complete(&mut self, head: u16, written: u32) -> Result<(), Broken> {
        self.unannounced = true;
        Ok(self.ring.queue.add_used(&self.ring.memory.ram, head, written)?)
    }

    /// One interrupt for all replies since the last, if the driver wants it (2.7.7).
    fn announce(&mut self) -> Result<(), Broken> {
        let Ring { queue, memory, call, .. } = &mut self.ring;
        if !std::mem::take(&mut self.unannounced) || !queue.needs_notification(&memory.ram)? {
            return Ok(());
        }
        // virtio-queue looks at the event index, but never at the flag.
        let flags = memory.ram.load::<u16>(GuestAddress(queue.avail_ring()), Ordering::Relaxed);
        let declined = u32::from(flags.map_err(|_| Broken)?) & VRING_AVAIL_F_NO_INTERRUPT != 0;
        if queue.event_idx_enabled() || !declined {
            signal(call.as_deref());
        }
        Ok(())
    }

    fn sleep(&self) -> Result<(), Broken> {
        // SAFETY: `self.wake` stays open during this call.
        let wake = unsafe { BorrowedFd::borrow_raw(self.wake.as_raw_fd()) };
        let mut events =
            [PollFd::new(&self.ring.kick, PollFlags::IN), PollFd::new(&wake, PollFlags::IN)];
        let timeout = self.waiting.timeout().and_then(|timeout| Timespec::try_from(timeout).ok());
        if rustix::event::poll(&mut events, timeout.as_ref())
            .is_err_and(|errno| errno != Errno::INTR)
        {
            return Err(Broken);
        }
        let [kicked, woken] = events.map(|event| !event.revents().is_empty());
        if woken {
            let _ = self.wake.read();
        }
        match kicked.then(|| (&*self.ring.kick).read(&mut [0; 8])) {
            Some(Ok(0)) => Err(Broken),
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => Err(Broken),
            _ => Ok(()),
        }
    }
}

fn signal(event: Option<&File>) {
    if let Some(mut event) = event {
        let _ = event.write(&1u64.to_ne_bytes());
    }
}
