//! Two commands of bpf(2). Each takes the start of a `union bpf_attr`, whose rest then counts as zero.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use super::assembler::Instruction;

// From linux/bpf.h.
const BPF_MAP_CREATE: libc::c_int = 0;
const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_MAP_TYPE_ARRAY: u32 = 2;
const BPF_F_MMAPABLE: u32 = 1 << 10;
const BPF_PROG_TYPE_TRACEPOINT: u32 = 5;
const BPF_OBJ_NAME_LEN: usize = 16;

#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
}

#[derive(Default)]
#[repr(C)]
struct ProgLoad {
    prog_type: u32,
    insn_cnt: u32,
    insns: usize,
    license: usize,
    log_level: u32,
    log_size: u32,
    log_buf: usize,
    kern_version: u32,
    prog_flags: u32,
    prog_name: [u8; BPF_OBJ_NAME_LEN],
}

/// Creates an array with one value of `len` zeroes, which can be mapped.
pub(super) fn create_array(len: usize) -> io::Result<OwnedFd> {
    let attributes = MapCreate {
        map_type: BPF_MAP_TYPE_ARRAY,
        key_size: 4,
        value_size: len.try_into().map_err(io::Error::other)?,
        max_entries: 1,
        map_flags: BPF_F_MMAPABLE,
    };
    // SAFETY: these are the command's attributes, and they hold no address.
    unsafe { bpf(BPF_MAP_CREATE, &attributes) }
}

/// Loads a program for a tracepoint, under the `name` that `bpftool prog` will show.
pub(super) fn load_program(name: &str, code: &[Instruction]) -> io::Result<OwnedFd> {
    let mut attributes = ProgLoad {
        prog_type: BPF_PROG_TYPE_TRACEPOINT,
        insn_cnt: code.len().try_into().map_err(io::Error::other)?,
        insns: code.as_ptr().expose_provenance(),
        license: c"Apache-2.0".as_ptr().expose_provenance(),
        ..ProgLoad::default()
    };
    attributes.prog_name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: these are the command's attributes. The kernel only reads at their two addresses.
    unsafe { bpf(BPF_PROG_LOAD, &attributes) }
}

/// Makes a call that returns a new descriptor.
///
/// # Safety
///
/// `attributes` must be those of `command`, and the addresses in them valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    match RawFd::try_from(result) {
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(fd @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}
