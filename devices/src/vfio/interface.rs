//! Chooses between the kernel's two interfaces to a device, by the files that this user may open.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fmt, io};

use super::{Error, HostDevice};

/// How a process gets at a device and its IOMMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// `/dev/iommu` and the device's own file in `/dev/vfio/devices`, from Linux 6.6 on. Pinned
    /// memory is charged to the user.
    Iommufd,
    /// `/dev/vfio/vfio` and the group's file. Pinned memory is charged to the process.
    Type1,
}

impl Interface {
    /// iommufd if the host offers it to this user for `host`, and otherwise type 1.
    pub fn for_device(host: &HostDevice) -> Self {
        match open_iommufd(host) {
            Ok(_) => Self::Iommufd,
            Err(_) => Self::Type1,
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Iommufd => "iommufd",
            Self::Type1 => "VFIO type1",
        })
    }
}

/// Opens a new iommufd, if this user may also open the cdev of `host`.
pub(super) fn open_iommufd(host: &HostDevice) -> Result<OwnedFd, Error> {
    open_cdev(host)?;
    open_node("/dev/iommu".as_ref())
}

pub(super) fn open_cdev(host: &HostDevice) -> Result<OwnedFd, Error> {
    match host.cdev() {
        Some(path) => open_node(&path),
        None => {
            Err(Error::Io("find its file in /dev/vfio/devices", io::ErrorKind::NotFound.into()))
        }
    }
}

pub(super) fn open_node(path: &Path) -> Result<OwnedFd, Error> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map(OwnedFd::from).map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => Error::Busy,
        io::ErrorKind::PermissionDenied => Error::Denied(path.display().to_string()),
        _ => Error::Io("open its files in /dev/vfio", error),
    })
}
