//! IOMMU groups, through which devices are opened.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use log::debug;

use super::container::Backend;
use super::error::failed_to;
use super::interface::{open_cdev, open_iommufd, open_node};
use super::iommufd::Ioas;
use super::type1::{self, Type1Container};
use super::{Address, Container, Device, Error, HostDevice};

/// Devices that the IOMMU cannot keep apart. One process at a time can have them.
#[derive(Debug)]
pub struct Group {
    /// Under type 1, the file that holds the group. Under iommufd, its open devices hold it.
    file: Option<OwnedFd>,
    container: Arc<Container>,
}

/// A device that has been neither opened nor reset.
#[derive(Debug)]
pub struct ClosedDevice {
    address: Address,
    /// Under iommufd, the device's own file, which is not bound yet.
    cdev: Option<OwnedFd>,
}

impl Group {
    /// Takes the group of `host`, through iommufd if the host offers that to this user. The group
    /// joins `shared` if it can, and otherwise gets a new container.
    pub fn open(host: &HostDevice, shared: Option<&Arc<Container>>) -> Result<Self, Error> {
        let path = PathBuf::from(format!("/dev/vfio/{}", host.group));
        // The group's file is busy whichever interface the owner uses. iommufd would show that
        // only on opening a device, when the guest may be booting already.
        let file = match open_node(&path) {
            Err(Error::Busy) => return Err(Error::Busy),
            opened => opened,
        };
        let group = match open_iommufd(host) {
            Ok(iommufd) => {
                // The kernel binds no cdev while the group's file is open.
                drop(file);
                Self::under_iommufd(host, iommufd, shared)?
            }
            // A kernel may have been built without groups' files.
            Err(error) if !path.exists() => return Err(error),
            Err(error) => {
                debug!("{}: iommufd is not to be had: {error}", host.address);
                Self::under_type1(file?, shared)?
            }
        };
        debug!("opened IOMMU group {} through {}", host.group, group.container.interface());
        Ok(group)
    }

    fn under_iommufd(
        host: &HostDevice,
        iommufd: OwnedFd,
        shared: Option<&Arc<Container>>,
    ) -> Result<Self, Error> {
        let reserved = host.reserved_regions()?;
        // One address space serves any number of IOMMUs, and pins its pages once.
        if let Some(container) = shared
            && let Backend::Iommufd(ioas) = &container.0
        {
            ioas.reserve(reserved);
            return Ok(Self { file: None, container: Arc::clone(container) });
        }
        let ioas = Ioas::allocate(iommufd).map_err(failed_to("make an I/O address space"))?;
        ioas.reserve(reserved);
        Ok(Self { file: None, container: Arc::new(Container(Backend::Iommufd(ioas))) })
    }

    fn under_type1(file: OwnedFd, shared: Option<&Arc<Container>>) -> Result<Self, Error> {
        if let Some(container) = shared
            && let Backend::Type1(type1) = &container.0
            && type1.add_group(file.as_fd()).is_ok()
        {
            return Ok(Self { file: Some(file), container: Arc::clone(container) });
        }
        let type1 = Type1Container::set_up(open_node("/dev/vfio/vfio".as_ref())?, file.as_fd())?;
        Ok(Self { file: Some(file), container: Arc::new(Container(Backend::Type1(type1))) })
    }

    /// Wraps a group that another process has opened under type 1.
    pub fn adopt_type1(file: OwnedFd, container: OwnedFd) -> Self {
        let container = Container(Backend::Type1(Type1Container(container)));
        Self { file: Some(file), container: Arc::new(container) }
    }

    /// Wraps a group whose devices another process has attached to an address space of `iommufd`.
    pub fn adopt_iommufd(iommufd: OwnedFd, ioas_id: u32) -> Self {
        let container = Container(Backend::Iommufd(Ioas::adopt(iommufd, ioas_id)));
        Self { file: None, container: Arc::new(container) }
    }

    /// The group's container.
    pub fn container(&self) -> &Arc<Container> {
        &self.container
    }

    /// The group's own file, which only type 1 has.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Does the quick part of opening a device of the group.
    pub fn find_device(&self, host: &HostDevice) -> Result<ClosedDevice, Error> {
        let cdev = match self.container.0 {
            Backend::Iommufd(_) => Some(open_cdev(host)?),
            Backend::Type1(_) => None,
        };
        Ok(ClosedDevice { address: host.address, cdev })
    }

    /// Opens a device of the group. The kernel tries to reset it, which takes about 100 ms, and does
    /// so again when it is closed, however this process ends.
    pub fn open_device(&self, device: ClosedDevice) -> Result<Device, Error> {
        debug!("{}: opening the device, which resets it", device.address);
        let opened = match (&self.container.0, device.cdev, self.file()) {
            (Backend::Iommufd(ioas), Some(cdev), _) => {
                ioas.bind_and_attach(cdev.as_fd())?;
                Ok(cdev)
            }
            (_, _, Some(group)) => type1::open_device(group, device.address),
            _ => Err(io::Error::other("it was found through another group")),
        };
        opened.and_then(Device::adopt).map_err(failed_to("open it"))
    }
}

impl ClosedDevice {
    /// The device's own file, which only iommufd has before the device is open.
    pub fn cdev(&self) -> Option<BorrowedFd<'_>> {
        self.cdev.as_ref().map(AsFd::as_fd)
    }
}
