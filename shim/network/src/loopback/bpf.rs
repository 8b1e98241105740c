//! The commands of bpf(2) that steer a namespace's connections. Each takes the start of a
//! `union bpf_attr`, whose rest then counts as zero.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::program::Instruction;

// From linux/bpf.h.
const BPF_MAP_CREATE: libc::c_int = 0;
const BPF_MAP_UPDATE_ELEM: libc::c_int = 2;
const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_MAP_TYPE_SOCKMAP: u32 = 15;
const BPF_PROG_TYPE_SK_LOOKUP: u32 = 30;
const BPF_SK_LOOKUP: u32 = 36;

#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
}

#[repr(C)]
struct MapUpdate {
    map_fd: RawFd,
    padding: u32,
    key: usize,
    value: usize,
}

#[repr(C)]
struct ProgLoad {
    prog_type: u32,
    insn_cnt: u32,
    insns: usize,
    license: usize,
    /// The fields from `log_level` to `prog_flags`.
    unused: [u32; 6],
    prog_name: [u8; 16],
    prog_ifindex: u32,
    expected_attach_type: u32,
}

#[repr(C)]
struct LinkCreate {
    prog_fd: RawFd,
    target_fd: RawFd,
    attach_type: u32,
}

/// Creates a map whose one entry is `socket`.
pub(super) fn create_sockmap(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let create =
        MapCreate { map_type: BPF_MAP_TYPE_SOCKMAP, key_size: 4, value_size: 4, max_entries: 1 };
    // SAFETY: these are the command's attributes, and they hold no address.
    let map = unsafe { open(BPF_MAP_CREATE, &create) }?;
    let key = 0_u32;
    let value = socket.as_raw_fd();
    let update = MapUpdate {
        map_fd: map.as_raw_fd(),
        padding: 0,
        key: (&raw const key).expose_provenance(),
        value: (&raw const value).expose_provenance(),
    };
    // SAFETY: these are the command's attributes. The kernel reads four bytes at each address.
    unsafe { bpf(BPF_MAP_UPDATE_ELEM, &update) }?;
    Ok(map)
}

pub(super) fn load_sk_lookup(code: &[Instruction]) -> io::Result<OwnedFd> {
    let load = ProgLoad {
        prog_type: BPF_PROG_TYPE_SK_LOOKUP,
        insn_cnt: code.len().try_into().map_err(io::Error::other)?,
        insns: code.as_ptr().expose_provenance(),
        license: c"Apache-2.0".as_ptr().expose_provenance(),
        unused: [0; 6],
        prog_name: *b"turnstile_lo\0\0\0\0",
        prog_ifindex: 0,
        expected_attach_type: BPF_SK_LOOKUP,
    };
    // SAFETY: these are the command's attributes. The kernel only reads the code and the licence.
    unsafe { open(BPF_PROG_LOAD, &load) }
}

/// Returns a link, whose closing detaches the program.
pub(super) fn attach_sk_lookup(
    program: BorrowedFd<'_>,
    namespace: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    let link = LinkCreate {
        prog_fd: program.as_raw_fd(),
        target_fd: namespace.as_raw_fd(),
        attach_type: BPF_SK_LOOKUP,
    };
    // SAFETY: these are the command's attributes, and they hold no address.
    unsafe { open(BPF_LINK_CREATE, &link) }
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn open<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and nothing else owns the descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// # Safety
///
/// `attributes` must be those of `command`, and the addresses in them valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: the caller vouches for the attributes.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => result.try_into().map_err(io::Error::other),
    }
}
