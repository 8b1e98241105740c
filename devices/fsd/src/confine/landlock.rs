//! Confinement by Landlock, for hosts that give no namespaces.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{Mode, OFlags};

/// The first version that lets a file move to another directory.
const OLDEST: ABI = ABI::V2;

/// An older kernel enforces as much of this version as it knows.
const NEWEST: ABI = ABI::V6;

/// Returns the directory.
pub(super) fn restrict_to(dir: &Path, read_only: bool) -> io::Result<OwnedFd> {
    let root =
        rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::process::chdir("/proc/self/fd")?;
    enforce(&root, read_only).map_err(|error| match error {
        RulesetError::HandleAccesses(_) => io::Error::other("it is off, or older than Linux 5.19"),
        error => io::Error::other(error),
    })?;
    Ok(root)
}

/// Leaves the process no file to open but `name` in `dir`.
pub(super) fn restrict_to_file(dir: &OwnedFd, name: &OsStr, read_only: bool) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    enforce(&rustix::fs::openat(dir, name, flags, Mode::empty())?, read_only)
        .map_err(io::Error::other)
}

fn enforce(root: &OwnedFd, read_only: bool) -> Result<(), RulesetError> {
    let access = if read_only { AccessFs::from_read(NEWEST) } else { AccessFs::from_all(NEWEST) };
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(OLDEST))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rule(PathBeneath::new(root, access & !(AccessFs::Execute | AccessFs::IoctlDev)))?
        .restrict_self()?;
    Ok(())
}
