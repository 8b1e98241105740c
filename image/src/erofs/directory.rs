//! A directory's data: in each block, `erofs_dirent`s and then their names.

use super::BLOCK_LEN;
use super::inode::{Directory, Inode, InodeId};

const DIRENT_LEN: usize = 12;

/// Encodes the directory `id`. The size does not depend on `nids`.
pub(super) fn encode(
    id: InodeId,
    directory: &Directory,
    inodes: &[Inode],
    nids: &[u64],
) -> Vec<u8> {
    let mut entries: Vec<(&[u8], InodeId)> = vec![(b".", id), (b"..", directory.parent)];
    entries.extend(directory.entries.iter().map(|(name, &child)| (&name[..], child)));
    // The kernel searches by halves, and some names sort before the dots.
    entries.sort();

    let mut data = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let block;
        (block, rest) = rest.split_at(count_in_block(rest));
        data.resize(data.len().next_multiple_of(BLOCK_LEN), 0);
        let mut name_offset = block.len() * DIRENT_LEN;
        for &(name, child) in block {
            let (_, file_type) = inodes[child].content.file_type();
            data.extend(nids[child].to_le_bytes());
            data.extend(&name_offset.to_le_bytes()[..2]);
            data.extend([file_type, 0]);
            name_offset += name.len();
        }
        for (name, _) in block {
            data.extend(*name);
        }
    }
    data
}

fn count_in_block(entries: &[(&[u8], InodeId)]) -> usize {
    let mut len = 0;
    for (count, (name, _)) in entries.iter().enumerate() {
        len += DIRENT_LEN + name.len();
        if len > BLOCK_LEN {
            return count;
        }
    }
    entries.len()
}
