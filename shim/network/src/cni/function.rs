//! A virtual function, as sysfs shows it.

use std::fs;
use std::path::Path;

use super::error::{Code, Error};
use crate::pci;

/// The address as sysfs spells it, so that one function has one reservation.
pub(super) fn canonical_address(id: &str) -> Result<String, Error> {
    let numbers = id.split([':', '.']).map(|digits| u32::from_str_radix(digits, 16).ok());
    let (domain, bus, device, function) = match numbers.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[domain, bus, device, function]) => (domain, bus, device, function),
        Some(&[bus, device, function]) => (0, bus, device, function),
        _ => {
            let message = format!("deviceID is {id:?}, not a PCI address such as 0000:3b:02.0");
            return Err(Code::InvalidConfig.because(message));
        }
    };
    Ok(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}

/// Checks that `address` is a virtual function that a guest can be given.
pub(super) fn check(address: &str) -> Result<(), Error> {
    let directory = pci::directory(address);
    let problem = match link_target(&directory.join("driver")).as_deref() {
        _ if !directory.exists() => "is no PCI device of this host's".to_owned(),
        _ if !directory.join("physfn").exists() => "is not a virtual function".to_owned(),
        Some("vfio-pci") => return Ok(()),
        driver => format!("is bound to {}, and must be to vfio-pci", driver.unwrap_or("no driver")),
    };
    Err(Code::InvalidConfig.because(format!("{address} {problem}")))
}

/// The function's number among those of its physical function.
pub(super) fn number(address: &str) -> Option<u32> {
    let mut entries = fs::read_dir(pci::directory(address).join("physfn")).ok()?.flatten();
    let link = entries.find(|entry| link_target(&entry.path()).as_deref() == Some(address))?;
    link.file_name().to_str()?.strip_prefix("virtfn")?.parse().ok()
}

/// The interfaces of the physical function: none unless that is a NIC with the host's driver.
pub(super) fn parent_interfaces(address: &str) -> Vec<String> {
    let entries = fs::read_dir(pci::directory(address).join("physfn/net")).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
}

fn link_target(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}
