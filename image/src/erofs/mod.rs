//! Writes an uncompressed erofs file system, as Linux's `fs/erofs/erofs_fs.h` defines it.
//!
//! ```text
//! | superblock | files' data, as it came | inodes | directories and long links | zeroes |
//! ```
//!
//! The data comes first so that it can be written before the tree is known. Each file's data is
//! whole blocks in a row, which is what DAX needs.

mod directory;
mod inode;
mod metadata;
mod writer;
mod xattr;

pub(crate) use inode::{Attributes, Content, Directory, Inode, InodeId, ROOT};
pub(crate) use metadata::finish;
pub(crate) use writer::{Extent, Writer};
pub(crate) use xattr::Xattrs;

const BLOCK_BITS: u8 = 12;
const BLOCK_LEN: usize = 1 << BLOCK_BITS;
const BLOCK: u64 = BLOCK_LEN as u64;
pub(crate) const MAX_NAME_LEN: usize = 255;
