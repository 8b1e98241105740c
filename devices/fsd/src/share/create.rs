//! Making files of every type.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use fuse_backend_rs::abi::fuse_abi::CreateIn;
use fuse_backend_rs::api::filesystem::{Context, Entry};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx};
use rustix::io::Errno;
use rustix::thread;

use super::Share;
use super::acl_check::CHANGE_NAMES;
use super::files::Opened;
use super::host::{self, HostFile, Owner};
use super::nodes::{Inode, Name};
use super::privileges::View;
use super::records::{self, Device, Record, SET_ID};

/// A file that the guest asks for, divided between the host's file and its records.
struct NewFile {
    kind: FileType,
    mode: Mode,
    privileges: Option<Privileges>,
}

struct Privileges {
    set_id: Mode,
    device: Option<Device>,
}

impl NewFile {
    fn new(dir: &Inode, kind: FileType, mode: Mode, device_number: u32) -> Self {
        let device = Device::new(kind, device_number);
        let is_set_id_program = kind == FileType::RegularFile && mode.intersects(SET_ID);
        if dir.privileged || (device.is_none() && !is_set_id_program) {
            return Self { kind, mode, privileges: None };
        }
        let privileges = Some(Privileges { set_id: mode & SET_ID, device });
        Self { kind: FileType::RegularFile, mode: mode - SET_ID, privileges }
    }
}

impl Share {
    pub(super) fn make_symlink(
        &self,
        caller: &Context,
        name: Name<'_>,
        target: &CStr,
    ) -> io::Result<Entry> {
        let dir = self.parent(name)?;
        self.create_as(caller, || fs::symlinkat(target, &dir, name.1))?;
        self.complete(caller, &dir, Some(name.1), HostFile::find(&dir, name.1)?, None)
    }

    pub(super) fn make_directory(
        &self,
        caller: &Context,
        name: Name<'_>,
        mode: u32,
        umask: u32,
    ) -> io::Result<Entry> {
        let dir = self.parent(name)?;
        let mode = self.apply_umask(&dir, mode, umask);
        self.create_as(caller, || fs::mkdirat(&dir, name.1, mode))?;
        self.complete(caller, &dir, Some(name.1), HostFile::find(&dir, name.1)?, None)
    }

    pub(super) fn make_node(
        &self,
        caller: &Context,
        name: Name<'_>,
        mode: u32,
        device: u32,
        umask: u32,
    ) -> io::Result<Entry> {
        let dir = self.parent(name)?;
        let kind = FileType::from_raw_mode(mode);
        let new = NewFile::new(&dir, kind, self.apply_umask(&dir, mode, umask), device);
        self.create_as(caller, || fs::mknodat(&dir, name.1, new.kind, new.mode, device.into()))?;
        self.complete(caller, &dir, Some(name.1), HostFile::find(&dir, name.1)?, new.privileges)
    }

    pub(super) fn create_file(
        &self,
        caller: &Context,
        name: Name<'_>,
        how: CreateIn,
    ) -> io::Result<(Entry, Opened)> {
        let dir = self.parent(name)?;
        // O_EXCL, so as not to open a link's target, a FIFO or a device that has the name.
        let flags = self.host_flags(how.flags) | OFlags::CREATE | OFlags::EXCL;
        let may_exist = !OFlags::from_bits_retain(how.flags).contains(OFlags::EXCL);
        match self.open_new(caller, &dir, Some(name.1), flags, how) {
            Err(error) if may_exist && error.kind() == io::ErrorKind::AlreadyExists => {
                self.open_unexpected(caller, name, how)
            }
            result => result,
        }
    }

    /// Makes a file without a name, as `O_TMPFILE` does. The guest decides whether it may get one.
    pub fn create_temporary(
        &self,
        caller: &Context,
        dir: u64,
        how: CreateIn,
    ) -> io::Result<(Entry, Opened)> {
        self.check_acl(caller, dir, CHANGE_NAMES)?;
        let flags = (self.host_flags(how.flags) & OFlags::RWMODE) | OFlags::TMPFILE;
        self.open_new(caller, &self.inode(dir)?, None, flags, how)
    }

    fn open_new(
        &self,
        caller: &Context,
        dir: &Inode,
        name: Option<&CStr>,
        flags: OFlags,
        how: CreateIn,
    ) -> io::Result<(Entry, Opened)> {
        let mode = self.apply_umask(dir, how.mode, how.umask);
        let new = NewFile::new(dir, FileType::RegularFile, mode, 0);
        let open = || fs::openat(dir, name.unwrap_or(c"."), flags | OFlags::CLOEXEC, new.mode);
        let fd: OwnedFd = self.create_as(caller, open)?;
        let entry = self.complete(caller, dir, name, HostFile::behind(&fd)?, new.privileges)?;
        let opened = self.inode(entry.inode).and_then(|inode| self.register(inode, fd, flags));
        self.forget_unless_opened(entry, opened)
    }

    /// Opens a file that has appeared since the guest found its name to be free.
    fn open_unexpected(
        &self,
        caller: &Context,
        name: Name<'_>,
        how: CreateIn,
    ) -> io::Result<(Entry, Opened)> {
        // The guest has checked no permission on a file that it did not know of. This makes it
        // look the name up, and open what it finds.
        if caller.uid != 0 {
            return Err(Errno::STALE.into());
        }
        let entry = self.look_up(name)?;
        let opened = self.open_file(caller, entry.inode, how.flags, how.fuse_flags);
        self.forget_unless_opened(entry, opened)
    }

    fn forget_unless_opened(
        &self,
        entry: Entry,
        opened: io::Result<Opened>,
    ) -> io::Result<(Entry, Opened)> {
        if opened.is_err() {
            self.nodes().forget(entry.inode, 1);
        }
        Ok((entry, opened?))
    }

    /// Runs `create` so that what it makes belongs to the caller from the start, if the server can
    /// act for any user.
    fn create_as<T>(
        &self,
        caller: &Context,
        create: impl FnOnce() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let own = Owner::of_this_process();
        let caller = Owner::from(caller);
        if self.owner_map.is_some() || caller == own {
            return Ok(create()?);
        }
        let capabilities = thread::capabilities(None)?;
        // The change takes the capabilities away. They are needed, because only the guest knows
        // the caller's other groups; and it has checked the permissions.
        let switch = |ids| set_file_ids(ids).and(thread::set_capabilities(None, capabilities));
        let created = switch(caller).and_then(|()| create());
        switch(own)?;
        Ok(created?)
    }

    /// Records the caller as the owner of a new file in `dir`, if the host's file cannot say so.
    fn record_creator(
        &self,
        caller: &Context,
        dir: &Inode,
        file: &Inode,
        stat: &Statx,
    ) -> io::Result<()> {
        let Some(map) = &self.owner_map else { return Ok(()) };
        let mut owner = Owner::from(caller);
        let dir_stat = host::stat(dir)?;
        if host::mode(&dir_stat).contains(Mode::SGID) {
            owner.gid = self.owner(dir, &dir_stat, &self.record(dir, &dir_stat)).gid;
        }
        if !records::fits(host::kind(stat)) {
            // A table that is full, or in another user's directory, is no reason to refuse a link.
            let _ = map.set_link_owner(&self.records, dir, stat, owner);
            return Ok(());
        }
        match self.records.set_stat(file, Record { owner: Some(owner), ..Record::EMPTY }) {
            // The file system has no user xattrs, or is itself a share, which reserves these.
            Err(Errno::OPNOTSUPP | Errno::PERM) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Gives a new file its records, or removes it again.
    fn complete(
        &self,
        caller: &Context,
        dir: &Inode,
        name: Option<&CStr>,
        file: HostFile,
        privileges: Option<Privileges>,
    ) -> io::Result<Entry> {
        let mut entry = self.entry(dir, name, file)?;
        if self.owner_map.is_none() && privileges.is_none() {
            return Ok(entry);
        }
        let inode = self.inode(entry.inode)?;
        if let Err(error) = self.write_records(caller, dir, &inode, privileges) {
            self.nodes().forget(inode.id, 1);
            if let Some(name) = name {
                let is_directory = inode.kind == FileType::Directory;
                let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                fs::unlinkat(dir, name, flags)?;
            }
            return Err(error);
        }
        entry.attr = self.describe(&inode)?.0;
        Ok(entry)
    }

    fn write_records(
        &self,
        caller: &Context,
        dir: &Inode,
        inode: &Inode,
        privileges: Option<Privileges>,
    ) -> io::Result<()> {
        let stat = host::stat(inode)?;
        self.record_creator(caller, dir, inode, &stat)?;
        self.inherit_acl(dir, inode, inode.kind)?;
        let Some(Privileges { set_id, device }) = privileges else { return Ok(()) };
        let view = self.view(inode, &stat);
        self.store_view(inode, &stat, &View { mode: view.mode | set_id, device, ..view })
    }
}

/// Sets the IDs with which this thread alone accesses files.
fn set_file_ids(owner: Owner) -> rustix::io::Result<()> {
    let Owner { uid, gid } = owner;
    // SAFETY: these calls take no pointers. They report no failure, but return the ID that was in force.
    let now = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        Owner { uid: libc::setfsuid(uid).cast_unsigned(), gid: libc::setfsgid(gid).cast_unsigned() }
    };
    if now == owner { Ok(()) } else { Err(Errno::PERM) }
}
