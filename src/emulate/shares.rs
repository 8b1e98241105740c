//! Carries shared directories to the emulated host, which mounts them and shares them again.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::{MountFlags, mount};
use turnstile_emulator::{Emulator, RunHandle};
use turnstile_fsd::{Options, Server};
use turnstile_sys::Context;
use turnstile_sys::threads::Threads;

use crate::failure::Failure;

/// Where the emulated host mounts the share `tag`.
pub(super) fn mount_point(tag: &str) -> PathBuf {
    Path::new("/").join(tag)
}

/// Serves a directory to the emulated host for as long as the result lives, and changes `options`
/// into those of the server there.
pub(super) fn export(
    tag: &str,
    options: &mut Options,
    emulator: &mut Emulator,
) -> Result<Server, Failure> {
    let mut outer = options.clone();
    // What the guest writes must not stay in the emulated host's cache.
    outer.writeback = false;
    outer.birth_times = true;
    let failed = |error| Failure::host("start the file server", error);
    let (mut server, socket) = Server::spawn(&outer).map_err(failed)?;
    server.forward_log(&Threads::default()).map_err(failed)?;
    emulator.virtiofs(tag, socket.into());
    options.dir = mount_point(tag);
    // The outer server keeps privileges from the host, so the inner one passes everything on.
    options.privileged = Some(String::new());
    Ok(server)
}

/// Ends the run if one of `servers` fails, since QEMU would leave its requests unanswered for ever.
pub(super) fn watch(servers: &[Server], run: &RunHandle) -> Result<(), Failure> {
    for server in servers {
        let reason = format!("the file server of {} has ended", server.dir().display());
        let run = run.clone();
        server.on_failure(move || run.abort(reason)).context("start a thread")?;
    }
    Ok(())
}

/// On the emulated host, mounts what [`export`] serves.
pub(super) fn import(tag: &str) -> io::Result<()> {
    fs::create_dir(mount_point(tag))?;
    Ok(mount(tag, mount_point(tag), "virtiofs", MountFlags::empty(), c"")?)
}
