//! Connections to the host.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::sys::check;

/// From linux/vm_sockets.h.
const SO_VM_SOCKETS_CONNECT_TIMEOUT: libc::c_int = 6;

/// The host always answers, but a busy one may take longer than the default 2 s.
const CONNECT_TIMEOUT: libc::timeval = libc::timeval { tv_sec: 3600, tv_usec: 0 };

/// Keeps an error, which may quote what the host sent, within the protocol's limit.
const MAX_ERROR_BYTES: usize = 1024;

/// The text of an error, as it is sent to the host.
pub fn error_text(error: &anyhow::Error) -> String {
    let mut text = format!("{error:#}");
    text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
    text
}

/// Whether `error` comes from a socket that a restore has cut off. A host that closes its end
/// causes an end of file, or `EPIPE`.
pub fn is_cut_off(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::NotConnected)
}

pub fn connect(port: u32) -> io::Result<File> {
    connect_from(libc::VMADDR_PORT_ANY, port)
}

#[expect(clippy::cast_possible_truncation, reason = "a small constant, and the sizes of structs")]
pub fn connect_from(source_port: u32, port: u32) -> io::Result<File> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = |svm_cid, svm_port| libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port,
        svm_cid,
        svm_zero: [0; 4],
    };
    let source = address(libc::VMADDR_CID_ANY, source_port);
    let host = address(libc::VMADDR_CID_HOST, port);
    let fd = socket.as_raw_fd();
    let timeout = CONNECT_TIMEOUT;
    // SAFETY: each call reads one struct, whose size it is told.
    unsafe {
        let value = (&raw const timeout).cast();
        let len = size_of_val(&timeout) as _;
        check(libc::setsockopt(fd, libc::AF_VSOCK, SO_VM_SOCKETS_CONNECT_TIMEOUT, value, len))?;
        if source_port != libc::VMADDR_PORT_ANY {
            check(libc::bind(fd, (&raw const source).cast(), size_of_val(&source) as _))?;
        }
        check(libc::connect(fd, (&raw const host).cast(), size_of_val(&host) as _))?;
    }
    Ok(socket.into())
}
