//! The initial RAM disk: the user's, or the one that holds Turnstile's PID 1.

use std::fs::File;
use std::io;
use std::path::Path;

use log::debug;
use turnstile_init::setup::Setup;
use turnstile_initramfs::{Modules, Needs};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::devices::PreparedDevice;
use crate::config::VmConfig;
use crate::config::device::Descriptor;
use crate::device_manager::vfio::VfioResources;
use crate::error::Error;
use crate::loader::{self, Segment};

#[derive(Debug)]
pub(crate) enum Initrd {
    Given { file: File, len: u64 },
    Supplied(Vec<u8>),
}

impl Initrd {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let (file, len) =
            loader::open_regular(path).map_err(|error| Error::file("--initrd", path, error))?;
        debug!("the initrd is {}, of {len} bytes", path.display());
        Ok(Self::Given { file, len })
    }

    /// Packs Turnstile's PID 1 with the modules that the VM's devices need.
    pub(super) fn supply(
        config: &mut VmConfig,
        modules: Option<&Modules>,
        devices: &[PreparedDevice],
        passthrough: &VfioResources,
        setup: &Setup,
    ) -> Result<Self, turnstile_initramfs::Error> {
        let mut heads = Vec::new();
        for device in devices {
            if let Some(Descriptor::Image(image)) = &device.opened.descriptor {
                heads.push(image.head.as_slice());
            }
        }
        let mut drivers = Vec::new();
        for (_, device) in config.virtio.list() {
            drivers.extend(device.guest_modules());
        }
        let needs =
            Needs { heads: &heads, modules: &drivers, passthrough: &passthrough.modaliases() };
        let bytes = turnstile_initramfs::for_guest(modules, needs, setup)?;
        debug!("the initrd is Turnstile's, of {} bytes", bytes.len());
        Ok(Self::Supplied(bytes))
    }
}

impl loader::Initrd for Initrd {
    fn len(&self) -> u64 {
        match self {
            Self::Given { len, .. } => *len,
            Self::Supplied(bytes) => bytes.len() as u64,
        }
    }

    fn load(&self, address: GuestAddress, memory: &GuestMemoryMmap) -> io::Result<()> {
        match self {
            Self::Given { file, len } => {
                Segment { offset: 0, len: *len, address }.load(file, memory)
            }
            Self::Supplied(bytes) => memory.write_slice(bytes, address).map_err(io::Error::other),
        }
    }
}
