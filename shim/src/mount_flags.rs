//! The flags by which a mount restricts its users. virtio-fs carries none of them, so the guest
//! must set them again on its own mounts.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};
use turnstile_init::mount_table;

/// From `linux/statfs.h`.
const ST_NOSYMFOLLOW: u64 = 0x2000;

/// Each flag as an option, for mount(2), and as statvfs(3) gives it.
const FLAGS: [(&str, MountFlags, u64); 5] = [
    ("ro", MountFlags::RDONLY, libc::ST_RDONLY),
    ("nosuid", MountFlags::NOSUID, libc::ST_NOSUID),
    ("nodev", MountFlags::NODEV, libc::ST_NODEV),
    ("noexec", MountFlags::NOEXEC, libc::ST_NOEXEC),
    ("nosymfollow", MountFlags::NOSYMFOLLOW, ST_NOSYMFOLLOW),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restrictions(u32);

/// The restrictions of a mount, and of those below it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TreeRestrictions {
    pub top: Restrictions,
    /// The mounts below, by their paths from the top. Each comes after those above it.
    pub below: Vec<(PathBuf, Restrictions)>,
}

impl TreeRestrictions {
    /// What a bind mount of `source` would inherit on the host.
    pub fn of(source: &Path, is_recursive: bool) -> io::Result<Self> {
        let mut tree = Self { top: Restrictions::of_mount(source)?, below: Vec::new() };
        if !is_recursive || !source.is_dir() {
            return Ok(tree);
        }
        let source = source.canonicalize()?;
        // A look at one of autofs's triggers would set it off.
        let mounts = mount_table::read()?.into_iter().filter(|mount| mount.kind != "autofs");
        for target in mounts.map(|mount| mount.target).collect::<BTreeSet<_>>() {
            // A mount that is covered, or that root cannot look at, is out of a container's reach.
            if target != source
                && let Ok(path) = target.strip_prefix(&source)
                && let Ok(restrictions) = Restrictions::of_mount(&target)
            {
                tree.below.push((path.to_owned(), restrictions));
            }
        }
        Ok(tree)
    }
}

impl Restrictions {
    /// The restrictions of the mount that holds `path`.
    fn of_mount(path: &Path) -> io::Result<Self> {
        let present = rustix::fs::statvfs(path)?.f_flag.bits();
        let set = FLAGS.iter().filter(|(_, _, bit)| present & bit != 0);
        Ok(Self(set.map(|(_, flag, _)| *flag).collect::<MountFlags>().bits()))
    }

    /// Adds the restriction that `option` names. Returns whether it names one.
    pub fn add_option(&mut self, option: &str) -> bool {
        let Some((_, flag, _)) = FLAGS.iter().find(|(name, ..)| *name == option) else {
            return false;
        };
        self.0 |= flag.bits();
        true
    }

    pub fn options(self) -> impl Iterator<Item = &'static str> {
        FLAGS
            .iter()
            .filter(move |(_, flag, _)| self.flags().contains(*flag))
            .map(|(name, ..)| *name)
    }

    pub fn is_read_only(self) -> bool {
        self.flags().contains(MountFlags::RDONLY)
    }

    pub fn flags(self) -> MountFlags {
        MountFlags::from_bits_retain(self.0)
    }
}
