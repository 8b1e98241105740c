//! Telling the time, and stopping.

use core::arch::asm;
use core::arch::x86_64::_rdtsc;

use turnstile_bare_common::step::Ending;

use crate::register::Register;

const I8042_COMMAND: Register = Register::Port(0x64);
const PULSE_RESET_LINE: u8 = 0xfe;

const SLEEP_CONTROL: Register = Register::Port(0x600);
/// `SLP_EN` with sleep type 5 (ACPI 6.5, 4.8.3.7).
const ENTER_S5: u8 = 0x34;

const PVPANIC: Register = Register::Port(0x505);
const PANICKED: u8 = 1;

/// The time-stamp counter.
pub fn now() -> u64 {
    // SAFETY: CR4.TSD is clear, so ring 3 may read it.
    unsafe { _rdtsc() }
}

/// Waits without `pause`, which can cause exits.
pub fn spin(cycles: u64) {
    let deadline = now() + cycles;
    while now() < deadline {}
}

pub fn halt() -> ! {
    // SAFETY: the handler in `entry.s` never returns.
    unsafe { asm!("ud2", options(noreturn)) }
}

pub fn end(by: Ending) -> ! {
    match by {
        Ending::Reset => I8042_COMMAND.write8(PULSE_RESET_LINE),
        Ending::PowerOff => SLEEP_CONTROL.write8(ENTER_S5),
        Ending::Panic => PVPANIC.write8(PANICKED),
        // SAFETY: the last page is never mapped, and there is no gate for the page fault, for the
        // protection fault that follows, or for the double fault.
        Ending::TripleFault => unsafe { asm!("mov al, [{}]", in(reg) u64::MAX, out("al") _) },
    }
    halt()
}
