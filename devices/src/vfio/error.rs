//! Why a device cannot be passed through, and the fix.

use std::io;

/// Why a device cannot be passed through. The text reads on from the device's address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is no address.
    #[error("expected a PCI address such as 0000:01:00.1 or 01:00.1")]
    BadAddress,
    /// Nothing is at the address.
    #[error("this host has no such device; `lspci -D` lists those that it has")]
    Missing,
    /// The device is in no IOMMU group.
    #[error(
        "no IOMMU confines it; turn on VT-d or AMD-Vi in the firmware, and on Intel boot with \
         `intel_iommu=on`"
    )]
    NoIommu,
    /// The device has no driver, or another than vfio-pci.
    #[error("it is bound to {driver}, not to vfio-pci; as root, run: {fix}")]
    NotBound {
        /// The driver's name, or "no driver".
        driver: String,
        /// The commands that bind the device.
        fix: String,
    },
    /// Another device, which this one could reach, has a driver of the host's.
    #[error("{sibling} is in its IOMMU group, and is bound to {driver}; as root, run: {fix}")]
    SharedGroup {
        /// The other device's address.
        sibling: String,
        /// The other device's driver.
        driver: String,
        /// The commands that bind the other device to vfio-pci.
        fix: String,
    },
    /// Another process has the device's group.
    #[error("its IOMMU group is in use, by another VM or by a pool (see --pool)")]
    Busy,
    /// The file at this path may not be opened.
    #[error("no permission to open {0}; get it with `sudo chown $USER {0}`")]
    Denied(String),
    /// The kernel refuses an IOMMU that cannot confine interrupts.
    #[error("the IOMMU does not remap interrupts; turn that on in the firmware")]
    NoInterruptRemapping,
    /// The device would carry one VM's state to the next.
    #[error(
        "it cannot be reset, so it would keep one VM's state for the next; add `,reset=optional` \
         if that is acceptable"
    )]
    NoReset,
    /// The kernel knows a way to reset the device, which did not work.
    #[error("its reset failed; the host's `dmesg` may say why")]
    ResetFailed,
    /// A step, and how it failed.
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
}

pub(super) fn failed_to(step: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io(step, cause)
}
