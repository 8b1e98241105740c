//! Paths by which QEMU reaches the descriptors that it inherits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

/// A path by which QEMU reopens a descriptor that it inherits, whatever the file is called.
pub(crate) fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// A path by which QEMU's block layer uses an image's inherited descriptor, and opens nothing.
pub(crate) fn descriptor_set_path(image: &File) -> String {
    format!("/dev/fdset/{}", image.as_raw_fd())
}

/// A file that has no name, and holds `contents`.
pub(crate) fn memory_file(label: &str, contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(label, MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    Ok(file)
}
