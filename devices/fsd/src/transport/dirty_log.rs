//! The frontend's bitmap of the pages that the server has written (vhost-user's "Migration").
//!
//! The queues mark pages in their [`GuestRam`]'s own log, as Turnstile's devices do. The marks reach
//! the frontend whenever a queue stops, which is when a snapshot needs them.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::mm::ProtFlags;
use turnstile_devices::GuestRam;
use turnstile_devices::page_set::PAGE_SIZE;
use vhost::vhost_user::message::VhostUserLog;

use crate::mapping::Mapping;

pub(super) struct DirtyLog {
    mapping: Mapping,
    len: usize,
}

impl DirtyLog {
    pub fn map(log: &VhostUserLog, file: File) -> io::Result<Self> {
        let len = usize::try_from(log.mmap_size).map_err(io::Error::other)?;
        let mapping = Mapping::new(file, log.mmap_offset, len, ProtFlags::READ | ProtFlags::WRITE)?;
        Ok(Self { mapping, len })
    }

    /// Moves the marks of `ram` here. From the first call on, `ram` keeps such marks.
    pub fn collect(&self, ram: &GuestRam) {
        // SAFETY: the mapping is this long, and any bits are a valid atomic.
        let bitmap: &[AtomicU8] =
            unsafe { std::slice::from_raw_parts(self.mapping.start().cast(), self.len) };
        let marks = ram.dirty_log();
        for run in marks.runs() {
            marks.remove(run.clone());
            for span in ram.spans(run) {
                let Ok(first) = usize::try_from(span.address.0 / PAGE_SIZE as u64) else {
                    continue;
                };
                for page in first..first + span.pages.len() {
                    if let Some(byte) = bitmap.get(page / 8) {
                        byte.fetch_or(1 << (page % 8), Relaxed);
                    }
                }
            }
        }
    }
}
