//! The images of disks and pmem, as block devices of the emulated host.
//!
//! QEMU serves qcow2 and overlays, since a block device cannot grow as their files do. Ephemeral writes
//! and a snapshot's layers are left to the inner process, which must know them in order to save them.

use std::io;

use turnstile::{DiskFormat, OpenImage, StandIn};
use turnstile_emulator::{Disk, Emulator};

pub(super) fn attach(image: &OpenImage, emulator: &mut Emulator) -> io::Result<StandIn> {
    let mut disk: Option<Disk> = None;
    for (file, format) in &image.layers {
        let file = file.try_clone()?;
        disk = Some(match format {
            DiskFormat::Qcow2 => Disk::qcow2(file, disk)?,
            _ => Disk::new(file)?,
        });
    }
    let mut stand_in = StandIn {
        image: disk.map(|disk| emulator.disk(disk)),
        is_translated: image.layers.iter().any(|(_, format)| *format == DiskFormat::Qcow2),
        scratch: None,
        identity: image.identity,
    };
    if let Some(file) = &image.scratch {
        stand_in.scratch = Some(emulator.disk(Disk::new(file.try_clone()?)?.ignore_flushes()));
    }
    Ok(stand_in)
}
