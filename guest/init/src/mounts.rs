//! The guest's tree of mounts: pseudo file systems, the move into the root, and the way out.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::{env, fs, io};

use anyhow::{Context, Result};
use rustix::fs::{Access, access, statfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_move, mount_remount};
use turnstile_init::layout;
use turnstile_init::setup::Mount;

use crate::best_effort;
use crate::mount_points::MountPoints;

/// Where the root is mounted until [`switch_root`].
pub const NEW_ROOT: &str = "/sysroot";

const KERNEL_FILE_SYSTEMS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];

pub fn mount_kernel_file_systems() -> Result<()> {
    KERNEL_FILE_SYSTEMS.into_iter().try_for_each(|(kind, target)| mount_pseudo(kind, target))
}

/// Does nothing if the kernel lacks the file system.
pub fn mount_pseudo(kind: &str, target: &str) -> Result<()> {
    let _ = fs::create_dir(target);
    match mount(kind, target, kind, MountFlags::empty(), None) {
        Ok(()) | Err(Errno::NODEV) => Ok(()),
        Err(errno) => Err(errno).context(format!("cannot mount {kind} on {target}")),
    }
}

/// Makes [`NEW_ROOT`] the root. `pivot_root` cannot, from an initramfs.
pub fn switch_root() -> Result<()> {
    for (_, source) in KERNEL_FILE_SYSTEMS {
        let moved = mount_move(source, format!("{NEW_ROOT}{source}"));
        best_effort(moved.context(format!("cannot mount {source} in the root")));
    }
    // The initramfs stays in memory for good, out of reach.
    let _ = fs::remove_dir_all(layout::MODULES);
    let _ = fs::remove_file(layout::INIT);

    env::set_current_dir(NEW_ROOT)
        .and_then(|()| Ok(mount_move(".", "/")?))
        .and_then(|()| chroot("."))
        .context("cannot switch to the root")
}

/// Puts a layer in memory over [`NEW_ROOT`], which takes every change.
pub fn cover_root() -> Result<()> {
    let cover = || {
        fs::create_dir("/layer")?;
        mount("tmpfs", "/layer", "tmpfs", MountFlags::empty(), c"size=75%")?;
        ["/layer/upper", "/layer/work"].into_iter().try_for_each(fs::create_dir)?;
        // The root directory takes these from the upper layer.
        let root = fs::metadata(NEW_ROOT)?;
        chown("/layer/upper", Some(root.uid()), Some(root.gid()))?;
        fs::set_permissions("/layer/upper", root.permissions())?;
        // Without redirects, no directory of the lower layer can be renamed.
        let layers = "upperdir=/layer/upper,workdir=/layer/work,redirect_dir=on";
        let options = CString::new(format!("lowerdir={NEW_ROOT},{layers}"))?;
        io::Result::Ok(mount("overlay", NEW_ROOT, "overlay", MountFlags::empty(), &*options)?)
    };
    cover().context("--ephemeral: cannot mount the layer, which takes overlayfs and tmpfs")
}

pub fn mount_shares(shares: &[Mount], points: &mut MountPoints) -> Result<()> {
    let mut shares: Vec<_> = shares.iter().collect();
    // One may be inside another.
    shares.sort_by_key(|share| &share.target);
    for Mount { tag, target, dax, read_only } in shares {
        let place = target.display();
        points.provide(target).context(format!("cannot make {place} for the share `{tag}`"))?;
        let flags = if *read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        mount(tag, target, "virtiofs", flags, dax.then_some(c"dax"))
            .context(format!("cannot mount the share `{tag}` at {place}"))?;
    }
    Ok(())
}

/// Provides what programs expect of an init system, as far as the root has places for it.
pub fn mount_api_file_systems(points: &mut MountPoints, is_container: bool) {
    // A shared root is a directory of the user's, where nothing should appear unasked.
    if !statfs("/").is_ok_and(|root| root.f_type == libc::FUSE_SUPER_MAGIC) {
        let _ = ["/run", "/tmp"].map(|dir| points.provide(dir.as_ref()));
    }
    for (kind, target) in
        [("devpts", "/dev/pts"), ("tmpfs", "/dev/shm"), ("cgroup2", "/sys/fs/cgroup")]
    {
        let _ = mount_pseudo(kind, target);
    }
    // A container keeps these of its root's own. A machine that boots starts with an empty /run.
    let is_usable = |dir| {
        !points.was_created(dir)
            && access(dir, Access::WRITE_OK).is_ok()
            && fs::read_dir(dir).is_ok()
    };
    for (dir, mode, may_stay) in [("/tmp", c"mode=1777", true), ("/run", c"mode=755", is_container)]
    {
        if !(may_stay && is_usable(dir)) {
            let _ = mount("tmpfs", dir, "tmpfs", MountFlags::empty(), mode);
        }
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        let _ = symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"));
    }
}

/// Where disks are mounted.
pub fn disks() -> Vec<OsString> {
    disk_mount_points(&fs::read("/proc/self/mounts").unwrap_or_default())
}

/// Where the file systems are mounted whose data outlasts the guest: disks and shares.
pub fn persistent() -> Vec<OsString> {
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    mount_points(&table, |mount| mount.is_disk() || mount.kind == b"virtiofs")
}

/// Remounts each read-only, which empties its journal and marks it clean.
pub fn seal(targets: Vec<OsString>) {
    for target in targets.iter().rev() {
        let sealed = mount_remount(target, MountFlags::RDONLY, "");
        best_effort(sealed.context(format!("cannot make {} read-only", target.display())));
    }
}

/// A read-only mount is left out: it needs no sealing, and may be hidden under another by now.
fn disk_mount_points(table: &[u8]) -> Vec<OsString> {
    mount_points(table, |mount| mount.is_disk() && mount.options.starts_with(b"rw"))
}

/// A line of `/proc/self/mounts`.
struct MountEntry<'a> {
    source: &'a [u8],
    kind: &'a [u8],
    options: &'a [u8],
}

impl MountEntry<'_> {
    fn is_disk(&self) -> bool {
        self.source.starts_with(b"/dev/")
    }
}

/// The targets of the wanted entries in a table of mounts.
fn mount_points(table: &[u8], is_wanted: impl Fn(&MountEntry<'_>) -> bool) -> Vec<OsString> {
    let mut targets = Vec::new();
    for line in table.split(|&byte| byte == b'\n') {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        if let [source, target, kind, options, ..] = fields[..]
            && is_wanted(&MountEntry { source, kind, options })
        {
            targets.push(unescape(target));
        }
    }
    targets
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> OsString {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_disks_are_sealed_whatever_their_mount_points_are_called() {
        let table = b"/dev/vda / ext4 rw 0 0\n\
                      devtmpfs /dev devtmpfs rw 0 0\n\
                      /dev/vdc /etc/passwd erofs ro,relatime 0 0\n\
                      /dev/vdb /my\\040disk\\134 ext4 rw 0 0\n";
        assert_eq!(disk_mount_points(table), ["/", "/my disk\\"]);
    }
}
