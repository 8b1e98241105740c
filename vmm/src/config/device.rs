//! The trait through which the rest of the monitor learns all about a kind of virtio device.

use std::any::Any;
use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use turnstile_devices::GuestRam;
use turnstile_devices::counters::DeviceCounters;
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::window::Window;
use turnstile_init::setup::{Mount, Setup};
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::threads::Threads;

use super::image::{OpenImage, StandIn};
use super::saved::{SavedDevice, Saver};
use crate::end::EndLatch;
use crate::error::Error;
use crate::kvm::{KvmVm, SpareVcpu};
use crate::memory::{HugePages, WindowRequest};
use crate::meter::Probe;

const MAX_QUEUES: u16 = 64;

/// The configuration of one virtio device. Every device is checked before any is opened.
pub(crate) trait DeviceConfig {
    /// The ID of the device with this index among those of its kind.
    fn id(&self, index: usize) -> String;

    /// The flag by which errors name the device.
    fn setting(&self) -> &'static str;

    /// The kernel modules that a Linux guest needs for the device.
    fn guest_modules(&self) -> &'static [&'static str];

    /// The system calls that the device needs in the sandbox.
    fn policy(&self) -> &'static DevicePolicy;

    /// What the device uses on the host, if anything.
    fn host_resource(&mut self) -> Option<HostResource<'_>> {
        None
    }

    /// Refuses bad settings. `taken` holds the names that no two devices may share.
    fn check(&self, _setting: &'static str, _taken: &mut BTreeSet<String>) -> Result<(), Error> {
        Ok(())
    }

    /// Adds what Turnstile's PID 1 is to do with a device that is not the root, and that has this
    /// index among those of its kind.
    fn tell_pid_1(&self, _index: usize, _setup: &mut Setup) -> Result<(), Error> {
        Ok(())
    }

    /// Opens what is behind the device. No KVM is at hand yet, and no sandbox is in the way.
    fn open(&self, context: OpenContext<'_>) -> Result<OpenDevice, Error>;
}

/// Something on the host that a configuration names, with the settings that depend on where it is.
#[doc(hidden)]
#[derive(Debug)]
pub enum HostResource<'a> {
    Kernel(&'a mut PathBuf),
    Initrd(&'a mut PathBuf),
    /// The image of a disk or of pmem. Once it has a stand-in, its path is only a name for errors
    /// and snapshots.
    Image {
        path: &'a mut PathBuf,
        stand_in: &'a mut Option<StandIn>,
    },
    /// A directory, with what its file server is told apart from the queues and DAX.
    Directory(&'a mut turnstile_fsd::Options),
    /// A Unix socket, to listen on or to connect to.
    Socket(&'a mut PathBuf),
    Tap {
        name: &'a mut String,
        mac: &'a mut Option<[u8; 6]>,
        queues: &'a mut Option<u16>,
    },
    /// An interface whose network runs in a helper, on the host's own sockets.
    /// A caller that takes `options` runs that network itself, behind `tap`.
    UserNetwork {
        options: &'a mut Option<turnstile_usernet::Options>,
        tap: &'a mut String,
        queues: &'a mut Option<u16>,
    },
    /// The address of a function to pass through.
    PciFunction(&'a mut String),
}

/// A device's configuration, with its place among the VM's devices.
pub(crate) struct PlacedDevice<'a> {
    pub(crate) id: String,
    /// The device's index among those of its kind.
    pub(crate) index: usize,
    /// The flag by which errors name the device, which may be `--rootfs`.
    pub(crate) setting: &'static str,
    pub(crate) is_root: bool,
    pub(crate) config: &'a mut dyn DeviceConfig,
}

/// What [`DeviceConfig::open`] is told of the device's place in the VM.
pub(crate) struct OpenContext<'a> {
    pub(crate) id: &'a str,
    pub(crate) setting: &'static str,
    pub(crate) is_root: bool,
    pub(crate) cpus: u8,
    /// The device's file, from a caller that has opened it outside the sandbox.
    pub(crate) file: Option<File>,
    /// What a snapshot holds of the device, if the VM is being restored.
    pub(crate) saved: Option<SavedDevice<'a>>,
    /// What all devices have asked of PID 1.
    pub(crate) setup: &'a mut Setup,
    pub(crate) warnings: &'a mut Vec<String>,
}

impl OpenContext<'_> {
    /// A device has a queue for each vCPU, up to 8, unless the user says otherwise.
    pub(super) fn default_queues(&self) -> u16 {
        self.cpus.min(8).into()
    }

    /// Whether the device must be read-only, because the guest puts an overlay on it.
    pub(super) fn is_ephemeral_root(&self) -> bool {
        self.is_root && self.setup.ephemeral
    }

    /// `parameters` and then `ro` or `rw`, if the device is the root.
    pub(super) fn root_parameters(&self, parameters: &[&str], read_only: bool) -> Vec<String> {
        if !self.is_root {
            return Vec::new();
        }
        let mode = if read_only { "ro" } else { "rw" };
        parameters.iter().chain([&mode]).map(|word| word.to_string()).collect()
    }
}

/// A device whose files are open: what it needs of its VM, and how it is built.
pub(crate) struct OpenDevice {
    /// A duplicate of the descriptor behind the device, for those who look at it before the start.
    pub(crate) descriptor: Option<Descriptor>,
    /// The guest addresses above RAM that the device needs.
    pub(crate) window: Option<WindowRequest>,
    /// Whether the device gives pages of the guest's RAM back to the host.
    pub(crate) discards_ram: bool,
    /// The process that serves the device, and so maps the guest's memory.
    pub(crate) server: Option<ServerKind>,
    /// Whether a child process that maps no memory is at the device's other end.
    pub(crate) has_helper: bool,
    /// The kernel parameters that make the device the root. Empty unless it is.
    pub(crate) root_parameters: Vec<String>,
    pub(crate) build: Build,
}

type Build = Box<dyn FnOnce(BuildContext<'_>) -> io::Result<BuiltDevice> + Send + Sync>;

impl OpenDevice {
    /// A device that needs nothing of its VM before `build` is called.
    pub(super) fn new(
        build: impl FnOnce(BuildContext<'_>) -> io::Result<BuiltDevice> + Send + Sync + 'static,
    ) -> Self {
        let build = Box::new(build);
        Self {
            descriptor: None,
            window: None,
            discards_ram: false,
            server: None,
            has_helper: false,
            root_parameters: Vec::new(),
            build,
        }
    }
}

impl fmt::Debug for OpenDevice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("OpenDevice");
        fields.field("descriptor", &self.descriptor).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(crate) enum Descriptor {
    Image(OpenImage),
    /// The first queue of a tap, with the guest's MAC address, the MTU and the number of queues.
    Tap {
        queue: OwnedFd,
        mac: [u8; 6],
        mtu: u16,
        queues: u16,
    },
    /// The socket of the vsock device.
    Listener(UnixListener),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServerKind {
    /// A child process of Turnstile's.
    Bundled,
    /// Another program, which must be kept from resizing the guest's memory.
    Foreign,
}

/// The parts of its VM from which a device is built.
pub(crate) struct BuildContext<'a> {
    pub(crate) id: String,
    pub(crate) kvm_vm: &'a Arc<KvmVm>,
    pub(crate) ram: &'a GuestRam,
    pub(crate) huge_pages: HugePages,
    pub(crate) threads: &'a Threads,
    pub(crate) ending: &'a Arc<EndLatch>,
    /// The window that [`OpenDevice::window`] asked for.
    pub(crate) window: Option<Arc<Window>>,
    pub(crate) spare_vcpu: &'a SpareVcpu,
}

/// A device that is ready for a transport.
pub(crate) struct BuiltDevice {
    pub(crate) device: Box<dyn VirtioDevice>,
    /// Turns the transport's counters into the device's entry in the statistics.
    pub(crate) probe: Box<dyn FnOnce(Arc<DeviceCounters>) -> Box<dyn Probe>>,
    /// The part of the device that the VM's owner keeps, and that outlives the device.
    pub(crate) host_side: Option<Box<dyn Any>>,
    /// Saves what the device has on the host, if it has anything to save.
    pub(crate) saver: Option<Arc<dyn Saver>>,
}

impl BuiltDevice {
    /// A device that the statistics list under `devices`, with the counters of its queues.
    pub(super) fn new(device: impl VirtioDevice + 'static) -> Self {
        let probe = Box::new(|counters| Box::new(counters) as _);
        Self { device: Box::new(device), probe, host_side: None, saver: None }
    }
}

pub(super) fn check_queues(queues: Option<u16>) -> Result<(), String> {
    match queues {
        None | Some(1..=MAX_QUEUES) => Ok(()),
        Some(queues) => Err(format!("queues={queues} is not from 1 to {MAX_QUEUES}")),
    }
}

/// Has PID 1 make `mount`, unless its place is no good.
pub(super) fn add_mount(setup: &mut Setup, mount: Mount) -> Result<(), String> {
    let target = &mount.target;
    let goes_up = target.components().any(|part| part == Component::ParentDir);
    if !target.is_absolute() || target.parent().is_none() || goes_up {
        return Err(format!(
            "at={} is not an absolute path below / without `..`",
            target.display()
        ));
    }
    if setup.mounts.iter().any(|earlier| earlier.target == *target) {
        return Err(format!("two shares or disks are to be at {}", target.display()));
    }
    setup.mounts.push(mount);
    Ok(())
}
