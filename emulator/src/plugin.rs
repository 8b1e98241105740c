//! Hands QEMU the plug-in of `emulator/plugin`, which says why it is needed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use crate::descriptors::{descriptor_path, memory_file};

const SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));

/// The plug-in's files, for one QEMU to inherit.
pub(crate) struct Plugin {
    shared_object: File,
    filter: Option<File>,
}

impl Plugin {
    /// The plug-in installs the seccomp `filter` before the first emulated instruction runs.
    pub fn new(filter: Option<Vec<u8>>) -> io::Result<Self> {
        let filter = match filter {
            Some(bytes) => Some(memory_file("filter", &bytes)?),
            None => None,
        };
        Ok(Self { shared_object: memory_file("plugin", SHARED_OBJECT)?, filter })
    }

    /// The arguments with which QEMU loads the plug-in.
    pub fn args(&self) -> [String; 2] {
        let mut value = format!("file={}", descriptor_path(&self.shared_object));
        if let Some(filter) = &self.filter {
            value += &format!(",filter={}", descriptor_path(filter));
        }
        ["-plugin".to_owned(), value]
    }

    /// The descriptors that those arguments name.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut descriptors = vec![self.shared_object.as_fd()];
        descriptors.extend(self.filter.as_ref().map(AsFd::as_fd));
        descriptors
    }
}
