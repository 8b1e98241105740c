//! Free page hinting (5.5.6.5), without its race.
//!
//! A driver need not wait for the answer to a hint: Linux's shrinker takes hinted pages back
//! whenever memory is short, so a device that discards them later may destroy new data. But Linux
//! rings the doorbell for a block before it shows that block to its shrinker. So a hint is
//! discarded by the vCPU that rings for it, before that vCPU runs on, or else not at all.

use std::io;
use std::sync::{Arc, Mutex};

use turnstile_sys as sys;

use super::Status;
use super::pages::Reclaimer;
use crate::notifier::{KickHandler, Notifier};
use crate::virtio::signals::Source;
use crate::virtio::{BrokenRing, Chain, Ring};

/// Has the vCPUs serve the hinting queue, until this is stopped or dropped.
pub(super) struct HintService {
    notifier: Arc<Notifier>,
    queue: Arc<Mutex<Option<HintQueue>>>,
}

impl HintService {
    pub(super) fn start(ring: Ring, reclaimer: Reclaimer, status: Arc<Mutex<Status>>) -> Self {
        let notifier = Arc::clone(ring.notifier());
        let chain = ring.new_chain();
        let queue = HintQueue { ring, chain, reclaimer, status, is_broken: false };
        let queue = Arc::new(Mutex::new(Some(queue)));
        notifier.set_handler(Some(Arc::clone(&queue) as _));
        // The doorbells of the hints that are here already have been missed.
        if let Some(queue) = &mut *sys::lock(&queue) {
            queue.serve(false);
        }
        Self { notifier, queue }
    }

    pub(super) fn stop(self) -> Option<Ring> {
        Some(sys::lock(&self.queue).take()?.ring)
    }
}

impl Drop for HintService {
    fn drop(&mut self) {
        self.notifier.set_handler(None);
    }
}

impl KickHandler for Mutex<Option<HintQueue>> {
    fn serve(&self) -> bool {
        if let Some(queue) = &mut *sys::lock(self) {
            queue.ring.counters().notifications.add(1);
            queue.serve(true);
        }
        true
    }
}

struct HintQueue {
    ring: Ring,
    chain: Chain,
    reclaimer: Reclaimer,
    status: Arc<Mutex<Status>>,
    is_broken: bool,
}

impl HintQueue {
    /// `is_in_doorbell` says that the driver is held up in the doorbell of its newest request.
    fn serve(&mut self, is_in_doorbell: bool) {
        if !self.is_broken
            && let Err(error) = self.answer_all(is_in_doorbell)
        {
            self.is_broken = true;
            sys::lock(&self.status).counts.queue_failures += 1;
            self.ring.fail(&error);
        }
    }

    fn answer_all(&mut self, is_in_doorbell: bool) -> Result<(), BrokenRing> {
        // A driver that refills its queue without end must not keep this thread.
        for _ in 0..2 * self.ring.size() {
            if self.ring.pop(&mut self.chain)? {
                self.answer(is_in_doorbell && !self.ring.has_work());
                self.ring.counters().requests.add(1);
                self.ring.push(&self.chain, 0)?;
            }
            if !self.ring.arm_doorbell() {
                self.ring.announce();
                return Ok(());
            }
        }
        self.ring.arm_doorbell_after(self.ring.available().saturating_add(1));
        self.ring.announce();
        Ok(())
    }

    /// Holds the status meanwhile, so that no page is discarded once the driver can read DONE.
    fn answer(&mut self, may_discard: bool) {
        let mut status = sys::lock(&self.status);
        let Status { hinting: Some(hinting), counts, .. } = &mut *status else { return };
        if let Some(id) = self.chain.readable.take_front()
            && hinting.receive(u32::from_le_bytes(id))
        {
            self.ring.signals().raise(Source::Config);
        }
        let has_stray_buffer = self.chain.has_stray_buffer();
        if !hinting.is_running() || (self.chain.writable.is_empty() && !has_stray_buffer) {
            return;
        }
        let freed = if has_stray_buffer {
            Err(io::Error::other("a buffer lies outside the guest's memory"))
        } else if may_discard {
            self.reclaimer.report(&self.chain.writable)
        } else {
            Ok(0)
        };
        counts.hints.record(&freed);
        match freed {
            Ok(bytes) => self.ring.counters().bytes_written.add(bytes),
            Err(error) => self.ring.counters().record_error(&error),
        }
    }
}
