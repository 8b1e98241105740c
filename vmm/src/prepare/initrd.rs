//! The initial RAM disk: the user's, or the one that holds Turnstile's PID 1.

use std::fs::File;
use std::io;
use std::path::Path;

use turnstile_init::setup::Setup;
use turnstile_initramfs::{Modules, Needs};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::Devices;
use crate::Error;
use crate::loader::{self, Segment};
use crate::root::Root;

#[derive(Debug)]
pub(crate) enum Initrd {
    Given(File, u64),
    Supplied(Vec<u8>),
}

impl Initrd {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let opened =
            loader::open_regular(path).map_err(|error| Error::file("--initrd", path, error));
        opened.map(|(file, len)| Self::Given(file, len))
    }

    pub(super) fn supply(
        kernel: &Path,
        modules: Option<&Modules>,
        root: &Root,
        devices: &Devices,
        setup: &Setup,
    ) -> Result<Self, Error> {
        let needs = Needs {
            root_image: root.image(),
            disks: !devices.disks.is_empty(),
            vsock: devices.vsock.is_some(),
            rng: devices.rng,
            passthrough: &devices.passthrough.modaliases(),
            pmem: !devices.pmem.is_empty(),
            shares: !devices.shares.is_empty(),
        };
        turnstile_initramfs::for_guest(modules, needs, setup)
            .map(Self::Supplied)
            .map_err(|error| Error::file("--kernel", kernel, error))
    }
}

impl loader::Initrd for Initrd {
    fn len(&self) -> u64 {
        match self {
            Self::Given(_, len) => *len,
            Self::Supplied(bytes) => bytes.len() as u64,
        }
    }

    fn load(&self, address: GuestAddress, memory: &GuestMemoryMmap) -> io::Result<()> {
        match self {
            Self::Given(file, len) => Segment { offset: 0, len: *len, address }.load(file, memory),
            Self::Supplied(bytes) => memory.write_slice(bytes, address).map_err(io::Error::other),
        }
    }
}
