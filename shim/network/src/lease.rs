//! Descriptors that other threads use, and that must not keep a namespace alive after its guest.

use std::fmt::Debug;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use turnstile_sys::{Event, lock};

/// Grants leases, and revokes them all when it is dropped.
#[derive(Debug)]
pub(crate) struct Leases {
    revoked: Arc<Event>,
    slots: Mutex<Vec<Weak<dyn Revoke>>>,
}

/// A value that goes when either this or its [`Leases`] is dropped.
#[derive(Debug)]
pub(crate) struct Lease<T> {
    revoked: Arc<Event>,
    slot: Arc<Slot<T>>,
}

type Slot<T> = Mutex<Option<Arc<T>>>;

trait Revoke: Debug + Send + Sync {
    fn revoke(&self);
}

impl<T: Debug + Send + Sync> Revoke for Slot<T> {
    fn revoke(&self) {
        *lock(self) = None;
    }
}

impl Leases {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { revoked: Arc::new(Event::new()?), slots: Mutex::default() })
    }

    pub(crate) fn grant<T: Debug + Send + Sync + 'static>(&self, value: T) -> Lease<T> {
        let slot = Arc::new(Mutex::new(Some(Arc::new(value))));
        let mut slots = lock(&self.slots);
        slots.retain(|slot| slot.strong_count() > 0);
        slots.push(Arc::<Slot<T>>::downgrade(&slot));
        Lease { revoked: self.revoked.clone(), slot }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        for slot in lock(&self.slots).iter().filter_map(Weak::upgrade) {
            slot.revoke();
        }
        self.revoked.raise();
    }
}

impl<T> Lease<T> {
    /// The value, unless it is revoked. Whoever blocks with it must also poll [`Self::revoked`].
    pub(crate) fn get(&self) -> Option<Arc<T>> {
        lock(&self.slot).clone()
    }

    /// A descriptor that becomes readable when the lease is revoked, and stays so.
    pub(crate) fn revoked(&self) -> BorrowedFd<'_> {
        self.revoked.fd()
    }
}
