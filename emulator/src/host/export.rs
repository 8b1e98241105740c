//! Serves a directory of this machine to the emulated host, with virtiofsd.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use turnstile_sys::{ChildGuard, Context};

use crate::{Emulator, find_program};

const NO_SUBMOUNTS: &str = "--no-announce-submounts";

/// Offers `dir` under the virtio-fs tag `tag`, for as long as the returned server lives.
pub(super) fn export(
    emulator: &mut Emulator,
    tag: &str,
    dir: &Path,
    log: &File,
) -> io::Result<ChildGuard> {
    let (listener, client) = connected_listener().context("create a socket")?;
    let server = start_server(dir, &listener, log.try_clone()?)?;
    emulator.virtiofs(tag, client.into());
    Ok(server)
}

/// A listening socket with one client waiting. Its name is gone, so there can be no other.
fn connected_listener() -> io::Result<(UnixListener, UnixStream)> {
    let private = Permissions::from_mode(0o700);
    let dir = tempfile::Builder::new().permissions(private).tempdir()?;
    // Through its descriptor, the directory has a path that fits a socket address.
    let handle = File::open(&dir)?;
    let path = format!("/proc/self/fd/{}/socket", handle.as_raw_fd());
    Ok((UnixListener::bind(&path)?, UnixStream::connect(&path)?))
}

fn start_server(dir: &Path, listener: &UnixListener, log: File) -> io::Result<ChildGuard> {
    let virtiofsd =
        find_program("virtiofsd", &["/usr/libexec", "/usr/lib/qemu"]).ok_or_else(|| {
            io::Error::other(
                "virtiofsd is missing; it is in the package virtiofsd or qemu-system-common",
            )
        })?;
    // The server holds a descriptor for every file that the emulated host has looked at.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let open_files = Rlimit { current: maximum, maximum };

    let mut command = Command::new(&virtiofsd);
    // The Rust server makes each mount a file system of its own, which the overlay cannot cross.
    let help = Command::new(&virtiofsd).arg("--help").output().context("run virtiofsd")?;
    if String::from_utf8_lossy(&help.stdout).contains(NO_SUBMOUNTS) {
        command.arg(NO_SUBMOUNTS);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    command.args([&format!("--fd={}", listener.as_raw_fd()), "--rlimit-nofile=0"]);
    // The directory goes by descriptor: a path may hold commas, or be relative.
    let dir = File::open(dir).context(format!("share {}", dir.display()))?;
    command.args(["-o", &format!("source=/proc/self/fd/{}/.", dir.as_raw_fd())]);
    command.args(["-o", "cache=always,sandbox=chroot"]);

    let is_root = geteuid().is_root();
    let action = if is_root {
        "start virtiofsd"
    } else {
        "start virtiofsd in a user namespace (if this machine forbids those, run as root)"
    };
    let uid_map = format!("0 {} 1", geteuid().as_raw());
    let gid_map = format!("0 {} 1", getegid().as_raw());
    let prepare = move || {
        setrlimit(Resource::Nofile, open_files)?;
        if is_root { Ok(()) } else { enter_user_namespace(&uid_map, &gid_map) }
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(ChildGuard::spawn(command, &[listener.as_fd(), dir.as_fd()]).context(action)?)
}

/// Makes this user root, as virtiofsd insists, with no more rights than before.
fn enter_user_namespace(uid_map: &str, gid_map: &str) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
    for (path, text) in [
        (c"/proc/self/setgroups", "deny"),
        (c"/proc/self/uid_map", uid_map),
        (c"/proc/self/gid_map", gid_map),
    ] {
        let file = open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        rustix::io::write(file, text.as_bytes())?;
    }
    Ok(())
}
