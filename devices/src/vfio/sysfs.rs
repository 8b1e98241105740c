//! What can be known of a device without opening it, which takes a reset.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::error::failed_to;
use super::{Address, Error};

// From linux/ioport.h.
const IORESOURCE_MEM: u64 = 0x200;
const IORESOURCE_PREFETCH: u64 = 0x2000;
const IORESOURCE_MEM_64: u64 = 0x10_0000;

/// Besides VFIO's own, the drivers that make no DMA and so may share a group with it.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];

/// A device that is bound to vfio-pci, in a group that can be used.
#[derive(Clone, Debug)]
pub struct HostDevice {
    /// The device's address on the host.
    pub address: Address,
    /// The number of its IOMMU group.
    pub group: u32,
    /// What a kernel finds its driver by.
    pub modalias: String,
    /// The device's memory BARs. BARs for ports are not passed through.
    pub bars: Vec<Bar>,
    /// Whether the kernel knows a way to reset it alone.
    pub can_reset: bool,
}

/// A memory BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bar {
    /// The number of the BAR, from 0 to 5.
    pub index: u8,
    /// The size in bytes, which is a power of two.
    pub size: u64,
    /// Whether the BAR may lie above 4 GiB.
    pub is_64_bit: bool,
    /// Whether reading the BAR changes nothing.
    pub is_prefetchable: bool,
}

impl HostDevice {
    /// Fails with the fix if the host is not set up to pass the device through.
    pub fn inspect(address: Address) -> Result<Self, Error> {
        let dir = address.sysfs();
        if !dir.exists() {
            return Err(Error::Missing);
        }
        let group = link_name(&dir.join("iommu_group")).and_then(|name| name.parse().ok());
        let group = group.ok_or(Error::NoIommu)?;
        let driver = link_name(&dir.join("driver"));
        if !driver.as_deref().is_some_and(is_vfio) {
            let fix = bind_commands(address, driver.is_some());
            return Err(Error::NotBound { driver: driver.unwrap_or("no driver".into()), fix });
        }
        let members =
            dir.join("iommu_group/devices").read_dir().map_err(failed_to("list its group"))?;
        for member in members.flatten() {
            if let Some(driver) = link_name(&member.path().join("driver"))
                && !is_vfio(&driver)
                && !HARMLESS_DRIVERS.contains(&driver.as_str())
                && let Ok(sibling) = member.file_name().to_string_lossy().parse()
            {
                let fix = bind_commands(sibling, true);
                return Err(Error::SharedGroup { sibling: sibling.to_string(), driver, fix });
            }
        }
        let read = |name| fs::read_to_string(dir.join(name)).map_err(failed_to("read sysfs"));
        Ok(Self {
            address,
            group,
            modalias: read("modalias")?.trim_end().into(),
            bars: parse_bars(&read("resource")?),
            can_reset: dir.join("reset").exists(),
        })
    }

    /// The device's own file in `/dev`, if the kernel makes such files.
    pub(super) fn cdev(&self) -> Option<PathBuf> {
        let entry = self.address.sysfs().join("vfio-dev").read_dir().ok()?.next()?.ok()?;
        // The directory is there without the cdev too, but has no device number then.
        if !entry.path().join("dev").exists() {
            return None;
        }
        Some(Path::new("/dev/vfio/devices").join(entry.file_name()))
    }

    /// The addresses that the IOMMU does not translate for the device's group.
    pub(super) fn reserved_regions(&self) -> Result<Vec<Range<u64>>, Error> {
        let path = self.address.sysfs().join("iommu_group/reserved_regions");
        let text = fs::read_to_string(path).map_err(failed_to("read its reserved regions"))?;
        Ok(text.lines().filter_map(parse_reserved_region).collect())
    }
}

/// The addresses of the host's devices that are bound to vfio-pci, in ascending order.
pub fn bound_devices() -> Vec<Address> {
    let mut addresses = Vec::new();
    for device in fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten() {
        if link_name(&device.path().join("driver")).is_some_and(|driver| is_vfio(&driver))
            && let Ok(address) = device.file_name().to_string_lossy().parse()
        {
            addresses.push(address);
        }
    }
    addresses.sort();
    addresses
}

/// Whether an IOMMU remaps the host's interrupts. Linux marks their controllers' names if so.
pub fn remaps_interrupts() -> bool {
    let mut interrupts = fs::read_dir("/sys/kernel/irq").into_iter().flatten().flatten();
    interrupts.any(|interrupt| {
        let controller = fs::read_to_string(interrupt.path().join("chip_name"));
        controller.is_ok_and(|name| name.starts_with("IR-"))
    })
}

fn bind_commands(address: Address, has_driver: bool) -> String {
    let dir = address.sysfs();
    let dir = dir.display();
    let unbind =
        if has_driver { format!("echo {address} > {dir}/driver/unbind; ") } else { String::new() };
    format!(
        "modprobe vfio-pci; echo vfio-pci > {dir}/driver_override; {unbind}\
         echo {address} > /sys/bus/pci/drivers_probe"
    )
}

/// Some devices have a variant of their own, such as `mlx5_vfio_pci`.
fn is_vfio(driver: &str) -> bool {
    driver.contains("vfio")
}

fn link_name(link: &Path) -> Option<String> {
    Some(link.read_link().ok()?.file_name()?.to_str()?.into())
}

/// A line has the first address, the last and a type.
fn parse_reserved_region(line: &str) -> Option<Range<u64>> {
    let mut fields = line.split(' ');
    let first = parse_hex(fields.next()?)?;
    let last = parse_hex(fields.next()?)?;
    // The firmware needs such a region only until the device is given to a guest.
    if fields.next()? == "direct-relaxable" {
        return None;
    }
    Some(first..last.saturating_add(1))
}

fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// Each line has a start, an end and flags. The first six are the BARs.
fn parse_bars(resources: &str) -> Vec<Bar> {
    let parse = |(index, line): (u8, &str)| {
        let mut numbers = line.split(' ').map(parse_hex);
        let start = numbers.next()??;
        let end = numbers.next()??;
        let flags = numbers.next()??;
        if flags & IORESOURCE_MEM == 0 {
            return None;
        }
        Some(Bar {
            index,
            size: end.checked_sub(start)?.checked_add(1).filter(|size| size.is_power_of_two())?,
            is_64_bit: flags & IORESOURCE_MEM_64 != 0,
            is_prefetchable: flags & IORESOURCE_PREFETCH != 0,
        })
    };
    (0..6).zip(resources.lines()).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_that_the_firmware_gives_up_is_not_reserved() {
        let lines = [
            "0x0000000000000000 0x0000000000ffffff direct-relaxable",
            "0x000000007b461000 0x000000007b470fff direct",
            "0x00000000fee00000 0x00000000feefffff msi",
        ];
        let expected = [None, Some(0x7b46_1000..0x7b47_1000), Some(0xfee0_0000..0xfef0_0000)];
        assert_eq!(lines.map(parse_reserved_region), expected);
    }

    #[test]
    fn ports_upper_halves_and_the_rom_are_no_bars() {
        let absent = "0x0 0x0 0x0\n";
        let text = format!(
            "0x800000000 0x80fffffff 0x14220c\n{absent}0xc000 0xc01f 0x40101\n\
             0xfe000000 0xfe003fff 0x40200\n{absent}{absent}0xfd000000 0xfd03ffff 0x46200\n"
        );
        let large = Bar { index: 0, size: 256 << 20, is_64_bit: true, is_prefetchable: true };
        let small = Bar { index: 3, size: 16 << 10, is_64_bit: false, is_prefetchable: false };
        assert_eq!(parse_bars(&text), [large, small]);
    }
}
