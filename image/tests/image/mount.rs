//! Mounts in a namespace of their own, and a description of a tree to compare.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use turnstile_image::Image;
use turnstile_image::testing::{run, sha256};

use crate::workspace::{Workspace, files_below};

/// A mount that lasts as long as the process that holds its namespace, so no test leaves one.
pub struct Mount {
    holder: Child,
    pub root: PathBuf,
    _point: TempDir,
}

impl Mount {
    pub fn new(kind: &str, options: &str, source: &Path) -> Self {
        let point = tempfile::tempdir().unwrap();
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", r#"mount "$@" && echo && exec cat"#, "sh"]);
        unshare.args(["-t", kind, "-o", options]).arg(source).arg(point.path());
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "\n", "this test needs root, and a kernel with {kind}");
        let root = format!("/proc/{}/root{}", holder.id(), point.path().display()).into();
        Self { holder, root, _point: point }
    }

    /// Checks the image's file, and mounts it.
    pub fn image(image: &Image) -> Self {
        run(Command::new("fsck.erofs").arg("--extract").arg(&image.root), "erofs-utils");
        Self::new("erofs", "ro,loop,nodev,nosuid", &image.root)
    }

    pub fn path(&self, name: impl AsRef<[u8]>) -> PathBuf {
        self.root.join(OsStr::from_bytes(name.as_ref()))
    }

    pub fn read(&self, name: impl AsRef<[u8]>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn stat(&self, name: impl AsRef<[u8]>) -> Metadata {
        self.path(name).symlink_metadata().unwrap()
    }

    pub fn files(&self) -> Vec<String> {
        files_below(&self.root)
    }

    /// Checks that the mount has what `umoci unpack` makes of `image`, which is `LAYOUT:NAME`.
    pub fn assert_same_as_umoci(&self, workspace: &Workspace, image: &str) {
        workspace
            .shell(&format!("rm -rf unpacked; umoci raw unpack --image {image} unpacked"), "umoci");
        self.assert_same_as(&workspace.path("unpacked"));
    }

    pub fn assert_same_as(&self, directory: &Path) {
        let ours = describe(&self.root);
        let theirs = describe(directory);
        for path in ours.keys().chain(theirs.keys()) {
            assert_eq!(ours.get(path), theirs.get(path), "{path:?}");
        }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}

pub fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut buffer = vec![0; 1 << 16];
    let len = rustix::fs::llistxattr(path, &mut buffer).unwrap();
    let names = String::from_utf8(buffer[..len].to_vec()).unwrap();
    let mut xattrs = BTreeMap::new();
    for name in names.split_terminator('\0') {
        let len = rustix::fs::lgetxattr(path, name, &mut buffer).unwrap();
        xattrs.insert(name.to_owned(), buffer[..len].to_vec());
    }
    xattrs
}

/// All that can be seen of each file below `root`.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut tree = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let entry = entry.unwrap();
            let path = entry.path();
            let stat = path.symlink_metadata().unwrap();
            assert_eq!(entry.file_type().unwrap(), stat.file_type());
            let content = if stat.is_dir() {
                pending.push(path.clone());
                String::new()
            } else if stat.is_symlink() {
                format!("{:?}", fs::read_link(&path).unwrap())
            } else if stat.is_file() {
                format!("{} links, {}", stat.nlink(), sha256(&fs::read(&path).unwrap()))
            } else {
                format!("{} links, device {:x}", stat.nlink(), stat.rdev())
            };
            let owner = (stat.uid(), stat.gid());
            let mtime = (stat.mtime(), stat.mtime_nsec());
            let text =
                format!("{:o} {owner:?} {mtime:?} {content} {:?}", stat.mode(), xattrs(&path));
            tree.insert(path.strip_prefix(root).unwrap().to_owned(), text);
        }
    }
    tree
}
