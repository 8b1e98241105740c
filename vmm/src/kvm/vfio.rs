//! What KVM does for passed-through devices.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use kvm_bindings::*;
use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::vfio::{DirectAccess, Group};
use turnstile_sys::{self as sys, Event};

use super::vm::{KvmVm, set_memory_slot};

/// The memory slots for BARs: past those of RAM and of all windows, and within any kernel's 509.
const SLOTS: Range<u32> = 64..509;

/// A group that KVM has been told of, so that it honours a guest's cache flushes if the group's DMA
/// is not coherent. KVM keeps it open until this is dropped.
pub(crate) struct KnownGroup {
    vm: Arc<KvmVm>,
    group: Arc<Group>,
}

impl DirectAccess for KvmVm {
    unsafe fn map(&self, range: Range<u64>, host: *mut u8) -> io::Result<()> {
        let mut slots = sys::lock(&self.bar_slots);
        let slot =
            { SLOTS }.find(|slot| !slots.contains_key(slot)).ok_or(io::ErrorKind::QuotaExceeded)?;
        // SAFETY: the caller keeps the memory mapped.
        unsafe { set_memory_slot(&self.fd, slot, range.clone(), host, 0) }?;
        slots.insert(slot, range.start);
        Ok(())
    }

    fn unmap(&self, start: u64) -> io::Result<()> {
        let mut slots = sys::lock(&self.bar_slots);
        let (&slot, _) =
            slots.iter().find(|(_, it)| **it == start).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the call gives the guest no memory.
        unsafe { set_memory_slot(&self.fd, slot, 0..0, std::ptr::null_mut(), 0) }?;
        slots.remove(&slot);
        Ok(())
    }

    fn attach_level_interrupt(&self, gsi: Gsi, raised: &Event, served: &Event) -> io::Result<()> {
        Ok(self.fd.register_irqfd_with_resample(raised.eventfd(), served.eventfd(), gsi.0)?)
    }
}

impl KnownGroup {
    pub(crate) fn new(vm: &Arc<KvmVm>, group: &Arc<Group>) -> io::Result<Self> {
        vm.change_groups(KVM_DEV_VFIO_FILE_ADD, group)?;
        Ok(Self { vm: Arc::clone(vm), group: Arc::clone(group) })
    }
}

impl Drop for KnownGroup {
    fn drop(&mut self) {
        // This fails only for a group that was never added.
        let _ = self.vm.change_groups(KVM_DEV_VFIO_FILE_DEL, &self.group);
    }
}

impl KvmVm {
    fn change_groups(&self, change: u32, group: &Group) -> io::Result<()> {
        let mut vfio = sys::lock(&self.vfio_device);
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
