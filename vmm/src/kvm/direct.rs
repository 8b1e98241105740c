//! What KVM does for real devices.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use kvm_bindings::*;
use kvm_ioctls::DeviceFd;
use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::vfio::{DirectAccess, Group};
use turnstile_sys::{self as sys, Event};

use super::KvmVm;

/// Past those of RAM and of every window that a bus has room for, and within any kernel's 509.
const SLOTS: Range<u32> = 64..509;

/// What the real devices of one VM share.
#[derive(Default)]
pub(super) struct Direct {
    /// Where each memory slot in use starts.
    slots: Mutex<BTreeMap<u32, u64>>,
    /// KVM allows one, which is made for the first group.
    vfio: Mutex<Option<DeviceFd>>,
}

/// A group that KVM has been told of, so that it honours a guest's cache flushes if the group's DMA
/// is not coherent. KVM keeps it open until this is dropped.
pub(crate) struct KnownGroup {
    vm: Arc<KvmVm>,
    group: Arc<Group>,
}

impl DirectAccess for KvmVm {
    unsafe fn map(&self, range: Range<u64>, host: *mut u8) -> io::Result<()> {
        let mut slots = sys::lock(&self.direct.slots);
        let slot =
            { SLOTS }.find(|slot| !slots.contains_key(slot)).ok_or(io::ErrorKind::QuotaExceeded)?;
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: range.start,
            memory_size: range.end - range.start,
            userspace_addr: host as u64,
        };
        // SAFETY: the caller keeps the memory mapped, and KVM refuses a range that overlaps another.
        unsafe { self.fd.set_user_memory_region(region) }?;
        slots.insert(slot, range.start);
        Ok(())
    }

    fn unmap(&self, start: u64) -> io::Result<()> {
        let mut slots = sys::lock(&self.direct.slots);
        let (&slot, _) =
            slots.iter().find(|(_, it)| **it == start).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: a size of 0 deletes the slot.
        unsafe {
            self.fd
                .set_user_memory_region(kvm_userspace_memory_region { slot, ..Default::default() })
        }?;
        slots.remove(&slot);
        Ok(())
    }

    fn attach_level_interrupt(&self, gsi: Gsi, raised: &Event, served: &Event) -> io::Result<()> {
        Ok(self.fd.register_irqfd_with_resample(raised.eventfd(), served.eventfd(), gsi.0)?)
    }
}

impl KnownGroup {
    pub(crate) fn new(vm: &Arc<KvmVm>, group: &Arc<Group>) -> io::Result<Self> {
        vm.tell(KVM_DEV_VFIO_FILE_ADD, group)?;
        Ok(Self { vm: Arc::clone(vm), group: Arc::clone(group) })
    }
}

impl Drop for KnownGroup {
    fn drop(&mut self) {
        // It fails only for one that was never added.
        let _ = self.vm.tell(KVM_DEV_VFIO_FILE_DEL, &self.group);
    }
}

impl KvmVm {
    /// Does `work` while no memory slot comes or goes.
    pub(crate) fn with_fixed_slots<T>(&self, work: impl FnOnce() -> T) -> T {
        let _slots = sys::lock(&self.direct.slots);
        work()
    }

    fn tell(&self, change: u32, group: &Group) -> io::Result<()> {
        let mut vfio = sys::lock(&self.direct.vfio);
        let mut kind =
            kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_VFIO, fd: 0, flags: 0 };
        let device = vfio.take().map_or_else(|| self.fd.create_device(&mut kind), Ok)?;
        let fd = group.as_fd().as_raw_fd();
        let addr = (&raw const fd) as u64;
        let attribute =
            kvm_device_attr { flags: 0, group: KVM_DEV_VFIO_FILE, attr: change.into(), addr };
        Ok(vfio.insert(device).set_device_attr(&attribute)?)
    }
}
