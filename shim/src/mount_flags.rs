//! The flags by which a mount restricts its users. virtio-fs carries none of them, so the guest
//! must set them again on its own mounts.

use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;
use serde::{Deserialize, Serialize};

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
    /// By their paths from the top. Each comes after those above it.
    pub below: Vec<(PathBuf, Restrictions)>,
}

impl Restrictions {
    /// Those of the mount that holds `path`.
    pub fn of_mount(path: &Path) -> io::Result<Self> {
        let present = rustix::fs::statvfs(path)?.f_flag.bits();
        let set = FLAGS.iter().filter(|(_, _, bit)| present & bit != 0);
        Ok(Self(set.map(|(_, flag, _)| *flag).collect::<MountFlags>().bits()))
    }

    /// Adds the one that `option` names. Returns whether it names one.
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
