//! The file that a Linux guest gets as its disk, in its share or as pmem.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::task::{NEW_BYTE, OLD_BYTE};

/// How many evenly spaced places of the file are checked.
const PROBES: usize = 4096;

pub struct Data {
    file: File,
    bytes: usize,
}

impl Data {
    /// Leaves the file in the page cache, in folios no larger than `write_bytes`.
    pub fn create(path: &Path, bytes: usize, write_bytes: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
        let piece = vec![OLD_BYTE; write_bytes];
        for offset in (0..bytes).step_by(write_bytes) {
            file.write_all_at(&piece, offset as u64)?;
        }
        Ok(Self { file, bytes })
    }

    /// Checks that so many bytes have changed, or else all. No task writes a block twice before that.
    pub fn check_written(&self, written: usize) -> Result<()> {
        let spacing = self.bytes / PROBES;
        let mut found = 0;
        for offset in (0..self.bytes).step_by(spacing) {
            let mut byte = [0];
            self.file.read_exact_at(&mut byte, offset as u64)?;
            match byte[0] {
                NEW_BYTE => found += spacing,
                other => ensure!(other == OLD_BYTE, "byte {offset} of the data is wrong"),
            }
        }
        ensure!(
            found >= written.min(self.bytes),
            "of {written} bytes written, {found} have arrived"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_and_wrong_writes_are_noticed() {
        let directory = tempfile::tempdir().unwrap();
        let data = Data::create(&directory.path().join("data"), 4 * PROBES, 512).unwrap();
        data.file.write_all_at(&[NEW_BYTE; 100], 400).unwrap();
        data.check_written(100).unwrap();
        assert!(data.check_written(104).unwrap_err().to_string().contains("100 have arrived"));
        data.file.write_all_at(&[0], 8).unwrap();
        assert!(data.check_written(0).unwrap_err().to_string().contains("byte 8"));
    }
}
