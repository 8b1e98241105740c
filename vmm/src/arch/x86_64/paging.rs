//! Walks a guest's page tables in long mode (Intel SDM 3A, "4-level paging and 5-level paging").
//!
//! `KVM_TRANSLATE` will not do: it refuses a program's pages where the guest has SMAP on, and does
//! not say whether a page is writable.

use kvm_bindings::kvm_sregs;
use turnstile_devices::fault::Intent;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const EFER_LONG_MODE_ACTIVE: u64 = 1 << 10;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const LARGE_PAGE: u64 = 1 << 7;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

/// The guest address of a linear one, if the vCPU may access that as things stand.
pub(super) fn translate(
    memory: &GuestMemoryMmap,
    special: &kvm_sregs,
    linear: u64,
    intent: Intent,
) -> Option<GuestAddress> {
    if special.efer & EFER_LONG_MODE_ACTIVE == 0 {
        return None;
    }
    let mut required = PRESENT;
    if intent == Intent::Write {
        required |= WRITABLE;
    }
    if special.ss.dpl == 3 {
        required |= USER;
    }
    let levels = if special.cr4 & CR4_FIVE_LEVELS == 0 { 4 } else { 5 };
    let mut table = special.cr3 & ADDRESS;
    for level in (0..levels).rev() {
        let shift = 12 + 9 * level;
        let index = linear >> shift & 0x1ff;
        let entry: u64 = memory.read_obj(GuestAddress(table + 8 * index)).ok()?;
        if entry & required != required {
            return None;
        }
        if level == 0 || entry & LARGE_PAGE != 0 {
            let offset_mask = (1 << shift) - 1;
            return Some(GuestAddress(entry & ADDRESS & !offset_mask | linear & offset_mask));
        }
        table = entry & ADDRESS;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_found_only_for_an_access_that_its_tables_allow() {
        const ALL: u64 = PRESENT | WRITABLE | USER;
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x6000)]).unwrap();
        let entries = [
            (0x1000, 0x2000 | ALL),
            (0x2000, 0x3000 | ALL),
            (0x3000, 0x4000 | ALL),
            // A kernel's large page with the PAT bit, a read-only page, and a table outside RAM.
            (0x3008, 0x1_0020_1000 | LARGE_PAGE | PRESENT | WRITABLE),
            (0x4008, 1 << 63 | 0x7000 | PRESENT | USER),
            (0x3010, 0x9000 | ALL),
            (0x5000, 0x1000 | ALL),
        ];
        for (address, entry) in entries {
            memory.write_obj(entry, GuestAddress(address)).unwrap();
        }
        let kernel = kvm_sregs { efer: EFER_LONG_MODE_ACTIVE, cr3: 0x1005, ..Default::default() };
        let five_levels = kvm_sregs { cr3: 0x5000, cr4: CR4_FIVE_LEVELS, ..kernel };
        let mut program = kernel;
        program.ss.dpl = 3;
        for (special, linear, intent, expected) in [
            (&program, 0x1234, Intent::Read, Some(0x7234)),
            (&five_levels, 0x1234, Intent::Read, Some(0x7234)),
            (&program, 0x1234, Intent::Write, None),
            (&kernel, 0x20_0234, Intent::Write, Some(0x1_0020_0234)),
            (&program, 0x20_0234, Intent::Read, None),
            (&kernel, 0x2000, Intent::Read, None),
            (&kernel, 0x40_0000, Intent::Read, None),
        ] {
            let found = translate(&memory, special, linear, intent);
            assert_eq!(found, expected.map(GuestAddress), "{linear:#x} {intent:?}");
        }
    }
}
