//! A disk whose image changes under its driver.

use turnstile_devices::testing::{Guest, Via};
use turnstile_devices::virtio::block::{Block, BlockOptions, Image, OpenOptions};
use turnstile_sys::threads::Threads;

use crate::rig::new_image;

/// Reads `config_generation` (4.1.4.3) or `ConfigGeneration` (4.2.2).
fn generation(guest: &Guest, via: Via) -> u32 {
    let mut bytes = [0; 4];
    match via {
        Via::Pci => guest.registers.read(0x15, &mut bytes[..1]),
        Via::Mmio => guest.registers.read(0xfc, &mut bytes),
    }
    u32::from_le_bytes(bytes)
}

#[test]
fn the_generation_changes_with_the_capacity_before_and_after_the_driver_is_ready() {
    for via in [Via::Mmio, Via::Pci] {
        let file = new_image(&[0; 512]);
        let image = Image::open(file.path(), OpenOptions::default()).unwrap();
        let block = Block::new(image, BlockOptions::new("disk"), Threads::default());
        let tray = block.tray();
        let guest = Guest::new(block, via);
        for sectors in [2, 3] {
            let before = generation(&guest, via);
            assert_eq!(generation(&guest, via), before);
            file.as_file().set_len(sectors * 512).unwrap();
            tray.insert(file.path()).unwrap();
            assert_ne!(generation(&guest, via), before, "{via:?}");
            assert_eq!(u64::from_le_bytes(guest.config(0)), sectors);
            guest.start::<1>();
        }
    }
}
