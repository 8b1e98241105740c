//! The tasks on a share and on pmem.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, mount};
use turnstile_bare::step::Operation;

use super::window;
use crate::bench::SHARE;
use crate::task::{
    ARCHIVE, BLOCK_BYTES, DATA_FILE, Kind, MIB, NEW_BYTE, OLD_BYTE, UNPACKED_TREE, WALKED_TREE,
    Window,
};
use crate::tree;

const MOUNT_POINT: &str = "/mnt";
const PMEM: &str = "/dev/pmem0";

/// An odd number of pieces, so that the requests visit every piece before they repeat one.
const STRIDE: usize = 769;

pub fn mount_share(dax: bool) -> Result<()> {
    let options = if dax { c"dax" } else { c"" };
    mount(SHARE, MOUNT_POINT, "virtiofs", MountFlags::empty(), options)
        .context("cannot mount the share")
}

/// Checks every block of a disk and writes it back, so that no job is the first to touch one.
pub fn touch_disk(path: &str) -> Result<()> {
    let disk = open_direct(path.as_ref(), Operation::Write)?;
    let buffer = aligned_buffer(MIB);
    for index in 0..Kind::Disk.data_bytes() / MIB {
        read_piece(&disk, buffer, index)?;
        write_piece(&disk, buffer, index)?;
    }
    Ok(())
}

pub fn requests(operation: Operation, bytes: usize, length: Duration) -> Result<Window> {
    let file = open_direct(&in_share(DATA_FILE), operation)?;
    let buffer = aligned_buffer(bytes);
    let pieces = Kind::Share.data_bytes() / bytes;
    let mut index = 0;
    window::repeat(length, 1, || {
        index = (index + STRIDE) % pieces;
        match operation {
            Operation::Read => read_piece(&file, buffer, index),
            Operation::Write => write_piece(&file, buffer, index),
        }
    })
}

pub fn walk(files: usize) -> Result<Window> {
    window::measure(|| tree::walk(&in_share(WALKED_TREE), files).map(|()| files))
}

pub fn unpack(files: usize) -> Result<Window> {
    let archive = Path::new("/").join(ARCHIVE);
    // From here on the archive is in the guest's cache, and its disk plays no part.
    io::copy(&mut File::open(&archive)?, &mut io::sink())?;
    fs::create_dir(in_share(UNPACKED_TREE))?;
    let mut tar = Command::new("/bin/busybox");
    tar.args(["tar", "-xf"]).arg(archive).arg("-C").arg(in_share(UNPACKED_TREE));
    window::measure(|| {
        let status = tar.status()?;
        ensure!(status.success(), "tar: {status}");
        Ok(files)
    })
}

pub fn read_pmem() -> Result<Window> {
    // Linux adds the device in the background. If it never does, the host gives up.
    while !Path::new(PMEM).exists() {
        thread::sleep(Duration::from_millis(10));
    }
    in_order(&open_direct(PMEM.as_ref(), Operation::Read)?, read_piece)
}

/// The file is overwritten, since Linux sends a write that extends one as a request.
pub fn write_dax() -> Result<Window> {
    in_order(&File::options().write(true).open(in_share(DATA_FILE))?, write_piece)
}

fn in_order(file: &File, transfer: fn(&File, &mut [u8], usize) -> Result<()>) -> Result<Window> {
    let buffer = aligned_buffer(MIB);
    let pieces = Kind::Mapping.data_bytes() / MIB;
    window::measure(|| {
        for index in 0..pieces {
            transfer(file, buffer, index)?;
        }
        Ok(pieces)
    })
}

/// Checks both ends of the piece. No task reads after one that writes.
fn read_piece(file: &File, buffer: &mut [u8], index: usize) -> Result<()> {
    let last = buffer.len() - 1;
    buffer[0] = 0;
    buffer[last] = 0;
    file.read_exact_at(buffer, (index * buffer.len()) as u64)?;
    ensure!(buffer[0] == OLD_BYTE && buffer[last] == OLD_BYTE, "a read gave wrong data");
    Ok(())
}

fn write_piece(file: &File, buffer: &mut [u8], index: usize) -> Result<()> {
    Ok(file.write_all_at(buffer, (index * buffer.len()) as u64)?)
}

fn open_direct(path: &Path, operation: Operation) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(operation == Operation::Write).custom_flags(libc::O_DIRECT);
    options.open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// A buffer for direct I/O. The guest ends soon, so it is never freed.
fn aligned_buffer(bytes: usize) -> &'static mut [u8] {
    let memory = vec![NEW_BYTE; bytes + BLOCK_BYTES].leak();
    let padding = memory.as_ptr().align_offset(BLOCK_BYTES);
    &mut memory[padding..][..bytes]
}

fn in_share(name: &str) -> PathBuf {
    Path::new(MOUNT_POINT).join(name)
}
