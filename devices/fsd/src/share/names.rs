//! Looking up, linking, moving and removing directory entries.

use std::ffi::CStr;
use std::io;

use fuse_backend_rs::abi::fuse_abi::ATTR_SUBMOUNT;
use fuse_backend_rs::api::filesystem::Entry;
use rustix::fs::{self, AtFlags, CWD, RenameFlags, Statx, StatxAttributes};
use rustix::io::Errno;

use super::Share;
use super::host::{self, HostFile, path_of};
use super::nodes::{GuestMount, Inode, Name};

/// The file behind a name that is about to change.
struct Target {
    stat: Statx,
    /// The file's node, if the guest knows it. This keeps the file in reach while its names change.
    inode: Option<Inode>,
}

impl Share {
    /// Most lookups are of a name that the guest has just used, whose file need not be opened again.
    pub(super) fn look_up(&self, name: Name<'_>) -> io::Result<Entry> {
        let stat = host::stat_entry(self.parent(name)?, name.1)?;
        if stat.stx_attributes.contains(StatxAttributes::AUTOMOUNT) {
            return self.look_up_anew(name);
        }
        let known = self.nodes().remember_again(name, &stat);
        match known {
            Some(inode) => Ok(self.entry_for(&inode, &stat)),
            None => self.look_up_anew(name),
        }
    }

    pub(super) fn look_up_anew(&self, name: Name<'_>) -> io::Result<Entry> {
        let dir = self.parent(name)?;
        self.entry(&dir, Some(name.1), HostFile::find(&dir, name.1)?)
    }

    /// Counts a lookup of `file`, which was found in `dir`.
    pub(super) fn entry(
        &self,
        dir: &Inode,
        name: Option<&CStr>,
        file: HostFile,
    ) -> io::Result<Entry> {
        let stat = file.stat;
        let mount = self.place_in_guest(dir, &file)?;
        let inode = self.nodes().remember(dir.id, name, file, mount)?;
        Ok(self.entry_for(&inode, &stat))
    }

    fn entry_for(&self, inode: &Inode, stat: &Statx) -> Entry {
        Entry {
            inode: inode.id,
            generation: 0,
            attr: self.attributes(inode, stat).into(),
            attr_flags: if inode.mount == GuestMount::SubmountRoot { ATTR_SUBMOUNT } else { 0 },
            attr_timeout: self.attr_timeout(inode, stat),
            entry_timeout: self.entry_timeout(inode, stat),
        }
    }

    pub(super) fn add_link(&self, node: u64, name: Name<'_>) -> io::Result<Entry> {
        let inode = self.inode(node)?;
        let dir = self.parent(name)?;
        let old_dir = self.nodes().parent(node);
        if !old_dir.as_ref().is_ok_and(|old_dir| old_dir.id == dir.id) {
            self.guard_host_privileges(&inode)?;
        }
        fs::linkat(CWD, path_of(&inode), &dir, name.1, AtFlags::SYMLINK_FOLLOW)?;
        // A link that the guest has made never splits, so both names keep one node.
        let stat = self.refresh(&inode)?;
        self.nodes().add_name(node, name);
        if let Ok(old_dir) = old_dir {
            self.move_link_owner(&stat, &old_dir, Some(&dir));
        }
        self.look_up(name)
    }

    pub(super) fn remove(&self, name: Name<'_>, flags: AtFlags) -> io::Result<()> {
        let dir = self.parent(name)?;
        let removed = self.target(&dir, name);
        fs::unlinkat(&dir, name.1, flags)?;
        if let Some(removed) = removed {
            self.follow_name(removed, (&dir, name.1), None);
        }
        Ok(())
    }

    pub(super) fn move_name(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        flags: RenameFlags,
    ) -> io::Result<()> {
        let from_dir = self.parent(from)?;
        let to_dir = self.parent(to)?;
        if from_dir.id != to_dir.id {
            self.guard_move(from)?;
            if flags.contains(RenameFlags::EXCHANGE) {
                self.guard_move(to)?;
            }
        }
        let moved = self.target(&from_dir, from);
        let displaced = self.target(&to_dir, to);
        fs::renameat_with(&from_dir, from.1, &to_dir, to.1, flags)?;
        // Between two names of one file, a rename does nothing.
        if let (Some(moved), Some(displaced)) = (&moved, &displaced)
            && moved.stat.stx_ino == displaced.stat.stx_ino
            && !flags.contains(RenameFlags::EXCHANGE)
            && HostFile::find(&from_dir, from.1).is_ok()
        {
            return Ok(());
        }
        let from = (&from_dir, from.1);
        let to = (&to_dir, to.1);
        if let Some(displaced) = displaced {
            let new_name = if flags.contains(RenameFlags::EXCHANGE) { Some(from) } else { None };
            self.follow_name(displaced, to, new_name);
        }
        if let Some(moved) = moved {
            self.follow_name(moved, from, Some(to));
        }
        Ok(())
    }

    /// The directory of a name from the guest, unless the name could lead out of it.
    pub(super) fn parent(&self, (parent, name): Name<'_>) -> io::Result<Inode> {
        if !host::is_entry_name(name) {
            return Err(Errno::INVAL.into());
        }
        if self.shows_name(name) { self.inode(parent) } else { Err(Errno::NOENT.into()) }
    }

    /// The guest need not know the file, so it gets a temporary node.
    fn guard_move(&self, name: Name<'_>) -> io::Result<()> {
        let node = self.look_up(name)?.inode;
        let guarded = self.inode(node).and_then(|inode| self.guard_host_privileges(&inode));
        self.nodes().forget(node, 1);
        guarded
    }

    fn target(&self, dir: &Inode, name: Name<'_>) -> Option<Target> {
        let file = HostFile::find(dir, name.1).ok()?;
        let mut nodes = self.nodes();
        let inode = nodes.find(name, &file).and_then(|node| nodes.inode(node).ok());
        Some(Target { stat: file.stat, inode })
    }

    /// Notes that `target` has lost the name `old`, and may have gained another for it.
    fn follow_name(&self, target: Target, old: (&Inode, &CStr), new: Option<(&Inode, &CStr)>) {
        self.move_link_owner(&target.stat, old.0, new.map(|(dir, _)| dir));
        let Some(inode) = target.inode else { return };
        let id = inode.id;
        let mut nodes = self.nodes();
        nodes.remove_name(inode, (old.0.id, old.1));
        if let Some((dir, name)) = new {
            nodes.add_name(id, (dir.id, name));
        }
        drop(nodes);
        self.expect_forget(id);
    }
}
