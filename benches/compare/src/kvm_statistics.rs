//! KVM's own count of exits.
//!
//! KVM gives a statistics descriptor only to the process that owns the VM, so this reads the same
//! counter from debugfs.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

const DEFAULT_MOUNT: &str = "/sys/kernel/debug";

pub struct KvmStatistics {
    debugfs: OwnedFd,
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

    /// The exits so far of the VM that process `pid` runs.
    pub fn exits(&self, pid: u32) -> Result<u64> {
        // The name is the ID of the thread that created the VM, a dash and a descriptor.
        let is_its_vm = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            let thread = name.to_str().and_then(|name| name.split_once('-')).map(|parts| parts.0);
            thread.is_some_and(|id| fs::metadata(format!("/proc/{pid}/task/{id}")).is_ok())
        };
        let vm = fs::read_dir(self.directory())?.flatten().find(is_its_vm);
        let path = vm.context("debugfs does not list the VM")?.path().join("exits");
        Ok(fs::read_to_string(path)?.trim().parse()?)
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
