//! Works in a pod's network namespace without moving the caller.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{io, panic, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use turnstile_sys::Context;

use crate::netlink::Netlink;

/// Runs `work` on a thread in the namespace. Sockets that it opens stay in the namespace.
pub(crate) fn within<T: Send>(
    path: &Path,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| {
        enter(path).context(format_args!("enter the network namespace {}", path.display()))?;
        work()
    })
}

/// Runs `work` on a thread in a namespace that [`within`] has accepted before.
pub(crate) fn within_open<T: Send>(
    namespace: &File,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("enter the pod's network namespace")?;
        work()
    })
}

/// Runs `work` on a thread in a new namespace, which then goes.
pub(crate) fn within_new<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| {
        // SAFETY: the table of descriptors is not what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("make a network namespace")?;
        work()
    })
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("pod-network".into()).spawn_scoped(scope, work)?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// A connection to the namespace, or `None` if `path` is no pod's namespace any more.
pub(crate) fn connect_if_present(path: &Path) -> io::Result<Option<Netlink>> {
    use io::ErrorKind::{InvalidInput, NotFound};
    match within(path, Netlink::open) {
        // Unmounting a namespace leaves an ordinary file, which setns(2) calls invalid.
        Err(error) if matches!(error.kind(), NotFound | InvalidInput) => Ok(None),
        result => result.map(Some),
    }
}

fn enter(path: &Path) -> io::Result<()> {
    let namespace = File::open(path)?;
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    // Redirecting the host's own interfaces would take it off the network.
    if fs::metadata("/proc/1/ns/net").ok().map(identity) == Some(identity(namespace.metadata()?)) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is the host's own"));
    }
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}
