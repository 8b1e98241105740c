//! Firecracker's command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Parser;
use turnstile_api::firecracker::{Level, Logger};

use crate::args::Counters;
use crate::sandbox::SandboxArgs;

/// Any of these flags selects this command line. The jailer always gives the last.
const SELECTING_FLAGS: [&str; 6] = [
    "--api-sock",
    "--config-file",
    "--no-api",
    "--describe-snapshot",
    "--snapshot-version",
    "--start-time-us",
];

/// Runs a VM in Firecracker's place: with its flags, its configuration file and its API.
#[derive(Debug, Parser)]
#[command(name = "turnstile")]
pub struct Flags {
    /// Print the version of Firecracker whose API is served, and Turnstile's own
    #[arg(long, short = 'V')]
    pub version: bool,

    /// Print the version of the snapshots that are written
    #[arg(long)]
    pub snapshot_version: bool,

    /// Print the version of a snapshot's state file
    #[arg(long, value_name = "FILE")]
    pub describe_snapshot: Option<PathBuf>,

    /// Where the API is served
    #[arg(long, value_name = "SOCKET", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,

    /// Start the VM that this JSON describes
    #[arg(long, value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// Serve no API
    #[arg(long, requires = "config_file")]
    pub no_api: bool,

    /// The VM's name in the API, the log and `turnstile top`
    #[arg(long, default_value = "anonymous-instance", value_parser = turnstile_api::control::parse_id)]
    pub id: String,

    /// Put the devices on a PCI bus, where a request takes fewer exits
    #[arg(long)]
    pub enable_pci: bool,

    /// Log when the guest says that it has booted
    #[arg(long)]
    pub boot_timer: bool,

    /// A file or a FIFO for the log
    #[arg(long, value_name = "FILE")]
    log_path: Option<PathBuf>,

    /// Off, Error, Warning, Info, Debug or Trace
    #[arg(long)]
    level: Option<Level>,

    /// Log only the modules whose paths start with this, such as "turnstile_vmm"
    #[arg(long)]
    module: Option<String>,

    /// Put each line's level in the log
    #[arg(long)]
    show_level: bool,

    /// Put each line's place in the source in the log
    #[arg(long)]
    show_log_origin: bool,

    /// A file or a FIFO for the metrics
    #[arg(long, value_name = "FILE")]
    pub metrics_path: Option<PathBuf>,

    /// How much of KVM's exits is counted
    #[arg(long, value_name = "LEVEL", default_value = "basic")]
    pub counters: Counters,

    /// The most that a request's body may have
    #[arg(long, value_name = "BYTES", default_value_t = turnstile_api::firecracker::SERVER.max_body_len)]
    pub http_api_max_payload_size: usize,

    /// JSON for the metadata service to start with
    #[arg(long, value_name = "FILE")]
    pub metadata: Option<PathBuf>,

    /// The most that the metadata service may hold [default: --http-api-max-payload-size]
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,

    /// Give the running VM only images that lie in here. May be repeated
    #[arg(long, value_name = "DIR")]
    pub drive_dir: Vec<PathBuf>,

    /// Filter system calls by this output of Firecracker's seccompiler, in place of Turnstile's rules
    #[arg(long, value_name = "FILE", conflicts_with_all = ["no_seccomp", "no_sandbox"])]
    pub seccomp_filter: Option<PathBuf>,

    #[command(flatten)]
    pub sandbox: SandboxArgs,

    /// The jailer gives these three
    #[arg(long, value_name = "N")]
    pub start_time_us: Option<u64>,
    #[arg(long, value_name = "N")]
    pub start_time_cpu_us: Option<u64>,
    #[arg(long, value_name = "N")]
    pub parent_cpu_time_us: Option<u64>,
}

impl Flags {
    /// Whether `words` are meant for Firecracker, by a flag or by the program's name.
    pub fn are_given(words: &[OsString]) -> bool {
        let name = words.first().and_then(|program| Path::new(program).file_name()?.to_str());
        let words = words.iter().take_while(|word| *word != "--");
        let mut flags = words.filter_map(|word| word.to_str()?.split('=').next());
        name.is_some_and(|name| name.starts_with("firecracker"))
            || flags.any(|flag| SELECTING_FLAGS.contains(&flag))
    }

    pub fn logger(&self) -> Logger {
        Logger {
            log_path: self.log_path.clone(),
            level: self.level,
            show_level: Some(self.show_level),
            show_log_origin: Some(self.show_log_origin),
            module: self.module.clone(),
        }
    }
}
