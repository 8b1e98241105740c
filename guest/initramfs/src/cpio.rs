//! The "newc" cpio format, as the kernel's
//! `Documentation/driver-api/early-userspace/buffer-format.rst` defines it.

const MAGIC: &[u8] = b"070701";
const TRAILER: &[u8] = b"TRAILER!!!";
const ALIGNMENT: usize = 4;

/// What an entry is, with whatever that kind of file holds.
#[derive(Clone, Copy)]
pub(crate) enum Node<'a> {
    Directory,
    File(&'a [u8]),
    Symlink(&'a [u8]),
    CharDevice { major: u32, minor: u32 },
}

/// Appends an entry that belongs to root.
pub(crate) fn append(archive: &mut Vec<u8>, name: &[u8], permissions: u32, node: Node) {
    let (file_type, data, (major, minor)): (u32, &[u8], _) = match node {
        Node::Directory => (0o040_000, &[], (0, 0)),
        Node::File(contents) => (0o100_000, contents, (0, 0)),
        Node::Symlink(target) => (0o120_000, target, (0, 0)),
        Node::CharDevice { major, minor } => (0o020_000, &[], (major, minor)),
    };
    let field = |len: usize| u32::try_from(len).expect("a cpio entry is smaller than 4 GiB");
    let mode = file_type | (permissions & 0o7777);
    let data_len = field(data.len());
    let name_len = field(name.len() + 1);
    // Inode numbers only serve to join hard links, and with one link each there are none.
    let links = 1;

    archive.extend(MAGIC);
    for value in [0, mode, 0, 0, links, 0, data_len, 0, 0, major, minor, name_len, 0] {
        archive.extend(format!("{value:08x}").as_bytes());
    }
    archive.extend(name);
    archive.push(0);
    pad(archive);
    archive.extend(data);
    pad(archive);
}

/// Appends the entry that ends an archive.
pub(crate) fn end(archive: &mut Vec<u8>) {
    append(archive, TRAILER, 0, Node::File(&[]));
}

fn pad(archive: &mut Vec<u8>) {
    archive.resize(archive.len().next_multiple_of(ALIGNMENT), 0);
}
