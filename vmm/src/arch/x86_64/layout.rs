//! Where everything is: memory addresses, ports and interrupt lines.

use std::ops::Range;

use turnstile_devices::hypervisor::Gsi;
use turnstile_devices::virtio::MmioTransport;
use vm_memory::GuestAddress;

pub(crate) const PAGE_SIZE: u64 = 0x1000;

// The first MiB holds what a kernel starts from.
/// The word in the BIOS data area by which a system asks for a warm reboot.
pub(super) const RESET_FLAG: GuestAddress = GuestAddress(0x472);
pub(super) const GDT: GuestAddress = GuestAddress(0x500);
/// PVH's start information, or Linux's zero page.
pub(super) const BOOT_INFO: GuestAddress = GuestAddress(0x6000);
pub(super) const PVH_MODULES: GuestAddress = GuestAddress(0x6100);
pub(super) const PVH_MEMORY_MAP: GuestAddress = GuestAddress(0x6200);
pub(super) const BOOT_STACK: GuestAddress = GuestAddress(0x8ff0);
pub(super) const PAGE_TABLES: GuestAddress = GuestAddress(0x9000);
pub(super) const CMDLINE: GuestAddress = GuestAddress(0x2_0000);
pub(crate) const CMDLINE_CAPACITY: usize = 0xffff;
pub(super) const BASE_MEMORY_END: u64 = 0x9_fc00;
pub(super) const ACPI_TABLES: GuestAddress = GuestAddress(0xe_0000);
/// The 16 bytes of the VM generation ID, in a page of their own.
pub(super) const GENERATION_ID: GuestAddress = GuestAddress(0xe_f000);
pub(super) const MP_TABLE: u32 = 0xf_0000;
pub(super) const HIGH_MEMORY: u64 = 0x10_0000;

// The 32-bit gap holds the devices.
/// The RAM below the gap, in which the kernel and the initrd must lie, ends here at the latest.
pub(crate) const MAX_BOOT_RAM: u64 = 0xc000_0000;
pub(super) const PCI_WINDOW: Range<u32> = 0xc000_0000..0xe000_0000;
/// Where the BARs below 4 GiB go.
pub(crate) const PCI_BAR_WINDOW: Range<u64> = PCI_WINDOW.start as u64..PCI_WINDOW.end as u64;
/// Firecracker's guests write [`HAS_BOOTED`] here. No register of the first BAR takes a single byte.
pub(super) const BOOT_TIMER: u64 = 0xc000_0000;
pub(super) const HAS_BOOTED: u8 = 123;
/// The configuration space of one bus.
pub(super) const PCI_ECAM: Range<u32> = 0xe000_0000..0xe010_0000;
const FIRST_MMIO_DEVICE: u32 = 0xe100_0000;
pub(super) const IO_APIC: u32 = 0xfec0_0000;
pub(super) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel.
pub(super) const KVM_TSS: usize = 0xfffb_d000;
const HIGH_RAM_START: u64 = 1 << 32;

/// AMD's IOMMU takes these addresses for messages, and some of its processors fault on them.
/// Nothing lies there on any host, so that a guest's memory map does not depend on the vendor.
const HYPERTRANSPORT: Range<u64> = 0xfd_0000_0000..1 << 40;

/// KVM's limit on one memory slot.
pub(crate) const MAX_MEMORY: u64 = 1 << 43;

pub(super) const I8042_DATA_PORT: u16 = 0x60;
pub(super) const I8042_COMMAND_PORT: u16 = 0x64;
pub(super) const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub(super) const PVPANIC_PORT: u16 = 0x505;
/// A guest writes 1 here to start a phase of the statistics, and 0 to end it.
pub(super) const PHASE_PORT: u16 = 0x520;
pub(super) const SLEEP_PORT: u16 = 0x600;
pub(super) const PCI_CONFIG_PORTS: Range<u16> = 0xcf8..0xd00;
/// Where I/O BARs go. Linux uses a quarter of it for those that it places, to avoid ISA's aliases.
pub(crate) const PCI_PORT_WINDOW: Range<u16> = 0x1000..0xf000;

pub(super) const KEYBOARD_GSI: Gsi = Gsi(1);
/// The line of a PC's second serial port, which is not there.
pub(super) const GENERATION_ID_GSI: Gsi = Gsi(3);
pub(super) const SERIAL_GSI: Gsi = Gsi(4);
pub(super) const POWER_BUTTON_GSI: Gsi = Gsi(5);
const FIRST_MMIO_GSI: u32 = 6;
pub(super) const IO_APIC_PINS: u8 = 24;

/// The line that the INTx of a PCI slot is wired to. Such a machine has no MMIO devices.
pub(crate) fn intx_line(slot: usize) -> Gsi {
    Gsi((16..IO_APIC_PINS.into()).cycle().nth(slot).unwrap_or(16))
}

/// The ranges of guest addresses that `bytes` of RAM take.
pub(crate) fn ram_ranges(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let low = bytes.min(MAX_BOOT_RAM);
    let high = (bytes - low).min(HYPERTRANSPORT.start - HIGH_RAM_START);
    let rest = bytes - low - high;
    [0..low, HIGH_RAM_START..HIGH_RAM_START + high, HYPERTRANSPORT.end..HYPERTRANSPORT.end + rest]
        .into_iter()
        .filter(|range| !range.is_empty())
}

/// The first address above `bytes` of RAM and above the 32-bit gap.
pub(crate) fn above_ram(bytes: u64) -> u64 {
    ram_ranges(bytes).last().map_or(0, |range| range.end).max(HIGH_RAM_START)
}

/// Where windows and BARs must start instead, if they may not have `span`.
pub(crate) fn past_reserved(span: &Range<u64>) -> Option<u64> {
    let overlaps = span.start < HYPERTRANSPORT.end && HYPERTRANSPORT.start < span.end;
    if overlaps { Some(HYPERTRANSPORT.end) } else { None }
}

/// Where the RAM ends in which the kernel and the initrd lie. No part of it is `reserved`.
pub(crate) fn boot_ram_end(bytes: u64, reserved: &[Range<u64>]) -> u64 {
    let in_the_way = reserved.iter().filter(|range| range.end > HIGH_MEMORY);
    let first_reserved = in_the_way.map(|range| range.start).min().unwrap_or(u64::MAX);
    first_reserved.min(bytes).min(MAX_BOOT_RAM)
}

/// Where this processor's physical addresses end.
pub(crate) fn address_limit() -> u64 {
    1 << (std::arch::x86_64::__cpuid(0x8000_0008).eax & 0x3f)
}

/// What the firmware's tables describe.
#[derive(Clone)]
pub(crate) struct Board {
    pub(crate) cpus: u8,
    pub(crate) has_keyboard: bool,
    pub(crate) has_pci: bool,
    pub(crate) pci_segment: u16,
    /// Where the BARs above RAM are. The range may be empty.
    pub(crate) high_pci_window: Range<u64>,
    /// The slots whose devices may use INTx.
    pub(crate) intx_slots: Vec<usize>,
    pub(crate) mmio_devices: Vec<MmioSlot>,
}

/// The place of one virtio-mmio device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MmioSlot {
    pub(super) base: u32,
    pub(super) gsi: Gsi,
}

impl MmioSlot {
    #[expect(clippy::cast_possible_truncation, reason = "it is a page")]
    pub(super) const SIZE: u32 = MmioTransport::SIZE as u32;

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (FIRST_MMIO_GSI..IO_APIC_PINS.into()).map(|gsi| Self {
            base: FIRST_MMIO_DEVICE + (gsi - FIRST_MMIO_GSI) * Self::SIZE,
            gsi: Gsi(gsi),
        })
    }

    pub(crate) fn address(self) -> GuestAddress {
        GuestAddress(self.base.into())
    }

    pub(crate) fn interrupt(self) -> Gsi {
        self.gsi
    }

    pub(crate) fn kernel_parameter(self) -> String {
        format!("virtio_mmio.device={}K@{:#x}:{}", Self::SIZE >> 10, self.base, self.gsi.0)
    }
}

/// A range of ports or 32-bit addresses, as a bus takes it.
pub(super) fn widen<T: Into<u64>>(range: Range<T>) -> Range<u64> {
    range.start.into()..range.end.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn neither_ram_nor_windows_lie_in_the_range_that_amd_reserves() {
        let in_gib =
            |gib| ram_ranges(gib * GIB).map(|it| it.start / GIB..it.end / GIB).collect::<Vec<_>>();
        assert_eq!(in_gib(1011), [0..3, 4..1012]);
        assert_eq!(in_gib(2048), [0..3, 4..1012, 1024..2061]);
        assert_eq!([1, 1011, 1012].map(|gib| above_ram(gib * GIB) / GIB), [4, 1012, 1025]);

        let spans = [1000..1012, 1000..1013, 1000..2000, 1024..2000];
        let moved = spans.map(|span| past_reserved(&(span.start * GIB..span.end * GIB)));
        assert_eq!(moved, [None, Some(1 << 40), Some(1 << 40), None]);
    }
}
