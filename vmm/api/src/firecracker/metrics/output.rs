//! The file or FIFO that takes the metrics, in whole lines or not at all.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};

use crate::firecracker::logger::open_sink;

/// Room for the lines of a VM with many devices, and for some that its reader has yet to take.
const FIFO_BYTES: usize = 256 << 10;

pub(super) struct Output {
    file: File,
    /// `None` unless the file is a FIFO.
    capacity: Option<usize>,
}

impl Output {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = open_sink("metrics_path", path)?;
        let mut capacity = fcntl_getpipe_size(&file).ok();
        if capacity.is_some_and(|bytes| bytes < FIFO_BYTES) {
            // A user who is at the limit for pipes keeps the size that it has.
            capacity = fcntl_setpipe_size(&file, FIFO_BYTES).ok().or(capacity);
        }
        Ok(Self { file, capacity })
    }

    pub(super) fn write_line(&mut self, line: &str) -> io::Result<()> {
        if !self.has_room(line.len())? {
            return Err(io::Error::other("the FIFO is full"));
        }
        self.file.write_all(line.as_bytes())
    }

    /// A pipe holds a number of pages, and starts a new one for bytes that do not fit in the last.
    /// So those in use are at least half full on average, apart from the first and the last.
    fn has_room(&self, len: usize) -> io::Result<bool> {
        let Some(capacity) = self.capacity else { return Ok(true) };
        let page = rustix::param::page_size();
        let queued = rustix::io::ioctl_fionread(&self.file)?;
        let used = match usize::try_from(queued).map_err(io::Error::other)? {
            0 => 0,
            queued => 2 * queued.div_ceil(page) + 2,
        };
        Ok(used + len.div_ceil(page) <= capacity / page)
    }
}
