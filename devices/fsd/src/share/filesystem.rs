//! The operations that fuse-backend-rs decodes. It answers `ENOSYS` to those that are not here.

use std::ffi::CStr;
use std::io::{self, Result};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, stat64, statvfs64};
use fuse_backend_rs::abi::virtio_fs::{RemovemappingOne, SetupmappingFlags};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, GetxattrReply, ListxattrReply, OpenOptions,
    SetattrValid,
};
use fuse_backend_rs::transport::FsCacheReqHandler;
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, OFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;
use turnstile_sys::lock;

use super::acl_check::{self, CHANGE_NAMES, EXECUTE, READ, WRITE};
use super::files::{listed_type, show_device};
use super::stand_ins::EMPTY_DIRECTORY;
use super::{Share, xattr};
use crate::state::Mapping;

impl FileSystem for Share {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, offered: FsOptions) -> Result<FsOptions> {
        Ok(self.negotiate(offered))
    }

    fn destroy(&self) {
        log::debug!("the guest has unmounted the share");
        self.forget_all();
    }

    fn lookup(&self, caller: &Context, parent: u64, name: &CStr) -> Result<Entry> {
        self.check_acl(caller, parent, EXECUTE)?;
        self.look_up((parent, name)).or_else(|error| self.stand_in_for((parent, name), error))
    }

    fn forget(&self, _: &Context, node: u64, lookups: u64) {
        self.nodes().forget(node, lookups);
    }

    fn getattr(&self, _: &Context, node: u64, handle: Option<u64>) -> Result<(stat64, Duration)> {
        if self.is_stand_in(node) {
            return Ok(self.describe_stand_in(node));
        }
        if let Some(handle) = handle
            && let Ok(file) = self.file(handle)
            && file.inode.id == node
        {
            return self.describe_open(&file);
        }
        match self.inode(node) {
            Ok(inode) => self.describe(&inode),
            Err(error) => match lock(&self.deleted_attributes).get(&node) {
                Some(&attributes) => Ok((attributes.into(), Duration::ZERO)),
                None => Err(error),
            },
        }
    }

    fn setattr(
        &self,
        caller: &Context,
        node: u64,
        new: stat64,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        self.check_visible(node)?;
        self.realise_stand_in(caller, node)?;
        if valid.contains(SetattrValid::SIZE) && handle.is_none() {
            self.check_acl(caller, node, WRITE)?;
        }
        self.change(caller, node, handle, &new, valid)
    }

    fn readlink(&self, _: &Context, node: u64) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.inode(node)?, c"", Vec::new())?.into_bytes())
    }

    fn symlink(&self, caller: &Context, target: &CStr, parent: u64, name: &CStr) -> Result<Entry> {
        self.allow_name_change(caller, parent)?;
        self.make_symlink(caller, (parent, name), target)
    }

    fn mknod(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        device: u32,
        umask: u32,
    ) -> Result<Entry> {
        self.allow_name_change(caller, parent)?;
        self.make_node(caller, (parent, name), mode, device, umask)
    }

    fn mkdir(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        umask: u32,
    ) -> Result<Entry> {
        self.allow_name_change(caller, parent)?;
        self.make_directory(caller, (parent, name), mode, umask)
    }

    fn unlink(&self, caller: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.allow_name_change(caller, parent)?;
        self.remove((parent, name), AtFlags::empty())
    }

    fn rmdir(&self, caller: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.allow_name_change(caller, parent)?;
        self.remove((parent, name), AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        caller: &Context,
        from_dir: u64,
        from: &CStr,
        to_dir: u64,
        to: &CStr,
        flags: u32,
    ) -> Result<()> {
        self.allow_name_change(caller, from_dir)?;
        self.allow_name_change(caller, to_dir)?;
        self.move_name((from_dir, from), (to_dir, to), RenameFlags::from_bits_retain(flags))
    }

    fn link(&self, caller: &Context, node: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.allow_name_change(caller, parent)?;
        self.add_link(node, (parent, name))
    }

    fn open(
        &self,
        caller: &Context,
        node: u64,
        flags: u32,
        fuse_flags: u32,
    ) -> Result<(Option<u64>, OpenOptions, Option<u32>)> {
        self.check_visible(node)?;
        self.check_acl(caller, node, acl_check::for_open(flags))?;
        let opened = self.open_file(caller, node, flags, fuse_flags)?;
        Ok((Some(opened.handle), opened.caching, None))
    }

    fn create(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        how: CreateIn,
    ) -> Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        self.allow_name_change(caller, parent)?;
        let (entry, opened) = self.create_file(caller, (parent, name), how)?;
        Ok((entry, Some(opened.handle), opened.caching, None))
    }

    /// A network file system reports failed writes when a descriptor is closed.
    fn flush(&self, _: &Context, _: u64, handle: u64, lock_owner: u64) -> Result<()> {
        if self.files.is_stale(handle) {
            return Ok(());
        }
        let file = self.file(handle)?;
        // The data must have left before another can take the lock and read.
        let may_have_written = file.access != OFlags::RDONLY;
        let flushed = if may_have_written { file.fd.try_clone().and_then(close) } else { Ok(()) };
        self.release_process_locks(&file, lock_owner);
        flushed
    }

    fn fsync(&self, _: &Context, _: u64, only_data: bool, handle: u64) -> Result<()> {
        let fd = &self.file(handle)?.fd;
        Ok(if only_data { fs::fdatasync(fd) } else { fs::fsync(fd) }?)
    }

    fn fallocate(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        Ok(fs::fallocate(&self.file(handle)?.fd, mode, offset, len)?)
    }

    fn lseek(&self, _: &Context, _: u64, handle: u64, offset: u64, whence: u32) -> Result<u64> {
        // The guest does the other kinds by itself.
        match whence.cast_signed() {
            libc::SEEK_DATA => self.file(handle)?.seek(SeekFrom::Data(offset)),
            libc::SEEK_HOLE => self.file(handle)?.seek(SeekFrom::Hole(offset)),
            _ => Err(Errno::INVAL.into()),
        }
    }

    fn release(
        &self,
        _: &Context,
        _: u64,
        _: u32,
        handle: u64,
        _: bool,
        has_flock: bool,
        _: Option<u64>,
    ) -> Result<()> {
        let Some(file) = self.files.remove(handle)? else { return Ok(()) };
        self.release_description_locks(&file, handle, has_flock);
        self.expect_forget(file.inode.id);
        Ok(())
    }

    fn statfs(&self, _: &Context, node: u64) -> Result<statvfs64> {
        let inode = self.inode(node)?;
        // SAFETY: zeroes are a valid `statvfs64`, and the call writes no more than one.
        unsafe {
            let mut totals = std::mem::zeroed();
            match libc::fstatvfs64(inode.as_fd().as_raw_fd(), &mut totals) {
                0 => Ok(totals),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    fn getxattr(&self, _: &Context, node: u64, name: &CStr, room: u32) -> Result<GetxattrReply> {
        xattr::reply(self.xattr(node, name)?, room, GetxattrReply::Count, GetxattrReply::Value)
    }

    fn listxattr(&self, _: &Context, node: u64, room: u32) -> Result<ListxattrReply> {
        xattr::reply(self.xattr_names(node)?, room, ListxattrReply::Count, ListxattrReply::Names)
    }

    fn removexattr(&self, _: &Context, node: u64, name: &CStr) -> Result<()> {
        self.remove_xattr(node, name)
    }

    fn opendir(&self, caller: &Context, node: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        self.check_acl(caller, node, READ)?;
        if self.way_to_modules(node).is_some() || self.options.only_file.is_some() {
            return Ok((Some(EMPTY_DIRECTORY), OpenOptions::empty()));
        }
        let handle = match self.open_directory(node) {
            Err(error) if self.appears_empty(&error) => EMPTY_DIRECTORY,
            handle => handle?,
        };
        Ok((Some(handle), self.directory_caching()))
    }

    fn readdir(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        room: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> Result<usize>,
    ) -> Result<()> {
        if handle == EMPTY_DIRECTORY {
            return Ok(());
        }
        let dir = self.file(handle)?;
        self.list(&dir, offset, room, |mut listed, name| {
            show_device(&dir, name, &mut listed);
            Ok(add(listed)? > 0)
        })
    }

    fn readdirplus(
        &self,
        _: &Context,
        node: u64,
        handle: u64,
        room: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> Result<usize>,
    ) -> Result<()> {
        if handle == EMPTY_DIRECTORY {
            return Ok(());
        }
        let dir = self.file(handle)?;
        // An entry is over four times as long with its attributes.
        self.list(&dir, offset, room / 4, |mut listed, name| {
            // Node 0 means a name alone, which is all that `.` and `..` get.
            let entry = self.look_up_anew((node, name)).unwrap_or_default();
            if entry.inode != 0 {
                listed.type_ = listed_type(FileType::from_raw_mode(entry.attr.st_mode));
            }
            let added = add(listed, entry).map(|len| len > 0);
            if !matches!(added, Ok(true)) {
                self.nodes().forget(entry.inode, 1);
            }
            added
        })
    }

    fn fsyncdir(&self, caller: &Context, node: u64, only_data: bool, handle: u64) -> Result<()> {
        self.fsync(caller, node, only_data, handle)
    }

    fn releasedir(&self, _: &Context, _: u64, _: u32, handle: u64) -> Result<()> {
        if handle == EMPTY_DIRECTORY {
            return Ok(());
        }
        self.files.remove(handle).map(drop)
    }

    /// Linux names no handle here. The VMM gets a descriptor that allows no more than was asked.
    fn setupmapping(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        file_offset: u64,
        len: u64,
        flags: u64,
        window_offset: u64,
        window: &mut dyn FsCacheReqHandler,
    ) -> Result<()> {
        let inode = self.inode(node)?;
        if inode.kind != FileType::RegularFile {
            return Err(Errno::NODEV.into());
        }
        let is_writable = flags & SetupmappingFlags::WRITE.bits() != 0;
        let file = self.reopen(&inode, if is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
        window.map(file_offset, window_offset, len, flags, file.as_raw_fd())?;
        lock(&self.mappings).insert(node, Mapping { window_offset, file_offset, len, is_writable });
        Ok(())
    }

    fn removemapping(
        &self,
        _: &Context,
        _: u64,
        ranges: Vec<RemovemappingOne>,
        window: &mut dyn FsCacheReqHandler,
    ) -> Result<()> {
        window.unmap(ranges.clone())?;
        let mut mappings = lock(&self.mappings);
        for range in ranges {
            mappings.remove(range.moffset, range.len);
        }
        Ok(())
    }
}

impl Share {
    fn allow_name_change(&self, caller: &Context, directory: u64) -> Result<()> {
        self.check_visible(directory)?;
        self.realise_stand_in(caller, directory)?;
        self.check_acl(caller, directory, CHANGE_NAMES)
    }
}

fn close(fd: OwnedFd) -> Result<()> {
    // SAFETY: the descriptor is given up for this.
    match unsafe { libc::close(fd.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
