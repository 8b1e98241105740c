//! Learns from the kernel's log whom the out-of-memory killer has chosen.
//!
//! `/proc/vmstat` counts the kills too, but does not name the victims.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// A read of `/dev/kmsg` fails unless a whole record fits.
const MAX_RECORD_BYTES: usize = 8192;

/// The kernel's log, from the moment at which this was opened.
pub struct OomLog(File);

impl OomLog {
    pub fn open() -> io::Result<Self> {
        let mut log =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        log.seek(SeekFrom::End(0))?;
        Ok(Self(log))
    }

    /// The IDs of the processes that have been killed since the last call.
    pub fn victims(&self) -> Vec<i32> {
        let mut record = [0; MAX_RECORD_BYTES];
        let mut victims = Vec::new();
        loop {
            match (&self.0).read(&mut record) {
                Ok(len @ 1..) => victims.extend(victim(&String::from_utf8_lossy(&record[..len]))),
                // Older records have been overwritten, and the next read goes on after them.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                _ => return victims,
            }
        }
    }
}

/// Parses the line of `__oom_kill_process`. No program can write one with the kernel's priority of
/// 3.
fn victim(record: &str) -> Option<i32> {
    let (_, rest) = record.strip_prefix("3,")?.split_once(": Killed process ")?;
    rest.split_once(' ')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_own_line_names_a_victim() {
        let line = "412,5,-;Memory cgroup out of memory: Killed process 71 (dd) total-vm:9kB\n";
        assert_eq!(victim(&format!("3,{line}")), Some(71));
        assert_eq!(victim(&format!("11,{line}")), None);
        assert_eq!(victim("3,413,6,-;EXT4-fs error\n"), None);
    }
}
