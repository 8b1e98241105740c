//! Finds the guest's disks, and the file systems on them.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;
use turnstile_init::FileSystem;

use crate::sysfs;

/// A virtio disk is there once its driver has loaded, but others are probed in the background.
pub const DISK_TIMEOUT: Duration = Duration::from_secs(2);

/// The node of the virtio disk with this index, once it can be opened.
pub fn wait_for(index: usize) -> Result<PathBuf> {
    let node = PathBuf::from(format!("/dev/vd{}", letters(index)));
    ensure!(appears(&node, DISK_TIMEOUT), "there is no {}; it takes virtio-blk", node.display());
    Ok(node)
}

/// Linux counts disks from `a` to `z`, and goes on with `aa`.
fn letters(index: usize) -> String {
    let mut name = if index < 26 { String::new() } else { letters(index / 26 - 1) };
    name.extend(('a'..='z').nth(index % 26));
    name
}

pub fn mount(
    device: &Path,
    target: &Path,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    rustix::mount::mount(device, target, kind, flags, options)
        .with_context(|| format!("cannot mount {} as {kind}", device.display()))
}

pub fn appears(disk: &Path, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    while !sysfs::can_open(disk) {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

/// The disk itself if it holds a file system, or else the one partition that does. `advice` is for
/// a disk with several.
pub fn locate(disk: &Path, advice: &str) -> Result<(PathBuf, FileSystem)> {
    if let Some(kind) = identify(disk)? {
        return Ok((disk.to_owned(), kind));
    }
    let mut found = Vec::new();
    for partition in partitions(disk) {
        if let Some(kind) = identify(&partition)? {
            found.push((partition, kind));
        }
    }
    let disk = disk.display();
    ensure!(found.len() < 2, "{disk} has several file systems; {advice}");
    found.pop().with_context(|| format!("{disk} holds no ext4, erofs or squashfs file system"))
}

fn identify(device: &Path) -> Result<Option<FileSystem>> {
    let mut head = Vec::with_capacity(FileSystem::HEAD_LEN);
    File::open(device)
        .and_then(|file| file.take(FileSystem::HEAD_LEN as u64).read_to_end(&mut head))
        .with_context(|| format!("cannot read {}", device.display()))?;
    Ok(FileSystem::identify(&head))
}

fn partitions(disk: &Path) -> impl Iterator<Item = PathBuf> {
    let dir = Path::new("/sys/class/block").join(disk.file_name().unwrap_or_default());
    let partitions = sysfs::entries(dir).filter(|entry| entry.join("partition").exists());
    partitions.map(|partition| sysfs::node(&partition))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_are_lettered_as_linux_does() {
        assert_eq!([0, 25, 26, 30].map(letters), ["a", "z", "aa", "ae"]);
    }
}
