//! Starts and stops the thread of one queue.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use turnstile_sys::threads::Role;
use turnstile_sys::{self as sys, Event};

use super::Disk;
use super::worker::Worker;
use crate::virtio::Ring;

/// What a worker is told.
pub(super) struct Orders {
    pub(super) stop: AtomicBool,
    /// With `stop`: it is to answer what it has taken, and to leave its ring for another.
    pub(super) hand_over: AtomicBool,
    pub(super) wake: Arc<Event>,
    ring: Mutex<Option<Ring>>,
}

/// Stops the thread when dropped, and waits for its I/O.
pub(super) struct WorkerHandle {
    orders: Arc<Orders>,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    pub(super) fn spawn(ring: Ring, disk: &Arc<Disk>, write_through: bool) -> io::Result<Self> {
        let (stop, hand_over, wake) = (false.into(), false.into(), Arc::new(Event::new()?));
        let orders = Arc::new(Orders { stop, hand_over, wake, ring: Mutex::default() });
        let name = format!("{}-q{}", disk.options.name, ring.index());
        let own = Arc::clone(&orders);
        let mut worker = Worker::new(ring, Arc::clone(disk), write_through, Arc::clone(&own))?;
        let thread = disk.threads.spawn(name, Role::Storage, move || {
            match sys::catch_panic(|| worker.run()) {
                Ok(()) => *sys::lock(&own.ring) = Some(worker.into_ring()),
                Err(fault) => worker.into_ring().fail(&fault),
            }
        })?;
        Ok(Self { orders, thread: Some(thread) })
    }

    /// Returns the ring, unless that is broken.
    pub(super) fn hand_over(self) -> Option<Ring> {
        let orders = Arc::clone(&self.orders);
        orders.hand_over.store(true, Ordering::SeqCst);
        drop(self);
        sys::lock(&orders.ring).take()
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.orders.stop.store(true, Ordering::SeqCst);
        self.orders.wake.raise();
        // A panic there has been reported already, and the device is going away.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
