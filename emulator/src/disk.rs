//! Image files and block devices of this machine, as disks of the emulated host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{OFlags, fcntl_getfl, ioctl_blkpbszget, ioctl_blksszget};

use crate::descriptors::descriptor_set_path;

const SECTOR_BYTES: u32 = 512;

/// A raw image or a block device to attach to the emulated host.
#[derive(Debug)]
pub struct Disk {
    file: File,
    is_block_device: bool,
    bytes: u64,
    sector_bytes: u32,
    physical_sector_bytes: u32,
    flags: OFlags,
    ignores_flushes: bool,
}

impl Disk {
    /// A disk backed by `file`, and read-only or direct if that is. Locking it is up to the caller.
    pub fn new(mut file: File) -> io::Result<Self> {
        let is_block_device = file.metadata()?.file_type().is_block_device();
        let (sector_bytes, physical_sector_bytes) = if is_block_device {
            (ioctl_blksszget(&file)?, ioctl_blkpbszget(&file)?)
        } else {
            (SECTOR_BYTES, SECTOR_BYTES)
        };
        // Left to itself QEMU rounds up, and a write to the last sector would grow the file.
        let length = file.seek(SeekFrom::End(0))?;
        Ok(Self {
            flags: fcntl_getfl(&file)?,
            file,
            is_block_device,
            bytes: length - length % u64::from(sector_bytes),
            sector_bytes,
            physical_sector_bytes,
            ignores_flushes: false,
        })
    }

    /// Keeps flushes from this machine's disk, for an image that is thrown away.
    pub fn ignore_flushes(mut self) -> Self {
        self.ignores_flushes = true;
        self
    }

    /// The size that the emulated host is told.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The value of QEMU's `-blockdev` option that opens this disk as the node `name`.
    pub(crate) fn backend(&self, name: &str) -> String {
        serde_json::json!({
            "node-name": name,
            "driver": "raw",
            "size": self.bytes,
            "read-only": !self.flags.contains(OFlags::RDWR),
            "discard": "unmap",
            "cache": { "direct": self.flags.contains(OFlags::DIRECT), "no-flush": self.ignores_flushes },
            "file": {
                "driver": if self.is_block_device { "host_device" } else { "file" },
                "filename": descriptor_set_path(&self.file),
                "locking": "off",
            },
        })
        .to_string()
    }

    /// The value of QEMU's `-device` option that shows the node `name`, with that serial number.
    pub(crate) fn frontend(&self, name: &str) -> String {
        let logical = self.sector_bytes;
        let physical = self.physical_sector_bytes;
        // By default QEMU would pause the whole machine when the file system is full.
        format!(
            "virtio-blk-pci,drive={name},serial={name},werror=report,rerror=report,\
             logical_block_size={logical},physical_block_size={physical}"
        )
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_last_sector_is_left_out() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(3 * 512 + 511).unwrap();
        assert_eq!(Disk::new(file).unwrap().bytes, 3 * 512);
    }
}
