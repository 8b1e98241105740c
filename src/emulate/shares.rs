//! Carries shared directories to the emulated host, which mounts them and shares them again.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::mount::{MountFlags, mount};
use turnstile::Share;
use turnstile_emulator::{Emulator, Remote};
use turnstile_fsd::Server;

use crate::failure::Failure;

fn tag(index: usize) -> String {
    format!("share{index}")
}

/// Serves `share` to the emulated host for as long as the result lives. This server, and not the
/// one there, enforces `ro` and keeps privileges from the host.
pub(super) fn export(
    index: usize,
    share: &Share,
    emulator: &mut Emulator,
) -> Result<Server, Failure> {
    let mut options = share.server_options();
    // What the guest writes must not stay in the emulated host's cache.
    options.writeback = false;
    let (server, socket) =
        Server::spawn(&options).map_err(|error| Failure::host("start the file server", error))?;
    let (tag, fd) = (tag(index), socket.as_raw_fd());
    emulator
        .share_memory()
        .modules(&["virtiofs"])
        .qemu_args(["-chardev".into(), format!("socket,id={tag},fd={fd}")])
        .qemu_args([
            "-device".into(),
            format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024"),
        ])
        .qemu_descriptor(socket.into());
    Ok(server)
}

/// Ends the run if one of `servers` fails, since QEMU would leave its requests unanswered for ever.
pub(super) fn watch(servers: &[Server], remote: &Remote) -> Result<(), Failure> {
    for server in servers {
        let reason = format!("the file server of {} has ended", server.dir().display());
        let abort = remote.aborter();
        server
            .on_failure(|| abort(reason))
            .map_err(|error| Failure::host("start a thread", error))?;
    }
    Ok(())
}

/// On the emulated host, mounts what [`export`] serves.
pub(super) fn import(index: usize) -> Result<PathBuf, Failure> {
    let (tag, failed) =
        (tag(index), |error| Failure::host("mount a share on the emulated host", error));
    let place = PathBuf::from("/").join(&tag);
    fs::create_dir(&place).map_err(failed)?;
    mount(tag, &place, "virtiofs", MountFlags::empty(), c"")
        .map_err(|error| failed(error.into()))?;
    Ok(place)
}
