//! A vCPU's XSAVE area, and the vector registers in it.

use std::arch::x86_64::__cpuid_count;
use std::io;

use kvm_bindings::{KVM_CAP_XSAVE2, KVMIO, kvm_xsave};
use kvm_ioctls::{Kvm, VcpuFd};
use vmm_sys_util::ioctl::{ioctl_with_mut_ptr, ioctl_with_ptr};
use vmm_sys_util::{ioctl_ior_nr, ioctl_iow_nr};

ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
ioctl_iow_nr!(KVM_SET_XSAVE, KVMIO, 0xa5, kvm_xsave);
ioctl_ior_nr!(KVM_GET_XSAVE2, KVMIO, 0xcf, kvm_xsave);

/// The size of `kvm_xsave`, which held all state before Linux 5.17 brought `KVM_CAP_XSAVE2`.
const FIXED_LEN: u32 = 4096;

const XMM_OFFSET: usize = 160;

// The state components with the rest of the registers (Intel SDM 1, 13.5).
const YMM_HIGH_HALVES: u32 = 2;
const ZMM_HIGH_HALVES: u32 = 6;
const ZMM_FROM_16: u32 = 7;

/// The bytes of state that KVM keeps for each vCPU of this process.
pub(super) fn xsave_len(kvm: &Kvm) -> u32 {
    let reported = kvm.check_extension_raw(KVM_CAP_XSAVE2.into());
    u32::try_from(reported).unwrap_or(0).max(FIXED_LEN)
}

/// An XSAVE area in the host processor's standard format.
#[derive(Default)]
pub(super) struct Vectors(pub(super) Vec<u8>);

impl Vectors {
    /// # Safety
    ///
    /// `len` must be the [`xsave_len`] to which the vCPU's CPUID was restricted.
    pub(super) unsafe fn of(vcpu: &VcpuFd, len: u32) -> io::Result<Self> {
        let request = if len > FIXED_LEN { KVM_GET_XSAVE2() } else { KVM_GET_XSAVE() };
        let mut area = vec![0_u8; len as usize];
        // SAFETY: KVM writes the components that the vCPU's CPUID has, which end within `len`.
        match unsafe { ioctl_with_mut_ptr(vcpu, request, area.as_mut_ptr()) } {
            0 => Ok(Self(area)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Gives `vcpu` the area that starts with `start`, and is `len` bytes long with zeroes.
    pub(super) fn load(vcpu: &VcpuFd, start: &[u8], len: u32) -> io::Result<()> {
        let mut area = vec![0_u8; len as usize];
        area.get_mut(..start.len()).ok_or(io::ErrorKind::InvalidData)?.copy_from_slice(start);
        // SAFETY: KVM only reads, and fails where it cannot.
        match unsafe { ioctl_with_ptr(vcpu, KVM_SET_XSAVE(), area.as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The element of 4 or 8 bytes with this index in a register.
    pub(super) fn element(&self, register: usize, index: usize, size: usize) -> Option<u64> {
        let start = position(register, index * size, |component| {
            __cpuid_count(0xd, component).ebx as usize
        });
        let mut value = [0; 8];
        value.get_mut(..size)?.copy_from_slice(self.0.get(start..start + size)?);
        Some(u64::from_le_bytes(value))
    }
}

/// Where in the area a byte of a register is.
fn position(register: usize, byte: usize, start_of: impl Fn(u32) -> usize) -> usize {
    match (register, byte) {
        (16.., _) => start_of(ZMM_FROM_16) + 64 * (register - 16) + byte,
        (_, ..16) => XMM_OFFSET + 16 * register + byte,
        (_, 16..32) => start_of(YMM_HIGH_HALVES) + 16 * register + byte - 16,
        (_, 32..) => start_of(ZMM_HIGH_HALVES) + 32 * register + byte - 32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_register_is_spread_over_the_components() {
        let on_intel = |component| [0, 0, 576, 0, 0, 0, 1152, 1664][component as usize];
        let bytes = [(1, 8), (1, 24), (1, 56), (17, 56)];
        let positions = bytes.map(|(register, byte)| position(register, byte, on_intel));
        assert_eq!(positions, [184, 600, 1208, 1784]);
    }
}
