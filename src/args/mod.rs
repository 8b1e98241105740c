//! The flags of a run, and the VM that they describe.
//!
//! A flag that only configures the VM takes a field of [`VmArgs`] and a line in
//! [`VmArgs::builder`]. `--emulate` carries the finished configuration across.

mod command;
mod device;
mod disk;
mod fields;
mod image;
mod net;
mod share;
mod share_defaults;
mod size;
mod volume;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
pub use command::{CommandArgs, seems_given as seems_to_have_command};
use serde::{Deserialize, Serialize};
pub use share::Root;
pub use size::{parse_interval, parse_mib};
use turnstile::{
    Counting, Disk, HostResource, Net, Pmem, Publish, Share, Vm, VmBuilder, VmConfig, Vsock,
};

use crate::failure::Failure;
use crate::sandbox::SandboxArgs;

/// The flags for what a snapshot has settled.
const FIXED_BY_SNAPSHOT: [&str; 23] = [
    "kernel",
    "image",
    "volumes",
    "no_modules",
    "rootfs",
    "ephemeral",
    "initrd",
    "cmdline",
    "cpus",
    "memory_mib",
    "huge_pages",
    "shared_memory",
    "transport",
    "disks",
    "pmem",
    "shares",
    "servers",
    "rng",
    "balloon",
    "devices",
    "pool",
    "dma_map",
    "fast_start",
];

#[derive(Clone, Debug, Args)]
pub struct VmArgs {
    #[command(flatten)]
    pub image: image::ImageArgs,

    /// An ELF with a PVH note, a Linux vmlinux or a bzImage [default: what `turnstile kernel` fetched]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// The root: a disk image, with the disk options, or a directory, with the share options
    #[arg(long, value_name = "IMAGE|DIR", value_parser = OsStringValueParser::new().try_map(share::parse_rootfs))]
    pub rootfs: Option<Root>,

    /// Start a clone of the VM that `turnstile snapshot` saved in DIR. --net and --vsock replace the saved ones
    #[arg(long, value_name = "DIR", conflicts_with_all = FIXED_BY_SNAPSHOT)]
    pub restore: Option<PathBuf>,

    /// Leave the root as it is, and keep the guest's changes to it in the guest's memory
    #[arg(long)]
    pub ephemeral: bool,

    /// An initial RAM disk, in place of the one that Turnstile supplies to mount the root
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,

    /// Give a guest with a COMMAND no disk of its kernel's modules, and so no /lib/modules
    #[arg(long)]
    pub no_modules: bool,

    /// Added to the kernel's default command line; wins where both set a key
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,

    /// The number of vCPUs, from 1 to 64
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u32,

    /// The guest's memory, such as 512M or 1.5G; a bare number is MiB
    #[arg(long = "memory", value_name = "SIZE", default_value = "512M", value_parser = size::parse_mib)]
    pub memory_mib: u64,

    /// The pages behind the guest's memory
    #[arg(long, value_name = "KIND", default_value = "thp")]
    pub huge_pages: HugePages,

    /// Allocate and map all of the guest's memory before it starts
    #[arg(long)]
    pub prefault: bool,

    /// Put the guest's memory in a file, as a vhost-user server needs it
    #[arg(long)]
    pub shared_memory: bool,

    /// How the guest finds its virtio devices
    #[arg(long, default_value = "pci")]
    pub transport: Transport,

    /// An image or a block device, with the options below. May be repeated
    #[arg(long = "disk", value_name = "FILE[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(disk::parse))]
    pub disks: Vec<Disk>,

    /// A raw image that the guest maps as memory. Without --rootfs, the first is the root
    #[arg(long, value_name = "FILE[,ro]", value_parser = OsStringValueParser::new().try_map(share::parse_pmem))]
    pub pmem: Vec<Pmem>,

    /// Mount a file or a directory of the host's in the guest. May be repeated
    #[arg(short = 'v', long = "volume", value_name = "HOST:GUEST[:ro]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(volume::parse))]
    pub volumes: Vec<volume::Volume>,

    /// A directory that the guest can mount, with the options below. May be repeated
    #[arg(long = "share", value_name = "TAG=DIR[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(share::parse_directory))]
    pub shares: Vec<Share>,

    /// The same from any vhost-user virtio-fs server. It takes dax and queues
    #[arg(long = "fs", value_name = "TAG=SOCKET[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(share::parse_socket))]
    pub servers: Vec<Share>,

    /// A network that needs no root, or an interface on a tap device, with the options below. May be repeated
    #[arg(long = "net", value_name = "user|tap=NAME[,OPTION...]", value_parser = net::parse)]
    pub nets: Vec<Net>,

    /// With --net user, lead a port of 127.0.0.1, or of ADDRESS, to the guest. May be repeated
    #[arg(short, long, value_name = "[ADDRESS:]HOSTPORT:GUESTPORT[/udp]")]
    pub publish: Vec<Publish>,

    /// Connect programs of the host and the guest through this Unix socket, as Firecracker does
    #[arg(long, value_name = "SOCKET[,cid=N]", value_parser = OsStringValueParser::new().try_map(net::parse_vsock))]
    pub vsock: Option<Vsock>,

    /// Give the guest a source of random bytes
    #[arg(long)]
    pub rng: bool,

    /// Give the memory that the guest frees back to the host, and show the guest's memory in the statistics
    #[arg(long)]
    pub balloon: bool,

    /// Print the counters on stderr at the end
    #[arg(long)]
    pub stats: bool,

    /// Write the counters to FILE at the end, as one JSON object
    #[arg(long, value_name = "FILE")]
    pub stats_json: Option<PathBuf>,

    /// Write the counters so far to FILE at each interval and at the end, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub stats_lines: Option<PathBuf>,

    /// The interval of --stats-lines, such as 250ms or 10s
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_interval, requires = "stats_lines")]
    pub stats_interval: Duration,

    /// How much of KVM's exits is counted [default: reasons with a --stats flag, or else basic]
    #[arg(long, value_name = "LEVEL")]
    pub counters: Option<Counters>,

    /// The VM's name in `ps`, `exec` and the like, and that of its control socket [default: the process ID]
    #[arg(long, value_parser = turnstile_api::control::parse_id)]
    pub id: Option<String>,

    /// Use a slow, emulated host; `auto` does if this host's KVM cannot run the kernel
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub emulate: Emulate,

    #[command(flatten)]
    pub run: RunArgs,

    #[command(flatten)]
    pub passthrough: device::PassthroughArgs,

    /// The files of the snapshot of `--restore`, and the images that it names.
    #[arg(skip)]
    snapshot_inputs: Vec<PathBuf>,
}

/// The flags for the process that runs the VM, which may be the one on the emulated host.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
pub struct RunArgs {
    /// Run in the background, and print the VM's ID once it is up. Without a COMMAND, Linux waits for `exec`
    #[arg(short, long)]
    pub detach: bool,

    /// How long the guest has to shut down after a signal or a --timeout, before its power is cut
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_interval)]
    pub stop_timeout: Duration,

    #[command(flatten)]
    pub sandbox: SandboxArgs,

    #[command(flatten)]
    pub command: CommandArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Emulate {
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Transport {
    Pci,
    Mmio,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum HugePages {
    Thp,
    Hugetlb,
    Off,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Counters {
    /// What KVM and the devices count anyway
    Basic,
    /// Also exits by reason and EPT violations, where the tracepoints can be used
    Reasons,
    /// Also the time that exits take
    Timed,
}

impl From<Counters> for Counting {
    fn from(level: Counters) -> Self {
        match level {
            Counters::Basic => Self::Basic,
            Counters::Reasons => Self::Reasons,
            Counters::Timed => Self::Timed,
        }
    }
}

impl VmArgs {
    /// Fills in what depends on this process's environment and directory.
    pub fn fill_in_defaults(&mut self) -> Result<(), Failure> {
        let root = if let Some(Root::Directory(share)) = &self.rootfs { Some(share) } else { None };
        self.run.command.fill_in_defaults(root.map(Share::path));
        let volumes = self.volumes.iter().enumerate();
        self.shares.extend(volumes.map(|(index, volume)| volume.to_share(index)));
        let image = self.image.stored.as_ref();
        share_defaults::apply(&mut self.rootfs, image, &mut self.shares, &self.run.command);
        // The library does this too, but the server for an emulated host is started before it.
        if let Some(Root::Directory(root)) = &mut self.rootfs {
            *root = root.clone().for_root(self.ephemeral);
        }
        // A snapshot may bring the network that the ports are for.
        if self.restore.is_none() {
            publish(&mut self.nets, &self.publish)?;
        }
        Ok(())
    }

    /// Whether the run has a command, or will get one from its image.
    pub fn has_command(&self) -> bool {
        self.run.command.is_given() || self.image.image.is_some()
    }

    /// Takes on what the snapshot of `--restore` has settled, as far as the reports depend on it.
    pub fn take_from_snapshot(&mut self, config: &VmConfig) {
        self.memory_mib = config.memory_mib;
        self.prefault = config.prefault;
        self.balloon = config.virtio.balloon.is_some();
        self.pmem.clone_from(&config.virtio.pmem);
        self.huge_pages = match config.huge_pages {
            turnstile::HugePages::Hugetlb => HugePages::Hugetlb,
            turnstile::HugePages::Off => HugePages::Off,
            _ => HugePages::Thp,
        };
        if config.transport == turnstile::Transport::Mmio {
            self.transport = Transport::Mmio;
        }
        if self.stats_json.is_none() && self.stats_lines.is_none() {
            return;
        }
        let entries = self.restore.iter().flat_map(|dir| dir.read_dir()).flatten().flatten();
        self.snapshot_inputs = entries.map(|entry| entry.path()).collect();
        for (_, resource) in config.clone().host_resources() {
            if let HostResource::Image { path, .. } | HostResource::Kernel(path) = resource {
                self.snapshot_inputs.push(path.clone());
            }
        }
    }

    /// Exits are counted by reason only if a report will show them, since that slows each exit.
    pub fn counting(&self) -> Counting {
        let has_report = self.stats || self.stats_json.is_some() || self.stats_lines.is_some();
        match self.counters {
            Some(level) => level.into(),
            None if has_report => Counting::Reasons,
            None => Counting::Basic,
        }
    }

    /// A detached guest has nobody at its console, so it gets the agent wherever that can be had.
    fn wants_agent(&self) -> bool {
        if self.run.command.is_given() {
            return true;
        }
        let mut parameters = self.cmdline.iter().flat_map(|text| text.split_whitespace());
        let names_init = parameters.any(|word| word.starts_with("init=") && word != "init=");
        let has_root = self.rootfs.is_some() || !self.pmem.is_empty();
        self.run.detach
            && has_root
            && self.initrd.is_none()
            && !names_init
            && self.kernel.as_deref().is_none_or(turnstile::is_linux_kernel)
    }

    /// The VM that the flags describe, without a console.
    pub fn builder(&self) -> VmBuilder {
        let mut builder = Vm::builder()
            .cmdline(self.cmdline.clone().unwrap_or_default())
            .agent(self.wants_agent())
            .ephemeral(self.ephemeral)
            .kernel_modules(!self.no_modules)
            .stop_timeout(self.run.stop_timeout)
            .rng(self.rng)
            .balloon(self.balloon)
            .sandbox(self.run.sandbox.level())
            .cpus(self.cpus)
            .memory_mib(self.memory_mib)
            .huge_pages(match self.huge_pages {
                HugePages::Thp => turnstile::HugePages::Transparent,
                HugePages::Hugetlb => turnstile::HugePages::Hugetlb,
                HugePages::Off => turnstile::HugePages::Off,
            })
            .prefault(self.prefault)
            .shared_memory(self.shared_memory)
            .counting(self.counting())
            .transport(match self.transport {
                Transport::Pci => turnstile::Transport::Pci,
                Transport::Mmio => turnstile::Transport::Mmio,
            });
        if let Some(kernel) = &self.kernel {
            builder = builder.kernel(kernel);
        }
        if let Some(initrd) = &self.initrd {
            builder = builder.initrd(initrd);
        }
        builder = self.image.add_to(builder, self.passthrough.has_devices());
        match &self.rootfs {
            Some(Root::Image(disk)) => builder = builder.rootfs(disk.clone()),
            Some(Root::Directory(share)) => builder = builder.root_share(share.clone()),
            None => {}
        }
        for disk in &self.disks {
            builder = builder.disk(disk.clone());
        }
        for pmem in &self.pmem {
            builder = builder.pmem(pmem.clone());
        }
        for share in self.shares.iter().chain(&self.servers) {
            builder = builder.share(share.clone());
        }
        for net in &self.nets {
            builder = builder.net(net.clone());
        }
        if let Some(vsock) = &self.vsock {
            builder = builder.vsock(vsock.clone());
        }
        self.passthrough.add_to(builder)
    }

    /// Every file that the VM reads.
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        let root = if let Some(Root::Image(disk)) = &self.rootfs { Some(disk) } else { None };
        let disks = root
            .into_iter()
            .chain(&self.disks)
            .flat_map(|disk| disk.overlays().iter().map(PathBuf::as_path).chain([disk.path()]));
        let images = disks.chain(self.pmem.iter().map(Pmem::path));
        self.kernel
            .iter()
            .chain(&self.initrd)
            .chain(&self.snapshot_inputs)
            .map(PathBuf::as_path)
            .chain(images)
            .chain(self.image.image.as_deref().map(Path::new))
    }
}

/// Has the user network among `nets` publish `ports`.
pub fn publish(nets: &mut [Net], ports: &[Publish]) -> Result<(), Failure> {
    for port in ports {
        let Some(net) = nets.iter_mut().find(|net| net.is_user()) else {
            return Err(Failure::configuration(format!("-p {port}: the guest has no --net user")));
        };
        *net = net.clone().publish(port.clone());
    }
    Ok(())
}
