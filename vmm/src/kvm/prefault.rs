//! Has KVM map pages before the guest touches them, which saves it an exit for each.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use turnstile_devices::window::Prefault;
use turnstile_sys as sys;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::vm::KvmVm;
use crate::arch::PageTableReset;

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// Has KVM map every page of `range`, where it can: from Linux 6.11 on, with nested paging.
pub(crate) fn prefault_for_guest(range: Range<u64>, vcpu: &VcpuFd) -> io::Result<()> {
    let mut rest = kvm_pre_fault_memory {
        gpa: range.start,
        size: range.end - range.start,
        ..Default::default()
    };
    while rest.size > 0 {
        // SAFETY: KVM reads and updates one `kvm_pre_fault_memory`.
        if unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut rest) } != 0 {
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN) => {}
                Some(libc::EINVAL | libc::ENOTTY | libc::EOPNOTSUPP) => return Ok(()),
                _ => return Err(error),
            }
        }
    }
    Ok(())
}

fn can_prefault(vm: &KvmVm) -> bool {
    vm.fd.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0
}

/// Maps pages for a guest that is running.
///
/// KVM does that only for a vCPU which is out of the guest, so there is a spare one that never enters it. The
/// guest is not told of it, and all vCPUs share their nested page tables.
#[derive(Default)]
pub(crate) struct SpareVcpu {
    spare: Arc<OnceLock<Mutex<Spare>>>,
    serves_pmem: bool,
}

struct Spare {
    fd: VcpuFd,
    page_tables: PageTableReset,
    vm: Arc<KvmVm>,
}

impl SpareVcpu {
    /// `pins_pmem` says whether pmem is mapped for DMA.
    pub(crate) fn new(vm: &KvmVm, pins_pmem: bool) -> Self {
        Self { spare: Arc::default(), serves_pmem: can_prefault(vm) && !pins_pmem }
    }

    /// Calls `create` if a device holds a [`Self::prefault`] and KVM can prefault.
    pub(crate) fn provide(
        self,
        vm: &Arc<KvmVm>,
        create: impl FnOnce() -> io::Result<VcpuFd>,
    ) -> io::Result<()> {
        if Arc::strong_count(&self.spare) > 1 && can_prefault(vm) {
            let fd = create()?;
            let spare = Spare { page_tables: PageTableReset::new(&fd)?, fd, vm: Arc::clone(vm) };
            self.spare.get_or_init(|| Mutex::new(spare));
        }
        Ok(())
    }

    /// Reading pmem ahead takes a userfaultfd. VFIO cannot pin pages that one watches, and where KVM
    /// cannot prefault it would widen the sandbox for nothing.
    pub(crate) fn prefault_for_pmem(&self) -> Option<Prefault> {
        if self.serves_pmem { Some(self.prefault()) } else { None }
    }

    /// The function stops at the first page that has nothing behind it, as at the end of a file.
    pub(crate) fn prefault(&self) -> Prefault {
        let spare = Arc::clone(&self.spare);
        Box::new(move |range| {
            if let Some(spare) = spare.get() {
                // The guest takes its own faults on whatever is left.
                let _ = sys::lock(spare).map_for_guest(range);
            }
        })
    }
}

impl Spare {
    /// Deleting a memory slot, as for a device's BAR, makes KVM's page tables obsolete. A vCPU lets
    /// go of them as it enters the guest, and `KVM_PRE_FAULT_MEMORY` on one that has not done so
    /// retries for ever (`kvm_tdp_map_page` in Linux 6.12).
    fn map_for_guest(&mut self, range: Range<u64>) -> io::Result<()> {
        // The lock keeps a slot from being deleted meanwhile. A deletion waits for each vCPU's page
        // fault, which may be waiting for this thread, so this does not wait for the lock.
        let Ok(_slots) = self.vm.slots.try_lock() else { return Ok(()) };
        self.page_tables.apply(&self.fd)?;
        prefault_for_guest(range, &self.fd)
    }
}
