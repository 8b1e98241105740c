//! Who is measured.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use turnstile_harness::vmm::{DiskMode, Machine, Vmm};

use crate::server::Server;

/// One program in one mode.
pub struct Contender {
    pub name: &'static str,
    pub role: Role,
    pub runtime: Runtime,
    pub attachment: Attachment,
    /// The binaries of the runtime and of a separate server, once they are found.
    pub program: PathBuf,
    pub server_program: PathBuf,
}

/// How a contender counts in targets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Turnstile with default flags, which targets are about.
    Subject,
    /// Turnstile with `--counters reasons`, which has a target of its own.
    ExitReasons,
    /// What Turnstile is compared with.
    Peer,
    /// The contender is shown, but no target is held against it.
    Reference,
    /// Shown, and held against the contender `tuned` to tell what a remedy gains.
    Without { remedy: Remedy, tuned: &'static str },
}

/// What makes a share fast, and can be switched off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    Polling,
    LargeRequests,
    HugeGuestPages,
    HugeDax,
    EagerDax,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    /// Plain system calls.
    Host,
    Vm(Vmm),
    Runc,
    Gvisor,
}

/// What the guest is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attachment {
    /// The image as a disk.
    Disk,
    /// The image in a share, whose server the VMM starts.
    Share(ShareMode),
    /// The image in a share, through this server.
    Served(Server),
    /// A disk with Linux's root.
    RootDisk(Parameters),
    /// A directory to run a command in.
    RootDirectory,
    /// A network or vsock device.
    Stream,
    /// The image as a disk, in the format that the load names.
    Formatted,
    /// The raw image, in a load that names another format.
    Raw,
    /// A VM that is saved and restored.
    Saved(Memory),
    /// A command to run in a sandbox that starts from nothing.
    Cold,
}

/// What is behind the memory of a VM that is saved and restored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// The VMM's default.
    Private,
    /// A shared mapping, as a VM with a share has. Cloud Hypervisor saves only that sparsely.
    Shared,
    /// Private memory that Cloud Hypervisor restores through userfaultfd.
    OnDemand,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShareMode {
    Default,
    LazyDax,
    /// `cache=timed`, which trusts names and attributes for a second, as a stock server does.
    TimedCache,
}

/// Linux's command line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parameters {
    /// The one that all VMMs get.
    Common,
    /// Firecracker's own, which has no console.
    Stock,
}

/// Contenders that take part in the same experiments. A name may recur in another group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Disk,
    Share,
    Linux,
    Command,
    Stream,
    Format,
    Snapshot,
}

impl Contender {
    pub fn new(name: &'static str, role: Role, runtime: Runtime, attachment: Attachment) -> Self {
        Self { name, role, runtime, attachment, program: "".into(), server_program: "".into() }
    }

    pub fn group(&self) -> Group {
        match self.attachment {
            Attachment::Disk => Group::Disk,
            Attachment::Share(_) | Attachment::Served(_) => Group::Share,
            Attachment::RootDisk(_) => Group::Linux,
            Attachment::RootDirectory => Group::Command,
            Attachment::Stream => Group::Stream,
            Attachment::Formatted | Attachment::Raw => Group::Format,
            Attachment::Saved(_) | Attachment::Cold => Group::Snapshot,
        }
    }

    pub fn is_host(&self) -> bool {
        self.runtime == Runtime::Host
    }

    pub fn is_turnstile(&self) -> bool {
        matches!(self.runtime, Runtime::Vm(Vmm::Turnstile { .. }))
    }

    pub fn is_saved(&self) -> bool {
        matches!(self.attachment, Attachment::Saved(_))
    }

    pub fn has_dax(&self) -> bool {
        matches!(self.attachment, Attachment::Share(_) | Attachment::Served(Server::Fsd(_)))
    }

    /// `host` counts as having every mode.
    pub fn offers(&self, mode: DiskMode) -> bool {
        if let Runtime::Vm(vmm) = self.runtime { vmm.offers(mode) } else { true }
    }

    pub fn missing_remedy(&self) -> Option<Remedy> {
        if let Role::Without { remedy, .. } = self.role { Some(remedy) } else { None }
    }

    pub fn command(&self, dir: &Path, machine: &Machine) -> Result<Command> {
        let Runtime::Vm(vmm) = self.runtime else { bail!("the load needs a VM") };
        vmm.command(&self.program, dir, machine)
    }
}

impl Remedy {
    pub fn title(self) -> &'static str {
        match self {
            Self::Polling => "Polling",
            Self::LargeRequests => "Large requests",
            Self::HugeGuestPages => "Huge pages behind guest memory",
            Self::HugeDax => "Huge DAX mappings",
            Self::EagerDax => "Huge and populated DAX mappings",
        }
    }
}
