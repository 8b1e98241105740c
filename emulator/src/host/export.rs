//! Serves a directory of this machine to the emulated host, with virtiofsd.

use std::ffi::CStr;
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
use turnstile_sys::ChildGuard;

use super::failed_to;
use crate::{Emulator, find_program};

/// Offers `dir` under the virtio-fs tag `tag`, for as long as the returned server lives.
pub(super) fn export(
    emulator: &mut Emulator,
    tag: &str,
    dir: &Path,
    log: &File,
) -> io::Result<ChildGuard> {
    let (listener, client) = connected_listener().map_err(failed_to("create a socket"))?;
    let server = start_server(dir, &listener, log.try_clone()?)?;
    emulator.qemu_args([
        "-chardev".to_owned(),
        format!("socket,id={tag},fd={}", client.as_raw_fd()),
        "-device".to_owned(),
        format!("vhost-user-fs-pci,chardev={tag},tag={tag}"),
    ]);
    emulator.qemu_descriptor(client.into());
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

    let mut command = Command::new(virtiofsd);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    command.args([&format!("--fd={}", listener.as_raw_fd()), "--rlimit-nofile=0"]);
    // By descriptor, since a path may hold commas. A relative one would be taken from the root.
    let dir = File::open(dir).map_err(failed_to(format!("share {}", dir.display())))?;
    command.args(["-o", &format!("source=/proc/self/fd/{}/.", dir.as_raw_fd())]);
    command.args(["-o", "cache=always,sandbox=chroot,log_level=err"]);

    let namespace = (!geteuid().is_root()).then(UserNamespace::for_this_user);
    let action = match namespace {
        None => "start virtiofsd",
        Some(_) => {
            "start virtiofsd in a user namespace (if this machine forbids those, run as root)"
        }
    };
    let prepare = move || {
        setrlimit(Resource::Nofile, open_files)?;
        namespace.as_ref().map_or(Ok(()), UserNamespace::enter)
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    ChildGuard::spawn(command, &[listener.as_fd(), dir.as_fd()]).map_err(failed_to(action))
}

/// A namespace in which this user is root, as virtiofsd insists, and has no more rights than before.
struct UserNamespace {
    uid_map: String,
    gid_map: String,
}

impl UserNamespace {
    fn for_this_user() -> Self {
        Self {
            uid_map: format!("0 {} 1", geteuid().as_raw()),
            gid_map: format!("0 {} 1", getegid().as_raw()),
        }
    }

    fn enter(&self) -> io::Result<()> {
        let write = |path: &CStr, text: &str| {
            let file = open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes()).map(drop)
        };
        // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &self.uid_map)?;
        Ok(write(c"/proc/self/gid_map", &self.gid_map)?)
    }
}
