//! Takes a saved session over.
//!
//! The directory may have changed since the save. A file that the guest holds must still be the
//! same one, and its locks must still be free. Otherwise its node and its handles become stale, so
//! that the guest gets `ESTALE` and never another file's data.
//!
//! A file is the same one if its path, type, inode number and time of birth are. Where the file
//! system keeps no time of birth, its size and mtime must be the same too. A forged session gets no
//! more than a guest would: its names pass the same checks, and `ro` and `privileged` come from the
//! new server's own options.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use fuse_backend_rs::abi::fuse_abi::Attr;
use fuse_backend_rs::api::filesystem::ROOT_ID;
use fuse_memory::ByteValued;
use rustix::fs::{FileType, OFlags, Statx};
use rustix::io::Errno;
use turnstile_sys::{lock, write};

use super::nodes::{Inode, identity_of};
use super::{Share, host, paths};
use crate::state::{Handle, HeldFile, Mapping, NamedFile, Reader, Session, Source, damaged};
use crate::window::Window;

/// Nodes and handles count up from 1, and no guest gets this far.
const MAX_ID: u64 = 1 << 60;

const MAX_WARNINGS: usize = 16;

/// What the guest has lost.
#[derive(Default)]
struct Warnings {
    first: Vec<String>,
    further: usize,
}

impl Warnings {
    fn add(&mut self, warning: String) {
        if self.first.len() < MAX_WARNINGS {
            self.first.push(warning);
        } else {
            self.further += 1;
        }
    }

    fn add_stale(&mut self, held: &HeldFile, cause: &str) {
        // The guest looks a file up anew before it opens it.
        if held.handles.is_empty() {
            return;
        }
        let mut warning =
            format!("{} {cause}; the guest gets ESTALE where it has it open", name(held));
        if !held.mappings.is_empty() {
            warning += ", and its DAX mapping can end the run";
        }
        self.add(warning);
    }

    fn into_lines(mut self) -> Vec<String> {
        if self.further > 0 {
            self.first.push(format!("the same holds for {} more files", self.further));
        }
        self.first
    }
}

impl Share {
    /// There must be no session. Returns warnings for the user.
    pub fn restore(
        &self,
        state: &mut Reader<'_>,
        window: Option<&Window>,
    ) -> io::Result<Vec<String>> {
        let session: Session = state.read()?;
        if !(ROOT_ID + 1..MAX_ID).contains(&session.next_node) || session.latest_handle >= MAX_ID {
            return Err(damaged("its IDs are out of range"));
        }
        // A guest cannot go on when all of its programs are stale.
        if self.options.guest_root
            && host::stat(self.inode(ROOT_ID)?)?.stx_ino != session.root_inode
        {
            return Err(io::Error::other(
                "the guest's root is not the directory that it was at the save, but a copy or another one",
            ));
        }
        self.writeback.store(session.writeback, Relaxed);
        self.announces_submounts.store(session.announces_submounts, Relaxed);
        *write(&self.stand_ins) = session.stand_ins;
        self.files.set_latest_handle(session.latest_handle);
        for handle in session.stale_handles {
            self.files.make_stale(handle);
        }
        self.nodes().restore(state, session.next_node)?;

        let mut warnings = Warnings::default();
        while let Some(held) = state.read_item::<HeldFile>()? {
            if held
                .handles
                .iter()
                .any(|handle| !(1..=session.latest_handle).contains(&handle.number))
            {
                return Err(damaged("a handle is out of range"));
            }
            self.restore_held(&held, state, window, &mut warnings).map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", name(&held)))
            })?;
        }
        for node in session.hidden_mounts {
            // A mount that has gone needs no flush.
            if let Ok(root) = self.inode(node) {
                self.hidden_mounts.add(&root, &host::stat(&root)?)?;
            }
        }
        Ok(warnings.into_lines())
    }

    fn restore_held(
        &self,
        held: &HeldFile,
        state: &mut Reader<'_>,
        window: Option<&Window>,
        warnings: &mut Warnings,
    ) -> io::Result<()> {
        let Some(inode) = self.restore_file(held, state, warnings)? else {
            self.make_stale(held);
            return Ok(());
        };
        let has_locks = self.restore_handles(&inode, &held.handles)?;
        for mapping in &held.mappings {
            // Without its lock the guest must not write. But it can be told of no error in a mapping,
            // so reading stays possible.
            let mapping = Mapping { is_writable: mapping.is_writable && has_locks, ..*mapping };
            self.restore_mapping(&inode, mapping, window)?;
        }
        if !has_locks {
            warnings.add_stale(held, "is locked by another VM or by the host");
            self.make_stale(held);
        }
        Ok(())
    }

    /// Returns `None` if there is no file for the node any more.
    fn restore_file(
        &self,
        held: &HeldFile,
        state: &mut Reader<'_>,
        warnings: &mut Warnings,
    ) -> io::Result<Option<Inode>> {
        if held.node == ROOT_ID && !matches!(&held.source, Source::Named(it) if it.path.is_empty())
        {
            return Err(damaged("the root is elsewhere"));
        }
        match &held.source {
            Source::Named(named) => match self.follow(&named.path)? {
                Some(file) if is_same(named, &file.stat) => {
                    return Ok(Some(self.nodes().adopt(held.node, file, &named.path)));
                }
                Some(file) if named.identity == identity_of(&file.stat) => {
                    warnings.add_stale(held, "has been changed or replaced since the save");
                }
                Some(_) => warnings.add_stale(held, "has been replaced since the save"),
                None => warnings.add_stale(held, "has been moved or removed since the save"),
            },
            Source::Copy(deleted) => {
                let inode = self.restore_contents(held.node, deleted, state)?;
                if let Err(error) = self.restore_attributes(&inode, deleted) {
                    let name = name(held);
                    warnings.add(format!("{name} lacks some of its attributes: {error}"));
                }
                return Ok(Some(inode));
            }
            Source::Attributes(bytes) => {
                let mut attributes = Attr::default();
                if bytes.len() != size_of::<Attr>() {
                    return Err(damaged("attributes have the wrong size"));
                }
                attributes.as_mut_slice().copy_from_slice(bytes);
                if self.nodes().contains(held.node) {
                    lock(&self.deleted_attributes).insert(held.node, attributes);
                }
            }
            Source::Unreachable => warnings.add_stale(held, "had left the directory at the save"),
        }
        Ok(None)
    }

    /// Returns whether the guest has all its locks again.
    fn restore_handles(&self, inode: &Inode, handles: &[Handle]) -> io::Result<bool> {
        for handle in handles {
            let access = OFlags::from_bits_retain(handle.access);
            if ![OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR].contains(&access) {
                return Err(damaged("a handle has flags that no handle gets"));
            }
            let fd = self.reopen(inode, access)?;
            let mut file = self.new_open_file(inode.clone(), fd, access, &host::stat(inode)?);
            file.guest_owns_size = handle.guest_owns_size;
            self.files.insert_at(handle.number, file);
            if !self.restore_locks(handle)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn restore_mapping(
        &self,
        inode: &Inode,
        mapping: Mapping,
        window: Option<&Window>,
    ) -> io::Result<()> {
        let window = window.ok_or_else(|| io::Error::other("it is mapped, but DAX is off"))?;
        if inode.kind != FileType::RegularFile {
            return Err(Errno::NODEV.into());
        }
        let access = if mapping.is_writable { OFlags::RDWR } else { OFlags::RDONLY };
        window.restore(&mapping, self.reopen(inode, access)?.as_fd())?;
        lock(&self.mappings).insert(inode.id, mapping);
        Ok(())
    }

    fn make_stale(&self, held: &HeldFile) {
        for handle in &held.handles {
            if let Some(file) = self.files.make_stale(handle.number) {
                self.release_description_locks(&file, handle.number, true);
            }
        }
        self.nodes().make_stale(held.node);
    }
}

/// Inode numbers are used again. So without a time of birth, only a file that has not changed is
/// known to be the same.
fn is_same(saved: &NamedFile, stat: &Statx) -> bool {
    let has_birth = saved.identity.birth != (0, 0);
    let is_unchanged = saved.size == stat.stx_size
        && saved.mtime == (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec);
    saved.identity == identity_of(stat)
        && (has_birth || is_unchanged || host::kind(stat) == FileType::Directory)
}

fn name(held: &HeldFile) -> String {
    match &held.source {
        Source::Named(named) => paths::display(&named.path),
        Source::Copy(deleted) => format!("a deleted file in {}", paths::display(&deleted.dir)),
        Source::Attributes(_) | Source::Unreachable => "a file".into(),
    }
}
