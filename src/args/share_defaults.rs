//! What other flags imply for the shares.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use turnstile_init::account::Account;

use super::{Root, VmArgs};

/// Fits the shares to the other flags. The files of the user who runs Turnstile become those of
/// the user who runs the COMMAND.
pub(super) fn apply(args: &mut VmArgs) {
    if let Some(Root::Directory(root)) = &mut args.rootfs {
        *root = root.clone().for_root(args.ephemeral);
    }
    let Some((uid, gid)) = command_ids(args) else { return };
    for share in &mut args.shares {
        *share = share.clone().default_owner(uid, gid);
    }
    // A root that is the user's own is an unpacked image, whose files are meant to be root's.
    if let Some(Root::Directory(root)) = &mut args.rootfs
        && root.path().metadata().is_ok_and(|dir| dir.uid() != rustix::process::geteuid().as_raw())
    {
        *root = root.clone().default_owner(uid, gid);
    }
}

/// The IDs that the guest will find for `--user`. Only the guest can look a name up in an image.
fn command_ids(args: &VmArgs) -> Option<(u32, u32)> {
    let user = args.command.user.as_deref()?;
    let read = |path| match &args.rootfs {
        Some(Root::Directory(root)) => read_in_root(root.path(), path).unwrap_or_default(),
        _ => String::new(),
    };
    let account = Account::find_in(user, &read("/etc/passwd"), &read("/etc/group")).ok()?;
    Some((account.uid, account.gid))
}

/// A guest may have written the root, so no link may lead out of it, and no file be endless.
fn read_in_root(root: &Path, path: &str) -> io::Result<String> {
    const MAX_BYTES: u64 = 16 << 20;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = openat2(File::open(root)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    let mut bytes = Vec::new();
    File::from(file).take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
