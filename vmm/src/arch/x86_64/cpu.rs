//! Sets a vCPU up, and reaches its registers.

use std::io;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, KVMIO, Msrs, kvm_cpuid_entry2, kvm_dtable, kvm_msr_entry,
    kvm_regs, kvm_segment, kvm_sregs,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use turnstile_devices::GuestRam;
use vm_memory::{Address, GuestAddress};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use super::instruction::Registers;
use super::kernel::{Entry, Kernel};
use super::template::CpuTemplate;
use super::vectors::{self, Vectors};
use super::{compatibility, cpuid, layout, lost_page, msrs};
use crate::error::{Context, Error};

ioctl_iow_nr!(KVM_X86_SETUP_MCE, KVMIO, 0x9c, u64);

const CR0_PROTECTED: u64 = 1 << 0;
const CR0_EXTENSION_TYPE: u64 = 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_RESERVED: u64 = 1 << 1;

// Flat segments, at the selectors that Linux's boot protocol demands.
const CODE_32: u64 = 0x00cf_9b00_0000_ffff;
const CODE_64: u64 = 0x00af_9b00_0000_ffff;
const DATA: u64 = 0x00cf_9300_0000_ffff;
const TASK: u64 = 0x0000_8b00_0000_0067;
const CODE_SELECTOR: u16 = 0x10;
const DATA_SELECTOR: u16 = 0x18;
const TASK_SELECTOR: u16 = 0x20;
const GDT_LIMIT: u16 = 0x2f;

/// The MSRs that firmware would have set.
const MSRS: [(u32, u64); 3] = [
    // IA32_MISC_ENABLE: fast strings.
    (0x1a0, 1),
    // IA32_MTRR_DEF_TYPE: enabled, and write-back.
    (0x2ff, 1 << 11 | 6),
    // AMD's HWCR: the TSC counts at the P0 frequency. It is last because KVM before 6.7 refuses it.
    (0xc001_0015, 1 << 24),
];

/// KVM's default is 32. No error is ever reported in a bank, and Linux spends six exits on each.
const MACHINE_CHECK_BANKS: u64 = 1;

/// What a VM asks of its processor.
pub(crate) struct CpuOptions<'a> {
    pub(crate) cpus: u8,
    /// Whether a core has two threads, if there is more than one vCPU.
    pub(crate) smt: bool,
    pub(crate) template: &'a CpuTemplate,
    pub(crate) has_windows: bool,
}

/// What the vCPUs of one VM have in common.
pub(crate) struct CpuModel {
    cpuid: CpuId,
    template: CpuTemplate,
    /// The bytes of a vCPU's XSAVE area.
    pub(super) xsave_len: u32,
    /// The model-specific registers that a snapshot holds.
    pub(super) msrs: Vec<u32>,
}

impl CpuModel {
    pub(crate) fn new(kvm: &Kvm, options: &CpuOptions) -> Result<Self, Error> {
        const CREATE: &str = "create a vCPU";
        let &CpuOptions { cpus, smt, template, has_windows } = options;
        let threads_per_core = if smt && cpus > 1 { 2 } else { 1 };
        if !cpus.is_multiple_of(threads_per_core) {
            let problem = format!("it needs one vCPU or an even number, and there are {cpus}");
            return Err(Error::setting("smt", problem));
        }
        template.check_capabilities(kvm)?;
        let mut supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context(CREATE)?;
        // The template comes first, so that it cannot undo the topology or show what must be hidden.
        template.modify_leaves(supported.as_mut_slice())?;
        let xsave_len = vectors::xsave_len(kvm);
        let options = cpuid::Options {
            cpus,
            threads_per_core,
            has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
            // A vCPU must stay at the instruction that needs a lost page, to be found there.
            has_async_page_faults: !has_windows,
            xsave_len,
        };
        let leaves = cpuid::for_vm(supported.as_slice(), &options);
        let cpuid = CpuId::from_entries(&leaves).map_err(io::Error::other).context(CREATE)?;
        let msrs = msrs::for_snapshots(kvm, &template.msr_indices()).context(CREATE)?;
        Ok(Self { cpuid, template: template.clone(), xsave_len, msrs })
    }

    /// The same model with the leaves that a saved guest has seen, or what this host lacks of them.
    pub(crate) fn with_leaves(self, saved: &[kvm_cpuid_entry2]) -> Result<Self, String> {
        compatibility::check_host(saved, self.leaves())?;
        let cpuid =
            CpuId::from_entries(saved).map_err(|_| "its state has too many CPUID leaves")?;
        Ok(Self { cpuid, ..self })
    }

    pub(super) fn leaves(&self) -> &[kvm_cpuid_entry2] {
        self.cpuid.as_slice()
    }

    /// Creates vCPU number `index`. All but the first wait for the guest to start them.
    pub(crate) fn create_vcpu(&self, vm: &VmFd, index: u8) -> io::Result<VcpuFd> {
        let vcpu = vm.create_vcpu(index.into())?;
        let mut leaves = self.cpuid.clone();
        cpuid::set_apic_id(leaves.as_mut_slice(), index);
        vcpu.set_cpuid2(&leaves)?;
        let msrs = MSRS.map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() });
        vcpu.set_msrs(&Msrs::from_entries(&msrs).map_err(io::Error::other)?)?;
        // SAFETY: the request reads one `u64`, the value of IA32_MCG_CAP.
        if unsafe { ioctl_with_ref(&vcpu, KVM_X86_SETUP_MCE(), &MACHINE_CHECK_BANKS) } != 0 {
            return Err(io::Error::last_os_error());
        }
        self.template.modify_msrs(&vcpu)?;
        Ok(vcpu)
    }

    /// Whether the next instruction of `vcpu` needs a page of a window that the host has lost.
    ///
    /// # Safety
    ///
    /// This model must have created `vcpu`.
    pub(crate) unsafe fn awaits_lost_page(
        &self,
        vcpu: &VcpuFd,
        memory: &GuestRam,
    ) -> io::Result<bool> {
        // SAFETY: this model has restricted the vCPU's CPUID to that length.
        let vectors = unsafe { Vectors::of(vcpu, self.xsave_len) }?;
        let registers =
            Registers { general: vcpu.get_regs()?, special: vcpu.get_sregs()?, vectors };
        Ok(lost_page::is_awaited(registers, memory))
    }
}

pub(crate) fn instruction_pointer(vcpu: &VcpuFd) -> io::Result<u64> {
    Ok(vcpu.get_regs()?.rip)
}

/// Tells the guest that `vcpu` was paused, so that Linux's watchdogs excuse the gap.
pub(crate) fn notify_resume(vcpu: &VcpuFd) {
    // This fails if the guest does not use kvm-clock, and then there is nobody to tell.
    let _ = vcpu.kvmclock_ctrl();
}

/// Makes a vCPU that never enters the guest let go of KVM's page tables, by giving it a new CR3.
pub(crate) struct PageTableReset(kvm_sregs);

impl PageTableReset {
    pub(crate) fn new(vcpu: &VcpuFd) -> io::Result<Self> {
        Ok(Self(vcpu.get_sregs()?))
    }

    pub(crate) fn apply(&mut self, vcpu: &VcpuFd) -> io::Result<()> {
        self.0.cr3 ^= layout::PAGE_SIZE;
        Ok(vcpu.set_sregs(&self.0)?)
    }
}

/// The descriptor table and the page tables that the first vCPU's registers refer to.
pub(super) fn tables(entry: Entry) -> Vec<(GuestAddress, Vec<u8>)> {
    let bytes = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut tables = vec![(layout::GDT, bytes(&[0, 0, code(entry), DATA, TASK, 0]))];
    if let Entry::Linux(..) = entry {
        tables.push((layout::PAGE_TABLES, bytes(&identity_map())));
    }
    tables
}

fn code(entry: Entry) -> u64 {
    if let Entry::Pvh(_) = entry { CODE_32 } else { CODE_64 }
}

/// Maps the first 4 GiB to themselves: a PML4, a PDPT and four directories of 2 MiB pages.
fn identity_map() -> Vec<u64> {
    const PRESENT_WRITABLE: u64 = 0b11;
    const HUGE: u64 = 1 << 7;
    const ENTRIES: usize = 512;
    let table = |index: u64| {
        (layout::PAGE_TABLES.raw_value() + index * layout::PAGE_SIZE) | PRESENT_WRITABLE
    };
    let mut words = vec![table(1)];
    words.resize(ENTRIES, 0);
    words.extend((2..6).map(table));
    words.resize(2 * ENTRIES, 0);
    words.extend((0..4 * ENTRIES as u64).map(|page| page << 21 | HUGE | PRESENT_WRITABLE));
    words
}

impl Kernel {
    /// Sets the registers of the first vCPU so that it enters this kernel.
    pub(crate) fn set_entry_registers(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let entry = self.headers.entry;
        let mut special = vcpu.get_sregs()?;
        let data = segment(DATA_SELECTOR, DATA);
        (special.ds, special.es, special.fs, special.gs, special.ss) =
            (data, data, data, data, data);
        special.cs = segment(CODE_SELECTOR, code(entry));
        special.tr = segment(TASK_SELECTOR, TASK);
        special.gdt =
            kvm_dtable { base: layout::GDT.raw_value(), limit: GDT_LIMIT, ..Default::default() };
        special.idt = kvm_dtable::default();
        special.cr0 = CR0_PROTECTED | CR0_EXTENSION_TYPE;

        let info = layout::BOOT_INFO.raw_value();
        let common = kvm_regs {
            rflags: RFLAGS_RESERVED,
            rsp: layout::BOOT_STACK.raw_value(),
            ..Default::default()
        };
        let registers = match entry {
            Entry::Pvh(address) => kvm_regs { rip: address.raw_value(), rbx: info, ..common },
            Entry::Linux(address, _) => {
                special.cr0 |= CR0_PAGING;
                special.cr3 = layout::PAGE_TABLES.raw_value();
                special.cr4 |= CR4_PAE;
                special.efer |= EFER_LONG_MODE;
                kvm_regs { rip: address.raw_value(), rsi: info, ..common }
            }
        };
        vcpu.set_sregs(&special)?;
        Ok(vcpu.set_regs(&registers)?)
    }
}

/// Unpacks a descriptor whose base is 0 (Intel SDM 3A, 3.4.5).
fn segment(selector: u16, descriptor: u64) -> kvm_segment {
    let [limit_low, limit_high, _, _, _, access, flags, _] = descriptor.to_le_bytes();
    let limit = u32::from_le_bytes([limit_low, limit_high, flags & 0xf, 0]);
    let in_pages = flags >> 7;
    kvm_segment {
        selector,
        limit: if in_pages == 1 { limit << 12 | 0xfff } else { limit },
        type_: access & 0xf,
        s: access >> 4 & 1,
        present: access >> 7,
        l: flags >> 5 & 1,
        db: flags >> 6 & 1,
        g: in_pages,
        ..Default::default()
    }
}
