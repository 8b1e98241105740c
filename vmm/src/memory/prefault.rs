//! Takes faults before the guest does.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::{io, thread};

use kvm_bindings::{KVM_CAP_PRE_FAULT_MEMORY, KVMIO, kvm_pre_fault_memory, kvm_sregs};
use kvm_ioctls::VcpuFd;
use turnstile_devices::GuestRam;
use turnstile_devices::fault::{self, Intent};
use turnstile_sys as sys;
use turnstile_sys::threads::Threads;
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::HUGE_PAGE;
use crate::arch::layout::PAGE;
use crate::kvm::KvmVm;

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// What a thread takes at a time.
const CHUNK: usize = 8 * HUGE_PAGE;

/// More add nothing: zeroing is bound by the memory's bandwidth.
const MAX_THREADS: usize = 16;

/// Has the host allocate every page.
pub(crate) fn populate(memory: &GuestRam, threads: &Threads) -> io::Result<()> {
    let (next, (sender, results)) = (Arc::new(AtomicUsize::new(0)), mpsc::channel());
    let count = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS);
    let spawn = |_| {
        let (memory, next, sender) = (memory.clone(), next.clone(), sender.clone());
        threads.spawn_for_set_up("prefault".into(), move || {
            drop(sender.send(populate_chunks(&memory, &next)))
        })
    };
    let workers: Vec<_> = (0..count).map(spawn).collect();
    let mut outcome = Ok(());
    for worker in workers {
        let joined =
            worker.and_then(|worker| worker.join().map_err(|_| io::ErrorKind::Other.into()));
        outcome = outcome.and(joined);
    }
    results.try_iter().fold(outcome, Result::and)
}

fn populate_chunks(memory: &GuestRam, next: &AtomicUsize) -> io::Result<()> {
    let chunks = || {
        memory
            .iter()
            .flat_map(|region| (0..region.size()).step_by(CHUNK).map(move |at| (region, at)))
    };
    while let Some((region, offset)) = chunks().nth(next.fetch_add(1, Ordering::Relaxed)) {
        let (start, len) =
            (region.as_ptr().wrapping_add(offset), CHUNK.min(region.size() - offset));
        // SAFETY: the range lies within the region.
        unsafe { fault::populate(start, len, Intent::Write) }?;
    }
    Ok(())
}

/// Has KVM map every page of `range` too, where it can: from Linux 6.11 on, with nested paging.
pub(crate) fn map_for_guest(range: Range<u64>, vcpu: &VcpuFd) -> io::Result<()> {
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

/// Maps pages for a guest that is running.
///
/// That takes a vCPU which is out of the guest, so there is a spare one that never enters it. The
/// guest is not told of it, and all vCPUs share their nested page tables.
#[derive(Clone, Default)]
pub(crate) struct SpareVcpu(Arc<OnceLock<Mutex<Spare>>>);

struct Spare {
    fd: VcpuFd,
    registers: kvm_sregs,
    vm: Arc<KvmVm>,
}

impl SpareVcpu {
    /// Calls `create` if a device holds a clone and KVM can prefault.
    pub(crate) fn provide(
        self,
        vm: &Arc<KvmVm>,
        create: impl FnOnce() -> io::Result<VcpuFd>,
    ) -> io::Result<()> {
        if Arc::strong_count(&self.0) > 1
            && vm.fd.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0
        {
            let fd = create()?;
            let spare = Spare { registers: fd.get_sregs()?, fd, vm: Arc::clone(vm) };
            self.0.get_or_init(|| Mutex::new(spare));
        }
        Ok(())
    }

    /// Stops at the first page that has nothing behind it, as at the end of a file.
    pub(crate) fn map_for_guest(&self, range: Range<u64>) {
        if let Some(spare) = self.0.get() {
            // The guest takes its own faults on whatever is left.
            let _ = sys::lock(spare).map_for_guest(range);
        }
    }
}

impl Spare {
    /// Deleting a memory slot, as for a device's BAR, makes KVM's page tables obsolete. A vCPU lets
    /// go of them as it enters the guest, and `KVM_PRE_FAULT_MEMORY` on one that has not done so
    /// retries for ever (`kvm_tdp_map_page` in Linux 6.12). A new CR3 makes it let go too.
    fn map_for_guest(&mut self, range: Range<u64>) -> io::Result<()> {
        self.registers.cr3 ^= PAGE;
        self.vm.with_fixed_slots(|| {
            self.fd.set_sregs(&self.registers)?;
            map_for_guest(range, &self.fd)
        })
    }
}
