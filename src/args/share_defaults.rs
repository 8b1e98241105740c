//! What `--user` implies for the shares.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use turnstile::Share;
use turnstile_image::Image;
use turnstile_init::account::{Account, DefaultGroup};

use super::command::CommandArgs;
use super::share::Root;

/// The files of the user who runs Turnstile become those of the user who runs the COMMAND.
pub(super) fn apply(
    root: &mut Option<Root>,
    image: Option<&Image>,
    shares: &mut [Share],
    command: &CommandArgs,
) {
    let of_image = image.and_then(|image| image.config.user.as_ref());
    let Some(user) = command.user.as_ref().or(of_image) else { return };
    // Only the guest can look a name up on a disk.
    let read = |path| match &root {
        Some(Root::Directory(root)) => read_in_root(root.path(), path).unwrap_or_default(),
        _ => String::new(),
    };
    let (default_group, (passwd, group)) = match image {
        Some(image) => (DefaultGroup::Root, image.account_files().unwrap_or_default()),
        None => (DefaultGroup::Own, (read("/etc/passwd"), read("/etc/group"))),
    };
    let Ok(Account { uid, gid, .. }) = Account::find_in(user, default_group, &passwd, &group)
    else {
        return log::debug!("the host cannot look up --user {user}, so shares keep their owners");
    };
    for share in shares {
        *share = share.clone().default_owner(uid, gid);
    }
    // A root that is the user's own is an unpacked image, whose files are meant to be root's.
    if let Some(Root::Directory(root)) = root
        && root.path().metadata().is_ok_and(|dir| dir.uid() != rustix::process::geteuid().as_raw())
    {
        *root = root.clone().default_owner(uid, gid);
    }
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
