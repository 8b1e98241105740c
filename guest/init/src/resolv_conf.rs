//! Points the guest at the name server of `--net user`, and leaves a root that lasts as it was.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::mount_points::MountPoints;
use crate::mounts;

const PATH: &str = "/etc/resolv.conf";

pub fn provide(text: &str, is_ephemeral: bool, points: &mut MountPoints) -> Result<()> {
    let write = |path: &str| {
        fs::write(path, text)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o644))
    };
    let mut provide = || {
        if is_ephemeral {
            // The root's own may be a link that leads nowhere, or may be missing.
            let _ = fs::remove_file(PATH);
            return write(PATH);
        }
        const SOURCE: &str = "/dev/resolv.conf";
        write(SOURCE)?;
        points.provide_file(Path::new(PATH))?;
        mounts::bind_file(Path::new(SOURCE), Path::new(PATH))?;
        fs::remove_file(SOURCE)
    };
    provide().context("cannot provide /etc/resolv.conf, so names do not resolve")
}
