//! Keeps a study from waiting for the machine outside the emulated host.
//!
//! While that host is idle, its clock follows real time, and a wait would pass for instructions.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use turnstile_harness::program::{libraries, mount_new_ext4, output_of};

const MEMORY: &str = "/run/turnstile-study";

/// Returns a directory on ext4 whose blocks are in memory. It ends with the emulated host.
pub fn mount_storage(mib: u64) -> Result<PathBuf> {
    fs::create_dir_all(MEMORY)?;
    mount("tmpfs", MEMORY, "tmpfs", MountFlags::empty(), c"size=100%")?;
    let place = Path::new(MEMORY).join("storage");
    mount_new_ext4(&place.with_extension("ext4"), &place, mib)?;
    Ok(place)
}

/// Copies what is in the directory `from`, with its links and holes.
pub fn copy_contents(from: &Path, to: &Path) -> Result<()> {
    output_of(Command::new("cp").arg("-RT").args([from, to])).map(drop)
}

/// Has the emulated host's overlay take its own copy of `file`, and of the libraries of a program.
/// Otherwise each `open` asks the machine outside.
pub fn copy_up(file: &Path) -> Result<()> {
    for path in libraries(file)?.iter().map(PathBuf::as_path).chain([file]) {
        let copy = || fs::set_permissions(path, path.metadata()?.permissions());
        copy().with_context(|| format!("cannot copy {} to the emulated host", path.display()))?;
    }
    Ok(())
}
