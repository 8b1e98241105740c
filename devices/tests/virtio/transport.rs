//! Negotiation, doorbells and interrupts, over MMIO and PCI.

use turnstile_devices::bus::{BusDevice, Space};
use turnstile_devices::hypervisor::{Gsi, MsiMessage};
use turnstile_devices::testing::{Guest, Via, wait_until};
use turnstile_devices::virtio::Features;

use crate::rig::*;

const VERSION_1: u64 = 1 << 32;
const EVENT_IDX: u64 = 1 << 29;

fn read<const N: usize>(device: &dyn BusDevice, offset: u64) -> [u8; N] {
    let mut bytes = [0; N];
    device.read(offset, &mut bytes);
    bytes
}

#[test]
fn only_offered_features_of_a_modern_driver_are_agreed() {
    for via in [Via::Mmio, Via::Pci] {
        let guest = Rig::new(via).guest;
        assert_eq!(u64::from_le_bytes(guest.config(0)), SECTORS);
        assert!(guest.negotiate(Features(VERSION_1)));
        assert!(!guest.negotiate(Features(guest.offered().0 & !VERSION_1)));
        assert!(!guest.negotiate(Features(VERSION_1 | 1 << 50)));
    }
}

#[test]
fn a_line_interrupts_only_when_asked_to_and_until_acknowledged() {
    for declined in [0, EVENT_IDX] {
        let mut rig = Rig::new(Via::Mmio);
        [rig.queue] = rig.guest.start_with(Features(rig.guest.offered().0 & !declined));
        rig.read(0, 512).unwrap();
        wait_until(|| rig.guest.hypervisor.take_interrupts(Guest::LINE) == 1);
        assert_eq!(read(&*rig.guest.registers, 0x60), [1, 0, 0, 0]);
        rig.guest.registers.write(0x64, &[1, 0, 0, 0]);
        assert_eq!(read(&*rig.guest.registers, 0x60), [0; 4]);

        rig.queue.want_interrupt(false);
        rig.read(0, 512).unwrap();
        rig.guest.reset();
        assert_eq!(rig.guest.hypervisor.take_interrupts(Guest::LINE), 0);
    }
}

#[test]
fn a_masked_vector_keeps_its_interrupt_until_it_is_unmasked() {
    const ENTRY_1: u64 = 0x4010;
    const PENDING: u64 = 0x5000;
    let mut rig = Rig::new(Via::Pci);
    let ecam = rig.guest.pci.ecam();
    let bar = rig.guest.registers.clone();
    let [capability] = read(&*ecam, Guest::SLOT + 0x34);
    assert_eq!(read(&*ecam, Guest::SLOT + u64::from(capability)), [0x11]);
    ecam.write(Guest::SLOT + u64::from(capability) + 2, &[0, 0x80]);
    bar.write(ENTRY_1, &0xfee0_1000_u64.to_le_bytes());
    bar.write(ENTRY_1 + 8, &0x31_u32.to_le_bytes());
    bar.write(0x1a, &[1, 0]);

    rig.read(0, 512).unwrap();
    wait_until(|| read(&*bar, PENDING) == [0b10]);
    assert_eq!(rig.guest.hypervisor.take_interrupts(Gsi(1)), 0);
    bar.write(ENTRY_1 + 12, &[0; 4]);
    assert_eq!(
        rig.guest.hypervisor.route(Gsi(1)),
        Some(MsiMessage { address: 0xfee0_1000, data: 0x31 })
    );
    assert_eq!(rig.guest.hypervisor.take_interrupts(Gsi(1)), 1);
    assert_eq!(read(&*bar, PENDING), [0]);
}

#[test]
fn a_bar_can_be_sized_and_its_doorbell_follows_it() {
    let guest = Rig::new(Via::Pci).guest;
    let ecam = guest.pci.ecam();
    guest.registers.write(0x3000, &[0, 0]);
    let bar0 = Guest::SLOT + 0x10;
    ecam.write(bar0, &[0xff; 4]);
    assert_eq!(u32::from_le_bytes(read(&*ecam, bar0)) & !0xf, 0xffff_8000);

    ecam.write(bar0, &0xc001_0000_u32.to_le_bytes());
    assert_eq!(read(&*guest.registers, 0x1_2000), SECTORS.to_le_bytes());
    assert_eq!(read(&*guest.registers, 0x2000), [0xff; 8]);
    assert!(guest.hypervisor.ring(Space::Memory, 0xc001_3000, 0));
    assert!(!guest.hypervisor.ring(Space::Memory, 0xc000_3000, 0));
}

#[test]
fn the_port_bar_can_be_sized_moved_and_switched_off() {
    let guest = Rig::new(Via::Pci).guest;
    let ecam = guest.pci.ecam();
    let bar4 = Guest::SLOT + 0x20;
    assert_eq!(u32::from_le_bytes(read(&*ecam, bar4)), u32::from(Guest::PORT) | 1);
    ecam.write(bar4, &[0xff; 4]);
    assert_eq!(u32::from_le_bytes(read(&*ecam, bar4)), 0xfffd);

    ecam.write(bar4, &0x2000_u32.to_le_bytes());
    assert!(guest.hypervisor.ring(Space::Ports, 0x2000, 0));
    assert!(!guest.hypervisor.ring(Space::Ports, Guest::PORT.into(), 0));
    // The ports are not memory.
    assert_eq!(read(&*guest.pci.window(Space::Memory, 0), 0x2000), [0xff]);

    const MEMORY_ALONE: [u8; 2] = [2, 0];
    ecam.write(Guest::SLOT + 4, &MEMORY_ALONE);
    assert!(!guest.hypervisor.ring(Space::Ports, 0x2000, 0));
    assert_eq!(u64::from_le_bytes(guest.config(0)), SECTORS);
}

#[test]
fn the_ports_are_the_first_doorbells_on_offer() {
    const VENDOR_CAPABILITY: u8 = 9;
    const NOTIFY: u8 = 2;
    let ecam = Rig::new(Via::Pci).guest.pci.ecam();
    let mut bars = Vec::new();
    let [mut next] = read(&*ecam, Guest::SLOT + 0x34);
    while next != 0 {
        let capability = Guest::SLOT + u64::from(next);
        let [id, link, _, kind] = read(&*ecam, capability);
        if id == VENDOR_CAPABILITY && kind == NOTIFY {
            bars.extend(read::<1>(&*ecam, capability + 4));
        }
        next = link;
    }
    assert_eq!(bars, [4, 0]);
}

#[test]
fn either_doorbell_is_answered_and_the_hypervisor_takes_the_one_in_use() {
    let rig = Rig::new(Via::Pci);
    let [mut used, mut unused] =
        [(Space::Memory, Guest::BASE + 0x3000), (Space::Ports, Guest::PORT.into())];
    for _ in 0..2 {
        let before = rig.counters[0].notifications.get();
        assert!(!rig.guest.hypervisor.ring(used.0, used.1, 0));
        rig.guest.pci.window(used.0, used.1).write(0, &[0, 0]);
        wait_until(|| rig.counters[0].notifications.get() > before);
        assert!(!rig.guest.hypervisor.ring(unused.0, unused.1, 0));
        std::mem::swap(&mut used, &mut unused);
    }
    assert!(rig.guest.hypervisor.ring(Space::Ports, Guest::PORT.into(), 0));
}

#[test]
fn ports_and_ecam_show_the_same_bus() {
    let pci = Rig::new(Via::Pci).guest.pci;
    let ports = pci.config_ports();
    for (slot, id) in [(1, [0xf4, 0x1a, 0x42, 0x10]), (2, [0xff; 4])] {
        ports.write(0, &(1_u32 << 31 | slot << 11).to_le_bytes());
        assert_eq!(read(&*ports, 4), id);
        assert_eq!(read(&*pci.ecam(), u64::from(slot) << 15), id);
    }
}

#[test]
fn the_host_bridge_answers_through_the_ports_alone() {
    let pci = Rig::new(Via::Pci).guest.pci;
    let ports = pci.config_ports();
    ports.write(0, &(1_u32 << 31).to_le_bytes());
    assert_eq!(read(&*ports, 4), [0x36, 0x1b, 0x08, 0x00]);
    assert_eq!(read(&*pci.ecam(), 0), [0xff; 4]);
}
