//! Whose files are whose.

use std::io;
use std::os::fd::AsFd;

use fuse_backend_rs::api::filesystem::Context;
use rustix::fs::{self, AtFlags, Gid, Mode, Statx, Uid};
use rustix::io::Errno;
use rustix::{process, thread};

use super::link_owners::LinkOwners;
use super::nodes::Inode;
use super::privileges::View;
use super::records::{self, Record, Records};
use super::{Share, host};
use crate::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
    pub const NOBODY: Self = Self { uid: 65534, gid: 65534 };

    pub fn of(stat: &Statx) -> Self {
        Self { uid: stat.stx_uid, gid: stat.stx_gid }
    }

    /// Makes this the owner of the host's file.
    pub fn take(self, file: impl AsFd) -> rustix::io::Result<()> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        fs::chownat(file, c"", Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)), flags)
    }

    pub fn of_this_process() -> Self {
        Self { uid: process::geteuid().as_raw(), gid: process::getegid().as_raw() }
    }
}

/// The owners of a server that an ordinary user runs. Every file that it makes is that user's on
/// the host, so the owner that the guest sees is kept in a record.
pub(super) struct OwnerMap {
    /// The user, as this process knows them.
    pub user: Owner,
    /// How the user's files appear if they have no record.
    pub unrecorded: Owner,
    /// How all other users' files appear. A user namespace cannot tell those users apart.
    others: Owner,
    links: LinkOwners,
}

impl OwnerMap {
    pub fn new(options: &Options) -> Self {
        let (uid, gid) = options.owner;
        Self {
            user: Owner::of_this_process(),
            unrecorded: Owner { uid, gid },
            // A system's files are root's, and its set-user-ID programs work only then.
            others: if options.guest_root { Owner::ROOT } else { Owner::NOBODY },
            links: LinkOwners::default(),
        }
    }

    fn without_record(&self, stat: &Statx) -> Owner {
        let Self { user, unrecorded, others, .. } = self;
        Owner {
            uid: if stat.stx_uid == user.uid { unrecorded.uid } else { others.uid },
            gid: if stat.stx_gid == user.gid { unrecorded.gid } else { others.gid },
        }
    }

    /// Root's links take no room in their directory's table, unless they would seem another's.
    fn set_link_owner(
        &self,
        records: &Records,
        dir: &Inode,
        link: &Statx,
        owner: Owner,
    ) -> rustix::io::Result<()> {
        let is_plain = owner == Owner::ROOT && self.without_record(link) == owner;
        self.links.set(records, dir, link, if is_plain { None } else { Some(owner) })
    }
}

impl Share {
    /// Whether the server may change the file as its owner could.
    pub(super) fn acts_as_owner(&self, stat: &Statx) -> bool {
        self.owner_map.as_ref().is_none_or(|map| map.user.uid == stat.stx_uid)
    }

    /// The owner that the guest sees.
    pub(super) fn owner(&self, inode: &Inode, stat: &Statx, record: &Record) -> Owner {
        let Some(map) = &self.owner_map else { return record.owner.unwrap_or(Owner::of(stat)) };
        let recorded = if records::fits(inode.kind) || !self.acts_as_owner(stat) {
            record.owner
        } else {
            let dir = self.nodes().parent(inode.id);
            dir.ok().and_then(|dir| map.links.get(&self.records, dir, stat))
        };
        recorded.unwrap_or_else(|| map.without_record(stat))
    }

    pub(super) fn set_owner(&self, inode: &Inode, old: Owner, new: Owner) -> io::Result<()> {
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
            return Ok(new.take(inode)?);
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

    /// Runs `create` so that what it makes belongs to the caller from the start, if the server can
    /// act for any user.
    pub(super) fn create_as<T>(
        &self,
        caller: &Context,
        create: impl FnOnce() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let own = Owner::of_this_process();
        let caller = Owner { uid: caller.uid, gid: caller.gid };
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
    pub(super) fn record_creator(
        &self,
        caller: &Context,
        dir: &Inode,
        file: impl AsFd,
        stat: &Statx,
    ) -> io::Result<()> {
        let Some(map) = &self.owner_map else { return Ok(()) };
        let mut owner = Owner { uid: caller.uid, gid: caller.gid };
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

    /// Takes a link's recorded owner along when it gains a name in `to`, or loses one in `from`.
    ///
    /// The names have changed already, so a failure here cannot fail the request. The link then
    /// has the owner of a file without a record.
    pub(super) fn move_link_owner(&self, link: &Statx, from: &Inode, to: Option<&Inode>) {
        let Some(map) = &self.owner_map else { return };
        if records::fits(host::kind(link)) || to.is_some_and(|to| to.id == from.id) {
            return;
        }
        if let Some(to) = to {
            let _ =
                map.links.set(&self.records, to, link, map.links.get(&self.records, from, link));
        }
        if link.stx_nlink == 1 {
            let _ = map.links.set(&self.records, from, link, None);
        }
    }
}

/// For this thread alone.
fn set_file_ids(owner: Owner) -> rustix::io::Result<()> {
    let Owner { uid, gid } = owner;
    // SAFETY: these take no pointers. They report no failure, but return the ID that was in force.
    let now = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        Owner { uid: libc::setfsuid(uid).cast_unsigned(), gid: libc::setfsgid(gid).cast_unsigned() }
    };
    if now == owner { Ok(()) } else { Err(Errno::PERM) }
}
