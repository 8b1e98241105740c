//! The file behind memory that other processes map too.
//!
//! Most hosts give a memfd no huge pages. They do honour a tmpfs that was mounted to have them, so
//! the file lies on one of its own, which is attached nowhere and goes when the file does. Only a
//! memfd can be sealed, though, and a file that shrinks under this process kills it with SIGBUS.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    MemfdFlags, Mode, OFlags, SealFlags, fcntl_add_seals, memfd_create, open, openat,
};
use rustix::io::{DupFlags, Errno, dup3, write};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use super::{Backing, HugePages};

const NAME: &CStr = c"guest memory";

/// Returns the file, and whether it gets the pages that were asked for by itself.
pub(super) fn create(len: u64, Backing { pages, sealed, .. }: Backing) -> io::Result<(File, bool)> {
    if pages == HugePages::Transparent && !sealed {
        match on_huge_tmpfs().or_else(|_| in_own_namespace()).map(File::from) {
            Ok(file) => return file.set_len(len).map(|()| (file, true)),
            Err(error) => {
                log::debug!("the guest's RAM is a memfd, as no tmpfs can be had: {error}")
            }
        }
    }
    Ok((memfd(len, pages)?, pages != HugePages::Transparent))
}

fn memfd(len: u64, pages: HugePages) -> io::Result<File> {
    let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, pages == HugePages::Hugetlb);
    let file = File::from(memfd_create(NAME, flags)?);
    file.set_len(len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Makes system calls and nothing else, so it is safe in a forked child.
fn on_huge_tmpfs() -> Result<OwnedFd, Errno> {
    let context = fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, c"huge", c"always")?;
    // No limit: the default is half of the host's memory.
    fsconfig_set_string(&context, c"size", c"0")?;
    fsconfig_create(&context)?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    openat(mount, c".", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
}

/// An unprivileged mount needs a user namespace, which a process with threads cannot enter.
/// A child that shares this one's descriptors does it.
fn in_own_namespace() -> io::Result<OwnedFd> {
    let mut file = memfd_create(NAME, MemfdFlags::CLOEXEC)?;
    let maps = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("0 {} 1", geteuid().as_raw())),
        (c"/proc/self/gid_map", format!("0 {} 1", getegid().as_raw())),
    ];
    let child = || {
        for (path, text) in &maps {
            write(open(*path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text.as_bytes())?;
        }
        Ok(dup3(on_huge_tmpfs()?.as_fd(), &mut file, DupFlags::CLOEXEC)?)
    };
    let namespaces = UnshareFlags::NEWUSER | UnshareFlags::NEWNS;
    // SAFETY: `child` makes system calls alone.
    unsafe { turnstile_sys::in_forked_child(namespaces, child) }.map(|()| file)
}
