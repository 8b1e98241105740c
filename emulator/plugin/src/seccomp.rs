//! Installs a compiled seccomp filter.

use std::ffi::{c_long, c_ushort};
use std::io;

const SYS_SECCOMP: c_long = 317;
const SET_MODE_FILTER: c_long = 1;
const FLAG_TSYNC: c_long = 1;
const INSTRUCTION_BYTES: usize = 8;

/// Linux's `sock_fprog`.
#[repr(C)]
struct Program {
    length: c_ushort,
    instructions: *const u8,
}

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

pub(crate) fn install_on_all_threads(filter: &[u8]) -> io::Result<()> {
    let length = (filter.len() / INSTRUCTION_BYTES).try_into().map_err(io::Error::other)?;
    let program = Program { length, instructions: filter.as_ptr() };
    // SAFETY: the kernel copies the program, whose length is within `filter`.
    match unsafe { syscall(SYS_SECCOMP, SET_MODE_FILTER, FLAG_TSYNC, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
