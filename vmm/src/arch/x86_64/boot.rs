//! Does a boot loader's work: puts the kernel and all that it starts from into the guest's memory.

use std::io;
use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use turnstile_sys::random_bytes;
use vm_memory::{Address, ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

use super::kernel::{Entry, Kernel};
use super::layout::{self, Board};
use super::{acpi, cpu, mptable};
use crate::loader::Initrd;

/// The kernel parameters that every guest gets.
pub(crate) const DEFAULT_CMDLINE: [&str; 8] = [
    "console=ttyS0",
    "quiet",
    "panic=-1",
    "reboot=k",
    // There is no other serial port to probe for.
    "8250.nr_uarts=1",
    // There is no chipset with quirks to search the configuration ports for.
    "pci=noearly",
    // Linux on one vCPU would patch out its thousands of lock prefixes one by one. The value is
    // for a kernel that does not know the word, and would hand it to init as an argument.
    "noreplace-smp=1",
    // The ciphers' self-tests, which Linux leaves out by default. `fips=1` runs them regardless.
    "cryptomgr.notests",
];

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const PVH_MAGIC: u32 = 0x336e_c578;
const UNREGISTERED_LOADER: u8 = 0xff;

type MemoryMap = Vec<(Range<u64>, u32)>;

/// What a guest boots from.
pub(crate) struct BootImage<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) initrd: Option<&'a dyn Initrd>,
    pub(crate) cmdline: &'a str,
    pub(crate) memory_bytes: u64,
    /// The parts of the RAM that the guest is told not to use.
    pub(crate) reserved_ram: &'a [Range<u64>],
    pub(crate) board: &'a Board,
}

pub(crate) fn load_boot_image(image: &BootImage, memory: &GuestMemoryMmap) -> io::Result<()> {
    let &BootImage { kernel, initrd, cmdline, memory_bytes, reserved_ram, board } = image;
    kernel.load(memory)?;
    let mut initrd_place = 0..0;
    if let Some(initrd) = initrd {
        // The initrd goes as high as it can, out of the way of a kernel that unpacks itself.
        let top = layout::boot_ram_end(memory_bytes, reserved_ram);
        let start = top - initrd.len().next_multiple_of(layout::PAGE_SIZE);
        initrd.load(GuestAddress(start), memory)?;
        initrd_place = start..start + initrd.len();
        log::debug!("loaded the initrd of {} bytes at {start:#x}", initrd.len());
    }

    let map = memory_map(memory_bytes, reserved_ram, board.has_pci);
    let mut tables = vec![
        // Fresh memory supplies the NUL.
        (layout::CMDLINE, cmdline.into()),
        (layout::ACPI_TABLES, acpi::tables(board)),
        (layout::GENERATION_ID, random_bytes::<16>()?.into()),
        (GuestAddress(layout::MP_TABLE.into()), mptable::table(board.cpus)),
    ];
    let entry = kernel.headers.entry;
    tables.extend(cpu::tables(entry));
    match entry {
        Entry::Pvh(_) => tables.extend(pvh_info(&map, initrd_place)),
        Entry::Linux(_, header) => tables.push(zero_page(header, &map, initrd_place)),
    }
    for (address, bytes) in tables {
        memory.write_slice(&bytes, address).map_err(io::Error::other)?;
    }
    Ok(())
}

fn memory_map(memory_bytes: u64, reserved: &[Range<u64>], has_pci: bool) -> MemoryMap {
    let mut map = vec![
        (0..layout::BASE_MEMORY_END, E820_RAM),
        (layout::BASE_MEMORY_END..layout::HIGH_MEMORY, E820_RESERVED),
    ];
    let above_first_mib = |range: Range<u64>| range.start.max(layout::HIGH_MEMORY)..range.end;
    map.extend(layout::ram_ranges(memory_bytes).map(|range| (above_first_mib(range), E820_RAM)));
    if has_pci {
        map.push((layout::widen(layout::PCI_ECAM), E820_RESERVED));
    }
    for hole in reserved {
        map = reserve(map, hole);
    }
    map.sort_by_key(|(range, _)| range.start);
    map
}

/// Keeps the guest from using the part of `map` that lies in `hole`.
fn reserve(map: MemoryMap, hole: &Range<u64>) -> MemoryMap {
    let mut parts = Vec::new();
    for (range, kind) in map {
        let start = hole.start.clamp(range.start, range.end);
        let end = hole.end.clamp(range.start, range.end);
        parts.extend([
            (range.start..start, kind),
            (start..end, E820_RESERVED),
            (end..range.end, kind),
        ]);
    }
    parts.retain(|(range, _)| !range.is_empty());
    parts
}

/// Xen's xen/include/public/arch-x86/hvm/start_info.h.
fn pvh_info(map: &MemoryMap, initrd: Range<u64>) -> [(GuestAddress, Vec<u8>); 3] {
    let start = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: u32::from(!initrd.is_empty()),
        modlist_paddr: layout::PVH_MODULES.raw_value(),
        cmdline_paddr: layout::CMDLINE.raw_value(),
        rsdp_paddr: layout::ACPI_TABLES.raw_value(),
        memmap_paddr: layout::PVH_MEMORY_MAP.raw_value(),
        memmap_entries: low_half(map.len() as u64),
        ..Default::default()
    };
    let module = hvm_modlist_entry {
        paddr: initrd.start,
        size: initrd.end - initrd.start,
        ..Default::default()
    };
    let entries = map.iter().flat_map(|(range, kind)| {
        let size = range.end - range.start;
        hvm_memmap_table_entry { addr: range.start, size, type_: *kind, reserved: 0 }
            .as_slice()
            .to_vec()
    });
    [
        (layout::BOOT_INFO, start.as_slice().to_vec()),
        (layout::PVH_MODULES, module.as_slice().to_vec()),
        (layout::PVH_MEMORY_MAP, entries.collect()),
    ]
}

/// Linux's Documentation/arch/x86/zero-page.rst.
fn zero_page(header: setup_header, map: &MemoryMap, initrd: Range<u64>) -> (GuestAddress, Vec<u8>) {
    let mut params = boot_params {
        hdr: setup_header {
            type_of_loader: UNREGISTERED_LOADER,
            cmd_line_ptr: low_half(layout::CMDLINE.raw_value()),
            ramdisk_image: low_half(initrd.start),
            ramdisk_size: low_half(initrd.end - initrd.start),
            ..header
        },
        acpi_rsdp_addr: layout::ACPI_TABLES.raw_value(),
        ..Default::default()
    };
    for (slot, (range, kind)) in params.e820_table.iter_mut().zip(map) {
        *slot = boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: *kind };
        params.e820_entries += 1;
    }
    (layout::BOOT_INFO, params.as_slice().to_vec())
}

/// All of a value that lies below the 32-bit gap.
fn low_half(value: u64) -> u32 {
    (value & 0xffff_ffff) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_that_an_iommu_reserves_is_withheld_from_the_guest_and_its_initrd() {
        const MIB: u64 = 1 << 20;
        let reserved = [0x8_0000..0x9_0000, 100 * MIB..101 * MIB];
        let expected = [
            (0..0x8_0000, E820_RAM),
            (0x8_0000..0x9_0000, E820_RESERVED),
            (0x9_0000..0x9_fc00, E820_RAM),
            (0x9_fc00..MIB, E820_RESERVED),
            (MIB..100 * MIB, E820_RAM),
            (100 * MIB..101 * MIB, E820_RESERVED),
            (101 * MIB..128 * MIB, E820_RAM),
        ];
        assert_eq!(memory_map(128 * MIB, &reserved, false), expected);
        assert_eq!(layout::boot_ram_end(128 * MIB, &reserved), 100 * MIB);
    }
}
