//! Hands QEMU the plug-in of `emulator/plugin`, which says why it is needed.

use std::fs::File;
use std::io;
use std::process::Command;

use crate::descriptors::{descriptor_path, memory_file};

const SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));

/// Makes `qemu` load the plug-in, which installs the seccomp `filter` before the first emulated
/// instruction runs. Returns the files that QEMU must inherit for that.
pub(crate) fn add_to(qemu: &mut Command, filter: Option<Vec<u8>>) -> io::Result<Vec<File>> {
    let mut files = vec![memory_file("plugin", SHARED_OBJECT)?];
    let mut value = format!("file={}", descriptor_path(&files[0]));
    if let Some(filter) = filter {
        let file = memory_file("filter", &filter)?;
        value += &format!(",filter={}", descriptor_path(&file));
        files.push(file);
    }
    qemu.args(["-plugin", &value]);
    Ok(files)
}
