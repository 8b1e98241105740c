//! How the host's processor and its KVM run guests.

use std::arch::x86_64::__cpuid;
use std::fs;

use super::layout;
use crate::stats::host::Virtualization;

pub(crate) fn virtualization() -> Virtualization {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    if __cpuid(1).ecx & VMX != 0 {
        Virtualization::Vmx
    } else if __cpuid(0x8000_0001).ecx & SVM != 0 {
        Virtualization::Svm
    } else {
        Virtualization::Software
    }
}

/// Whether KVM marks the pages that it knows to be MMIO, so that later accesses are
/// misconfigurations. On AMD the mark is a reserved address bit, and a processor with all 52, such
/// as Zen 4, has none (`kvm_mmu_reset_all_pte_masks` in Linux).
pub(crate) fn marks_mmio_pages(virtualization: Virtualization) -> bool {
    let has_no_reserved_bit =
        virtualization == Virtualization::Svm && layout::address_limit() >= 1 << 52;
    !has_no_reserved_bit && !is_off("/sys/module/kvm/parameters/mmio_caching")
}

pub(crate) fn uses_shadow_paging(virtualization: Virtualization) -> bool {
    match virtualization {
        Virtualization::Vmx => is_off("/sys/module/kvm_intel/parameters/ept"),
        Virtualization::Svm => is_off("/sys/module/kvm_amd/parameters/npt"),
        Virtualization::Software => true,
    }
}

/// Whether the module parameter at `path` is switched off.
fn is_off(path: &str) -> bool {
    fs::read(path).is_ok_and(|value| matches!(value.first(), Some(b'N' | b'0')))
}
