//! PCI functions as the emulated host's kernel shows them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use turnstile_sys::Context;

pub(super) fn path(address: &str) -> PathBuf {
    Path::new("/sys/bus/pci/devices").join(address)
}

pub(super) fn write(address: &str, attribute: &str, value: &str) -> io::Result<()> {
    fs::write(path(address).join(attribute), value)
        .context(format!("set {attribute} of {address}"))?;
    Ok(())
}

/// Takes a function from its driver, if it has one, and gives it to vfio-pci.
pub(super) fn bind_to_vfio(address: &str) -> io::Result<()> {
    write(address, "driver_override", "vfio-pci")?;
    if path(address).join("driver").exists() {
        write(address, "driver/unbind", address)?;
    }
    fs::write("/sys/bus/pci/drivers/vfio-pci/bind", address)
        .context(format!("bind {address} to vfio-pci"))?;
    Ok(())
}
