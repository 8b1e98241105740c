//! Places devices in QEMU's machine so that their addresses are known beforehand.

use std::io;

use turnstile_sys::Context;

use crate::Emulator;

/// Root ports fill slots from here, eight to a slot, clear of the disks.
const FIRST_PORT_SLOT: u8 = 0x18;
/// A drive is sparse, so it takes only as much of this machine's disk as is written.
const DRIVE_BYTES: u64 = 16 << 30;

pub(super) struct Topology<'a> {
    pub emulator: &'a mut Emulator,
}

impl Topology<'_> {
    pub fn add(&mut self, device: &str) {
        self.emulator.qemu_args(["-device", device]);
    }

    /// Adds a root port with these functions behind it, which is then an IOMMU group.
    ///
    /// The firmware numbers buses in the order of their ports, so none may be left out.
    pub fn add_bus(&mut self, bus: u8, functions: &[&str]) {
        let slot = FIRST_PORT_SLOT + (bus - 1) / 8;
        let function = (bus - 1) % 8;
        self.add(&format!(
            "pcie-root-port,id=bus{bus},chassis={bus},addr={slot:x}.{function},multifunction=on"
        ));
        let several = if functions.len() > 1 { "on" } else { "off" };
        for (function, device) in functions.iter().enumerate() {
            self.add(&format!("{device},bus=bus{bus},addr=0.{function},multifunction={several}"));
        }
    }

    /// Adds blank storage for a disk or an NVMe namespace, as the drive `name`.
    pub fn add_drive(&mut self, name: &str) -> io::Result<()> {
        let image = tempfile::tempfile().context("create a drive")?;
        image.set_len(DRIVE_BYTES)?;
        let path = self.emulator.qemu_image(image);
        let drive =
            format!("driver=file,node-name={name},filename={path},locking=off,cache.no-flush=on");
        self.emulator.qemu_args(["-blockdev", &drive]);
        Ok(())
    }
}
