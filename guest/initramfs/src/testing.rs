//! Fixtures for this crate's tests.

use std::fs;
use std::io::{Seek, Write};
use std::process::Command;

use tempfile::{TempDir, tempdir, tempfile};

/// A modules directory with this `modules.dep`, and an empty file for each module in it.
pub fn modules_dir(modules_dep: &str) -> TempDir {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("modules.dep"), modules_dep).unwrap();
    for (file, _) in modules_dep.lines().filter_map(|line| line.split_once(':')) {
        let path = dir.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    dir
}

/// Unpacks an archive with BusyBox, which like the kernel makes no directory unasked.
pub fn unpack(archive: &[u8]) -> TempDir {
    let mut input = tempfile().unwrap();
    input.write_all(archive).unwrap();
    input.rewind().unwrap();
    let dir = tempdir().unwrap();
    let output = Command::new("busybox")
        // All but /dev/console, which only root may create.
        .args(["cpio", "-i", "init", "modules*", "deep*", "bin*"])
        .current_dir(&dir)
        .stdin(input)
        .output()
        .expect("busybox");
    assert!(output.status.success(), "{output:?}");
    dir
}
