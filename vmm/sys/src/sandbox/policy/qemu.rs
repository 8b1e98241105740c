//! The system calls of the emulated host's QEMU.

use libc::{_IO, _IOR, Ioctl};
use syscalls::Sysno::*;

use super::{Argument, Calls};
use crate::sandbox::requests::{MEASURE_DISK, SET_NONBLOCKING};

const SOCKET_TYPE_MASK: u32 = 0xf;

const BLKROGET: Ioctl = _IO(0x12, 94);
const BLKGETSIZE64: Ioctl = _IOR::<u64>(0x12, 114);
const BLKDISCARD: Ioctl = _IO(0x12, 119);
const BLKZEROOUT: Ioctl = _IO(0x12, 127);

/// Not `TUNSETIFF`, which would attach the descriptor to another interface.
const SET_UP_TAP: [Ioctl; 8] = [
    libc::TUNGETIFF,
    libc::TUNGETFEATURES,
    libc::TUNSETOFFLOAD,
    libc::TUNSETSNDBUF,
    libc::TUNGETVNETHDRSZ,
    libc::TUNSETVNETHDRSZ,
    libc::TUNSETVNETLE,
    libc::TUNSETVNETBE,
];

/// What QEMU needs while it emulates: memory, threads, and the descriptors that it has.
pub(crate) fn running() -> Calls {
    let mut calls = Calls::default();
    calls.exist();
    calls.start_threads();
    calls.wait_for_events();
    calls.use_sockets();
    calls.allow(&[ppoll, poll, eventfd2, clock_nanosleep, gettimeofday, time, getpid, membarrier]);
    // Coroutines switch stacks and masks, and a backend's signals come through a descriptor.
    calls.allow(&[rt_sigaction, rt_sigreturn, mremap]);
    calls.allow(&[readv, writev, pread64, pwrite64, preadv, pwritev, pwritev2, lseek]);
    calls.allow(&[fdatasync, fallocate, fstat]);
    calls.allow_with(fcntl, 1, [libc::F_SETFD, libc::F_SETFL].map(i32::cast_unsigned));
    calls.requests(&[BLKGETSIZE64, BLKDISCARD, BLKZEROOUT]);
    calls.requests(&SET_NONBLOCKING);
    calls.requests(&SET_UP_TAP);
    calls
}

/// What QEMU needs before that as well: to be loaded, and to read its modules and firmware.
pub(crate) fn starting() -> Calls {
    let mut calls = running();
    calls.allow(&[execve, arch_prctl, set_tid_address, set_robust_list, mmap, mprotect, seccomp]);
    let writing = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
    calls.allow_if(openat, Argument { index: 2, mask: writing.cast_unsigned(), value: 0 });
    calls.allow(&[access, faccessat, faccessat2, readlink, readlinkat, getcwd, getdents64]);
    calls.allow(&[stat, lstat, newfstatat, statx, fstatfs, memfd_create, ftruncate]);
    calls.allow(&[pipe2, dup, dup2, dup3, signalfd4, timerfd_create]);
    calls.allow(&[getsockname, getpeername, getsockopt]);
    calls.allow(&[uname, sysinfo, sched_getaffinity, getuid, geteuid, getgid, getegid, getppid]);
    calls.allow_with(fcntl, 1, [libc::F_DUPFD, libc::F_ADD_SEALS].map(i32::cast_unsigned));
    calls.allow_with(prctl, 0, [libc::PR_SET_TIMERSLACK.cast_unsigned()]);
    // For a vhost-user server's requests. One of a datagram pair could send to any address.
    let stream = libc::SOCK_STREAM.cast_unsigned();
    calls.allow_if(socketpair, Argument { index: 1, mask: SOCKET_TYPE_MASK, value: stream });
    // Of this process alone.
    calls.allow_with(prlimit64, 0, [0]);
    calls.requests(&MEASURE_DISK);
    calls.requests(&[BLKROGET]);
    calls
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qemu_can_never_make_a_socket_start_a_process_or_reach_one() {
        let allowed = starting().0;
        for call in [socket, connect, bind, fork, vfork, kill, tgkill, ptrace, io_uring_setup] {
            assert!(!allowed.contains_key(&call), "{call}");
        }
        for call in [clone, ioctl, fcntl, openat] {
            assert!(allowed[&call].is_some(), "{call}");
        }
    }

    #[test]
    fn a_running_qemu_has_no_call_that_takes_a_path() {
        let allowed = running().0;
        for call in [open, openat, openat2, execve, newfstatat, statx, readlink, access] {
            assert!(!allowed.contains_key(&call), "{call}");
        }
    }
}
