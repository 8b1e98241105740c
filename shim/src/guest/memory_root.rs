//! Moves the root of a template's guest from the pod's share into memory.
//!
//! Every pod from the template then shares one copy of the programs, and starts them without a
//! request to the host.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_move, mount_remount};
use rustix::process::pivot_root;

use super::{CONTAINERS, MODULES, VOLUMES};

/// Where the new root is put together.
const STAGING: &str = "/tmp";

/// Where the share is afterwards.
const SHARE: &str = "/pod";

/// What PID 1 has mounted.
const MOUNTS: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];

pub fn enter(programs: &[PathBuf]) -> Result<()> {
    mount("tmpfs", STAGING, "tmpfs", MountFlags::empty(), c"mode=755")?;
    for program in programs {
        fs::copy(program, make_parents(program)?)
            .with_context(|| format!("cannot copy {}", program.display()))?;
    }
    for dir in [CONTAINERS, VOLUMES].iter().chain(&MODULES) {
        symlink(format!("{SHARE}{dir}"), make_parents(dir.as_ref())?)?;
    }
    for dir in MOUNTS.iter().chain(&[SHARE]) {
        fs::create_dir_all(format!("{STAGING}{dir}"))?;
    }
    // This moves every process of the guest, and the kernel's helpers.
    pivot_root(STAGING, format!("{STAGING}{SHARE}")).context("cannot change the root")?;
    for dir in MOUNTS {
        mount_move(format!("{SHARE}{dir}"), dir).with_context(|| format!("cannot move {dir}"))?;
    }
    Ok(mount_remount("/", MountFlags::RDONLY, c"")?)
}

/// Returns the place of `path` in the new root.
fn make_parents(path: &Path) -> Result<PathBuf> {
    let place = Path::new(STAGING).join(path.strip_prefix("/")?);
    fs::create_dir_all(place.parent().context("it has no directory")?)?;
    Ok(place)
}
