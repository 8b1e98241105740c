//! Which device holds the guest's root, and how the kernel is told.

use std::fs::File;

use turnstile_devices::virtio::block::Image;

use crate::prepare::Devices;
use crate::{Share, VmConfig, config};

pub(crate) enum Root<'a> {
    Disk(&'a Image),
    Share(&'a Share),
    Pmem(&'a Image),
}

impl<'a> Root<'a> {
    /// Without a root of another kind, and without an initrd to do as it likes, it is the first pmem.
    pub(crate) fn find(
        config: &'a VmConfig,
        has_initrd: bool,
        devices: &'a Devices,
    ) -> Option<Self> {
        match config.root {
            Some(config::Root::FirstDisk) => {
                devices.disks.first().map(|disk| Self::Disk(&disk.image))
            }
            Some(config::Root::FirstShare) => config.virtio.shares.first().map(Self::Share),
            None => devices.pmem.first().filter(|_| !has_initrd).map(Self::Pmem),
        }
    }

    pub(crate) fn image(&self) -> Option<&'a File> {
        match self {
            Self::Disk(image) | Self::Pmem(image) => Some(image.file()),
            Self::Share(_) => None,
        }
    }

    pub(crate) fn parameters(&self) -> Vec<String> {
        let (mut words, read_only) = match self {
            Self::Disk(image) => (vec!["root=/dev/vda".into()], image.is_read_only()),
            Self::Pmem(image) => (vec!["root=/dev/pmem0".into()], image.is_read_only()),
            Self::Share(share) => {
                let mut words = vec![format!("root={}", share.tag()), "rootfstype=virtiofs".into()];
                words.extend(share.has_dax().then(|| "rootflags=dax".into()));
                (words, share.is_read_only())
            }
        };
        words.push(if read_only { "ro" } else { "rw" }.into());
        words
    }
}
