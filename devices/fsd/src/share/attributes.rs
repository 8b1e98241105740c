//! Reading and changing modes, owners, sizes and times.

use std::io;
use std::time::{Duration, SystemTime};

use fuse_backend_rs::abi::fuse_abi::{Attr, stat64};
use fuse_backend_rs::api::filesystem::{Context, SetattrValid as Valid};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, Statx, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::Share;
use super::files::OpenFile;
use super::host::{self, Owner, path_of};
use super::nodes::Inode;
use super::privileges::View;
use super::records::{self, Record};

impl Share {
    /// What the guest sees of a file.
    pub(super) fn attributes(&self, inode: &Inode, stat: &Statx) -> Attr {
        self.attributes_with(inode, stat, &self.record(inode, stat))
    }

    fn attributes_with(&self, inode: &Inode, stat: &Statx, record: &Record) -> Attr {
        let owner = self.owner(inode, stat, record);
        let mtimensec = match self.nodes().mtime(inode.id) {
            Some(mtime) => mtime.show(&stat.stx_mtime, SystemTime::now()),
            None => stat.stx_mtime.tv_nsec,
        };
        let device = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
        let mut attributes = Attr {
            ino: self.inode_number(device, stat.stx_ino),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: stat.stx_atime.tv_sec.cast_unsigned(),
            mtime: stat.stx_mtime.tv_sec.cast_unsigned(),
            ctime: stat.stx_ctime.tv_sec.cast_unsigned(),
            atimensec: stat.stx_atime.tv_nsec,
            mtimensec,
            ctimensec: stat.stx_ctime.tv_nsec,
            mode: u32::from(stat.stx_mode) | record.withheld.bits(),
            nlink: stat.stx_nlink,
            uid: owner.uid,
            gid: owner.gid,
            rdev: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor).try_into().unwrap_or(0),
            blksize: stat.stx_blksize,
            flags: 0,
        };
        if let Some(device) = record.device {
            attributes.mode = (attributes.mode & !libc::S_IFMT) | device.kind.as_raw_mode();
            attributes.rdev = device.number;
        }
        attributes
    }

    /// Files of another device than the root's get other high bits, so that `cp` and `tar` do not
    /// take two of them for one. A device of their own is not enough: a file that is mounted on a
    /// file has none in the guest, nor has a directory before the guest enters it.
    pub(super) fn inode_number(&self, device: u64, inode: u64) -> u64 {
        const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
        if device == self.device {
            return inode;
        }
        inode ^ (self.nodes().device_tag(device).wrapping_mul(SCATTER) & u64::MAX << 40)
    }

    pub fn tells_birth_times(&self) -> bool {
        self.options.birth_times
    }

    /// When a node's file was made, if its file system tells.
    pub fn birth(&self, node: u64) -> Option<(i64, u32)> {
        let stat = host::stat(self.inode(node).ok()?).ok()?;
        if stat.stx_mask & StatxFlags::BTIME.bits() == 0 {
            return None;
        }
        Some((stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec))
    }

    pub(super) fn describe(&self, inode: &Inode) -> io::Result<(stat64, Duration)> {
        let stat = self.refresh(inode)?;
        Ok((self.attributes(inode, &stat).into(), self.attr_timeout(inode, &stat)))
    }

    /// Does what [`Self::describe`] does, at less cost. The guest asks this before each read.
    pub(super) fn describe_open(&self, file: &OpenFile) -> io::Result<(stat64, Duration)> {
        let inode = &file.inode;
        let stat = self.refresh(inode)?;
        let record = self.trusted_part(inode, &stat, || self.records.stat_of_open(&file.fd));
        Ok((self.attributes_with(inode, &stat, &record).into(), self.attr_timeout(inode, &stat)))
    }

    fn set_owner(&self, inode: &Inode, old: Owner, new: Owner) -> io::Result<()> {
        if new.uid == u32::MAX || new.gid == u32::MAX {
            return Err(Errno::INVAL.into());
        }
        let stat = host::stat(inode)?;
        if new != old {
            self.refuse_host_device(inode, &stat)?;
        }
        let Some(map) = &self.owner_map else {
            if self.records_privileges(inode, &stat) {
                let view = View { owner: new, capability: None, ..self.view(inode, &stat) };
                self.store_view(inode, &stat, &view)?;
                return Ok(host::touch_owner(inode)?);
            }
            return Ok(new.assign_to(inode)?);
        };
        if !self.acts_as_owner(&stat) {
            return Err(Errno::PERM.into());
        }
        let stored = if records::fits(inode.kind) {
            self.records.set_stat(inode, Record { owner: Some(new), ..self.records.stat(inode) })
        } else {
            let dir = self.nodes().parent(inode.id)?;
            map.set_link_owner(&self.records, &dir, &stat, new)
        };
        if new != old {
            stored?;
        }
        Ok(host::touch_owner(inode)?)
    }

    pub(super) fn change(
        &self,
        caller: &Context,
        node: u64,
        handle: Option<u64>,
        new: &stat64,
        valid: Valid,
    ) -> io::Result<(stat64, Duration)> {
        let inode = self.inode(node)?;
        // Linux sends a request that sets nothing for a `chown` that names no owner, and to have
        // the set-ID bits cleared before `fallocate` and `copy_file_range`.
        let sets_nothing = (valid - Valid::CTIME).is_empty();
        if sets_nothing || valid.intersects(Valid::UID | Valid::GID | Valid::KILL_SUIDGID) {
            self.clear_set_id(&inode, caller)?;
        }
        if sets_nothing && self.acts_as_owner(&host::stat(&inode)?) {
            host::touch_owner(&inode)?;
        }
        // Before the mode, since a change of owner clears the set-ID bits.
        if valid.intersects(Valid::UID | Valid::GID) {
            let old = self.shown_owner(&inode)?;
            let mut owner = old;
            if valid.contains(Valid::UID) {
                owner.uid = new.st_uid;
            }
            if valid.contains(Valid::GID) {
                owner.gid = new.st_gid;
            }
            self.set_owner(&inode, old, owner)?;
        }
        if valid.contains(Valid::MODE) {
            self.set_mode(&inode, Mode::from_raw_mode(new.st_mode))?;
        }
        if valid.contains(Valid::SIZE) {
            let size = new.st_size.cast_unsigned();
            match handle {
                Some(handle) => fs::ftruncate(&self.file(handle)?.fd, size)?,
                None => fs::ftruncate(self.reopen(&inode, OFlags::WRONLY)?, size)?,
            }
        }
        if valid.intersects(Valid::ATIME | Valid::MTIME) {
            set_times(&inode, new, valid)?;
        }
        self.describe(&inode)
    }
}

fn set_times(inode: &Inode, new: &stat64, valid: Valid) -> io::Result<()> {
    let time = |given, now, tv_sec, tv_nsec| {
        if valid.contains(now) {
            Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }
        } else if valid.contains(given) {
            Timespec { tv_sec, tv_nsec }
        } else {
            Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }
        }
    };
    let times = Timestamps {
        last_access: time(Valid::ATIME, Valid::ATIME_NOW, new.st_atime, new.st_atime_nsec),
        last_modification: time(Valid::MTIME, Valid::MTIME_NOW, new.st_mtime, new.st_mtime_nsec),
    };
    Ok(fs::utimensat(CWD, path_of(inode), &times, AtFlags::empty())?)
}
