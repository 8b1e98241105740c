//! The trait through which the rest of the monitor learns all about a kind of virtio device.

use std::path::PathBuf;

use turnstile_devices::virtio::block::OpenOptions;

/// Something on the host that a configuration names, with the settings that depend on where it is.
#[doc(hidden)]
#[derive(Debug)]
pub enum HostResource<'a> {
    Kernel(&'a mut PathBuf),
    Initrd(&'a mut PathBuf),
    /// The image of a disk or of pmem. pmem is mapped, and so ignores `direct`.
    Image {
        path: &'a mut PathBuf,
        options: &'a mut OpenOptions,
    },
    /// A directory, with what its file server is told apart from the queues and DAX.
    Directory(&'a mut turnstile_fsd::Options),
    /// A Unix socket, to listen on or to connect to.
    Socket(&'a mut PathBuf),
    Tap {
        name: &'a mut String,
        mac: &'a mut Option<[u8; 6]>,
    },
    /// The address of a function to pass through.
    PciFunction(&'a mut String),
}

pub(crate) trait DeviceConfig {
    /// The ID of the device with this index among those of its kind.
    fn id(&self, index: usize) -> String;

    /// The flag by which errors name the device.
    fn setting(&self) -> &'static str;

    /// What the device uses on the host, if anything.
    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        None
    }
}
