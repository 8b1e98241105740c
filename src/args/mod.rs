//! The command line.

mod command;
mod device;
mod disk;
mod fields;
mod net;
mod share;
mod share_defaults;
mod size;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
pub use command::{CommandArgs, seems_given as seems_to_have_command};
pub use share::Root;
pub use size::{parse_interval, parse_mib};
use turnstile::{Counting, Disk, Net, Pmem, Share, Vm, VmBuilder, Vsock};

use crate::emulate::{Emulate, root_is_directory};
use crate::sandbox::SandboxArgs;
use crate::terminal;

pub const DETAILS: &str = "\
Disk options follow the path, after commas. Write a comma in a path or a value twice: a,,b.img
  ro                      Read-only. Only such images can be shared between VMs
  direct                  Bypass the host's page cache
  queues=N                1 to 64 [default: one a vCPU, up to 8]
  cache=writeback|unsafe  Whether the guest's flush reaches the host's storage, or is ignored
  serial=TEXT             Up to 20 bytes [default: disk0, disk1, ...]
  format=raw              Take the image as raw even if it starts like qcow2 or an archive
  engine=auto|threads     Whether io_uring may serve the requests that would block
  engine=mmap             Copy cached reads from a mapping: faster, but a cold page stalls a queue
  poll=off                Never spin for the next request, which saves CPU time and costs exits
  bandwidth=SIZE, iops=N  Limits a second; write-bandwidth and write-iops limit writes alone

Share options:
  at=PATH                 Where it is mounted [default: /mnt/TAG with a COMMAND, else nowhere]
  ro                      The host refuses every change
  dax[=eager|lazy]        Let the guest map files (mount -o dax); lazy faults in page by page
  window=SIZE             The size of the DAX window [default: 1G]
  cache=never|auto|always How long the guest may trust what it has read [default: auto]
  writeback               Let the guest gather writes in its page cache
  privileged              Let set-ID bits, device nodes and file capabilities reach the host
  owner=UID[:GID]         Who owns an ordinary user's files in the guest [default: --user's]
  queues=N, poll=off      As for disks

Network options:
  tap=NAME                An existing tap device
  mac=MAC                 [default: a local one that follows from NAME]
  ip=ADDRESS/PREFIX       An IPv4 or IPv6 address for the guest. May be repeated
  gateway=ADDRESS         Its default route
  queues=N                As for disks, on a tap that was made with multi_queue
  rx-bandwidth=SIZE, rx-pps=N  Limits a second, towards the guest; tx-... limit the other way

Device options:
  ip=..., gateway=...     As for --net
  timeout=TIME            How long the guest's driver may take; 0 does not wait [default: 30s]
  reset=optional          Accept a device that cannot be reset between VMs

On a terminal, Ctrl-] is the escape key. Then: q shuts the guest down, k stops it at once, and
Ctrl-] sends itself. SIGINT and SIGTERM shut the guest down within --stop-timeout, and a second
one stops it at once. With a COMMAND, signals go to that instead, and three in quick succession
kill it.

With --config-file or --api-sock, the flags are Firecracker's: see `turnstile --no-api --help`.

Exit status: 0 the guest powered off or rebooted; 1 it panicked or triple-faulted; 2 the flags
are wrong; 125 Turnstile or the host failed, or data was lost; 128+N signal N stopped it. With a
COMMAND: its own status; 126 it cannot be run; 127 it is not found; 125 anything else went wrong.";

/// Runs a command, or a guest with its console on stdin and stdout, in a small KVM virtual machine.
#[derive(Debug, Parser)]
#[command(version, after_help = DETAILS, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(subcommand_value_name = "SUBCOMMAND", subcommand_help_heading = "Subcommands")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,

    #[command(flatten)]
    pub vm: VmArgs,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// Report what this host offers, and how to get what is missing
    Doctor,
    /// Fetch the distribution's kernel, which is then the default, and print its path
    Kernel(crate::kernel::Options),
    /// Show the live rates of your running VMs
    Top(crate::top::Options),
    /// Keep devices open and reset, and memory zeroed, for VMs that start with --pool
    Pool(crate::pool::Options),
    /// Run published comparisons of container runtimes on this machine, and write a report
    #[cfg(feature = "study")]
    Study(Box<turnstile_study::Study>),
    /// Print the manual page, as roff
    Manual,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Debug, Args)]
pub struct VmArgs {
    /// An ELF with a PVH note, a Linux vmlinux or a bzImage [default: what `turnstile kernel` fetched]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// The root: an image, with the disk options, or a directory, with the share options
    #[arg(long, value_name = "IMAGE|DIR", value_parser = OsStringValueParser::new().try_map(|it| share::parse_root(it, root_is_directory())))]
    pub rootfs: Option<Root>,

    /// Leave the root as it is, and keep the guest's changes to it in the guest's memory
    #[arg(long)]
    pub ephemeral: bool,

    /// An initial RAM disk, in place of the one that Turnstile supplies to mount the root
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,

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

    /// A raw image or a block device, with the options below. May be repeated
    #[arg(long = "disk", value_name = "FILE[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(disk::parse))]
    pub disks: Vec<Disk>,

    /// A raw image that the guest maps as memory. Without --rootfs, the first is the root
    #[arg(long, value_name = "FILE[,ro]", value_parser = OsStringValueParser::new().try_map(share::parse_pmem))]
    pub pmem: Vec<Pmem>,

    /// A directory that the guest can mount, with the options below. May be repeated
    #[arg(long = "share", value_name = "TAG=DIR[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(share::parse_directory))]
    pub shares: Vec<Share>,

    /// The same from any vhost-user virtio-fs server. It takes dax and queues
    #[arg(long = "fs", value_name = "TAG=SOCKET[,OPTION...]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(share::parse_socket))]
    pub servers: Vec<Share>,

    /// A network interface on a tap device, with the options below. May be repeated
    #[arg(long = "net", value_name = "tap=NAME[,OPTION...]", value_parser = net::parse)]
    pub nets: Vec<Net>,

    /// Connect programs of the host and the guest through this Unix socket, as Firecracker does
    #[arg(long, value_name = "SOCKET[,cid=N]", value_parser = OsStringValueParser::new().try_map(net::parse_vsock))]
    pub vsock: Option<Vsock>,

    /// Give the guest a source of random bytes
    #[arg(long)]
    pub rng: bool,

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

    /// How much of KVM's exits is counted
    #[arg(long, value_name = "LEVEL", default_value = "reasons")]
    pub counters: Counters,

    /// The VM's name in `turnstile top`, and that of its control socket [default: the process ID]
    #[arg(long, value_parser = turnstile_api::control::parse_id)]
    pub id: Option<String>,

    /// How long the guest has to shut down after a signal or a --timeout, before its power is cut
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_interval)]
    pub stop_timeout: Duration,

    /// Use a slow, emulated host; `auto` does if this host's KVM cannot run the kernel
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub emulate: Emulate,

    #[command(flatten)]
    pub sandbox: SandboxArgs,

    #[command(flatten)]
    pub passthrough: device::PassthroughArgs,

    #[command(flatten)]
    pub command: CommandArgs,

    /// On the emulated host, whether `initrd` is the one that Turnstile supplied outside.
    #[arg(skip)]
    pub initrd_is_ours: bool,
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

impl VmArgs {
    /// Fills in what depends on this process's environment and directory.
    pub fn settled(mut self) -> Self {
        let root = if let Some(Root::Directory(share)) = &self.rootfs { Some(share) } else { None };
        self.command.settle(root.map(Share::path));
        share_defaults::apply(&mut self);
        self
    }

    pub fn terminal_use(&self) -> terminal::Use {
        match (self.command.is_given(), self.command.tty) {
            (false, _) => terminal::Use::Console,
            (true, true) => terminal::Use::Tty,
            (true, false) => terminal::Use::Lines,
        }
    }

    /// The VM that the flags describe, without a console.
    pub fn builder(&self) -> VmBuilder {
        let mut builder = Vm::builder()
            .cmdline(self.cmdline.clone().unwrap_or_default())
            .initrd_is_ours(self.initrd_is_ours)
            .agent(self.command.is_given())
            .ephemeral(self.ephemeral)
            .stop_timeout(self.stop_timeout)
            .rng(self.rng)
            .sandbox(self.sandbox.level())
            .cpus(self.cpus)
            .memory_mib(self.memory_mib)
            .huge_pages(match self.huge_pages {
                HugePages::Thp => turnstile::HugePages::Transparent,
                HugePages::Hugetlb => turnstile::HugePages::Hugetlb,
                HugePages::Off => turnstile::HugePages::Off,
            })
            .prefault(self.prefault)
            .shared_memory(self.shared_memory)
            .counting(match self.counters {
                Counters::Basic => Counting::Basic,
                Counters::Reasons => Counting::Reasons,
                Counters::Timed => Counting::Timed,
            })
            .transport(match self.transport {
                Transport::Pci => turnstile::Transport::Pci,
                Transport::Mmio => turnstile::Transport::Mmio,
            });
        builder = self.kernel.iter().fold(builder, VmBuilder::kernel);
        builder = self.initrd.iter().fold(builder, VmBuilder::initrd);
        builder = match self.rootfs.clone() {
            Some(Root::Image(disk)) => builder.rootfs(disk),
            Some(Root::Directory(share)) => builder.root_share(share),
            None => builder,
        };
        builder = self.shares.iter().chain(&self.servers).cloned().fold(builder, VmBuilder::share);
        builder = self.nets.iter().cloned().fold(builder, VmBuilder::net);
        builder = self.vsock.iter().cloned().fold(builder, VmBuilder::vsock);
        builder = self.passthrough.add_to(builder);
        builder = self.pmem.iter().cloned().fold(builder, VmBuilder::pmem);
        self.disks.iter().cloned().fold(builder, VmBuilder::disk)
    }

    /// Every file that the VM reads.
    pub fn inputs(&self) -> impl Iterator<Item = &std::path::Path> {
        let root = if let Some(Root::Image(disk)) = &self.rootfs { Some(disk) } else { None };
        let disks = root
            .into_iter()
            .chain(&self.disks)
            .map(Disk::path)
            .chain(self.pmem.iter().map(Pmem::path));
        self.kernel.iter().chain(&self.initrd).map(PathBuf::as_path).chain(disks)
    }
}
