//! Does a boot loader's work: puts the kernel and all that it starts from into the guest's memory.

use std::io;
use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use vm_memory::{Address, ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

use super::{Board, acpi, cpu, layout, mptable};
use crate::Prepared;
use crate::arch::kernel::Entry;

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const PVH_MAGIC: u32 = 0x336e_c578;
const UNREGISTERED_LOADER: u8 = 0xff;

type MemoryMap = Vec<(Range<u64>, u32)>;

pub(crate) fn load(prepared: &Prepared, board: &Board, memory: &GuestMemoryMmap) -> io::Result<()> {
    prepared.kernel.load(memory)?;
    let mut initrd_place = 0..0;
    if let Some(initrd) = &prepared.initrd {
        // As high as it goes, out of the way of a kernel that unpacks itself.
        let top = layout::boot_ram_end(prepared.memory_bytes, &prepared.reserved_ram);
        let start = top - initrd.len().next_multiple_of(layout::PAGE);
        initrd.load(GuestAddress(start), memory)?;
        initrd_place = start..start + initrd.len();
    }

    let map = memory_map(prepared.memory_bytes, &prepared.reserved_ram, board.has_pci);
    let mut tables = vec![
        // Fresh memory supplies the NUL.
        (layout::CMDLINE, prepared.cmdline.clone().into_bytes()),
        (layout::ACPI_TABLES, acpi::tables(board)),
        (GuestAddress(layout::MP_TABLE.into()), mptable::table(board.cpus)),
    ];
    let entry = prepared.kernel.headers.entry;
    tables.extend(cpu::tables(entry));
    match entry {
        Entry::Pvh(_) => tables.extend(pvh_info(&map, initrd_place)),
        Entry::Linux(_, header) => tables.push(zero_page(header, &map, initrd_place)),
    }
    let write = |(address, bytes): &(_, Vec<u8>)| memory.write_slice(bytes, *address);
    tables.iter().try_for_each(write).map_err(io::Error::other)
}

/// Whether the guest, as it resets, has asked for a warm reboot. With the default command line
/// Linux does so only after a panic.
pub(crate) fn asked_for_warm_reboot(memory: &GuestMemoryMmap) -> bool {
    memory.read_obj(layout::RESET_FLAG).is_ok_and(|flag: u16| flag == 0x1234)
}

fn memory_map(memory_bytes: u64, reserved: &[Range<u64>], has_pci: bool) -> MemoryMap {
    let mut map = vec![
        (0..layout::BASE_MEMORY_END, E820_RAM),
        (layout::BASE_MEMORY_END..layout::HIGH_MEMORY, E820_RESERVED),
    ];
    let above_first_mib = |range: Range<u64>| range.start.max(layout::HIGH_MEMORY)..range.end;
    map.extend(layout::ram(memory_bytes).map(|range| (above_first_mib(range), E820_RAM)));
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
