//! A driver that abuses any virtio device's queues and registers, and the PCI bus that it is on.

use std::thread;
use std::time::Duration;

use turnstile_devices::bus::{BusDevice, Space};
use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Via};
use turnstile_devices::virtio::{Features, VirtioDevice};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use crate::Input;

const BUFFERS: u64 = 0x10_0000;
const VERSION_1: u64 = 1 << 32;

/// Time for the device's threads to get to what was offered.
const TURN: Duration = Duration::from_micros(100);

/// `header` makes what the device expects at the start of a request.
pub fn drive<const QUEUES: usize>(
    device: impl VirtioDevice,
    input: &mut Input<'_>,
    header: fn(&mut Input<'_>) -> Vec<u8>,
) {
    let counters = device.queue_counters().to_vec();
    let guest = Guest::new(device, input.one_of(&[Via::Mmio, Via::Pci]));
    while !input.is_spent() {
        place_bar(&guest);
        let features = Features(guest.offered().0 & (!input.number() | VERSION_1));
        if guest.negotiate(features) {
            let mut queues = guest.start_with::<QUEUES>(features);
            for _ in 0..input.below(32) {
                use_queue(
                    &guest,
                    &mut queues[usize::from(input.any::<u8>()) % QUEUES],
                    input,
                    header,
                );
            }
            thread::sleep(TURN);
        }
        // The registers are then used while the device is suspended, or after it has resumed.
        if input.below(4) == 1 {
            guest.handle.suspend().unwrap();
        }
        if input.any() {
            guest.handle.resume().unwrap();
        }
        for _ in 0..input.below(32) {
            use_register(&guest, input);
        }
    }
    guest.handle.resume().unwrap();
    place_bar(&guest);
    guest.start::<QUEUES>();
    assert!(counters.iter().all(|it| !it.last_error().unwrap_or_default().contains("panicked")));
}

/// Reads or writes up to 8 bytes.
pub fn access(device: &dyn BusDevice, offset: u64, input: &mut Input<'_>) {
    let data = &mut input.number().to_le_bytes()[..input.one_of(&[4, 4, 4, 2, 2, 1, 8, 3, 0])];
    if input.below(4) == 0 { device.read(offset, data) } else { device.write(offset, data) }
}

fn place_bar(guest: &Guest) {
    let port = Guest::PORT.into();
    for (register, value) in [(0x10, Guest::BASE), (0x14, 0), (0x20, port), (0x04, 7)] {
        guest.pci.ecam().write(Guest::SLOT + register, &value.to_le_bytes()[..4]);
    }
    // The queues ring the ports, from which a write to the other doorbells takes the hypervisor.
    guest.pci.window(Space::Ports, port).write(0, &[0, 0]);
}

fn use_queue(
    guest: &Guest,
    queue: &mut DriverQueue,
    input: &mut Input<'_>,
    header: fn(&mut Input<'_>) -> Vec<u8>,
) {
    let place = |input: &mut Input<'_>| match input.below(16) {
        0 => GuestAddress(input.number()),
        1 => GuestAddress(u64::from(Guest::MEMORY_BYTES).wrapping_sub(input.number())),
        2 => GuestAddress(Guest::WINDOW),
        slot => GuestAddress(BUFFERS + (u64::from(slot) << 12)),
    };
    let len = |input: &mut Input<'_>| {
        if input.any() { input.word() } else { input.one_of(&[1, 16, 512, 4096]) }
    };
    match input.below(8) {
        0 => {
            let flags = input.below(8).into();
            let next = input.below(16).into();
            let descriptor = Descriptor::new(place(input).0, len(input), flags, next);
            queue.set_descriptor(input.below(16).into(), descriptor);
        }
        1 => _ = queue.offer(if input.any() { input.any() } else { input.below(16).into() }),
        2 => _ = guest.memory.write_slice(&input.record(16), place(input)),
        kind => {
            let bytes = header(input);
            let start = place(input);
            // The place may lie outside the memory, on purpose.
            let _ = guest.memory.write_slice(&bytes, start);
            let mut chain = vec![Buffer::readable(start, bytes.len().try_into().unwrap())];
            chain.extend((0..input.below(3)).map(|_| Buffer::readable(place(input), len(input))));
            chain.extend((0..input.below(3)).map(|_| Buffer::writable(place(input), len(input))));
            // A queue that receives takes nothing readable.
            let chain = &chain[usize::from(kind == 3 && chain.len() > 1)..];
            match kind {
                4 => queue.submit_indirect(GuestAddress(BUFFERS), chain),
                _ => queue.submit(chain),
            };
        }
    }
}

fn use_register(guest: &Guest, input: &mut Input<'_>) {
    let offset = u64::from(input.any::<u8>());
    match input.below(8) {
        0 => access(&*guest.pci.config_ports(), offset % 8, input),
        1 | 2 => access(&*guest.pci.ecam(), Guest::SLOT + offset, input),
        3 => access(&*guest.pci.ecam(), input.number() % (1 << 20), input),
        4 => access(&*guest.registers, u64::from(input.below(8)) << 12 | offset, input),
        5 => access(&*guest.pci.window(Space::Ports, Guest::PORT.into()), offset % 16, input),
        _ => access(&*guest.registers, 2 * offset, input),
    }
}
