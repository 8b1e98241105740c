//! The one directory that a pod's guest sees, and the mounts in it.
//!
//! They are all in a mount namespace of the pod's own. So they go with the shim however it ends,
//! and whoever removes the bundle cannot reach a volume through them.
//!
//! The guest is served a read-only view, in which only the mounts can be written. It therefore
//! cannot put a link where the shim is about to mount.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, panic, thread};

use rustix::fs::{CWD, FileType, fstat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_bind, mount_change, mount_remount, move_mount, open_tree, unmount,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::spec::Bind;

/// Every pod's, each in its own namespace. In a bundle, they would be unmounted with its removal.
const MOUNT_POINTS: &str = "/run/turnstile-pod";

pub struct PodDirectory {
    namespace: File,
    dir: PathBuf,
    view: PathBuf,
}

/// A file or directory that goes, with what is mounted on it, when this is dropped.
pub struct Entry {
    files: Arc<PodDirectory>,
    /// As the guest sees it.
    path: PathBuf,
}

/// A copy of a mount of the host's that is attached nowhere yet.
pub struct Tree(OwnedFd);

impl PodDirectory {
    /// Empty, in a new namespace.
    pub fn new() -> io::Result<Arc<Self>> {
        let [dir, view] = ["files", "view"].map(|name| Path::new(MOUNT_POINTS).join(name));
        [&dir, &view].into_iter().try_for_each(fs::create_dir_all)?;
        let namespace = on_own_thread(UnshareFlags::NEWNS, || {
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount("tmpfs", &dir, "tmpfs", MountFlags::NODEV, c"mode=755")?;
            mount_change(&dir, MountPropagationFlags::SHARED)?;
            mount_bind(&dir, &view)?;
            mount_remount(&view, MountFlags::BIND | MountFlags::RDONLY, c"")?;
            File::open("/proc/thread-self/ns/mnt")
        })?;
        Ok(Arc::new(Self { namespace, dir, view }))
    }

    /// What the guest is served, for a process that was started [`inside`](Self::inside).
    pub fn view(&self) -> &Path {
        &self.view
    }

    /// Runs `work` in the namespace, with a working directory of its own.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        on_own_thread(UnshareFlags::FS, || {
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
            work()
        })
    }

    /// Makes a directory at the guest's `path`, and has `fill` mount on it.
    pub fn make(
        self: &Arc<Self>,
        path: &Path,
        fill: impl FnOnce(&Path) -> io::Result<()> + Send,
    ) -> io::Result<Entry> {
        let (entry, place) =
            (Entry { files: Arc::clone(self), path: path.into() }, self.place(path));
        self.inside(|| fs::create_dir_all(&place).and_then(|()| fill(&place))).map(|()| entry)
    }

    /// Makes a file at the guest's `path`.
    pub fn write(self: &Arc<Self>, path: &Path, text: &str) -> io::Result<Entry> {
        let (entry, place) =
            (Entry { files: Arc::clone(self), path: path.into() }, self.place(path));
        self.inside(|| fs::write(place, text)).map(|()| entry)
    }

    /// Puts `tree` at the guest's `path`.
    pub fn attach(self: &Arc<Self>, path: &Path, Tree(tree): Tree) -> io::Result<Entry> {
        let (entry, place) =
            (Entry { files: Arc::clone(self), path: path.into() }, self.place(path));
        self.inside(|| {
            place.parent().into_iter().try_for_each(fs::create_dir_all)?;
            match FileType::from_raw_mode(fstat(&tree)?.st_mode) {
                FileType::Directory => fs::create_dir(&place)?,
                FileType::RegularFile => drop(File::create_new(&place)?),
                _ => return Err(io::Error::other("only a file or a directory can reach a VM")),
            }
            Ok(move_mount(&tree, "", CWD, &place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
        })
        .map(|()| entry)
    }

    pub(super) fn place(&self, path: &Path) -> PathBuf {
        self.dir.join(path.strip_prefix("/").unwrap_or(path))
    }
}

impl Tree {
    /// The host enforces `is_read_only`, on all the mounts below too.
    pub fn copy(bind: &Bind) -> io::Result<Self> {
        let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        flags.set(OpenTreeFlags::AT_RECURSIVE, bind.is_recursive);
        let tree = open_tree(CWD, &bind.source, flags)?;
        let read_only = if bind.is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
        // Private, or unmounting the copy would unmount the host's own.
        let change = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_NODEV | read_only,
            attr_clr: 0,
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        let (fd, flags) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
        // SAFETY: the kernel only reads the path, and as much of `change` as it is told.
        match unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                fd,
                c"".as_ptr(),
                flags,
                &change,
                size_of_val(&change),
            )
        } {
            0 => Ok(Self(tree)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Entry {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Entry {
    /// Nothing here is recursive, so a mount that stays cannot lose a file.
    fn drop(&mut self) {
        let place = self.files.place(&self.path);
        let _ = self.files.inside(|| {
            while unmount(&place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
            fs::remove_dir(&place).or_else(|_| fs::remove_file(&place))
        });
    }
}

fn on_own_thread<T: Send>(
    apart: UnshareFlags,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            // SAFETY: the table of descriptors is not what is unshared.
            unsafe { unshare_unsafe(apart) }?;
            work()
        })?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
