//! The system calls for passed-through devices, which have no thread of their own.

use kvm_bindings::{KVMIO, kvm_create_device, kvm_device_attr, kvm_userspace_memory_region};
use libc::{_IO, _IOW, _IOWR, Ioctl};
use syscalls::Sysno::*;

use super::calls::Rule::*;
use super::policy::DevicePolicy;
use super::rules::{CONNECT_UNIX, OWN_LIMITS, USE_SOCKETS};

/// The policy for a VM that has, or may get, a device of the host's.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[],
    vcpu: &[],
    activate: &[
        Calls(&[pread64, pwrite64]),
        Ioctls(&[
            _IOW::<kvm_userspace_memory_region>(KVMIO, 0x46), // KVM_SET_USER_MEMORY_REGION
            vfio(10),                                         // VFIO_DEVICE_SET_IRQS
        ]),
    ],
    close: &[
        USE_SOCKETS,
        Ioctls(&[
            _IOW::<kvm_device_attr>(KVMIO, 0xe1), // KVM_SET_DEVICE_ATTR
            vfio(14),                             // VFIO_IOMMU_UNMAP_DMA
        ]),
    ],
    open: &[
        Calls(&[readlink, getdents64, getsockopt, geteuid, capget, sched_getaffinity]),
        OWN_LIMITS,
        Ioctls(&[
            _IOWR::<kvm_create_device>(KVMIO, 0xe0), // KVM_CREATE_DEVICE
            vfio(2),                                 // VFIO_SET_IOMMU
            vfio(4),                                 // VFIO_GROUP_SET_CONTAINER
            vfio(6),                                 // VFIO_GROUP_GET_DEVICE_FD
            vfio(7),                                 // VFIO_DEVICE_GET_INFO
            vfio(8),                                 // VFIO_DEVICE_GET_REGION_INFO
            vfio(12),                                // VFIO_IOMMU_GET_INFO
            vfio(13),                                // VFIO_IOMMU_MAP_DMA
            vfio(18),                                // VFIO_DEVICE_BIND_IOMMUFD
            vfio(19),                                // VFIO_DEVICE_ATTACH_IOMMUFD_PT
            iommufd(0x81),                           // IOMMU_IOAS_ALLOC
            iommufd(0x84),                           // IOMMU_IOAS_IOVA_RANGES
            iommufd(0x85),                           // IOMMU_IOAS_MAP
        ]),
    ],
    // The counts of a device's interrupts are in sysfs.
    read_counters: &[Calls(&[getdents64, fstat])],
    save: &[],
};

/// The policy for a thread that also gets such devices from a pool's socket.
pub const POOL_POLICY: DevicePolicy = DevicePolicy { open: &[CONNECT_UNIX], ..DevicePolicy::NONE };

const fn vfio(number: u32) -> Ioctl {
    _IO(b';' as u32, 100 + number)
}

const fn iommufd(command: u32) -> Ioctl {
    _IO(b';' as u32, command)
}
