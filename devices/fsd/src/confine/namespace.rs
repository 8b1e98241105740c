//! Confinement by a mount namespace that holds nothing but the directory.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{self, Pid, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::Options;

/// Enters a mount namespace in which [`make_root`] is allowed.
pub(super) fn unshare(switches_users: bool) -> io::Result<()> {
    match unshare_mounts() {
        // A server that acts for other users would lose them in a namespace that maps only its own.
        Err(_) if !switches_users => {
            // There is no way back, and some hosts grant a user namespace but nothing in it.
            try_in_fork(unshare_user)?;
            unshare_user()?;
            log::debug!("entered a user namespace");
        }
        result => result?,
    }
    // The server needs no network and no IPC, but a kernel may lack these namespaces.
    for namespace in [UnshareFlags::NEWNET, UnshareFlags::NEWIPC] {
        if let Err(error) = unshare_one(namespace) {
            log::debug!("going without {namespace:?}: {error}");
        }
    }
    Ok(())
}

/// Returns the new root. Mounts below `dir` come along.
pub(super) fn make_root(options: &Options) -> io::Result<OwnedFd> {
    let Options { ref dir, read_only, follow_mounts, .. } = *options;
    // A mount that arrived later would not be read-only.
    if !follow_mounts {
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    }
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    // As a mount of its own, this directory has no `..` that leads to the rest of /proc.
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", clone)?;
    let root = mount::open_tree(CWD, dir, clone | OpenTreeFlags::AT_RECURSIVE)?;
    let access = if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    restrict(&root, libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID | access)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    mount::move_mount(&root, "", CWD, dir, flags)?;
    process::fchdir(&root)?;
    match process::pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH)?,
        // An initramfs cannot be swapped out. Without CAP_SYS_CHROOT this holds as well.
        Err(Errno::INVAL) => process::chroot(".")?,
        Err(errno) => return Err(errno.into()),
    }
    process::fchdir(&descriptors)?;
    Ok(root)
}

fn unshare_mounts() -> io::Result<()> {
    unshare_one(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    // Changes nothing, but fails before Linux 5.12.
    restrict(&mount::open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLOEXEC)?, 0)
}

fn unshare_user() -> io::Result<()> {
    let user = process::geteuid().as_raw();
    let group = process::getegid().as_raw();
    unshare_one(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    unshare_mounts()
}

fn unshare_one(namespace: UnshareFlags) -> io::Result<()> {
    // SAFETY: the table of descriptors is not what is unshared.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespace) }?)
}

/// Tries `step` in a copy of this process.
fn try_in_fork(step: fn() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: the process has one thread, and the copy ends without unwinding or exit handlers.
    let copy = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            0 => {
                libc::_exit(step().map_or_else(|e| e.raw_os_error().unwrap_or(libc::EPERM), |()| 0))
            }
            -1 => return Err(io::Error::last_os_error()),
            copy => Pid::from_raw(copy),
        }
    };
    match process::waitpid(copy, WaitOptions::empty())?.and_then(|(_, end)| end.exit_status()) {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EPERM))),
    }
}

/// Sets attributes on a mount and all below it.
fn restrict(tree: &OwnedFd, attr_set: u64) -> io::Result<()> {
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let fd = tree.as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: the kernel only reads the path and `size` bytes of `change`.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &change, size) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
