//! What a VM is to be: [`VmConfig`], and [`VmBuilder`] on top of it.
//!
//! Each kind of virtio device has a file here that implements [`DeviceConfig`]. This file is the
//! only other one that names the kind: in [`VirtioDevices`], in its list, and in a builder's method.
//! The crate exports all that is `pub` here.

mod balloon;
mod cpu;
pub(crate) mod device;
mod disk;
pub(crate) mod image;
mod ip;
mod memory;
mod net;
mod passthrough;
mod pmem;
mod rng;
pub(crate) mod saved;
mod share;
mod vsock;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use balloon::Balloon;
#[doc(hidden)]
pub use cpu::{CpuConfig, CpuTemplate, StaticCpuTemplate};
pub use device::HostResource;
use device::{DeviceConfig, PlacedDevice};
pub use disk::Disk;
pub(crate) use disk::Purpose as DiskPurpose;
pub use image::{Identity, OpenImage, StandIn};
pub use memory::PluggableMemory;
pub use net::{Net, parse_mac};
pub use passthrough::{DmaMap, FastStart, PassthroughConfig, PciDevice};
pub use pmem::Pmem;
use rng::Rng;
use serde::{Deserialize, Serialize};
pub use share::{Dax, Share, ShareCache};
#[doc(hidden)]
pub use turnstile_init::setup::ImageDefaults;
use turnstile_sys::sandbox::CustomFilters;
pub use turnstile_usernet::{Allow, Publish};
pub use vsock::Vsock;
pub(crate) use vsock::VsockHostSide;

use crate::memory::HugePages;
use crate::meter::Counting;
use crate::{MIB, arch};

/// Whether a VM's threads are confined. `SECURITY.md` says what that is worth.
///
/// The embedder's own threads keep their rights, and share memory with these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sandbox {
    /// The threads have the rights of the thread that starts the VM.
    #[default]
    Off,
    /// The threads have no capabilities, and can open no file of the user's.
    WithoutSeccomp,
    /// The threads also have seccomp filters. A system call that a thread has no need of ends the
    /// process with SIGSYS.
    ///
    /// The program's logger runs on these threads too. It may use memory, locks, clocks and
    /// `write`, so a logger that needs more must pass its records to a thread of its own.
    On,
}

/// How the guest finds its virtio devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// On a PCI bus, with an MSI-X vector for each queue. A request takes fewer exits.
    #[default]
    Pci,
    /// At fixed addresses, with one interrupt line a device, as on Firecracker.
    Mmio,
}

/// The device that was given as the guest's root.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Root {
    FirstDisk,
    FirstShare,
}

/// A VM's configuration as plain data, with no open descriptor. The methods of [`VmBuilder`]
/// describe the fields.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmConfig {
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    /// Whether `initrd` is one that Turnstile supplied elsewhere, for this same configuration.
    pub initrd_is_ours: bool,
    pub cmdline: String,
    pub boots_plainly: bool,
    pub agent: bool,
    pub ephemeral: bool,
    #[serde(default)]
    pub image: Option<ImageDefaults>,
    #[serde(default)]
    pub kernel_modules: bool,
    pub stop_timeout: Option<Duration>,
    pub cpus: u32,
    #[serde(default)]
    pub cpu: CpuConfig,
    pub memory_mib: u64,
    pub huge_pages: HugePages,
    pub prefault: bool,
    pub shared_memory: bool,
    #[serde(default)]
    pub tracks_dirty_pages: bool,
    pub counting: Counting,
    pub sandbox: Sandbox,
    pub hot_plug: bool,
    pub transport: Transport,
    pub root: Option<Root>,
    pub virtio: VirtioDevices,
    pub passthrough: PassthroughConfig,
}

/// A VM's virtio devices, by kind.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtioDevices {
    pub disks: Vec<Disk>,
    pub pmem: Vec<Pmem>,
    pub shares: Vec<Share>,
    pub nets: Vec<Net>,
    pub vsock: Option<Vsock>,
    pub rng: Option<Rng>,
    pub balloon: Option<Balloon>,
    #[serde(default)]
    pub memory: Option<PluggableMemory>,
}

impl VirtioDevices {
    /// Every device in the guest's order, each with its index among those of its kind.
    pub(crate) fn list(&mut self) -> Vec<(usize, &mut dyn DeviceConfig)> {
        let kinds = [
            numbered(&mut self.disks),
            numbered(&mut self.pmem),
            numbered(&mut self.shares),
            numbered(&mut self.nets),
            numbered(self.vsock.as_mut_slice()),
            numbered(self.rng.as_mut_slice()),
            numbered(self.balloon.as_mut_slice()),
            numbered(self.memory.as_mut_slice()),
        ];
        kinds.into_iter().flatten().collect()
    }

    /// [`Self::list`], with each device's ID and role. Without `root`, the first pmem is the root
    /// unless the guest has an initrd to do as it likes.
    pub(crate) fn placed(
        &mut self,
        root: Option<Root>,
        has_own_initrd: bool,
    ) -> Vec<PlacedDevice<'_>> {
        let mut placed = Vec::new();
        for (index, config) in self.list() {
            let id = config.id(index);
            let is_root = match root {
                Some(Root::FirstDisk) => id == "disk0",
                Some(Root::FirstShare) => id == "fs0",
                None => id == "pmem0" && !has_own_initrd,
            };
            let setting = if is_root && root.is_some() { "--rootfs" } else { config.setting() };
            placed.push(PlacedDevice { id, index, setting, is_root, config });
        }
        placed
    }
}

impl VmConfig {
    pub(crate) fn allows_hot_plug(&self) -> bool {
        self.transport == Transport::Pci && (self.hot_plug || self.sandbox == Sandbox::Off)
    }

    /// Whether the running guest may get interfaces and pmem too, as one without the agent does.
    pub(crate) fn takes_any_device(&self) -> bool {
        self.boots_plainly && self.allows_hot_plug()
    }

    /// Everything on the host that the configuration names, for a caller that moves the VM
    /// elsewhere. Each comes with the flag that sets it, and devices come in the guest's order.
    pub fn host_resources(&mut self) -> Vec<(&'static str, HostResource<'_>)> {
        let has_own_initrd = self.has_own_initrd();
        let mut resources = Vec::new();
        if let Some(path) = &mut self.kernel {
            resources.push(("--kernel", HostResource::Kernel(path)));
        }
        if let Some(path) = &mut self.initrd {
            resources.push(("--initrd", HostResource::Initrd(path)));
        }
        for device in self.virtio.placed(self.root, has_own_initrd) {
            if let Some(resource) = device.config.host_resource() {
                resources.push((device.setting, resource));
            }
        }
        for device in &mut self.passthrough.devices {
            resources.push(("--device", HostResource::PciFunction(&mut device.address)));
        }
        if let Some(path) = &mut self.passthrough.pool {
            resources.push(("--pool", HostResource::Socket(path)));
        }
        resources
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory_mib.saturating_mul(MIB)
    }

    /// The guest addresses of the RAM that the guest boots with, and then of what it may plug.
    pub(crate) fn ram_ranges(&self) -> Vec<Range<u64>> {
        let bytes = self.memory_bytes();
        let pluggable = self.virtio.memory.as_ref().map(|memory| memory.range_above(bytes));
        arch::ram_ranges(bytes).chain(pluggable).collect()
    }

    /// The size of all of [`Self::ram_ranges`], which is that of a snapshot's memory file.
    pub(crate) fn total_memory_bytes(&self) -> u64 {
        let pluggable = self.virtio.memory.as_ref().map_or(0, PluggableMemory::bytes);
        self.memory_bytes().saturating_add(pluggable)
    }

    /// Whether the guest starts from something other than Turnstile's PID 1, even with a root.
    pub(crate) fn has_own_initrd(&self) -> bool {
        self.boots_plainly || self.initrd.is_some() && !self.initrd_is_ours
    }

    /// Drops the device that was the root. The caller puts the new one first in its list.
    fn replace_root(&mut self, root: Root) {
        let VirtioDevices { disks, shares, .. } = &mut self.virtio;
        match self.root.replace(root) {
            Some(Root::FirstDisk) if !disks.is_empty() => drop(disks.remove(0)),
            Some(Root::FirstShare) if !shares.is_empty() => drop(shares.remove(0)),
            _ => {}
        }
    }
}

fn numbered(devices: &mut [impl DeviceConfig]) -> Vec<(usize, &mut dyn DeviceConfig)> {
    devices.iter_mut().map(|device| device as _).enumerate().collect()
}

/// The configuration of a VM. [`Vm::builder`](crate::Vm::builder) makes one.
#[derive(Debug)]
#[must_use]
pub struct VmBuilder {
    pub(crate) config: VmConfig,
    /// What the caller has opened for devices, by their IDs.
    pub(crate) files: BTreeMap<String, File>,
    pub(crate) filters: Option<Arc<CustomFilters>>,
    pub(crate) console_input: Option<OwnedFd>,
    pub(crate) console_output: Option<OwnedFd>,
}

#[doc(hidden)]
impl From<VmConfig> for VmBuilder {
    fn from(config: VmConfig) -> Self {
        Self {
            config,
            files: BTreeMap::new(),
            filters: None,
            console_input: None,
            console_output: None,
        }
    }
}

impl VmBuilder {
    pub(crate) fn new() -> Self {
        Self::from(VmConfig { cpus: 1, memory_mib: 512, ..VmConfig::default() })
    }

    /// All that has been set, but for the console's descriptors.
    #[doc(hidden)]
    pub fn config(&self) -> &VmConfig {
        &self.config
    }

    /// The kernel: an ELF with a PVH note, a Linux `vmlinux` or a `bzImage`. For a VM with a root
    /// or an initrd, the default is the distribution's kernel that `turnstile kernel` cached.
    pub fn kernel(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.kernel = Some(path.into());
        self
    }

    /// An initial RAM disk, in place of the one that Turnstile supplies to mount the root.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.initrd = Some(path.into());
        self
    }

    /// Has Turnstile's PID 1 serve [`Vm::run`](crate::Vm::run) and [`Vm::spawn`](crate::Vm::spawn),
    /// in place of starting the root's init or a shell. PID 1 then mounts every share, and leaves
    /// the root as it found it.
    pub fn agent(mut self, agent: bool) -> Self {
        self.config.agent = agent;
        self
    }

    /// Makes the root read-only on the host, and keeps the guest's changes to it in the guest's
    /// memory. Any number of VMs can then use one root.
    pub fn ephemeral(mut self, ephemeral: bool) -> Self {
        self.config.ephemeral = ephemeral;
        self
    }

    /// Takes the root for a container image: the guest's changes go to an unnamed file on the host's
    /// disk, and the agent's commands start with `defaults`.
    #[doc(hidden)]
    pub fn container_image(mut self, defaults: ImageDefaults) -> Self {
        self.config.image = Some(defaults);
        self.agent(true).ephemeral(true)
    }

    /// Gives a guest with the [agent](Self::agent) all of its kernel's modules, at
    /// `/lib/modules/RELEASE`. They are on a read-only disk that follows the others, whose image
    /// `mke2fs` makes once for Turnstile's cache. Without that program the guest goes without.
    pub fn kernel_modules(mut self, kernel_modules: bool) -> Self {
        self.config.kernel_modules = kernel_modules;
        self
    }

    /// How long a shutdown may take, 30 seconds by default. Turnstile's PID 1 kills the processes
    /// that are left after two thirds of it. The library itself never cuts the power.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.config.stop_timeout = Some(timeout);
        self
    }

    /// Text for the kernel's command line. It follows the defaults, and replaces those that it sets.
    pub fn cmdline(mut self, text: impl Into<String>) -> Self {
        self.config.cmdline = text.into();
        self
    }

    /// The number of vCPUs, from 1, the default, to 64. They are the cores of one socket.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.config.cpus = cpus;
        self
    }

    /// The guest's memory in MiB. The default is 512.
    pub fn memory_mib(mut self, mib: u64) -> Self {
        self.config.memory_mib = mib;
        self
    }

    /// The pages behind the guest's memory.
    pub fn huge_pages(mut self, huge_pages: HugePages) -> Self {
        self.config.huge_pages = huge_pages;
        self
    }

    /// Allocates and maps all of the guest's memory before it starts, so that it never faults on it.
    pub fn prefault(mut self, prefault: bool) -> Self {
        self.config.prefault = prefault;
        self
    }

    /// Puts the guest's memory in a file, the way that a vhost-user server needs it. A share
    /// implies this.
    #[doc(hidden)]
    pub fn shared_memory(mut self, shared: bool) -> Self {
        self.config.shared_memory = shared;
        self
    }

    /// How much of KVM's exits is counted. Exits by reason and EPT violations by region take
    /// [`Counting::Reasons`].
    pub fn counting(mut self, counting: Counting) -> Self {
        self.config.counting = counting;
        self
    }

    /// How the guest finds its virtio devices.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.config.transport = transport;
        self
    }

    /// The first disk, which a Linux guest mounts as its root.
    pub fn rootfs(mut self, disk: Disk) -> Self {
        self.config.replace_root(Root::FirstDisk);
        self.config.virtio.disks.insert(0, disk);
        self
    }

    /// A share that a Linux guest mounts as its root, in place of a disk.
    pub fn root_share(mut self, share: Share) -> Self {
        self.config.replace_root(Root::FirstShare);
        self.config.virtio.shares.insert(0, share);
        self
    }

    /// Adds a shared directory. The guest's memory is then shared with its server.
    pub fn share(mut self, share: Share) -> Self {
        self.config.virtio.shares.push(share);
        self
    }

    /// Adds a persistent memory device. With no other root and no initrd, the first is the root.
    pub fn pmem(mut self, pmem: Pmem) -> Self {
        self.config.virtio.pmem.push(pmem);
        self
    }

    /// Adds a disk, after the root and those added before.
    pub fn disk(mut self, disk: Disk) -> Self {
        self.config.virtio.disks.push(disk);
        self
    }

    /// Adds a network interface.
    pub fn net(mut self, net: Net) -> Self {
        self.config.virtio.nets.push(net);
        self
    }

    /// Lets programs on the host and in the guest connect to each other.
    pub fn vsock(mut self, vsock: Vsock) -> Self {
        self.config.virtio.vsock = Some(vsock);
        self
    }

    /// Gives the guest a source of random bytes, virtio-rng.
    pub fn rng(mut self, rng: bool) -> Self {
        self.config.virtio.rng = if rng { Some(Rng {}) } else { None };
        self
    }

    /// Gives the memory that the guest frees back to the host, through virtio-balloon, which also
    /// brings the [guest's statistics](crate::Stats::balloon) and can be
    /// [inflated](crate::Vm::set_balloon_target). This rules out
    /// [`HugePages::Hugetlb`], [`prefault`](Self::prefault) and [passthrough](Self::device).
    pub fn balloon(mut self, balloon: bool) -> Self {
        self.config.virtio.balloon = if balloon { Some(Balloon::default()) } else { None };
        self
    }

    /// Passes a device of the host's through. All of the guest's memory is then pinned.
    pub fn device(mut self, device: PciDevice) -> Self {
        self.config.passthrough.devices.push(device);
        self
    }

    /// Borrows the [devices](Self::device) from the `turnstile pool` at this socket. Where it cannot
    /// help, they are opened as usual, with a [warning](crate::Prepared::warnings).
    pub fn pool(mut self, socket: impl Into<PathBuf>) -> Self {
        self.config.passthrough.pool = Some(socket.into());
        self
    }

    /// Allows [devices](Self::device) beside DAX or pmem, which are otherwise refused together.
    pub fn dma_map(mut self, dma_map: DmaMap) -> Self {
        self.config.passthrough.dma_map = Some(dma_map);
        self
    }

    /// Which of the work of passthrough is done beside the guest's boot.
    pub fn fast_start(mut self, fast_start: FastStart) -> Self {
        self.config.passthrough.fast_start = fast_start;
        self
    }

    /// Confines the VM's threads before the guest starts.
    pub fn sandbox(mut self, sandbox: Sandbox) -> Self {
        self.config.sandbox = sandbox;
        self
    }

    /// Puts the user's own seccomp filters in the place of the [sandbox](Self::sandbox)'s.
    #[doc(hidden)]
    pub fn seccomp_filters(self, filters: Option<Arc<CustomFilters>>) -> Self {
        Self { filters, ..self }
    }

    /// Leaves room in the [sandbox](Self::sandbox) for [`Vm::add_disk`](crate::Vm::add_disk)
    /// and [`Vm::add_device`](crate::Vm::add_device).
    pub fn hot_plug(mut self, hot_plug: bool) -> Self {
        self.config.hot_plug = hot_plug;
        self
    }

    /// Boots as Firecracker does: with no PID 1 of Turnstile's, no defaults on the command line, and a
    /// console that drops what finds no room.
    #[doc(hidden)]
    pub fn boot_plainly(mut self) -> Self {
        self.config.boots_plainly = true;
        self
    }

    /// Has KVM and the devices log what is written from the start, for diff snapshots.
    #[doc(hidden)]
    pub fn track_dirty_pages(mut self, tracks: bool) -> Self {
        self.config.tracks_dirty_pages = tracks;
        self
    }

    /// Gives the device with this ID its tap or its image, in place of opening one by name.
    #[doc(hidden)]
    pub fn open_file(mut self, id: String, file: File) -> Self {
        self.files.insert(id, file);
        self
    }

    /// Gives the guest a balloon with settings other than those of [`balloon`](Self::balloon).
    #[doc(hidden)]
    pub fn balloon_with(mut self, balloon: Balloon) -> Self {
        self.config.virtio.balloon = Some(balloon);
        self
    }

    /// Gives the guest memory that it plugs on [request](crate::Vm::request_memory).
    #[doc(hidden)]
    pub fn pluggable_memory(mut self, memory: PluggableMemory) -> Self {
        self.config.virtio.memory = Some(memory);
        self
    }

    /// What the guest reads on its serial console. By default there is nothing to read.
    pub fn console_input(mut self, input: impl Into<OwnedFd>) -> Self {
        self.console_input = Some(input.into());
        self
    }

    /// Where the serial console's output goes. By default it is dropped. The guest waits while
    /// `output` is full.
    pub fn console_output(mut self, output: impl Into<OwnedFd>) -> Self {
        self.console_output = Some(output.into());
        self
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use super::*;
    use crate::{Dax, DiskEngine, Rate};

    fn with_every_device() -> VmConfig {
        let rate = Rate::per_second(NonZeroU64::MAX).one_time_burst(7);
        let builder = VmBuilder::new()
            .kernel("kernel")
            .initrd("initrd")
            .stop_timeout(Duration::from_millis(1500))
            .disk(Disk::new("data").engine(DiskEngine::Mmap).write_request_limit(rate))
            .root_share(Share::directory("replaced", "replaced"))
            .rootfs(Disk::new("root").read_only(true))
            .pmem(Pmem::new("pmem"))
            .share(Share::directory("work", "directory").dax(Dax::Lazy).owner(1, 2).at("/work"))
            .share(Share::socket("foreign", "server"))
            .net(Net::tap("tap").mac([2; 6]).address([10, 0, 0, 2], 24))
            .vsock(Vsock::new("vsock").cid(9))
            .rng(true)
            .balloon(true)
            .device(PciDevice::new("01:00.0").needs_reset(false))
            .pool("pool");
        builder.config().clone()
    }

    #[test]
    fn a_configuration_comes_back_from_json_and_from_a_builder_unchanged() {
        let config = with_every_device();
        let json = serde_json::to_string(&config).unwrap();
        let read: VmConfig = serde_json::from_str(&json).unwrap();
        assert_eq!(VmBuilder::from(read).config(), &config);
    }

    #[test]
    fn every_name_on_the_host_can_be_replaced() {
        let mut config = with_every_device();
        let mut seen = Vec::new();
        for (setting, resource) in config.host_resources() {
            let name = match resource {
                HostResource::Kernel(path)
                | HostResource::Initrd(path)
                | HostResource::Image { path, .. }
                | HostResource::Socket(path)
                | HostResource::Directory(turnstile_fsd::Options { dir: path, .. }) => {
                    std::mem::replace(path, "moved".into()).display().to_string()
                }
                HostResource::Tap { name, .. } | HostResource::PciFunction(name) => {
                    std::mem::replace(name, "moved".into())
                }
                HostResource::UserNetwork { .. } => unreachable!("the configuration has none"),
            };
            seen.push(format!("{setting} {name}"));
        }
        assert_eq!(
            seen.join(", "),
            "--kernel kernel, --initrd initrd, --rootfs root, --disk data, --pmem pmem, \
             --share directory, --fs server, --net tap, --vsock vsock, --device 01:00.0, --pool pool"
        );
        assert_eq!(serde_json::to_string(&config).unwrap().matches("moved").count(), seen.len());
    }
}
