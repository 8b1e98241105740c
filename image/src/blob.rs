//! A range of a file, which may be a member of an archive.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

/// The part of a file that is still to be read. Each clone has a position of its own.
#[derive(Clone)]
pub(crate) struct Blob {
    file: Arc<File>,
    offset: u64,
    len: u64,
}

impl Blob {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        // Without NONBLOCK, a FIFO in a layout would hang the import.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Self::whole(rustix::fs::open(path, flags, Mode::empty())?.into())
    }

    pub(crate) fn whole(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self { file: Arc::new(file), offset: 0, len: metadata.len() })
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Up to `len` bytes from `offset` on: fewer if the blob ends before.
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        let len = len.min(self.len - offset);
        Self { file: Arc::clone(&self.file), offset: self.offset + offset, len }
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.len).unwrap_or(usize::MAX));
        let len = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += len as u64;
        self.len -= len as u64;
        Ok(len)
    }
}
