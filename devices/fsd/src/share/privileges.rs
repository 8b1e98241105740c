//! Set-ID bits, device nodes and file capabilities, which the guest sees and the host must not get.
//!
//! Outside the privileged part of a share they are kept in records. A file that has them on the
//! host loses them to its records before the guest may change its contents, mode or directory.
//!
//! A record must not make a user of the host root in the guest. So it counts only on a file that
//! none but its owner may write, and a device or capability only if that owner is the server's user.
//! The host's file is changed to be so, and the record keeps the true mode and owner.

use std::ffi::CStr;
use std::io;

use fuse_backend_rs::api::filesystem::Context;
use rustix::fs::{FileType, Mode, Statx};
use rustix::io::Errno;

use super::Share;
use super::host::{self, Owner};
use super::nodes::Inode;
use super::records::{self, Device, Record, SET_ID, WRITABLE_BY_OTHERS};

pub(super) const CAPABILITY: &CStr = c"security.capability";

/// What the guest sees of a file whose privileges are in its records.
pub(super) struct View {
    pub owner: Owner,
    pub mode: Mode,
    pub device: Option<Device>,
    pub capability: Option<Vec<u8>>,
}

impl Share {
    /// Whether the file's privileges belong in its records. Set-ID bits on other types than regular
    /// files give none. Another user's file the server cannot change, and the kernel strips it.
    pub(super) fn records_privileges(&self, inode: &Inode, stat: &Statx) -> bool {
        inode.kind == FileType::RegularFile && !inode.privileged && self.acts_as_owner(stat)
    }

    /// The part of a file's record that can be trusted.
    pub(super) fn record(&self, inode: &Inode, stat: &Statx) -> Record {
        self.trusted_part(inode, stat, || self.records.stat(inode))
    }

    /// The part that can be trusted of the record that `load` reads.
    pub(super) fn trusted_part(
        &self,
        inode: &Inode,
        stat: &Statx,
        load: impl FnOnce() -> Record,
    ) -> Record {
        let has_owner =
            self.owner_map.is_some() && records::fits(inode.kind) && self.acts_as_owner(stat);
        let has_mode = self.records_privileges(inode, stat)
            && !host::mode(stat).intersects(WRITABLE_BY_OTHERS);
        if !has_owner && !has_mode {
            return Record::EMPTY;
        }
        let stored = load();
        let is_trusted = has_mode && stat.stx_uid == self.user;
        Record {
            owner: if has_owner || is_trusted { stored.owner } else { None },
            withheld: if has_mode { stored.withheld } else { Mode::empty() },
            device: if is_trusted { stored.device } else { None },
        }
    }

    /// The owner that the guest sees on a file now.
    pub(super) fn shown_owner(&self, inode: &Inode) -> io::Result<Owner> {
        let stat = host::stat(inode)?;
        Ok(self.owner(inode, &stat, &self.record(inode, &stat)))
    }

    /// The `security.capability` that the guest sees on a file whose privileges are in its records.
    pub(super) fn capability(&self, inode: &Inode, stat: &Statx) -> Option<Vec<u8>> {
        if stat.stx_uid == self.user
            && !host::mode(stat).intersects(WRITABLE_BY_OTHERS)
            && let Some(recorded) = self.records.load(inode, records::CAPABILITY)
        {
            return Some(recorded);
        }
        host::xattr(inode, CAPABILITY).ok()
    }

    pub(super) fn view(&self, inode: &Inode, stat: &Statx) -> View {
        let record = self.record(inode, stat);
        View {
            owner: self.owner(inode, stat, &record),
            mode: host::mode(stat) | record.withheld,
            device: record.device,
            capability: self.capability(inode, stat),
        }
    }

    /// Divides `view` between the host's file, which `stat` describes, and its records. Records that
    /// did not count are dropped, since they might count afterwards.
    pub(super) fn store_view(&self, inode: &Inode, stat: &Statx, view: &View) -> io::Result<()> {
        let needs_trust = view.device.is_some() || view.capability.is_some();
        let mut withheld = Mode::empty();
        if needs_trust || view.mode.intersects(SET_ID) {
            withheld = view.mode & (SET_ID | WRITABLE_BY_OTHERS);
        }
        let stored = self.records.stat(inode);
        let mut record = Record { owner: stored.owner, withheld, device: view.device };
        let mut host_owner = Owner::of(stat);
        if self.owner_map.is_none() {
            host_owner = view.owner;
            if needs_trust && view.owner.uid != self.user {
                host_owner.uid = self.user;
                record.owner = Some(view.owner);
            } else if host_owner.uid == self.user || host_owner != Owner::of(stat) {
                record.owner = None;
            }
        }

        if record != stored {
            self.records.set_stat(inode, record)?;
        }
        match &view.capability {
            Some(capability) => self.records.store(inode, records::CAPABILITY, capability)?,
            None => self.records.remove(inode, records::CAPABILITY)?,
        }
        self.change_host_file(inode, stat, host_owner, view.mode - withheld)
    }

    /// Gives the host's file an owner and a mode, and takes its capabilities.
    fn change_host_file(
        &self,
        inode: &Inode,
        stat: &Statx,
        owner: Owner,
        mode: Mode,
    ) -> io::Result<()> {
        if mode != host::mode(stat) {
            self.records.chmod(inode, mode)?;
        }
        if owner != Owner::of(stat) {
            owner.assign_to(inode)?;
        } else if host::xattr(inode, CAPABILITY).is_ok() {
            host::touch_owner(inode)?;
        }
        Ok(())
    }

    /// A new mode, owner, ACL or directory would open one of the host's device nodes to others.
    pub(super) fn refuse_host_device(&self, inode: &Inode, stat: &Statx) -> io::Result<()> {
        let number = stat.stx_rdev_major | stat.stx_rdev_minor;
        if !inode.privileged && Device::new(inode.kind, number).is_some() {
            return Err(Errno::PERM.into());
        }
        Ok(())
    }

    /// Moves the set-ID bits and capabilities of the host's file into its records.
    pub(super) fn strip_host_privileges(&self, inode: &Inode) -> io::Result<()> {
        if inode.privileged {
            return Ok(());
        }
        let stat = host::stat(inode)?;
        let mode = host::mode(&stat);
        if !self.records_privileges(inode, &stat)
            || (!mode.intersects(SET_ID) && host::xattr(inode, CAPABILITY).is_err())
        {
            return Ok(());
        }
        match self.store_view(inode, &stat, &self.view(inode, &stat)) {
            // Where no record can be kept, the guest loses the privileges together with the host.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => {
                self.change_host_file(inode, &stat, Owner::of(&stat), mode - SET_ID)
            }
            result => result,
        }
    }

    /// Must precede a change that may bring a file within reach of more of the host's users.
    pub(super) fn guard_host_privileges(&self, inode: &Inode) -> io::Result<()> {
        self.refuse_host_device(inode, &host::stat(inode)?)?;
        self.strip_host_privileges(inode)
    }

    pub(super) fn set_mode(&self, inode: &Inode, mode: Mode) -> io::Result<()> {
        if inode.kind == FileType::Symlink {
            return Err(Errno::OPNOTSUPP.into());
        }
        let stat = host::stat(inode)?;
        if mode != host::mode(&stat) {
            self.refuse_host_device(inode, &stat)?;
        }
        if !self.records_privileges(inode, &stat) {
            return Ok(self.records.chmod(inode, mode)?);
        }
        self.store_view(inode, &stat, &View { mode, ..self.view(inode, &stat) })?;
        // The ctime moves even if the mode has not.
        Ok(host::touch_owner(inode)?)
    }

    /// Clears those of `bits` that the guest sees on a file.
    pub(super) fn clear_mode_bits(&self, inode: &Inode, bits: Mode) -> io::Result<()> {
        let stat = host::stat(inode)?;
        let mode = host::mode(&stat) | self.record(inode, &stat).withheld;
        if mode.intersects(bits) { self.set_mode(inode, mode - bits) } else { Ok(()) }
    }

    /// Does what the kernel does when a user without `CAP_FSETID` changes a file's contents, and
    /// when anyone changes its owner.
    pub(super) fn clear_set_id(&self, inode: &Inode, caller: &Context) -> io::Result<()> {
        let stat = host::stat(inode)?;
        // The kernel does it for a file that the server cannot change.
        if inode.kind != FileType::RegularFile || !self.acts_as_owner(&stat) {
            return Ok(());
        }
        let record = self.record(inode, &stat);
        let mode = host::mode(&stat) | record.withheld;
        let is_in_group = caller.uid == 0 || caller.gid == self.owner(inode, &stat, &record).gid;
        let cleared = if mode.contains(Mode::XGRP) || !is_in_group { SET_ID } else { Mode::SUID };
        if mode.intersects(cleared) { self.set_mode(inode, mode - cleared) } else { Ok(()) }
    }
}
