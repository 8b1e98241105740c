//! What a VM counts. [`Stats`] serialises to the object of `--stats-json`.
//!
//! A count is exact or absent: what the host cannot count is `None`, and
//! [`Stats::unavailable`] says why. [`Exits::lost_samples`] gives the one exception, and
//! [`Device::working_set_bytes`] is no count but an estimate.

// A field that is added after a release needs `#[serde(default)]`, so that stored statistics and
// older VMs can still be read.

mod arithmetic;
mod balloon;
mod device;
mod exits;
pub(crate) mod host;
mod restore;
mod summary;

use std::collections::BTreeMap;

pub(crate) use arithmetic::sum;
pub use balloon::{Balloon, GuestMemory};
pub use device::{Bucket, Device, Latency, Operation, Passthrough, Share, ShareData, Traffic};
pub use exits::{EptViolations, Exits, Region, Samples, Vcpu};
use host::Host;
pub use restore::Restore;
use serde::{Deserialize, Serialize};

use crate::End;

pub(crate) const FORMAT: u32 = 1;

/// The paths of figures, as `sources` and `unavailable` have them.
pub(crate) mod key {
    pub(crate) const EXIT_TOTAL: &str = "exits.total";
    pub(crate) const EXIT_REASONS: &str = "exits.by_reason";
    pub(crate) const EXIT_TIME: &str = "exits.time_ns_by_reason";
    pub(crate) const LOST: &str = "exits.lost_samples";
    pub(crate) const EPT_VIOLATIONS: &str = "ept_violations";
    /// The figures that only the tracepoints give.
    pub(crate) const TRACED: [&str; 4] = [EXIT_REASONS, EXIT_TIME, LOST, EPT_VIOLATIONS];
}

/// Counts by name.
pub type Counts = BTreeMap<String, u64>;

/// A VM's counters at one moment, or over the span between two: see [`Stats::since`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The version of this format. Within one, keys are only ever added.
    pub format: u32,
    /// Where the VM runs.
    pub host: Host,
    /// How the VM ended, if it has.
    pub end: Option<Ending>,
    /// The time that the counts cover.
    pub elapsed_ns: u64,
    /// The size of the guest's RAM.
    pub memory_bytes: u64,
    /// Whether the guest's kernel lies at a random place. Older statistics do not say.
    #[serde(default)]
    pub kaslr: Option<Kaslr>,
    /// Exits from the guest, over all vCPUs.
    pub exits: Exits,
    /// EPT violations, which AMD calls nested page faults.
    pub ept_violations: Option<EptViolations>,
    /// Where the regions of `ept_violations` lie. Older statistics do not say.
    #[serde(default)]
    pub regions: Vec<Region>,
    /// The pages that KVM has mapped for the guest at this moment.
    pub pages: Option<Pages>,
    /// The faults since the restore, if the VM comes from a snapshot.
    #[serde(default)]
    pub restore: Option<Restore>,
    /// KVM's own counters under its own names, with those of the vCPUs added up.
    pub kvm: Option<Counts>,
    /// Each vCPU.
    pub vcpus: Vec<Vcpu>,
    /// The disks, pmem, network interfaces, vsock, the entropy device and the balloon.
    pub devices: Vec<Device>,
    /// The shared directories.
    pub shares: Vec<Share>,
    /// The devices that are passed through.
    pub passthrough: Vec<Passthrough>,
    /// The balloon's size and the guest's own figures, if the VM has a balloon.
    #[serde(default)]
    pub balloon: Option<Balloon>,
    /// CPU time by thread. Threads of one name are added up, as are those of a share's server.
    pub threads: Option<Vec<Thread>>,
    /// The stages of the start, in order.
    pub timeline: Vec<Stage>,
    /// The last 32 phases that the guest has marked.
    pub phases: Vec<Phase>,
    /// For each figure that is present, its path in this object and where it comes from:
    /// `tracepoints`, `kvm_stats`, `vmm`, `server` or `procfs`.
    pub sources: BTreeMap<String, String>,
    /// For each figure that is absent, its path and the reason.
    pub unavailable: BTreeMap<String, String>,
}

/// How a VM ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ending {
    /// `poweroff`, `reboot`, `panic`, `triple_fault`, `signal` for a VM that was stopped, or `error`.
    /// The command gives `command` for a run that its COMMAND ended, and `snapshot` for one that
    /// `turnstile snapshot --stop` did.
    pub reason: String,
    /// The reason in words.
    pub message: String,
    /// How the COMMAND ended, if the command ran one and has learnt that.
    #[serde(default)]
    pub command: Option<CommandEnd>,
}

/// How a COMMAND ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CommandEnd {
    /// `exit`, `signal`, `timeout`, `out_of_memory`, or `not_started`.
    pub cause: String,
    /// The command's exit code, if it exited.
    pub code: Option<i32>,
    /// The signal that killed the command, if one did.
    pub signal: Option<i32>,
    /// The largest resident set of the command, or of any descendant that was waited for.
    pub peak_memory_bytes: Option<u64>,
    /// How many processes the guest's kernel killed for want of memory while it ran.
    pub oom_kills: Option<u32>,
}

impl Ending {
    pub(crate) fn of(end: &End) -> Self {
        let reason = match end {
            End::PowerOff => "poweroff",
            End::Reboot => "reboot",
            End::Panic => "panic",
            End::TripleFault => "triple_fault",
            End::Stopped => "signal",
            End::Failed { .. } => "error",
        };
        Self { reason: reason.into(), message: end.to_string(), command: None }
    }
}

/// Whether a guest's kernel lies at a random place. The place itself is never given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Kaslr {
    /// `on`, `off`, or `left_to_kernel` for a `bzImage`.
    pub state: String,
    /// The reason for that state, in words.
    pub message: String,
}

/// Numbers of pages, by their size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pages {
    /// Pages of 4 KiB.
    #[serde(rename = "4k")]
    pub size_4k: u64,
    /// Pages of 2 MiB.
    #[serde(rename = "2m")]
    pub size_2m: u64,
    /// Pages of 1 GiB.
    #[serde(rename = "1g")]
    pub size_1g: u64,
}

/// The CPU time of a thread. The kernel gives the three parts in ticks, usually of 10 ms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// The thread's name, such as `vcpu0` or `disk0-q0`, or `fs0-server` for that share's server.
    pub name: String,
    /// The whole time, to the nanosecond.
    pub total_ns: u64,
    /// The time in Turnstile's own code.
    pub user_ns: u64,
    /// The time in the host's kernel.
    pub system_ns: u64,
    /// The time in the guest.
    pub guest_ns: u64,
}

/// One stage of a VM's start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stage {
    /// The stage's name.
    pub stage: String,
    /// When the stage was done, from the moment that the library was handed the configuration.
    pub done_ns: u64,
}

/// The span between a guest's writes of 1 and of 0 to port `0x520`, without those two exits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Phase {
    /// The phase's number, from 0.
    pub number: u64,
    /// What happened in the phase.
    #[serde(flatten)]
    pub stats: Stats,
}
