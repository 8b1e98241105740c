//! What the command takes to its emulated host, and the shim to its sandbox.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use turnstile_initramfs::Modules;

use super::initrd::Initrd;
use super::{BootSource, Prepared, Source};
use crate::config::OpenImage;
use crate::config::device::Descriptor;

#[doc(hidden)]
impl Prepared {
    pub fn read_kernel(&self) -> io::Result<Vec<u8>> {
        read_whole(&self.boot_source()?.kernel.file)
    }

    pub fn read_initrd(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(match &self.boot_source()?.initrd {
            Some(Initrd::Given { file, .. }) => Some(read_whole(file)?),
            Some(Initrd::Supplied(bytes)) => Some(bytes.clone()),
            None => None,
        })
    }

    fn boot_source(&self) -> io::Result<&BootSource> {
        match &self.source {
            Source::Boot(source) => Ok(source),
            Source::Restore(_) => Err(io::Error::other("a restored guest boots no kernel")),
        }
    }

    pub fn modules_dir(&self) -> Option<&Path> {
        self.resources.guest.modules.as_ref().map(Modules::dir)
    }

    /// Ends the shares' servers. The emulated host gets others, without DAX.
    pub fn close_shares(&mut self) {
        self.resources.virtio.retain(|device| device.opened.server.is_none());
    }

    /// Each tap, with the guest's MAC address and the MTU.
    pub fn taps(&self) -> impl Iterator<Item = (BorrowedFd<'_>, [u8; 6], u16)> {
        self.resources.virtio.iter().filter_map(|device| match &device.opened.descriptor {
            Some(Descriptor::Tap { queue, mac, mtu }) => Some((queue.as_fd(), *mac, *mtu)),
            _ => None,
        })
    }

    /// The locked images of the disks in the guest's order, and then those of pmem.
    pub fn images(&self) -> impl Iterator<Item = &OpenImage> {
        self.resources.virtio.iter().filter_map(|device| match &device.opened.descriptor {
            Some(Descriptor::Image(image)) => Some(image),
            _ => None,
        })
    }
}

fn read_whole(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
