//! The configuration space: the driver's writes, the device's changes, and their generation.

use std::sync::atomic::{AtomicU8, Ordering};

use turnstile_devices::counters::QueueCounters;
use turnstile_devices::testing::{Buffer, Guest, Via};
use turnstile_devices::virtio::block::{Block, BlockOptions, Image, OpenOptions};
use turnstile_devices::virtio::{Chain, Simple, SimpleDevice};
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::threads::Threads;

use crate::rig::{DATA, new_image};

/// Has one byte of configuration, and answers each request with its queue's number as the length.
#[derive(Default)]
struct OneByte(AtomicU8);

impl SimpleDevice for OneByte {
    const ID: u32 = 5;
    const POLICY: &'static DevicePolicy = &DevicePolicy::NONE;
    const QUEUES: usize = 3;

    fn config(&self) -> Vec<u8> {
        vec![self.0.load(Ordering::Relaxed)]
    }

    fn write_config(&self, _offset: u64, data: &[u8]) {
        self.0.store(data[0], Ordering::Relaxed);
    }

    fn answer(&self, queue: u16, _chain: &mut Chain, _counters: &QueueCounters) -> u32 {
        queue.into()
    }
}

fn new_guest(via: Via) -> Guest {
    Guest::new(Simple::with_model("device".into(), OneByte::default(), Threads::default()), via)
}

#[test]
fn the_generation_changes_with_the_capacity_before_and_after_the_driver_is_ready() {
    for via in [Via::Mmio, Via::Pci] {
        let file = new_image(&[0; 512]);
        let image = Image::open(file.path(), OpenOptions::default()).unwrap();
        let guest =
            Guest::new(Block::new(image, BlockOptions::new("disk"), Threads::default()), via);
        for sectors in [2, 3] {
            let before = guest.config_generation();
            assert_eq!(guest.config_generation(), before);
            file.as_file().set_len(sectors * 512).unwrap();
            Block::replace_image(&guest.handle, file.path(), || file.reopen()).unwrap();
            assert_ne!(guest.config_generation(), before, "{via:?}");
            assert_eq!(u64::from_le_bytes(guest.config(0)), sectors);
            guest.start::<1>();
        }
    }
}

#[test]
fn only_a_write_within_the_space_reaches_the_device() {
    for via in [Via::Mmio, Via::Pci] {
        let guest = new_guest(via);
        let before = guest.config_generation();
        guest.write_config(1, &[1]);
        guest.write_config(0, &[2, 2]);
        guest.write_config(0, &[]);
        assert_eq!((guest.config(0), guest.config_generation()), ([0], before));
        guest.write_config(0, &[7]);
        assert_eq!(guest.config(0), [7]);
        assert_ne!(guest.config_generation(), before);
    }
}

#[test]
fn a_change_interrupts_a_ready_driver_that_has_no_queue() {
    let guest = new_guest(Via::Mmio);
    let interrupts_after_setting = |value| {
        guest
            .handle
            .update(|device: &mut Simple<OneByte>| device.model().write_config(0, &[value]))
            .unwrap();
        guest.hypervisor.take_interrupts(Guest::LINE)
    };
    assert_eq!(interrupts_after_setting(1), 0);
    guest.start::<0>();
    assert_eq!([1, 2].map(interrupts_after_setting), [0, 1]);
    let mut status = [0; 4];
    guest.registers.read(0x60, &mut status);
    assert_eq!(status, [2, 0, 0, 0]);
    assert!(guest.handle.update(|_: &mut Block| ()).is_err());
}

#[test]
fn one_thread_answers_every_queue_of_a_simple_device() {
    let guest = new_guest(Via::Pci);
    let mut queues = guest.start::<3>();
    for index in [2_u8, 0, 1, 1, 2] {
        let queue = &mut queues[usize::from(index)];
        queue.submit(&[Buffer::writable(DATA, 8)]);
        assert_eq!(queue.wait().len, u32::from(index));
    }
}
