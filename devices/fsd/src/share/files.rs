//! Open files and directories.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use fuse_backend_rs::abi::fuse_abi::{CopyFileRangeIn, FOPEN_IN_KILL_SUIDGID};
use fuse_backend_rs::api::filesystem::{Context, DirEntry, OpenOptions};
use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom, Statx, StatxAttributes};
use rustix::io::Errno;
use turnstile_sys::{lock, read, write};

use super::Share;
use super::host::{self, FileId};
use super::nodes::Inode;
use super::privileges::View;
use super::records::{self, Record};
use crate::Cache;

pub(crate) struct OpenFile {
    pub fd: OwnedFd,
    /// Whether the file's file system knows `RWF_NOWAIT`, as far as has been seen.
    pub tells_if_cached: AtomicBool,
    /// Whether the guest knows better than the host where the file ends.
    pub guest_owns_size: bool,
    /// Tells the file from the share's others, also after the guest has forgotten its node.
    pub inode_number: u64,
    pub(super) id: FileId,
    /// Keeps the node in reach, whatever happens to its names.
    pub(super) inode: Inode,
    /// `O_RDONLY`, `O_WRONLY` or `O_RDWR`.
    pub(super) access: OFlags,
    /// The `flock` that `fd` holds: `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(super) flock: AtomicI32,
    /// Held from a seek until the read that depends on it.
    position: Mutex<()>,
}

impl OpenFile {
    pub fn len(&self) -> io::Result<u64> {
        Ok(fs::fstat(&self.fd)?.st_size.cast_unsigned())
    }

    pub(super) fn seek(&self, to: SeekFrom) -> io::Result<u64> {
        let _position = lock(&self.position);
        Ok(fs::seek(&self.fd, to)?)
    }
}

/// What the guest is told of a file that it has opened.
pub(crate) struct Opened {
    pub handle: u64,
    pub caching: OpenOptions,
}

/// The guest's open files, by handles that count up from 1.
#[derive(Default)]
pub(super) struct OpenFiles {
    by_handle: RwLock<BTreeMap<u64, Arc<OpenFile>>>,
    latest: AtomicU64,
    /// The handles whose files a restore has lost.
    stale: Mutex<BTreeSet<u64>>,
}

impl OpenFiles {
    fn insert(&self, file: OpenFile) -> u64 {
        let handle = self.latest.fetch_add(1, Relaxed) + 1;
        self.insert_at(handle, file);
        handle
    }

    pub fn insert_at(&self, handle: u64, file: OpenFile) {
        write(&self.by_handle).insert(handle, file.into());
    }

    /// Returns `None` for a stale handle.
    pub fn remove(&self, handle: u64) -> io::Result<Option<Arc<OpenFile>>> {
        let file = write(&self.by_handle).remove(&handle);
        if file.is_none() && !lock(&self.stale).remove(&handle) {
            return Err(Errno::BADF.into());
        }
        Ok(file)
    }

    pub fn clear(&self) {
        write(&self.by_handle).clear();
        lock(&self.stale).clear();
    }

    pub fn all(&self) -> BTreeMap<u64, Arc<OpenFile>> {
        read(&self.by_handle).clone()
    }

    pub fn latest_handle(&self) -> u64 {
        self.latest.load(Relaxed)
    }

    pub fn set_latest_handle(&self, handle: u64) {
        self.latest.store(handle, Relaxed);
    }

    /// Returns the file that the handle had.
    pub fn make_stale(&self, handle: u64) -> Option<Arc<OpenFile>> {
        lock(&self.stale).insert(handle);
        write(&self.by_handle).remove(&handle)
    }

    pub fn is_stale(&self, handle: u64) -> bool {
        lock(&self.stale).contains(&handle)
    }

    pub fn stale_handles(&self) -> Vec<u64> {
        lock(&self.stale).iter().copied().collect()
    }
}

impl Share {
    pub fn file(&self, handle: u64) -> io::Result<Arc<OpenFile>> {
        let file = read(&self.files.by_handle).get(&handle).cloned();
        match file {
            Some(file) => Ok(file),
            None if self.files.is_stale(handle) => Err(Errno::STALE.into()),
            None => Err(Errno::BADF.into()),
        }
    }

    pub(super) fn open_file(
        &self,
        caller: &Context,
        node: u64,
        flags: u32,
        fuse_flags: u32,
    ) -> io::Result<Opened> {
        let inode = self.inode(node)?;
        let flags = self.host_flags(flags);
        let fd = self.reopen(&inode, flags)?;
        if fuse_flags & FOPEN_IN_KILL_SUIDGID != 0 && !self.options.read_only {
            self.clear_set_id(&inode, caller)?;
        }
        self.register(inode, fd, flags)
    }

    /// Gives the guest a handle for `fd`, which was opened with `flags`.
    pub(super) fn register(&self, inode: Inode, fd: OwnedFd, flags: OFlags) -> io::Result<Opened> {
        let stat = self.refresh(&inode)?;
        let is_mount = stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        if is_mount && flags.intersects(OFlags::RWMODE) {
            self.hidden_mounts.add(&inode, &stat)?;
        }
        let caching = self.file_caching(&inode, &stat);
        let mut file = self.new_open_file(inode, fd, flags & OFlags::RWMODE, &stat);
        file.guest_owns_size = self.guest_owns_sizes() && !caching.contains(OpenOptions::DIRECT_IO);
        Ok(Opened { handle: self.files.insert(file), caching })
    }

    pub(super) fn new_open_file(
        &self,
        inode: Inode,
        fd: OwnedFd,
        access: OFlags,
        stat: &Statx,
    ) -> OpenFile {
        let device = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
        OpenFile {
            fd,
            tells_if_cached: AtomicBool::new(true),
            guest_owns_size: false,
            inode_number: self.inode_number(device, stat.stx_ino),
            id: FileId::of(stat),
            inode,
            access,
            flock: AtomicI32::new(libc::F_UNLCK),
            position: Mutex::new(()),
        }
    }

    pub(super) fn open_directory(&self, node: u64) -> io::Result<u64> {
        let inode = self.inode(node)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        let fd = self.reopen(&inode, flags)?;
        Ok(self.register(inode, fd, flags)?.handle)
    }

    pub fn clear_set_id_for_write(&self, file: &OpenFile, caller: &Context) -> io::Result<()> {
        self.clear_set_id(&file.inode, caller)
    }

    /// Linux removes a file's capabilities itself before a write, unless the file is uncached.
    pub fn clear_capabilities_for_write(&self, file: &OpenFile) -> io::Result<()> {
        let inode = &file.inode;
        let is_cached = self.options.cache != Cache::Never;
        if is_cached || inode.privileged || self.records.load(inode, records::CAPABILITY).is_none()
        {
            return Ok(());
        }
        let stat = host::stat(inode)?;
        if !self.records_privileges(inode, &stat) {
            return Ok(());
        }
        self.store_view(inode, &stat, &View { capability: None, ..self.view(inode, &stat) })
    }

    /// Returns how many bytes the host has copied, which may be fewer than were asked for.
    pub fn copy_range(&self, request: &CopyFileRangeIn) -> io::Result<u32> {
        let CopyFileRangeIn { fh_in, mut offset_in, fh_out, mut offset_out, len, flags, .. } =
            *request;
        if flags != 0 {
            return Err(Errno::INVAL.into());
        }
        let source = self.file(fh_in)?;
        let target = self.file(fh_out)?;
        let len = u32::try_from(len).unwrap_or(u32::MAX) as usize;
        let from = Some(&mut offset_in);
        let copied = fs::copy_file_range(&source.fd, from, &target.fd, Some(&mut offset_out), len)?;
        copied.try_into().map_err(io::Error::other)
    }

    /// Offers entries from `offset` on to `add`, until that has no room. About `chunk` bytes of
    /// entries are read at a time. Their types are those on the host.
    pub(super) fn list(
        &self,
        dir: &OpenFile,
        offset: u64,
        chunk: u32,
        mut add: impl FnMut(DirEntry<'_>, &CStr) -> io::Result<bool>,
    ) -> io::Result<()> {
        let device = fs::fstat(&dir.fd)?.st_dev;
        let mut buffer = Vec::with_capacity(chunk.clamp(1024, 32 << 10) as usize);
        let _position = lock(&dir.position);
        fs::seek(&dir.fd, SeekFrom::Start(offset))?;
        let mut entries = RawDir::new(&dir.fd, buffer.spare_capacity_mut());
        let mut any = false;
        while let Some(entry) = entries.next() {
            let added = entry.map_err(io::Error::from).and_then(|entry| {
                let listed = DirEntry {
                    ino: self.inode_number(device, entry.ino()),
                    offset: entry.next_entry_cookie(),
                    type_: listed_type(entry.file_type()),
                    name: entry.file_name().to_bytes(),
                };
                add(listed, entry.file_name())
            });
            match added {
                Ok(true) => any = true,
                Err(error) if !any => return Err(error),
                // What was added has been counted, so it must arrive. An error will come again.
                _ => break,
            }
        }
        Ok(())
    }

    /// The few flags that are passed on. Appending and syncing are decided write by write.
    pub(super) fn host_flags(&self, flags: u32) -> OFlags {
        let flags = OFlags::from_bits_retain(flags);
        let access = match flags & OFlags::RWMODE {
            OFlags::RDONLY => OFlags::RDONLY,
            // To write part of a page back, the guest first reads the rest.
            OFlags::WRONLY if !self.guest_owns_sizes() => OFlags::WRONLY,
            _ => OFlags::RDWR,
        };
        access | flags & OFlags::TRUNC
    }
}

/// An entry's `d_type`.
pub(super) fn listed_type(kind: FileType) -> u32 {
    if kind == FileType::Unknown { libc::DT_UNKNOWN.into() } else { kind.as_raw_mode() >> 12 }
}

/// Gives an entry the type of the device that its file stands for. `find` trusts that without a `stat`.
pub(super) fn show_device(dir: &OpenFile, name: &CStr, listed: &mut DirEntry<'_>) {
    if listed.type_ == listed_type(FileType::RegularFile)
        && !dir.inode.privileged
        && let Some(device) = Record::load_entry(&dir.fd, name).device
    {
        listed.type_ = listed_type(device.kind);
    }
}
