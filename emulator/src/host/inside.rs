//! Runs on the emulated host: makes the outer machine's files the root, and becomes the command.

use std::env;
use std::ffi::{CStr, OsStr};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, capabilities, set_capabilities, unshare_unsafe,
};
use turnstile_netlink::Netlink;
use turnstile_sys::Context;

use super::devices::VFS_VARIABLE;
use super::{HostJob, ROOT_TAG, writable_tag};

/// The command's `$TMPDIR`. It is on ext4, where `O_DIRECT`, locks, hole punching and `fdatasync` do what they say.
const TMPDIR: &str = "/run/scratch";

const TRACEFS: &str = "/sys/kernel/tracing";

const LOOPBACK_INDEX: u32 = 1;

/// File system types and their places, parents first.
const KERNEL_FILE_SYSTEMS: [(&str, &str); 8] = [
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("devtmpfs", "/dev"),
    ("devpts", "/dev/pts"),
    ("tmpfs", "/dev/shm"),
    ("hugetlbfs", "/dev/hugepages"),
    ("cgroup2", "/sys/fs/cgroup"),
    ("debugfs", "/sys/kernel/debug"),
];

/// Returns only if the command could not be run, with the status that a shell gives for that.
pub(super) fn enter(job: &Path) -> io::Result<u8> {
    let job: HostJob = serde_json::from_slice(&fs::read(job)?)?;
    switch_root(&job)?;
    mount_api_fs()?;
    let vfs = job.devices.set_up()?.join(" ");
    for (index, dir) in job.writable.iter().enumerate() {
        mount(writable_tag(index), dir, "virtiofs", MountFlags::empty(), c"")?;
    }
    let working_dir = &job.working_dir;
    env::set_current_dir(working_dir).context(format!("enter {}", working_dir.display()))?;

    let (program, args) = job.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let error =
        Command::new(program).args(args).env("TMPDIR", TMPDIR).env(VFS_VARIABLE, vfs).exec();
    eprintln!("emulated host: cannot run {}: {error}", program.display());
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn switch_root(job: &HostJob) -> io::Result<()> {
    // The supervisor keeps the initramfs as its root.
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount(ROOT_TAG, "/lower", "virtiofs", MountFlags::RDONLY, c"")?;
    mount(&job.scratch_disk, "/scratch", "ext4", MountFlags::empty(), c"noinit_itable")?;
    for dir in ["/scratch/upper", "/scratch/work", "/scratch/tmp"] {
        fs::create_dir(dir)?;
    }
    fs::set_permissions("/scratch/tmp", Permissions::from_mode(0o1777))?;

    mount_overlay(job.served_by_root)?;
    let tmpdir = format!("/new{TMPDIR}");
    fs::create_dir_all(&tmpdir)?;
    mount_bind("/scratch/tmp", tmpdir).context("mount the scratch directory")?;

    // After a bare `chroot` the kernel would refuse user namespaces and `pivot_root`.
    env::set_current_dir("/new")?;
    mount_move(".", "/").context("move the root")?;
    chroot(".")
}

fn mount_overlay(served_by_root: bool) -> io::Result<()> {
    // If its mounter may, the overlay opens the files below with `O_NOATIME`. A server that is not
    // root is refused that for every file of another owner.
    let all = capabilities(None)?;
    if !served_by_root {
        let effective = all.effective - CapabilitySet::FOWNER;
        set_capabilities(None, CapabilitySets { effective, ..all })?;
    }
    let layers = c"lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work";
    mount("overlay", "/new", "overlay", MountFlags::empty(), layers)?;
    Ok(set_capabilities(None, all)?)
}

/// Provides what an init system would.
fn mount_api_fs() -> io::Result<()> {
    for (kind, target) in KERNEL_FILE_SYSTEMS {
        mount(kind, target, kind, MountFlags::empty(), c"")?;
    }
    // Only a kernel that has tracing makes this directory.
    if Path::new(TRACEFS).exists() {
        mount("tracefs", TRACEFS, "tracefs", MountFlags::empty(), c"")?;
    }
    // The sockets of this machine's own VMs and containers would look abandoned.
    for dir in ["/run/turnstile", "/run/containerd"] {
        mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=700")?;
    }
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    // Tests that drop their privileges must still be able to start guests.
    fs::set_permissions("/dev/kvm", Permissions::from_mode(0o666)).context("open up /dev/kvm")?;
    Netlink::open()?.bring_up(LOOPBACK_INDEX).context("bring up the loopback interface")?;
    Ok(())
}

fn mount(
    source: impl AsRef<OsStr>,
    target: impl AsRef<Path>,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> io::Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(source.as_ref(), target, kind, flags, options)?))
        .context(format!("mount {kind} on {}", target.display()))?;
    Ok(())
}
