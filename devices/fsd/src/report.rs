//! What a server tells its parent of the last save or restore. vhost-user carries only whether that
//! has failed, so the words go through a file that both hold.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use turnstile_sys::frame;

const MAX_REPORT_BYTES: usize = 64 << 10;

/// How a save or a restore has gone.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Why it has failed.
    pub error: Option<String>,
    /// What the guest has lost by a restore, such as a file that the host has removed.
    pub warnings: Vec<String>,
}

/// The file in which a server leaves its [`Report`].
#[derive(Clone, Debug)]
pub struct ReportFile(pub(crate) Arc<File>);

impl ReportFile {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(rustix::fs::memfd_create("fsd-report", MemfdFlags::CLOEXEC)?.into())))
    }

    pub(crate) fn write(&self, report: &Report) -> io::Result<()> {
        self.0.write_all_at(&frame::encode(report)?, 0)
    }

    /// The report of the last `CHECK_DEVICE_STATE`, or an empty one if the server has left none.
    pub fn read(&self) -> Report {
        let mut bytes = vec![0; MAX_REPORT_BYTES];
        let len = self.0.read_at(&mut bytes, 0).unwrap_or(0);
        let mut report: Report = frame::receive(&bytes[..len], len).unwrap_or_default();
        // The guest chooses the names of files.
        for text in report.error.iter_mut().chain(&mut report.warnings) {
            *text = text.replace(char::is_control, " ");
        }
        report
    }
}
