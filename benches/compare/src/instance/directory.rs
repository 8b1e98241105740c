//! The directory in which one VMM runs, and makes its sockets.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::bench::Bench;
use crate::vm::{KERNEL_PANIC, Vm};

/// How long a socket's file may be there before its VMM listens, and how long an answer may take.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_micros(20);

/// A new directory just below the bench's. It stays until that goes, since a snapshot may name its
/// files by way of it.
pub struct VmDirectory {
    path: PathBuf,
    /// Gives each socket a short name, however deep the directory lies.
    handle: File,
    /// Announces each new file, since polling for a socket would take time from its VMM.
    inotify: OwnedFd,
}

impl VmDirectory {
    pub fn create(bench: &Bench) -> Result<Self> {
        let path = tempfile::Builder::new().prefix("vm-").tempdir_in(bench.directory())?.keep();
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        inotify::add_watch(&inotify, &path, WatchFlags::CREATE)?;
        Ok(Self { handle: File::open(&path)?, path, inotify })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Connects to the socket `name` as soon as `vm` listens there.
    pub fn connect(&self, name: &str, vm: &mut Vm) -> Result<UnixStream> {
        let path = format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd());
        let deadline = Instant::now() + SOCKET_TIMEOUT;
        loop {
            match UnixStream::connect(&path) {
                Ok(socket) => {
                    socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
                    return Ok(socket);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    vm.wait_for_descriptor(self.inotify.as_fd(), KERNEL_PANIC)?;
                    rustix::io::read(&self.inotify, &mut [0; 4096])?;
                }
                Err(_) if Instant::now() < deadline => thread::sleep(RETRY_INTERVAL),
                Err(error) => return Err(error).with_context(|| format!("cannot reach {name}")),
            }
        }
    }
}

/// What a VMM in its own directory calls the bench's file `name`.
pub fn in_bench(name: &str) -> PathBuf {
    Path::new("..").join(name)
}
