//! Reads the kernel's log as it grows.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

/// A read of `/dev/kmsg` fails unless a whole record fits.
const MAX_RECORD_BYTES: usize = 8192;

/// The kernel's log, from the moment at which this was opened. It is readable while it has a new
/// record.
pub struct KernelLog(File);

impl KernelLog {
    pub fn open() -> io::Result<Self> {
        let mut log =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        log.seek(SeekFrom::End(0))?;
        Ok(Self(log))
    }

    /// The oldest record that has not been read, if there is one.
    pub fn next_record(&self) -> Option<String> {
        let mut record = [0; MAX_RECORD_BYTES];
        loop {
            match (&self.0).read(&mut record) {
                Ok(len @ 1..) => return Some(String::from_utf8_lossy(&record[..len]).into()),
                // Older records have been overwritten, and the next read goes on after them.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                _ => return None,
            }
        }
    }
}

impl AsFd for KernelLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
