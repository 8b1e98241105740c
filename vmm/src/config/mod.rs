//! What a VM is to be.

pub(crate) mod disk;
pub(crate) mod net;
pub(crate) mod pmem;
pub(crate) mod share;
pub(crate) mod vsock;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use crate::memory::Backing;
use crate::passthrough;
use crate::root::RootDevice;
use crate::{
    Disk, DmaMap, Error, FastStart, MIB, Net, PciDevice, Pmem, Prepared, Sandbox, Share, Vm, Vsock,
};

/// How the guest finds its virtio devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// On a PCI bus, with an MSI-X vector for each queue. A request takes fewer exits.
    #[default]
    Pci,
    /// At fixed addresses, with one interrupt line a device, as on Firecracker.
    Mmio,
}

/// The pages behind the guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Transparent huge pages, as far as the host has them.
    #[default]
    Transparent,
    /// 2 MiB pages from the host's reserved pool, which must hold enough.
    Hugetlb,
    /// 4 KiB pages, which suit a guest that touches little.
    Off,
}

/// How much of KVM's exits is counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counting {
    /// What KVM and the devices count anyway. The tracepoints stay off.
    Basic,
    /// Also exits by reason and EPT violations by region, where the tracepoints can be used.
    #[default]
    Reasons,
    /// Also the time that exits take, for a second sample with each.
    Timed,
}

/// The configuration of a VM. [`Vm::builder`] makes one.
#[derive(Debug)]
#[must_use]
pub struct VmBuilder {
    pub(crate) kernel: Option<PathBuf>,
    pub(crate) initrd: Option<PathBuf>,
    pub(crate) initrd_is_ours: bool,
    pub(crate) agent: bool,
    pub(crate) ephemeral: bool,
    pub(crate) stop_timeout: Option<Duration>,
    pub(crate) cmdline: String,
    pub(crate) cpus: u32,
    pub(crate) memory_bytes: u64,
    pub(crate) backing: Backing,
    pub(crate) counting: Counting,
    pub(crate) transport: Transport,
    pub(crate) root: Option<RootDevice>,
    pub(crate) pmem: Vec<Pmem>,
    pub(crate) shares: Vec<Share>,
    pub(crate) disks: Vec<Disk>,
    pub(crate) nets: Vec<Net>,
    pub(crate) vsock: Option<Vsock>,
    pub(crate) rng: bool,
    pub(crate) passthrough: passthrough::Settings,
    pub(crate) sandbox: Sandbox,
    pub(crate) hot_plug: bool,
    pub(crate) boots_plainly: bool,
    pub(crate) console_input: Option<OwnedFd>,
    pub(crate) console_output: Option<OwnedFd>,
}

impl VmBuilder {
    pub(crate) fn new() -> Self {
        Self {
            kernel: None,
            initrd: None,
            initrd_is_ours: false,
            agent: false,
            ephemeral: false,
            stop_timeout: None,
            cmdline: String::new(),
            cpus: 1,
            memory_bytes: 512 * MIB,
            backing: Backing::default(),
            counting: Counting::default(),
            transport: Transport::default(),
            root: None,
            pmem: Vec::new(),
            shares: Vec::new(),
            disks: Vec::new(),
            nets: Vec::new(),
            vsock: None,
            rng: false,
            passthrough: passthrough::Settings::default(),
            sandbox: Sandbox::default(),
            hot_plug: false,
            boots_plainly: false,
            console_input: None,
            console_output: None,
        }
    }

    /// The kernel: an ELF with a PVH note, a Linux `vmlinux` or a `bzImage`. For a VM with a root
    /// or an initrd, the default is the distribution's kernel that `turnstile kernel` cached.
    pub fn kernel(self, path: impl Into<PathBuf>) -> Self {
        Self { kernel: Some(path.into()), ..self }
    }

    /// An initial RAM disk, in place of the one that Turnstile supplies to mount the root.
    pub fn initrd(self, path: impl Into<PathBuf>) -> Self {
        Self { initrd: Some(path.into()), ..self }
    }

    /// Says that the initrd is one that Turnstile supplied elsewhere, for this same configuration.
    #[doc(hidden)]
    pub fn initrd_is_ours(self, initrd_is_ours: bool) -> Self {
        Self { initrd_is_ours, ..self }
    }

    /// Has Turnstile's PID 1 serve [`Vm::run`] and [`Vm::spawn`], in place of starting the root's
    /// init or a shell. It mounts every share, and leaves the root as it found it.
    pub fn agent(self, agent: bool) -> Self {
        Self { agent, ..self }
    }

    /// Makes the root read-only on the host, and keeps the guest's changes to it in the guest's
    /// memory. Any number of VMs can then use one root.
    pub fn ephemeral(self, ephemeral: bool) -> Self {
        Self { ephemeral, ..self }
    }

    /// How long a shutdown may take, 30 seconds by default. Turnstile's PID 1 kills the processes
    /// that are left after two thirds of it. The library itself never cuts the power.
    pub fn stop_timeout(self, timeout: Duration) -> Self {
        Self { stop_timeout: Some(timeout), ..self }
    }

    /// Text for the kernel's command line. It follows the defaults, and replaces those that it sets.
    pub fn cmdline(self, text: impl Into<String>) -> Self {
        Self { cmdline: text.into(), ..self }
    }

    /// The number of vCPUs, from 1, the default, to 64. They are the cores of one socket.
    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// The guest's memory in MiB. The default is 512.
    pub fn memory_mib(self, mib: u64) -> Self {
        Self { memory_bytes: mib.saturating_mul(MIB), ..self }
    }

    /// The pages behind the guest's memory.
    pub fn huge_pages(mut self, huge_pages: HugePages) -> Self {
        self.backing.pages = huge_pages;
        self
    }

    /// Allocates and maps all of the guest's memory before it starts, so that it never faults on it.
    pub fn prefault(mut self, prefault: bool) -> Self {
        self.backing.prefault = prefault;
        self
    }

    /// Puts the guest's memory in a file, the way that a vhost-user server needs it. A share
    /// implies this.
    #[doc(hidden)]
    pub fn shared_memory(mut self, shared: bool) -> Self {
        self.backing.shared = shared;
        self
    }

    /// How much of KVM's exits is counted.
    pub fn counting(self, counting: Counting) -> Self {
        Self { counting, ..self }
    }

    /// How the guest finds its virtio devices.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// The first disk, which a Linux guest mounts as its root.
    pub fn rootfs(self, disk: Disk) -> Self {
        Self { root: Some(RootDevice::Disk(disk)), ..self }
    }

    /// A share that a Linux guest mounts as its root, in place of a disk.
    pub fn root_share(self, share: Share) -> Self {
        Self { root: Some(RootDevice::Share(share)), ..self }
    }

    /// Adds a shared directory. The guest's memory is then shared with its server.
    pub fn share(mut self, share: Share) -> Self {
        self.shares.push(share);
        self
    }

    /// Adds a persistent memory device. With no other root and no initrd, the first is the root.
    pub fn pmem(mut self, pmem: Pmem) -> Self {
        self.pmem.push(pmem);
        self
    }

    /// Adds a disk, after the root and those added before.
    pub fn disk(mut self, disk: Disk) -> Self {
        self.disks.push(disk);
        self
    }

    /// Adds a network interface.
    pub fn net(mut self, net: Net) -> Self {
        self.nets.push(net);
        self
    }

    /// Lets programs on the host and in the guest connect to each other.
    pub fn vsock(self, vsock: Vsock) -> Self {
        Self { vsock: Some(vsock), ..self }
    }

    /// Gives the guest a source of random bytes, virtio-rng.
    pub fn rng(self, rng: bool) -> Self {
        Self { rng, ..self }
    }

    /// Passes a device of the host's through. All of the guest's memory is then pinned.
    pub fn device(mut self, device: PciDevice) -> Self {
        self.passthrough.devices.push(device);
        self
    }

    /// Borrows the [devices](Self::device) from the `turnstile pool` at this socket. Where it cannot
    /// help, they are opened as usual, with a [warning](Prepared::warnings).
    pub fn pool(mut self, socket: impl Into<PathBuf>) -> Self {
        self.passthrough.pool = Some(socket.into());
        self
    }

    /// Allows [devices](Self::device) beside DAX or pmem, which are otherwise refused together.
    pub fn dma_map(mut self, dma_map: DmaMap) -> Self {
        self.passthrough.dma_map = Some(dma_map);
        self
    }

    /// Which of the work of passthrough is done beside the guest's boot.
    pub fn fast_start(mut self, fast_start: FastStart) -> Self {
        self.passthrough.fast_start = fast_start;
        self
    }

    /// Confines the VM's threads before the guest starts.
    pub fn sandbox(self, sandbox: Sandbox) -> Self {
        Self { sandbox, ..self }
    }

    /// Leaves room in the [sandbox](Self::sandbox) for [`Vm::add_disk`] and [`Vm::add_device`].
    pub fn hot_plug(self, hot_plug: bool) -> Self {
        Self { hot_plug, ..self }
    }

    /// As Firecracker does: with no PID 1 of Turnstile's, no defaults on the command line, and a
    /// console that drops what finds no room.
    #[doc(hidden)]
    pub fn boot_plainly(self) -> Self {
        Self { boots_plainly: true, ..self }
    }

    /// What the guest reads on its serial console. By default there is nothing to read.
    pub fn console_input(self, input: impl Into<OwnedFd>) -> Self {
        Self { console_input: Some(input.into()), ..self }
    }

    /// Where the serial console's output goes. By default it is dropped. The guest waits while
    /// `output` is full.
    pub fn console_output(self, output: impl Into<OwnedFd>) -> Self {
        Self { console_output: Some(output.into()), ..self }
    }

    /// Checks the configuration, opens its files, locks its images and greets its servers.
    /// This needs no KVM.
    pub fn prepare(self) -> Result<Prepared, Error> {
        Prepared::new(self)
    }

    /// Prepares the VM and starts it.
    pub fn start(self) -> Result<Vm, Error> {
        self.prepare()?.start()
    }
}
