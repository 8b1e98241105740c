//! Finds devices, and what their drivers have made of them.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Has the kernel look for new PCI functions.
pub fn rescan() -> io::Result<()> {
    fs::write("/sys/bus/pci/rescan", "1")
}

/// The directory of the PCI function in `slot`.
pub fn function(slot: usize) -> Option<PathBuf> {
    let name = format!(":00:{slot:02x}.0");
    entries("/sys/bus/pci/devices").find(|entry| entry.to_string_lossy().ends_with(&name))
}

/// The directory of a function's network interface.
pub fn interface(function: &Path) -> Option<PathBuf> {
    entries("/sys/class/net").find(|interface| is_below(interface, function))
}

/// The names of a function's disks that can be opened.
pub fn disks(function: &Path) -> Vec<String> {
    let belongs = |disk: &PathBuf| {
        // A disk with several paths lies apart, and links to each controller.
        is_below(disk, function) || entries(disk.join("device")).any(|it| is_below(&it, function))
    };
    let names = entries("/sys/block").filter(belongs);
    let names = names.filter_map(|disk| disk.file_name()?.to_str().map(String::from));
    names.filter(|name| can_open(&Path::new("/dev").join(name))).collect()
}

/// The kernel makes a disk's node a moment before the disk answers.
pub fn can_open(node: &Path) -> bool {
    let is_early =
        |error: io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO));
    !fs::File::open(node).is_err_and(is_early)
}

/// How many pmem devices have both of their drivers. Their disks are made in the background.
pub fn expected_pmem_count() -> usize {
    if !Path::new("/sys/bus/nd/drivers/nd_pmem").exists() {
        return 0;
    }
    let bound = entries("/sys/bus/virtio/drivers/virtio_pmem");
    bound.filter(|device| device.join("features").exists()).count()
}

/// The node in `/dev` of the block device with this directory.
pub fn node(block_device: &Path) -> PathBuf {
    Path::new("/dev").join(block_device.file_name().unwrap_or_default())
}

/// The paths in a directory, or none if it cannot be read.
pub fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A link from elsewhere in sysfs names each device on its way, so it need not be resolved, which
/// would take a system call for each of them.
fn is_below(link: &Path, device: &Path) -> bool {
    link.read_link().is_ok_and(|target| target.iter().any(|step| Some(step) == device.file_name()))
}
