//! Lays out and writes the inodes, the directories and the superblock.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::inode::{Content, Inode, InodeId, ROOT};
use super::writer::Writer;
use super::{BLOCK, BLOCK_BITS, BLOCK_LEN, directory};

const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
const FEATURE_COMPAT_MTIME: u32 = 2;
/// A pmem device is mapped in units of this size.
const FILE_ALIGNMENT: u32 = 2 << 20;

/// An inode's number, its nid, is its offset in the inodes' area in slots of this size.
const SLOT: u64 = 32;
/// `readdir` takes the number 0 for a deleted entry.
const ROOT_NID: u16 = 1;
/// Only the extended form of an inode has a time of its own, so every inode has that form.
const INODE_LEN: usize = 64;
const FORMAT_EXTENDED: u16 = 1;
const FORMAT_FLAT_INLINE: u16 = 2 << 1;

/// Writes the tree below `ROOT` after the data. Inodes that the tree does not reach are left out.
pub(crate) fn finish(mut writer: Writer, inodes: &[Inode], uuid: [u8; 16]) -> io::Result<File> {
    let mut layout = Layout { inodes, nids: vec![0; inodes.len()] };
    let (order, area_len) = layout.place();
    let area = writer.allocate(area_len)?;

    let mut outside = Vec::new();
    for (serial, &id) in (1..).zip(&order) {
        let body = layout.body(id);
        let (blocks, tail) = split_tail(&inodes[id], &body);
        let mut block = 0;
        if !blocks.is_empty() {
            let extent = writer.allocate(blocks.len() as u64)?;
            block = extent.block;
            outside.push((id, extent));
        }
        let record = layout.record(id, serial, body.len(), block, tail);
        writer.write_at(area.offset() + layout.nids[id] * SLOT, &record)?;
    }
    for (id, extent) in outside {
        writer.write_at(extent.offset(), split_tail(&inodes[id], &layout.body(id)).0)?;
    }

    let (file, blocks) = writer.into_file(FILE_ALIGNMENT)?;
    let superblock = superblock(order.len() as u64, blocks, area.block, uuid);
    file.write_all_at(&superblock, SUPERBLOCK_OFFSET)?;
    Ok(file)
}

struct Layout<'a> {
    inodes: &'a [Inode],
    /// Zero for an inode that has no place.
    nids: Vec<u64>,
}

impl Layout<'_> {
    /// Gives each inode its nid. Returns them in that order, and the bytes that they take.
    fn place(&mut self) -> (Vec<InodeId>, u64) {
        let mut end = u64::from(ROOT_NID) * SLOT;
        let mut order = vec![ROOT];
        self.nids[ROOT] = ROOT_NID.into();
        end += self.record_len(ROOT);
        // A directory's children lie side by side, so that a look at all of them reads few blocks.
        let mut next = 0;
        while let Some(&parent) = order.get(next) {
            next += 1;
            let Some(directory) = self.inodes[parent].as_directory() else { continue };
            for &id in directory.entries.values() {
                if self.nids[id] != 0 {
                    continue;
                }
                let len = self.record_len(id);
                let mut start = end.next_multiple_of(SLOT);
                if start % BLOCK + len > BLOCK {
                    start = start.next_multiple_of(BLOCK);
                }
                self.nids[id] = start / SLOT;
                end = start + len;
                order.push(id);
            }
        }
        (order, end)
    }

    /// The data of a directory or a symbolic link.
    fn body(&self, id: InodeId) -> Cow<'_, [u8]> {
        match &self.inodes[id].content {
            Content::Directory(entries) => {
                directory::encode(id, entries, self.inodes, &self.nids).into()
            }
            Content::Symlink(target) => target[..].into(),
            _ => Cow::default(),
        }
    }

    fn record_len(&self, id: InodeId) -> u64 {
        let inode = &self.inodes[id];
        let tail_len = split_tail(inode, &self.body(id)).1.len();
        (INODE_LEN + inode.attributes.xattrs.len() + tail_len) as u64
    }

    /// An `erofs_inode_extended`, with its attributes and its tail.
    fn record(
        &self,
        id: InodeId,
        serial: u32,
        body_len: usize,
        block: u32,
        tail: &[u8],
    ) -> Vec<u8> {
        let Inode { attributes, content, names } = &self.inodes[id];
        let (size, block_or_device) = match content {
            Content::File(extent) if extent.len > 0 => (extent.len, extent.block),
            Content::CharDevice(device) | Content::BlockDevice(device) => (0, *device),
            _ => (body_len as u64, block),
        };
        let mut links = *names;
        if let Content::Directory(directory) = content {
            links = 2;
            for &child in directory.entries.values() {
                links += u32::from(self.inodes[child].as_directory().is_some());
            }
        }
        let layout = if tail.is_empty() { 0 } else { FORMAT_FLAT_INLINE };
        let (type_bits, _) = content.file_type();

        let mut record = Vec::with_capacity(INODE_LEN);
        record.extend((FORMAT_EXTENDED | layout).to_le_bytes());
        record.extend(attributes.xattrs.icount().to_le_bytes());
        record.extend((type_bits | attributes.permissions).to_le_bytes());
        record.extend([0; 2]);
        record.extend(size.to_le_bytes());
        record.extend(block_or_device.to_le_bytes());
        record.extend(serial.to_le_bytes());
        record.extend(attributes.uid.to_le_bytes());
        record.extend(attributes.gid.to_le_bytes());
        record.extend(attributes.mtime.0.to_le_bytes());
        record.extend(attributes.mtime.1.to_le_bytes());
        record.extend(links.to_le_bytes());
        record.resize(INODE_LEN, 0);
        attributes.xattrs.encode(&mut record);
        record.extend(tail);
        record
    }
}

/// Splits a body into what takes blocks of its own, and the tail that follows the inode.
///
/// A tail must lie in its inode's block, even the root's, which starts one slot into it.
fn split_tail<'a>(inode: &Inode, body: &'a [u8]) -> (&'a [u8], &'a [u8]) {
    let tail_len = body.len() % BLOCK_LEN;
    let record_len = INODE_LEN + inode.attributes.xattrs.len() + tail_len;
    if record_len as u64 + u64::from(ROOT_NID) * SLOT > BLOCK {
        return (body, &[]);
    }
    body.split_at(body.len() - tail_len)
}

/// The start of an `erofs_super_block`. Its other fields are zero.
fn superblock(inodes: u64, blocks: u32, inode_area: u32, uuid: [u8; 16]) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.extend(MAGIC.to_le_bytes());
    bytes.extend([0; 4]); // checksum, which no feature bit turns on
    bytes.extend(FEATURE_COMPAT_MTIME.to_le_bytes());
    bytes.extend([BLOCK_BITS, 0]);
    bytes.extend(ROOT_NID.to_le_bytes());
    bytes.extend(inodes.to_le_bytes());
    bytes.extend([0; 12]); // build_time and build_time_nsec
    bytes.extend(blocks.to_le_bytes());
    bytes.extend(inode_area.to_le_bytes());
    bytes.extend([0; 4]); // xattr_blkaddr: no attribute is shared
    bytes.extend(uuid);
    bytes
}
