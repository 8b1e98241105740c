//! Writes all that the server remembers for the guest.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fuse_backend_rs::api::filesystem::ROOT_ID;
use fuse_memory::ByteValued;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use turnstile_sys::{lock, read};

use super::files::OpenFile;
use super::nodes::{Inode, identity_of};
use super::{Share, host};
use crate::state::{Handle, HeldFile, Mapping, NamedFile, Session, Source, Writer};

/// How the guest holds one node.
#[derive(Default)]
struct Uses {
    /// The open files, with their handles.
    files: Vec<(u64, Arc<OpenFile>)>,
    mappings: Vec<Mapping>,
}

impl Uses {
    fn has_writer(&self) -> bool {
        self.files.iter().any(|(_, file)| file.access != OFlags::RDONLY)
            || self.mappings.iter().any(|mapping| mapping.is_writable)
    }
}

impl Share {
    pub fn save(&self, state: &mut Writer<'_>) -> io::Result<()> {
        let next_node = self.nodes().next_id();
        let session = Session {
            writeback: self.writeback.load(Relaxed),
            announces_submounts: self.announces_submounts.load(Relaxed),
            stand_ins: read(&self.stand_ins).clone(),
            root_inode: host::stat(self.inode(ROOT_ID)?)?.stx_ino,
            next_node,
            latest_handle: self.files.latest_handle(),
            stale_handles: self.files.stale_handles(),
            hidden_mounts: self.hidden_mount_nodes(),
        };
        state.write(&session)?;
        self.nodes().save(state)?;
        for (node, uses) in self.held_nodes() {
            self.save_held(node, uses, state)?;
        }
        for (&node, attributes) in lock(&self.deleted_attributes).iter() {
            if self.nodes().contains(node) {
                let source = Source::Attributes(attributes.as_slice().to_vec());
                let held = HeldFile { node, source, handles: Vec::new(), mappings: Vec::new() };
                state.write_item(&held)?;
            }
        }
        state.end_list()
    }

    /// The nodes for which their names are not enough.
    fn held_nodes(&self) -> BTreeMap<u64, Uses> {
        let mut held = BTreeMap::<u64, Uses>::new();
        for (handle, file) in self.files.all() {
            held.entry(file.inode.id).or_default().files.push((handle, file));
        }
        for (node, mapping) in lock(&self.mappings).joined() {
            held.entry(node).or_default().mappings.push(mapping);
        }
        for node in self.nodes().nameless() {
            held.entry(node).or_default();
        }
        held
    }

    fn save_held(&self, node: u64, uses: Uses, state: &mut Writer<'_>) -> io::Result<()> {
        let inode = match uses.files.first() {
            Some((_, file)) => Ok(file.inode.clone()),
            None => self.nodes().inode(node),
        };
        let inode = match inode {
            // The guest would have to open the file before it could use these mappings.
            Err(Errno::STALE) => return Ok(()),
            inode => inode?,
        };
        let source = self.source_of(&inode, &uses)?;
        let handles = uses.files.iter().map(|(number, file)| self.saved_handle(*number, file));
        let held = HeldFile { node, source, handles: handles.collect(), mappings: uses.mappings };
        state.write_item(&held)?;
        match &held.source {
            Source::Copy(deleted) => self.save_contents(&inode, deleted.size, state),
            _ => Ok(()),
        }
    }

    fn source_of(&self, inode: &Inode, uses: &Uses) -> io::Result<Source> {
        let stat = host::stat(inode)?;
        if let Some(path) = self.find_path(inode, &stat)? {
            return Ok(Source::Named(NamedFile {
                path,
                identity: identity_of(&stat),
                size: stat.stx_size,
                mtime: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
            }));
        }
        if inode.kind != FileType::RegularFile {
            return Ok(Source::Attributes(self.attributes(inode, &stat).as_slice().to_vec()));
        }
        // What is written to a copy would never reach those who have another name for the file.
        if stat.stx_nlink > 0 && uses.has_writer() {
            return Ok(Source::Unreachable);
        }
        Ok(Source::Copy(self.describe_deleted(inode, &stat)?))
    }

    fn saved_handle(&self, number: u64, file: &OpenFile) -> Handle {
        Handle {
            number,
            access: file.access.bits(),
            guest_owns_size: file.guest_owns_size,
            flock: file.flock.load(Relaxed),
            locks: self.saved_locks(number, file),
        }
    }
}
