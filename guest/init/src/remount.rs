//! Leaves the disks clean before the guest ends.

use std::path::PathBuf;

use anyhow::Context;
use rustix::mount::{MountFlags, mount_remount};
use turnstile_init::mount_table::{self, MountEntry};

use crate::console::best_effort;

/// Where disks are mounted for writing.
pub fn writable_disks() -> Vec<PathBuf> {
    writable_disks_in(mount_table::read().unwrap_or_default())
}

/// Remounts each target read-only, which empties its journal and marks it clean.
pub fn make_read_only(targets: &[PathBuf]) {
    for target in targets.iter().rev() {
        let remounted = mount_remount(target, MountFlags::RDONLY, "");
        best_effort(remounted.context(format!("cannot make {} read-only", target.display())));
    }
}

/// A read-only mount is left out: it is clean, and may be hidden under another by now.
fn writable_disks_in(table: Vec<MountEntry>) -> Vec<PathBuf> {
    let disks = table.into_iter().filter(|mount| mount.is_disk && mount.is_writable);
    disks.map(|mount| mount.target).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_disks_are_remounted_whatever_their_mount_points_are_called() {
        let table = b"/dev/vda / ext4 rw 0 0\n\
                      devtmpfs /dev devtmpfs rw 0 0\n\
                      /dev/vdc /etc/passwd erofs ro,relatime 0 0\n\
                      /dev/vdb /my\\040disk\\134 ext4 rw 0 0\n";
        let disks = writable_disks_in(mount_table::parse(table));
        assert_eq!(disks, ["/", "/my disk\\"].map(PathBuf::from));
    }
}
