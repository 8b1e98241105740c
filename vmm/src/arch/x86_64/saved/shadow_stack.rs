//! The shadow stack pointer, which KVM offers from Linux 6.18 on. It is neither an MSR nor in any of
//! KVM's structures.

use std::io;

use kvm_bindings::{KVMIO, kvm_one_reg, kvm_sregs};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

ioctl_iow_nr!(KVM_GET_ONE_REG, KVMIO, 0xab, kvm_one_reg);
ioctl_iow_nr!(KVM_SET_ONE_REG, KVMIO, 0xac, kvm_one_reg);

/// `KVM_X86_REG_KVM(KVM_REG_GUEST_SSP)`: x86, 64 bits, one of KVM's own, and the first of those.
const GUEST_SSP: u64 = 0x2030_0003_0000_0000;

const CR4_CET: u64 = 1 << 23;

/// `None` unless the guest has enabled CET, and has the half of it that is shadow stacks.
pub(super) fn read(vcpu: &VcpuFd, special: &kvm_sregs) -> Option<u64> {
    if special.cr4 & CR4_CET == 0 {
        return None;
    }
    let mut pointer = 0_u64;
    let register = kvm_one_reg { id: GUEST_SSP, addr: &raw mut pointer as u64 };
    // SAFETY: KVM writes the 64 bits of `pointer`.
    match unsafe { ioctl_with_ref(vcpu, KVM_GET_ONE_REG(), &register) } {
        0 => Some(pointer),
        _ => None,
    }
}

pub(super) fn write(vcpu: &VcpuFd, pointer: u64) -> io::Result<()> {
    let register = kvm_one_reg { id: GUEST_SSP, addr: &raw const pointer as u64 };
    // SAFETY: KVM reads the 64 bits of `pointer`.
    match unsafe { ioctl_with_ref(vcpu, KVM_SET_ONE_REG(), &register) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
