//! Reports on the machine that the VMM built.

use core::arch::asm;
use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::ops::Range;
use core::slice;

use turnstile_bare_common::line::{Cpu, Initrd, Line, Touched};
use turnstile_bare_common::pattern::checksum;

use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::{HUGE_PAGE_BYTES, Heap};

const EXTENDED_TOPOLOGY_LEAF: u32 = 0xb;

pub fn hello(boot: &BootInfo, heap: &mut Heap) {
    print(Line::Boot(boot.entry));
    print(Line::CommandLine(boot.command_line()));
    for range in boot.memory_map() {
        print(Line::Memory(range));
    }
    heap.map(boot.initrd.clone());
    let contents = match boot.initrd.clone().count() {
        0 => &[],
        // SAFETY: the VMM put the initrd there, it is mapped, and the heap avoids it.
        bytes => unsafe { slice::from_raw_parts(boot.initrd.start as *const u8, bytes) },
    };
    print(Line::Initrd(Initrd { bytes: contents.len() as u64, checksum: checksum(contents) }));
    print(Line::Cpu(topology()));
}

fn topology() -> Cpu {
    let [_, _, addressable, apic_id] = __cpuid(1).ebx.to_le_bytes().map(u32::from);
    let threads_at = |level| match __cpuid(0).eax {
        EXTENDED_TOPOLOGY_LEAF.. => __cpuid_count(EXTENDED_TOPOLOGY_LEAF, level).ebx & 0xffff,
        _ => 0,
    };
    Cpu {
        apic_id,
        addressable,
        threads_per_core: threads_at(0),
        threads_per_package: threads_at(1),
    }
}

/// Writes all words before it reads any, so that two addresses with the same backing show.
pub fn touch_memory(boot: &BootInfo, heap: &mut Heap) {
    for range in boot.ram() {
        heap.map(range);
    }
    let in_use = heap.in_use();
    let words = || boot.ram().flat_map(sample_words).filter(|word| !in_use.contains(word));
    for word in words() {
        // SAFETY: this is mapped RAM that the guest does not use. Address 0 is among it, which
        // is why this is assembly.
        unsafe { asm!("mov [{}], {}", in(reg) word, in(reg) !word, options(nostack)) };
    }
    for word in words() {
        let value: u64;
        // SAFETY: as above.
        unsafe { asm!("mov {}, [{}]", out(reg) value, in(reg) word, options(nostack)) };
        assert!(value == !word, "RAM at {word:#x} reads back as {value:#x}");
    }
    let bytes = boot.ram().map(|range| range.end - range.start).sum();
    print(Line::Touched(Touched { bytes, words: words().count() as u64 }));
}

fn sample_words(range: Range<u64>) -> impl Iterator<Item = u64> {
    let inner = range.start / HUGE_PAGE_BYTES + 1..range.end.div_ceil(HUGE_PAGE_BYTES);
    [range.start, range.end - 8].into_iter().chain(inner.map(|page| page * HUGE_PAGE_BYTES))
}
