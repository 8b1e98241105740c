//! The guest's tree of mounts: pseudo file systems, the move into the root, and the way out.

use std::ffi::{CString, OsStr};
use std::os::unix::fs::{MetadataExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use rustix::fs::{Access, CWD, access, statfs};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_move, move_mount,
    open_tree, unmount,
};
use turnstile_init::layout;
use turnstile_init::setup::{Mount, MountSource};

use crate::console::best_effort;
use crate::mount_points::{MountPoints, NEW_ROOT};
use crate::{disks, modules};

/// Where the layer that covers the root is mounted, in the initramfs.
const LAYER: &str = "/layer";

const KERNEL_FILE_SYSTEMS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];

pub fn mount_kernel_file_systems() -> Result<()> {
    for (kind, target) in KERNEL_FILE_SYSTEMS {
        mount_pseudo(kind, target)?;
    }
    Ok(())
}

/// Does nothing if the kernel lacks the file system.
pub fn mount_pseudo(kind: &str, target: &str) -> Result<()> {
    // If the directory is still missing, the mount says so.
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
    // The initramfs stays in memory for good, so a file that cannot be removed only wastes some.
    let _ = fs::remove_dir_all(layout::MODULES);
    let _ = fs::remove_file(layout::INIT);

    env::set_current_dir(NEW_ROOT)
        .and_then(|()| Ok(mount_move(".", "/")?))
        .and_then(|()| chroot("."))
        .context("cannot switch to the root")
}

/// Puts a layer over [`NEW_ROOT`] that takes every change. The layer is on `disk`, or else in memory.
pub fn cover_root(disk: Option<usize>) -> Result<()> {
    let cover = || {
        fs::create_dir(LAYER)?;
        match disk {
            Some(index) => mount_layer_disk(index)?,
            None => mount("tmpfs", LAYER, "tmpfs", MountFlags::empty(), c"size=75%")?,
        }
        fs::create_dir("/layer/upper")?;
        fs::create_dir("/layer/work")?;
        // The root directory takes these from the upper layer.
        let root = fs::metadata(NEW_ROOT)?;
        chown("/layer/upper", Some(root.uid()), Some(root.gid()))?;
        fs::set_permissions("/layer/upper", root.permissions())?;
        // Without redirects, no directory of the lower layer can be renamed.
        let layers = "upperdir=/layer/upper,workdir=/layer/work,redirect_dir=on";
        let options = CString::new(format!("lowerdir={NEW_ROOT},{layers}"))?;
        anyhow::Ok(mount("overlay", NEW_ROOT, "overlay", MountFlags::empty(), &*options)?)
    };
    cover().context(match disk {
        Some(_) => "--image: cannot mount the layer, which takes overlayfs and ext4",
        None => "--ephemeral: cannot mount the layer, which takes overlayfs and tmpfs",
    })
}

/// Left alone, ext4 would write all of the disk's inode tables, and keep all of its bitmaps in memory.
fn mount_layer_disk(index: usize) -> Result<()> {
    let device = disks::wait_for(index)?;
    let attempt =
        |options| disks::mount(&device, LAYER.as_ref(), "ext4", MountFlags::empty(), options);
    // Linux has the second option from 5.13 on, when it began to prefetch.
    attempt(c"noinit_itable,no_prefetch_block_bitmaps").or_else(|_| attempt(c"noinit_itable"))
}

/// A [`Mount`] whose file system is known, and has its driver.
pub struct Located<'a> {
    mount: &'a Mount,
    /// A share's tag, or a disk's node.
    source: PathBuf,
    kind: &'static str,
}

/// Comes before the switch to the root, which puts the drivers out of reach. The result is in the
/// order of mounting, since one mount may be inside another.
pub fn locate(mounts: &[Mount]) -> Result<Vec<Located<'_>>> {
    let mut located = Vec::new();
    for mount in mounts {
        let (source, kind) = match &mount.source {
            MountSource::Share { tag, .. } => (tag.into(), "virtiofs"),
            MountSource::Disk(index) => {
                let (device, kind) = disks::wait_for(*index)
                    .and_then(|disk| disks::locate(&disk, "mount one in the command"))
                    .with_context(|| format!("--disk at={}", mount.target.display()))?;
                modules::load_list(kind.name());
                (device, kind.name())
            }
        };
        located.push(Located { mount, source, kind });
    }
    located.sort_by_key(|it| &it.mount.target);
    Ok(located)
}

pub fn mount_all(mounts: &[Located<'_>], points: &mut MountPoints) -> Result<()> {
    for Located { mount: Mount { source: what, target, read_only }, source, kind } in mounts {
        let place = target.display();
        let flags = if *read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        let MountSource::Share { tag, dax, file } = what else {
            points.provide(target).context(format!("cannot make {place} for a --disk"))?;
            disks::mount(source, target, kind, flags, c"").context(format!("--disk at={place}"))?;
            continue;
        };
        let options = if *dax { Some(c"dax") } else { None };
        let mount_at = |target: &Path| Ok(mount(source, target, *kind, flags, options)?);
        let provided =
            if file.is_some() { points.provide_file(target) } else { points.provide(target) };
        provided.context(format!("cannot make {place} for the share `{tag}`"))?;
        match file {
            Some(name) => mount_one_file(mount_at, name, target),
            None => mount_at(target),
        }
        .context(format!("cannot mount the share `{tag}` at {place}"))?;
        points.note_share(target);
    }
    Ok(())
}

fn mount_one_file(
    mount_share: impl FnOnce(&Path) -> io::Result<()>,
    name: &OsStr,
    target: &Path,
) -> io::Result<()> {
    let staging = Path::new("/dev/share");
    fs::create_dir(staging)?;
    mount_share(staging)?;
    bind_file(&staging.join(name), target)?;
    unmount(staging, UnmountFlags::DETACH)?;
    fs::remove_dir(staging)
}

/// Mounts the file `source` on `target`. A link there is covered, since it may lead nowhere.
pub fn bind_file(source: &Path, target: &Path) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let file = open_tree(CWD, source, flags)?;
    Ok(move_mount(file, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Mounts what programs expect of an init system. Each step may fail without a word, because a root
/// need not have a place for it, nor a kernel its file system.
pub fn mount_api_file_systems(points: &mut MountPoints, is_container: bool) {
    // A shared root is a directory of the user's, where nothing should appear unasked.
    if !statfs("/").is_ok_and(|root| root.f_type == libc::FUSE_SUPER_MAGIC) {
        let _ = points.provide("/run".as_ref());
        let _ = points.provide("/tmp".as_ref());
    }
    let _ = mount_pseudo("devpts", "/dev/pts");
    let _ = mount_pseudo("tmpfs", "/dev/shm");
    let _ = mount_pseudo("cgroup2", "/sys/fs/cgroup");
    let is_usable = |dir| {
        !points.was_created(dir)
            && access(dir, Access::WRITE_OK).is_ok()
            && fs::read_dir(dir).is_ok()
    };
    if !is_usable("/tmp") {
        let _ = mount("tmpfs", "/tmp", "tmpfs", MountFlags::empty(), c"mode=1777");
    }
    // A container keeps its root's own /run. A machine that boots starts with an empty one.
    if !is_container || !is_usable("/run") {
        let _ = mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755");
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        let _ = symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"));
    }
}
