//! Runs on the emulated host: makes the outer machine's files the root, and becomes the command.

use std::env;
use std::ffi::{CStr, OsStr};
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, capabilities, set_capabilities, unshare_unsafe,
};

use super::devices::VFS_VARIABLE;
use super::{Plan, ROOT_TAG, failed_to, writable_tag};

/// On ext4, where `O_DIRECT`, locks, hole punching and `fdatasync` do what they say.
const TMPDIR: &str = "/run/scratch";

/// File system types and their places, parents first.
const KERNEL_FILE_SYSTEMS: [(&str, &str); 9] = [
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("devtmpfs", "/dev"),
    ("devpts", "/dev/pts"),
    ("tmpfs", "/dev/shm"),
    ("hugetlbfs", "/dev/hugepages"),
    ("cgroup2", "/sys/fs/cgroup"),
    ("tracefs", "/sys/kernel/tracing"),
    ("debugfs", "/sys/kernel/debug"),
];

/// Returns only if the command could not be run, with the status that a shell gives for that.
pub(super) fn enter(plan: &Path) -> io::Result<u8> {
    let plan: Plan = serde_json::from_slice(&fs::read(plan)?)?;
    switch_root(&plan)?;
    mount_api_fs()?;
    let vfs = plan.devices.set_up()?.join(" ");
    for (index, dir) in plan.writable.iter().enumerate() {
        mount(writable_tag(index), dir, "virtiofs", MountFlags::empty(), c"")?;
    }
    let working_dir = &plan.working_dir;
    env::set_current_dir(working_dir)
        .map_err(failed_to(format!("enter {}", working_dir.display())))?;

    let (program, args) = plan.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let error =
        Command::new(program).args(args).env("TMPDIR", TMPDIR).env(VFS_VARIABLE, vfs).exec();
    eprintln!("emulated host: cannot run {}: {error}", program.display());
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn switch_root(plan: &Plan) -> io::Result<()> {
    // The supervisor keeps the initramfs as its root.
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount(ROOT_TAG, "/lower", "virtiofs", MountFlags::RDONLY, c"")?;
    mount(&plan.scratch_disk, "/scratch", "ext4", MountFlags::empty(), c"noinit_itable")?;
    for dir in ["/scratch/upper", "/scratch/work", "/scratch/tmp"] {
        fs::create_dir(dir)?;
    }
    fs::set_permissions("/scratch/tmp", Permissions::from_mode(0o1777))?;

    mount_overlay(plan.served_by_root)?;
    let tmpdir = format!("/new{TMPDIR}");
    fs::create_dir_all(&tmpdir)?;
    mount_bind("/scratch/tmp", tmpdir).map_err(failed_to("mount the scratch directory"))?;

    // After a bare `chroot` the kernel would refuse user namespaces and `pivot_root`.
    env::set_current_dir("/new")?;
    mount_move(".", "/").map_err(failed_to("move the root"))?;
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
    // The sockets of this machine's own VMs and containers would look abandoned.
    for dir in ["/run/turnstile", "/run/containerd"] {
        mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=700")?;
    }
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    // So that tests can drop their privileges and still start guests.
    fs::set_permissions("/dev/kvm", Permissions::from_mode(0o666))
        .map_err(failed_to("open up /dev/kvm"))?;
    raise_loopback().map_err(failed_to("bring up the loopback interface"))
}

fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    let ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: this request reads one `ifreq`, and `request` is one.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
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
        .map_err(failed_to(format!("mount {kind} on {}", target.display())))
}
