//! The mounts of this process's namespace, from `/proc/self/mounts`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

/// One line of the table.
pub struct MountEntry {
    /// The mount point.
    pub target: PathBuf,
    /// The type of the file system.
    pub kind: String,
    /// Whether the source is a node in `/dev`.
    pub is_disk: bool,
    /// Whether the mount takes writes.
    pub is_writable: bool,
}

/// Reads the table, oldest mount first.
pub fn read() -> io::Result<Vec<MountEntry>> {
    Ok(parse(&fs::read("/proc/self/mounts")?))
}

/// Parses a table in the format of fstab(5).
pub fn parse(table: &[u8]) -> Vec<MountEntry> {
    let mut entries = Vec::new();
    for line in table.split(|&byte| byte == b'\n') {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        if let [source, target, kind, options, ..] = fields[..] {
            entries.push(MountEntry {
                target: unescape(target),
                kind: String::from_utf8_lossy(kind).into(),
                is_disk: source.starts_with(b"/dev/"),
                is_writable: options.starts_with(b"rw"),
            });
        }
    }
    entries
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push((digits[0] & 7) << 6 | (digits[1] & 7) << 3 | digits[2] & 7);
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}
