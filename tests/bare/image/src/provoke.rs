//! A known number of exits, for checking a VMM's counters.

use core::arch::asm;

use turnstile_bare_common::PHASE_PORT;
use turnstile_bare_common::step::{Provocation, Provoke};

use crate::memory::{HUGE_PAGE_BYTES, Heap, PAGE_BYTES};

/// Repeats some instructions between two phase marks, with `$address` in rsi.
///
/// The marks and the loop lie within one page and use no stack, so they fault nothing else in.
macro_rules! phase {
    ($count:expr, $address:expr, $($instruction:literal),+) => {
        asm!(
            // `cpuid` overwrites rbx, which cannot be named as an operand.
            "mov r8, rbx",
            ".balign 64",
            "mov dx, {port}",
            "mov al, 1",
            "out dx, al",
            "jmp 3f",
            "2:",
            $($instruction,)+
            "3:",
            "sub rdi, 1",
            "jnc 2b",
            "mov dx, {port}",
            "mov al, 0",
            "out dx, al",
            "mov rbx, r8",
            port = const PHASE_PORT,
            inout("rdi") $count => _,
            inout("rsi") $address => _,
            out("rax") _, out("rcx") _, out("rdx") _, out("r8") _,
            options(nostack),
        )
    };
}

pub fn run(Provoke { by, count, address }: Provoke, heap: &mut Heap) {
    let (address, bytes) = match by {
        Provocation::FirstTouch => {
            let bytes = count * u64::from(PAGE_BYTES);
            (heap.reserve(bytes, HUGE_PAGE_BYTES), bytes)
        }
        _ => (address, 4),
    };
    // Even where there is nothing to map, this faults the page tables in ahead of the phase.
    heap.map(address..address + bytes);
    // SAFETY: the only memory that is written was reserved above, and all registers that change
    // are declared or restored.
    unsafe {
        match by {
            Provocation::PortWrite => phase!(count, address, "out 0x80, al"),
            Provocation::MmioRead => phase!(count, address, "mov eax, [rsi]"),
            Provocation::BootTimer => phase!(count, address, "mov byte ptr [rsi], 123"),
            Provocation::Cpuid => phase!(count, address, "xor eax, eax", "cpuid"),
            Provocation::FirstTouch => phase!(count, address, "mov [rsi], al", "add rsi, 4096"),
        }
    }
}
