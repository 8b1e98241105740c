//! The top of the command line: the subcommands, and the text that follows the flags' help.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, Subcommand};
use log::LevelFilter;

use crate::args::VmArgs;

/// Benchmarks read from this whether they measure what users run.
const VERSION: &str = if cfg!(debug_assertions) {
    concat!(env!("CARGO_PKG_VERSION"), " (debug build)")
} else {
    env!("CARGO_PKG_VERSION")
};

pub const DETAILS: &str = "\
Disk options follow the path, after commas. Write a comma in a path or a value twice: a,,b.img
  ro                      Read-only. Other VMs may then read the image too
  at=PATH                 Mount its ext4, erofs or squashfs there
  ephemeral               Leave the image as it is; writes go to an unnamed file on the host's disk
  overlay=FILE            Leave the image as it is; writes go to this qcow2 file, made if missing
  direct                  Bypass the host's page cache
  queues=N                1 to 64 [default: one a vCPU, up to 8]
  cache=writeback|unsafe  Whether the guest's flush reaches the host's storage, or is ignored
  serial=TEXT             Up to 20 bytes [default: disk0, disk1, ...]
  format=raw|qcow2        Never guessed; raw also takes an image that starts like another format
  engine=auto|threads     Whether io_uring, and a mapping for cached reads, may be used
  engine=mmap             Copy cached reads from a mapping sooner, and larger ones too
  poll=off                Wake the queue's thread at each doorbell, and never spin or batch
  bandwidth=SIZE, iops=N  Limits a second; write-bandwidth and write-iops limit writes alone

Share options:
  at=PATH                 Where it is mounted [default: /mnt/TAG with a COMMAND, else nowhere]
  ro                      The host refuses every change
  dax[=eager|lazy]        Let the guest map files (mount -o dax); lazy faults in page by page
  window=SIZE             The size of the DAX window [default: 1G]
  cache=MODE              What the guest may keep: never, auto (default), timed (1 s) or always
  writeback               Let the guest gather writes in its page cache
  privileged              Let set-ID bits, device nodes and file capabilities reach the host
  owner=UID[:GID]         Who owns an ordinary user's files in the guest [default: --user's]
  queues=N, poll=off      As for disks

Network options:
  user                    In place of tap=: reach the public addresses that the host can
  allow=CIDR[:PORT]       With user: reach only these, which may be private. May be repeated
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
#[command(version = VERSION, after_help = DETAILS, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(subcommand_value_name = "SUBCOMMAND", subcommand_help_heading = "Subcommands")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,

    #[command(flatten)]
    pub vm: VmArgs,

    /// How much Turnstile says on stderr about what it does
    #[arg(long, value_name = "LEVEL", default_value = "warn", global = true, help_heading = None)]
    #[arg(value_parser = log_level_parser())]
    pub log_level: LevelFilter,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// List your VMs; root's list has every user's
    Ps(crate::manage::ps::Options),
    /// Run a command in a running VM
    Exec(crate::run::exec::Options),
    /// Copy files between the host and a running VM
    Cp(crate::manage::cp::Options),
    /// Print the output of a detached VM
    Logs(crate::manage::logs::Options),
    /// Shut VMs down, and wait until they have ended
    Stop(crate::manage::stop::Options),
    /// Save a running VM in a folder, from which --restore starts clones
    Snapshot(crate::manage::snapshot::Options),
    /// Pull, list and remove the container images that --image runs
    #[command(subcommand)]
    Image(crate::image::Subcommand),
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

fn log_level_parser() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["off", "error", "warn", "info", "debug", "trace"])
        .try_map(|name| name.parse().map_err(|_| "it is not a log level"))
}
