//! Image files and block devices of this machine, as disks of the emulated host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::iter;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{OFlags, fcntl_getfl, ioctl_blkpbszget, ioctl_blksszget};

use crate::descriptors::descriptor_set_path;

const SECTOR_BYTES: u32 = 512;

/// An image or a block device to attach to the emulated host.
#[derive(Debug)]
pub struct Disk {
    file: File,
    is_block_device: bool,
    bytes: u64,
    sector_bytes: u32,
    physical_sector_bytes: u32,
    flags: OFlags,
    ignores_flushes: bool,
    is_qcow2: bool,
    /// The disk on which this one is an overlay.
    base: Option<Box<Disk>>,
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
            is_qcow2: false,
            base: None,
        })
    }

    /// A disk backed by the qcow2 image `file`, on `base` in place of any file that the image names.
    /// The caller must have refused an image with an external data file.
    pub fn qcow2(file: File, base: Option<Self>) -> io::Result<Self> {
        let mut disk = Self { is_qcow2: true, ..Self::new(file)? };
        if let Some(base) = base {
            disk.sector_bytes = base.sector_bytes;
            disk.physical_sector_bytes = base.physical_sector_bytes;
            disk.base = Some(Box::new(base));
        }
        Ok(disk)
    }

    /// This disk, and each one below it.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |disk| disk.base.as_deref())
    }

    /// Keeps flushes from this machine's disk, for an image that is thrown away.
    pub fn ignore_flushes(mut self) -> Self {
        self.ignores_flushes = true;
        self
    }

    /// The size of the file, in whole sectors.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The value of QEMU's `-blockdev` option that opens this disk as the node `name`.
    pub(crate) fn backend(&self, name: &str) -> String {
        let mut node = self.node();
        node["node-name"] = name.into();
        node.to_string()
    }

    fn node(&self) -> serde_json::Value {
        let mut node = serde_json::json!({
            "read-only": !self.flags.contains(OFlags::RDWR),
            "discard": "unmap",
            "cache": { "direct": self.flags.contains(OFlags::DIRECT), "no-flush": self.ignores_flushes },
            "file": {
                "driver": if self.is_block_device { "host_device" } else { "file" },
                "filename": descriptor_set_path(&self.file),
                "locking": "off",
            },
        });
        if self.is_qcow2 {
            node["driver"] = "qcow2".into();
            // A null keeps QEMU from opening the file that the header names.
            node["backing"] = self.base.as_deref().map(Self::node).into();
        } else {
            node["driver"] = "raw".into();
            node["size"] = self.bytes.into();
        }
        node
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
