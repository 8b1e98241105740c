//! The shared directory as a FUSE file system.
//!
//! No path is ever resolved: each step is one checked name below a descriptor, and follows no
//! link. Permissions are the guest's to check, as virtio-fs mounts with `default_permissions`.
//!
//! This is not fuse-backend-rs's passthrough file system, which needs either a descriptor for every
//! inode that the guest remembers or `CAP_DAC_READ_SEARCH`.

mod acl;
mod acl_check;
mod attributes;
mod caching;
mod create;
mod deleted;
mod files;
mod filesystem;
mod host;
mod link_owners;
mod locks;
mod mappings;
mod mounts;
mod names;
mod nodes;
mod only_file;
mod owners;
mod paths;
mod privileges;
mod records;
mod restore;
mod save;
mod scope;
mod shown_mtime;
mod stand_ins;
mod xattr;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use fuse_backend_rs::abi::fuse_abi::Attr;
use fuse_backend_rs::api::filesystem::FsOptions;
use rustix::fs::{FileType, Mode, OFlags, Statx};
use rustix::io::Errno;
use turnstile_sys::{Event, lock};

pub(crate) use self::files::OpenFile;
use self::files::OpenFiles;
pub(crate) use self::locks::LockWait;
use self::locks::Locks;
use self::mappings::Mappings;
use self::mounts::HiddenMounts;
use self::nodes::{Inode, Nodes};
use self::owners::OwnerMap;
use self::records::Records;
use self::scope::PrivilegedPath;
use crate::confine::Root;
use crate::{Cache, Options};

pub(crate) struct Share {
    /// Raised when a file has lost its last name, or is closed without one. The server's descriptor then
    /// keeps the file until the guest forgets it.
    pub removal: Arc<Event>,
    options: Options,
    nodes: Mutex<Nodes>,
    files: OpenFiles,
    locks: Locks,
    mappings: Mutex<Mappings>,
    /// All that a restore has of the deleted files that are not regular ones, by their nodes.
    deleted_attributes: Mutex<HashMap<u64, Attr>>,
    /// Those of the options, or of the session that was restored.
    stand_ins: RwLock<Vec<String>>,
    records: Records,
    hidden_mounts: HiddenMounts,
    /// There is no map if the guest's users are the host's.
    owner_map: Option<OwnerMap>,
    /// The user who runs the server.
    user: u32,
    device: u64,
    writeback: AtomicBool,
    announces_submounts: AtomicBool,
}

impl Share {
    pub fn new(root: Root, options: &Options) -> io::Result<Self> {
        let privileged_path = PrivilegedPath::new(options.privileged.as_deref());
        Ok(Self {
            removal: Arc::new(Event::new()?),
            options: options.clone(),
            device: rustix::fs::fstat(&root.dir)?.st_dev,
            nodes: Mutex::new(Nodes::new(root.dir, privileged_path)?),
            user: rustix::process::geteuid().as_raw(),
            files: OpenFiles::default(),
            locks: Locks::default(),
            mappings: Mutex::default(),
            deleted_attributes: Mutex::default(),
            stand_ins: RwLock::new(options.stand_ins.clone()),
            records: Records::new(options.read_only),
            hidden_mounts: HiddenMounts::default(),
            owner_map: if root.switches_users { None } else { Some(OwnerMap::new(options)) },
            writeback: AtomicBool::new(false),
            announces_submounts: AtomicBool::new(false),
        })
    }

    /// Whether the guest knows better than the host where a file ends, as it does with write-back.
    fn guest_owns_sizes(&self) -> bool {
        self.writeback.load(Relaxed)
    }

    /// Begins a mount.
    fn negotiate(&self, offered: FsOptions) -> FsOptions {
        self.forget_all();
        let Options { cache, dax, writeback, large_requests, under_overlay, .. } = self.options;
        let mut wanted = FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::BIG_WRITES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::POSIX_LOCKS
            | FsOptions::FLOCK_LOCKS
            | FsOptions::POSIX_ACL
            | FsOptions::DONT_MASK
            | FsOptions::INIT_EXT;
        wanted.set(FsOptions::MAX_PAGES, large_requests);
        wanted.set(FsOptions::WRITEBACK_CACHE, writeback);
        wanted.set(FsOptions::MAP_ALIGNMENT, dax);
        // overlayfs refuses to look at a submount of one of its layers.
        wanted.set(FsOptions::SUBMOUNTS, !under_overlay);
        wanted.set(FsOptions::AUTO_INVAL_DATA, cache != Cache::Always);
        // Attributes in a listing are of use only to a guest that keeps names.
        let keeps_names = matches!(cache, Cache::Timed | Cache::Always);
        wanted.set(FsOptions::DO_READDIRPLUS | FsOptions::READDIRPLUS_AUTO, keeps_names);
        wanted.set(FsOptions::CACHE_SYMLINKS, cache == Cache::Always);
        // Clearing set-ID bits here saves a request before each write. But the server never
        // hears of a write through the window, so with DAX the guest must do it.
        if !dax && offered.contains(FsOptions::HANDLE_KILLPRIV_V2) {
            wanted |= FsOptions::HANDLE_KILLPRIV_V2 | FsOptions::ATOMIC_O_TRUNC;
        }
        let agreed = wanted & offered;
        log::debug!("the guest has mounted the share, with {agreed:?}");
        self.writeback.store(agreed.contains(FsOptions::WRITEBACK_CACHE), Relaxed);
        self.announces_submounts.store(agreed.contains(FsOptions::SUBMOUNTS), Relaxed);
        wanted
    }

    /// Ends a mount.
    pub fn forget_all(&self) {
        self.locks.clear();
        self.files.clear();
        self.nodes().clear();
        lock(&self.mappings).clear();
        lock(&self.deleted_attributes).clear();
    }

    fn nodes(&self) -> MutexGuard<'_, Nodes> {
        lock(&self.nodes)
    }

    fn inode(&self, node: u64) -> io::Result<Inode> {
        Ok(self.nodes().inode(node)?)
    }

    /// Has the guest's next `FUSE_FORGET`s served at once, if a node has no name left.
    fn expect_forget(&self, node: u64) {
        if self.nodes().is_nameless(node) {
            self.removal.raise();
        }
    }

    /// Reads a file's status, and keeps its node in step with that.
    fn refresh(&self, inode: &Inode) -> io::Result<Statx> {
        let stat = host::stat(inode)?;
        self.nodes().refresh(inode.id, &stat);
        Ok(stat)
    }

    /// The only way in which a file that exists is opened for the guest.
    fn reopen(&self, inode: &Inode, flags: OFlags) -> io::Result<OwnedFd> {
        let writes = flags.intersects(OFlags::RWMODE | OFlags::TRUNC);
        if writes && self.options.read_only {
            return Err(Errno::ROFS.into());
        }
        match inode.kind {
            FileType::RegularFile | FileType::Directory => {}
            FileType::Symlink => return Err(Errno::LOOP.into()),
            // The guest's own kernel serves its devices, FIFOs and sockets.
            _ => return Err(Errno::PERM.into()),
        }
        let open =
            || rustix::fs::open(host::path_of(inode), flags | OFlags::CLOEXEC, Mode::empty());
        let fd = self.records.as_owner(inode, open)?;
        if writes {
            self.strip_host_privileges(inode)?;
        }
        Ok(fd)
    }
}
