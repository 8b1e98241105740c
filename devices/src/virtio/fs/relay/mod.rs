//! Copies requests between a guest whose memory is private and a server that cannot map it.
//!
//! A clone's memory is a private mapping of its snapshot. So the server gets a small file in its
//! place, with a shadow of each queue and bounce buffers for the requests.

mod bounce;
mod queue;
mod shadow;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use queue::RelayedQueue;
use rustix::fs::{MemfdFlags, SealFlags};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use crate::GuestRam;
use crate::virtio::vhost_user::Session;
use crate::virtio::{EpollWaiter, Features, Poller, QueueThread, Ring, Spawner, StopSignal};

/// The part of the file that one queue has. Only what is used takes memory.
const BYTES_PER_QUEUE: usize = 8 << 20;

const SHADOW_FEATURES: Features =
    Features(0).with(VIRTIO_F_VERSION_1).with(VIRTIO_RING_F_INDIRECT_DESC);

pub(super) struct Relay {
    /// What the server takes for the guest's memory.
    memory: GuestRam,
    spawner: Spawner,
    polls: bool,
    thread: Option<QueueThread<Vec<(Ring, RelayedQueue)>>>,
    /// The server's end of each shadow queue.
    server_rings: Vec<Ring>,
    /// The queues of a suspended device, with the requests that wait for a lock.
    suspended: Vec<RelayedQueue>,
}

impl Relay {
    pub(super) fn new(queue_count: usize, spawner: Spawner, polls: bool) -> io::Result<Self> {
        let len = queue_count * BYTES_PER_QUEUE;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("bounce buffers", flags)?);
        file.set_len(len as u64)?;
        // A server that could shrink the file would crash this process.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let region = (GuestAddress(0), len, Some(FileOffset::new(file, 0)));
        let memory = GuestMemoryMmap::from_ranges_with_files([region]).map_err(io::Error::other)?;
        Ok(Self {
            memory: GuestRam::new(memory, Vec::new(), Vec::new()),
            spawner,
            polls,
            thread: None,
            server_rings: Vec::new(),
            suspended: Vec::new(),
        })
    }

    pub(super) fn memory(&self) -> &GuestRam {
        &self.memory
    }

    /// The server raises `broken` if it cannot go on with a queue.
    pub(super) fn start(
        &mut self,
        session: &mut Session,
        rings: Vec<Ring>,
        broken: &turnstile_sys::Event,
    ) -> io::Result<()> {
        let mut queues = std::mem::take(&mut self.suspended);
        if queues.is_empty() {
            self.server_rings.clear();
            for ring in &rings {
                let (queue, server_ring) = RelayedQueue::new(ring, &self.memory)?;
                queues.push(queue);
                self.server_rings.push(server_ring);
            }
        }
        session.start(SHADOW_FEATURES, &self.server_rings, &self.memory, broken)?;

        let waiter = EpollWaiter::new()?;
        let polls = self.polls;
        let mut queues: Vec<_> = rings.into_iter().zip(queues).collect();
        self.thread = Some(QueueThread::spawn(&self.spawner, move |stop| {
            if let Err(error) = serve(&mut queues, &waiter, polls, stop)
                && let Some((ring, _)) = queues.first()
            {
                ring.fail(&error);
            }
            queues
        })?);
        Ok(())
    }

    /// Leaves the guest's rings as a server that had them itself would, and returns them.
    pub(super) fn suspend(
        &mut self,
        session: &mut Session,
        timeout: Duration,
    ) -> io::Result<Vec<Ring>> {
        let Some(thread) = self.thread.take() else { return Ok(Vec::new()) };
        let queues = thread.suspend().ok_or_else(|| io::Error::other("the relay has panicked"))?;
        session.stop(&mut self.server_rings, timeout)?;
        let mut rings = Vec::new();
        for ((mut ring, mut queue), server_ring) in queues.into_iter().zip(&self.server_rings) {
            if let Err(error) = queue.settle(&mut ring, server_ring.next_available()) {
                ring.fail(&error);
            }
            rings.push(ring);
            self.suspended.push(queue);
        }
        Ok(rings)
    }

    pub(super) fn reset(&mut self, session: &mut Session, timeout: Duration) -> io::Result<()> {
        self.thread = None;
        self.suspended.clear();
        session.stop(&mut std::mem::take(&mut self.server_rings), timeout)
    }
}

/// One thread serves all queues, so that the guest needs no doorbell for a `FUSE_FORGET` between
/// two requests.
fn serve(
    queues: &mut [(Ring, RelayedQueue)],
    waiter: &EpollWaiter,
    polls: bool,
    stop: &StopSignal,
) -> io::Result<()> {
    waiter.watch_edges(stop.waker().fd(), 0)?;
    for (ring, queue) in &*queues {
        queue.mark_dirty(ring);
        waiter.watch_edges(ring.doorbell(), 0)?;
        waiter.watch_edges(queue.shadow.interrupt(), 0)?;
    }
    let mut poller = Poller::default();
    while !stop.is_requested() {
        for (ring, queue) in &mut *queues {
            ring.silence_doorbell();
            queue.shadow.want_interrupts(false);
            queue.return_replies(ring)?;
            queue.forward_requests(ring)?;
        }
        let has_work = || queues.iter().any(|(ring, queue)| queue.has_work(ring));
        if has_work() || (polls && poller.spin(&mut Instant::now(), has_work)) {
            continue;
        }
        for (ring, queue) in &mut *queues {
            ring.arm_doorbell();
            queue.shadow.want_interrupts(true);
        }
        if !queues.iter().any(|(ring, queue)| queue.has_work(ring)) {
            waiter.sleep(None)?;
            poller.woke(Instant::now());
        }
    }
    Ok(())
}
