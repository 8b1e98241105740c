//! What sysfs says of a PCI function.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) fn directory(address: &str) -> PathBuf {
    Path::new("/sys/bus/pci/devices").join(address)
}

/// Whether the function is known to be something other than a network controller, such as an NVMe
/// drive.
pub(crate) fn lacks_network(address: &str) -> bool {
    let class = fs::read_to_string(directory(address).join("class"));
    class.is_ok_and(|class| !class.starts_with("0x02"))
}
