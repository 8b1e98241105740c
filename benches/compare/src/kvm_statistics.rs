//! KVM's own counts of exits.
//!
//! KVM gives a statistics descriptor only to the process that owns the VM, so this reads the same
//! counters from debugfs.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

const DEFAULT_MOUNT: &str = "/sys/kernel/debug";

pub struct KvmStatistics {
    debugfs: OwnedFd,
}

/// A VM's counts since its start.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub exits: u64,
    /// How often `KVM_RUN` has returned to the VMM.
    pub user_exits: u64,
    /// The guest's accesses to memory that KVM had not mapped.
    pub ept_violations: u64,
}

impl Counts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            exits: self.exits - earlier.exits,
            user_exits: self.user_exits - earlier.user_exits,
            ept_violations: self.ept_violations - earlier.ept_violations,
        }
    }
}

impl KvmStatistics {
    pub fn open() -> Result<Self> {
        let mounted = File::open(DEFAULT_MOUNT).map(|directory| Self { debugfs: directory.into() });
        let statistics = match mounted {
            Ok(statistics) if statistics.directory().is_dir() => statistics,
            _ => Self { debugfs: mount_privately().context("debugfs cannot be mounted")? },
        };
        fs::read(statistics.directory().join("exits"))
            .context("the kernel withholds KVM's counters in debugfs, as it does in lockdown")?;
        Ok(statistics)
    }

    /// The counts of the VM that process `pid` runs.
    pub fn counts(&self, pid: u32) -> Result<Counts> {
        // The name is the ID of the thread that created the VM, a dash and a descriptor.
        let is_its_vm = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            let thread = name.to_str().and_then(|name| name.split_once('-')).map(|parts| parts.0);
            thread.is_some_and(|id| fs::metadata(format!("/proc/{pid}/task/{id}")).is_ok())
        };
        let vm = fs::read_dir(self.directory())?.flatten().find(is_its_vm);
        let vm = vm.context("debugfs does not list the VM")?.path();
        let read = |name| anyhow::Ok(fs::read_to_string(vm.join(name))?.trim().parse()?);
        Ok(Counts {
            exits: read("exits")?,
            // KVM gives the VMM its FPU state back once for each return, and at no other time.
            user_exits: read("fpu_reload")?,
            ept_violations: read("pf_taken")?,
        })
    }

    fn directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}/kvm", self.debugfs.as_raw_fd()).into()
    }
}

/// A read-only mount that is attached nowhere, and ends with its descriptor.
fn mount_privately() -> rustix::io::Result<OwnedFd> {
    let context = fsopen("debugfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
}
