//! What KVM does for passed-through devices.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use kvm_bindings::*;
use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::vfio::DirectAccess;
use turnstile_sys::{self as sys, Event};

use super::vm::KvmVm;

/// A group's file or a device's cdev that KVM has been told of, so that it honours a guest's cache
/// flushes if the DMA is not coherent. The file stays open until this is dropped.
pub(crate) struct KnownFile {
    vm: Arc<KvmVm>,
    file: OwnedFd,
}

impl DirectAccess for KvmVm {
    unsafe fn map(&self, range: Range<u64>, host: *mut u8) -> io::Result<()> {
        // SAFETY: the caller keeps the memory mapped.
        unsafe { sys::lock(&self.slots).add(&self.fd, range, host, 0, None) }
    }

    fn unmap(&self, start: u64) -> io::Result<()> {
        self.remove_slot(start)
    }

    fn attach_level_interrupt(&self, gsi: Gsi, raised: &Event, served: &Event) -> io::Result<()> {
        Ok(self.fd.register_irqfd_with_resample(raised.eventfd(), served.eventfd(), gsi.0)?)
    }
}

impl KnownFile {
    pub(crate) fn new(vm: &Arc<KvmVm>, file: BorrowedFd<'_>) -> io::Result<Self> {
        let file = file.try_clone_to_owned()?;
        vm.change_files(KVM_DEV_VFIO_FILE_ADD, &file)?;
        Ok(Self { vm: Arc::clone(vm), file })
    }
}

impl Drop for KnownFile {
    fn drop(&mut self) {
        // This fails only for a file that was never added.
        let _ = self.vm.change_files(KVM_DEV_VFIO_FILE_DEL, &self.file);
    }
}

impl KvmVm {
    fn change_files(&self, change: u32, file: &OwnedFd) -> io::Result<()> {
        let mut vfio = sys::lock(&self.vfio_device);
        let mut kind =
            kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_VFIO, fd: 0, flags: 0 };
        let device = vfio.take().map_or_else(|| self.fd.create_device(&mut kind), Ok)?;
        let fd = file.as_raw_fd();
        let addr = (&raw const fd) as u64;
        let attribute =
            kvm_device_attr { flags: 0, group: KVM_DEV_VFIO_FILE, attr: change.into(), addr };
        Ok(vfio.insert(device).set_device_attr(&attribute)?)
    }
}
