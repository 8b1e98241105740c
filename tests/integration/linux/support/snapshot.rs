//! All that a tree holds, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr};

#[derive(PartialEq)]
struct Entry {
    mode: u32,
    owner: (u32, u32),
    /// The link count and mtime. `None` for a directory, where both change with the entries.
    links_and_modified: Option<(u64, i64, i64)>,
    /// A file's bytes, or a link's target.
    contents: Vec<u8>,
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub struct Snapshot(BTreeMap<PathBuf, Entry>);

impl Snapshot {
    pub fn of(root: &Path) -> Self {
        let mut entries = BTreeMap::new();
        let mut pending = vec![root.to_owned()];
        while let Some(path) = pending.pop() {
            let status = path.symlink_metadata().unwrap();
            let mut contents = Vec::new();
            if status.is_dir() {
                pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if status.is_symlink() {
                contents = path.read_link().unwrap().into_os_string().into_vec();
            } else if status.is_file() {
                contents = fs::read(&path).unwrap();
            }
            let entry = Entry {
                mode: status.mode(),
                owner: (status.uid(), status.gid()),
                links_and_modified: (!status.is_dir())
                    .then(|| (status.nlink(), status.mtime(), status.mtime_nsec())),
                contents,
                xattrs: xattrs(&path),
            };
            entries.insert(path.strip_prefix(root).unwrap().to_owned(), entry);
        }
        Self(entries)
    }
}

/// The paths that only one has, or that differ in any way.
pub fn differences(Snapshot(one): &Snapshot, Snapshot(other): &Snapshot) -> Vec<String> {
    let paths: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    let differing = paths.into_iter().filter(|path| one.get(*path) != other.get(*path));
    differing.map(|path| path.display().to_string()).collect()
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut names = Vec::with_capacity(1024);
    llistxattr(path, spare_capacity(&mut names)).unwrap();
    let with_value = |name: &[u8]| {
        let mut value = Vec::with_capacity(1024);
        lgetxattr(path, name, spare_capacity(&mut value)).unwrap();
        (name.to_vec(), value)
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}
