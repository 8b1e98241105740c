//! The `ioctl` requests that a running VM makes, from Linux's headers.

use kvm_bindings::*;
use libc::{_IO, _IOR, _IOW, _IOWR, Ioctl};

pub const RUN_VCPU: [Ioctl; 3] = [
    _IO(KVMIO, 0x80),              // KVM_RUN
    _IOR::<kvm_regs>(KVMIO, 0x81), // KVM_GET_REGS
    _IO(KVMIO, 0xad),              // KVM_KVMCLOCK_CTRL
];

/// A guest moves its devices' doorbells and interrupts.
pub const WIRE_DEVICES: [Ioctl; 3] = [
    _IOW::<kvm_irq_routing>(KVMIO, 0x6a), // KVM_SET_GSI_ROUTING
    _IOW::<kvm_irqfd>(KVMIO, 0x76),       // KVM_IRQFD
    _IOW::<kvm_ioeventfd>(KVMIO, 0x79),   // KVM_IOEVENTFD
];

/// A vCPU works out from its registers whether it waits for a lost page of a window.
pub const FIND_LOST_PAGE: [Ioctl; 3] = [
    _IOR::<kvm_sregs>(KVMIO, 0x83), // KVM_GET_SREGS
    _IOR::<kvm_xsave>(KVMIO, 0xa4), // KVM_GET_XSAVE
    _IOR::<kvm_xsave>(KVMIO, 0xcf), // KVM_GET_XSAVE2
];

pub const PRE_FAULT: [Ioctl; 2] = [
    _IOW::<kvm_sregs>(KVMIO, 0x84),             // KVM_SET_SREGS
    _IOWR::<kvm_pre_fault_memory>(KVMIO, 0xd5), // KVM_PRE_FAULT_MEMORY
];

pub const TAP: [Ioctl; 2] = [libc::TUNSETOFFLOAD, libc::TUNSETQUEUE];

pub const DRIVE_VFIO: [Ioctl; 2] = [
    _IOW::<kvm_userspace_memory_region>(KVMIO, 0x46), // KVM_SET_USER_MEMORY_REGION
    vfio(10),                                         // VFIO_DEVICE_SET_IRQS
];

pub const CLOSE_VFIO: [Ioctl; 2] = [
    _IOW::<kvm_device_attr>(KVMIO, 0xe1), // KVM_SET_DEVICE_ATTR
    vfio(14),                             // VFIO_IOMMU_UNMAP_DMA
];

pub const OPEN_VFIO: [Ioctl; 8] = [
    _IOWR::<kvm_create_device>(KVMIO, 0xe0), // KVM_CREATE_DEVICE
    vfio(2),                                 // VFIO_SET_IOMMU
    vfio(4),                                 // VFIO_GROUP_SET_CONTAINER
    vfio(6),                                 // VFIO_GROUP_GET_DEVICE_FD
    vfio(7),                                 // VFIO_DEVICE_GET_INFO
    vfio(8),                                 // VFIO_DEVICE_GET_REGION_INFO
    vfio(12),                                // VFIO_IOMMU_GET_INFO
    vfio(13),                                // VFIO_IOMMU_MAP_DMA
];

pub const MEASURE_DISK: [Ioctl; 2] = [libc::BLKSSZGET, libc::BLKPBSZGET];

/// Not `TIOCSTI`, which would type into the user's shell.
pub const TERMINAL: [Ioctl; 5] =
    [libc::TCGETS, libc::TCGETS2, libc::TCSETS, libc::TCSETS2, libc::TIOCGWINSZ];

pub const SET_NONBLOCKING: [Ioctl; 1] = [libc::FIONBIO];

const fn vfio(number: u32) -> Ioctl {
    _IO(b';' as u32, 100 + number)
}
