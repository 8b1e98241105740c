//! The one directory that a pod's guest sees, and the mounts in it.
//!
//! The mounts are all in a mount namespace of the pod's own. So they go with the shim however it
//! ends, and whoever removes the bundle cannot reach a volume through them.
//!
//! The guest is served a read-only view, in which only the mounts can be written. It therefore
//! cannot put a link where the shim is about to mount.

use std::ffi::CString;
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

/// Where every pod mounts its directory, each in its own namespace. A mount in a bundle would be
/// unmounted by the bundle's removal.
const MOUNT_POINTS: &str = "/run/turnstile-pod";

pub struct PodDirectory {
    namespace: File,
    dir: PathBuf,
    view: PathBuf,
}

/// A file or directory that goes, with what is mounted on it, when this is dropped.
pub struct Entry {
    directory: Arc<PodDirectory>,
    /// The path as the guest sees it.
    path: PathBuf,
}

/// A copy of a mount of the host's that is attached nowhere yet.
pub struct Tree(OwnedFd);

impl PodDirectory {
    /// Makes an empty directory in a new namespace. Its own files have the SELinux `label`.
    pub fn new(label: Option<&str>) -> io::Result<Arc<Self>> {
        let context = label.map(|label| format!(",context={label:?}")).unwrap_or_default();
        let options = CString::new(format!("mode=755{context}"))?;
        let [dir, view] = ["files", "view"].map(|name| Path::new(MOUNT_POINTS).join(name));
        fs::create_dir_all(&dir)?;
        fs::create_dir_all(&view)?;
        let namespace = on_own_thread(UnshareFlags::NEWNS, || {
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount("tmpfs", &dir, "tmpfs", MountFlags::NODEV, &*options)?;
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
        self.add(path, |place| fs::create_dir(place).and_then(|()| fill(place)))
    }

    /// Makes a file at the guest's `path`.
    pub fn write(self: &Arc<Self>, path: &Path, text: &str) -> io::Result<Entry> {
        self.add(path, |place| fs::write(place, text))
    }

    /// Puts `tree` at the guest's `path`.
    pub fn attach(self: &Arc<Self>, path: &Path, Tree(tree): Tree) -> io::Result<Entry> {
        self.add(path, |place| {
            match FileType::from_raw_mode(fstat(&tree)?.st_mode) {
                FileType::Directory => fs::create_dir(place)?,
                FileType::RegularFile => _ = File::create_new(place)?,
                _ => return Err(io::Error::other("only a file or a directory can reach a VM")),
            }
            Ok(move_mount(&tree, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
        })
    }

    /// Has `create` make an entry, and removes what it has made if it fails.
    fn add(
        self: &Arc<Self>,
        path: &Path,
        create: impl FnOnce(&Path) -> io::Result<()> + Send,
    ) -> io::Result<Entry> {
        let entry = Entry { directory: Arc::clone(self), path: path.into() };
        let place = self.place(path);
        self.inside(|| {
            fs::create_dir_all(place.parent().unwrap_or(&self.dir))?;
            create(&place)
        })?;
        Ok(entry)
    }

    /// Where the host has the guest's `path`, in the namespace.
    pub(super) fn place(&self, path: &Path) -> PathBuf {
        self.dir.join(path.strip_prefix("/").unwrap_or(path))
    }
}

impl Tree {
    /// The host enforces what `bind` has read-only.
    pub fn copy(bind: &Bind) -> io::Result<Self> {
        let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        flags.set(OpenTreeFlags::AT_RECURSIVE, bind.is_recursive);
        let tree = Self(open_tree(CWD, &bind.source, flags)?);
        tree.restrict(libc::MOUNT_ATTR_NODEV, true)?;
        if bind.is_read_only {
            tree.restrict(libc::MOUNT_ATTR_RDONLY, bind.is_read_only_below)?;
        }
        Ok(tree)
    }

    fn restrict(&self, attr_set: u64, is_recursive: bool) -> io::Result<()> {
        // The copy must be private, or unmounting it would unmount the host's own.
        let change =
            libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
        let fd = self.0.as_raw_fd();
        let flags = libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 };
        let size = size_of_val(&change);
        // SAFETY: the kernel only reads the path, and `size` bytes of `change`.
        match unsafe {
            libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &change, size)
        } {
            0 => Ok(()),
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
        let place = self.directory.place(&self.path);
        let removed = self.directory.inside(|| {
            while unmount(&place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
            fs::remove_dir(&place).or_else(|_| fs::remove_file(&place))
        });
        if let Err(error) = removed {
            log::debug!("{} stays in the pod's directory: {error}", self.path.display());
        }
    }
}

fn on_own_thread<T: Send>(
    flags: UnshareFlags,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            // SAFETY: the table of descriptors is not what is unshared.
            unsafe { unshare_unsafe(flags) }?;
            work()
        })?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
