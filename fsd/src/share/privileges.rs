//! Set-ID bits, device nodes and file capabilities, which the guest sees and the host must not get.
//!
//! Outside the privileged part of a share they are kept in records. A file that has them on the
//! host loses them to its record before the guest may change its contents or who can run it.

use std::ffi::CStr;
use std::io;

use fuse_backend_rs::api::filesystem::Context;
use rustix::fs::{self, FileType, Mode, Statx};
use rustix::io::Errno;

use super::host::{self, path_of};
use super::nodes::Inode;
use super::records::{self, Device, Record, SET_ID};
use super::{OpenFile, Share};
use crate::Cache;

pub(super) const CAPABILITY: &CStr = c"security.capability";

impl Inode {
    /// Whether the file's set-ID bits and capabilities belong in its records. On other types than
    /// regular files they give no privilege.
    pub(super) fn records_privileges(&self) -> bool {
        self.kind == FileType::RegularFile && !self.privileged
    }
}

impl Share {
    /// The record that applies to a file.
    pub(super) fn record(&self, inode: &Inode, stat: &Statx) -> Record {
        let has_owner = self.owner_map.is_some() && records::fits(inode.kind);
        if !self.acts_as_owner(stat) {
            Record::EMPTY
        } else if inode.records_privileges() {
            Record::load(inode)
        } else if has_owner {
            Record { owner: Record::load(inode).owner, ..Record::EMPTY }
        } else {
            Record::EMPTY
        }
    }

    /// A new mode, owner or ACL on one of the host's device nodes would open that device to others.
    pub(super) fn refuse_host_device(&self, inode: &Inode, stat: &Statx) -> io::Result<()> {
        let number = stat.stx_rdev_major | stat.stx_rdev_minor;
        if !inode.privileged && Device::new(inode.kind, number).is_some() {
            return Err(Errno::PERM.into());
        }
        Ok(())
    }

    /// Moves the set-ID bits and capabilities of the host's file into its records.
    pub(super) fn strip_host_privileges(&self, inode: &Inode, stat: &Statx) -> io::Result<()> {
        // The kernel itself strips another user's file when it is written.
        if !inode.records_privileges() || !self.acts_as_owner(stat) {
            return Ok(());
        }
        let mode = host::mode(stat);
        if mode.intersects(SET_ID) {
            let record = Record::load(inode);
            let set_id = record.set_id | (mode & SET_ID);
            unless_unsupported(Record { set_id, ..record }.store(inode))?;
            fs::chmod(path_of(inode), mode - SET_ID)?;
        }
        if let Ok(capability) = host::xattr(inode, CAPABILITY) {
            unless_unsupported(records::store(inode, records::CAPABILITY, &capability))?;
            host::touch_owner(inode)?;
        }
        Ok(())
    }

    pub(super) fn set_mode(&self, inode: &Inode, mut mode: Mode) -> io::Result<()> {
        if inode.kind == FileType::Symlink {
            return Err(Errno::OPNOTSUPP.into());
        }
        let stat = host::stat(inode)?;
        if mode != host::mode(&stat) {
            self.refuse_host_device(inode, &stat)?;
        }
        if inode.records_privileges() && self.acts_as_owner(&stat) {
            self.strip_host_privileges(inode, &stat)?;
            let record = Record::load(inode);
            if record.set_id != mode & SET_ID {
                Record { set_id: mode & SET_ID, ..record }.store(inode)?;
            }
            mode -= SET_ID;
        }
        Ok(fs::chmod(path_of(inode), mode)?)
    }

    /// Clears those of `bits` that the guest sees on a file.
    pub(super) fn clear_mode_bits(&self, inode: &Inode, bits: Mode) -> io::Result<()> {
        let mode = Mode::from_raw_mode(self.attributes(inode, &host::stat(inode)?).mode);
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
        let mode = host::mode(&stat) | record.set_id;
        let is_in_group = caller.uid == 0 || caller.gid == self.owner(inode, &stat, &record).gid;
        let cleared = if mode.contains(Mode::XGRP) || !is_in_group { SET_ID } else { Mode::SUID };
        if mode.intersects(cleared) { self.set_mode(inode, mode - cleared) } else { Ok(()) }
    }

    pub fn clear_set_id_for_write(&self, file: &OpenFile, caller: &Context) -> io::Result<()> {
        self.clear_set_id(&file.inode, caller)
    }

    /// Linux removes a file's capabilities itself before a write, unless the file is uncached.
    pub fn clear_capabilities_for_write(&self, file: &OpenFile) -> io::Result<()> {
        if self.options.cache == Cache::Never && file.inode.records_privileges() {
            records::remove(&file.inode, records::CAPABILITY)?;
        }
        Ok(())
    }
}

/// Where no record can be kept, the guest loses the privileges together with the host.
fn unless_unsupported(result: rustix::io::Result<()>) -> rustix::io::Result<()> {
    if result == Err(Errno::OPNOTSUPP) { Ok(()) } else { result }
}
