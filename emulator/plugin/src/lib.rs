//! The plug-in that Turnstile loads into the emulated host's QEMU.
//!
//! The plug-in repairs two faults of QEMU's `VMRUN` (`helper_vmrun` in `target/i386/tcg`):
//!
//! - After it has injected an interrupt, the vector stays in `exception_index`. If another thread
//!   then makes the processor leave its loop, the vector is delivered again, even to a guest that
//!   has interrupts off. Linux panics or hangs.
//! - It updates `interrupt_request` without a lock, and so can erase another thread's request to
//!   poll the APIC. If that was the timer's, the emulated host sleeps for good.
//!
//! A request to poll the APIC, made just before each `VMRUN`, repairs both. QEMU serves it right
//! after that instruction and before it looks for a reason to leave the loop, and serving any
//! request clears `exception_index`. The emulated software sees nothing of it.
//!
//! The plug-in also installs the seccomp filter that QEMU can only take once it has started.

mod qemu;
mod seccomp;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Once, OnceLock};
use std::{ptr, slice};

use qemu::{Block, Info, Qemu};

const VMRUN: [u8; 3] = [0x0f, 0x01, 0xd8];

static QEMU: OnceLock<Qemu> = OnceLock::new();
static FILTER: OnceLock<Vec<u8>> = OnceLock::new();
static FIRST_BLOCK: Once = Once::new();

/// QEMU's entry point. The argument `filter=FILE` names a compiled seccomp filter.
///
/// # Safety
///
/// `info` must be QEMU's description of itself, and `argv` must hold `argc` C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    info: &Info,
    argc: c_int,
    argv: *const *const c_char,
) -> c_int {
    let Some(qemu) = Qemu::find(info) else { return -1 };
    QEMU.get_or_init(|| qemu);

    if let Ok(count @ 1..) = usize::try_from(argc) {
        // SAFETY: the caller promises that many pointers.
        for &argument in unsafe { slice::from_raw_parts(argv, count) } {
            // SAFETY: the caller promises that each is a C string.
            let argument = unsafe { CStr::from_ptr(argument) }.to_string_lossy();
            let Some(path) = argument.strip_prefix("filter=") else { return -1 };
            let Ok(filter) = std::fs::read(path) else { return -1 };
            FILTER.get_or_init(|| filter);
        }
    }
    // SAFETY: `id` is this plug-in's, and the callback has the signature of API versions 1 to 6.
    unsafe { qemu::qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation) };
    0
}

/// Called for each block of emulated instructions, before it runs for the first time.
extern "C" fn on_translation(_id: u64, block: &Block) {
    FIRST_BLOCK.call_once(|| {
        if let Some(filter) = FILTER.get() {
            seccomp::install_on_all_threads(filter).expect("cannot filter QEMU's system calls");
        }
    });
    // `VMRUN` always ends its block.
    let Some(instruction) = block.last_instruction() else { return };
    if QEMU.wait().has_bytes(instruction, VMRUN) {
        // SAFETY: the instruction is being translated, and the callback uses no register or data.
        unsafe {
            qemu::qemu_plugin_register_vcpu_insn_exec_cb(
                instruction,
                before_vmrun,
                qemu::NO_REGISTERS,
                ptr::null_mut(),
            );
        }
    }
}

extern "C" fn before_vmrun(cpu_index: c_uint, _data: *mut c_void) {
    QEMU.wait().request_apic_poll(cpu_index);
}
