//! The system calls of the emulated host's QEMU.

use libc::{_IO, _IOR, Ioctl};
use syscalls::Sysno::*;

use crate::sandbox::calls::Rule::{self, *};
use crate::sandbox::rules::*;

const SOCKET_TYPE_MASK: libc::c_int = 0xf;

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
pub(in crate::sandbox) const RUNNING: &[Rule] = &[
    BASELINE,
    START_THREADS,
    WAIT_FOR_EVENTS,
    USE_SOCKETS,
    Calls(&[ppoll, poll, eventfd2, clock_nanosleep, gettimeofday, time, getpid, membarrier]),
    // Coroutines switch stacks and masks, and a backend's signals come through a descriptor.
    Calls(&[rt_sigaction, rt_sigreturn, mremap]),
    Calls(&[readv, writev, pread64, pwrite64, preadv, pwritev, pwritev2, lseek]),
    Calls(&[fdatasync, fallocate, fstat]),
    ArgumentIn(fcntl, 1, &[libc::F_SETFD, libc::F_SETFL]),
    Ioctls(&[BLKGETSIZE64, BLKDISCARD, BLKZEROOUT]),
    Ioctls(&SET_UP_TAP),
];

/// What QEMU needs before that as well: to be loaded, and to read its modules and firmware.
pub(in crate::sandbox) const STARTING: &[Rule] = &[
    All(RUNNING),
    OPEN_READ_ONLY,
    OWN_LIMITS,
    GET_SECTOR_SIZES,
    Calls(&[execve, arch_prctl, set_tid_address, set_robust_list, mmap, mprotect, seccomp]),
    Calls(&[access, faccessat, faccessat2, readlink, readlinkat, getcwd, getdents64]),
    Calls(&[stat, lstat, newfstatat, statx, fstatfs, memfd_create, ftruncate]),
    Calls(&[pipe2, dup, dup2, dup3, signalfd4, timerfd_create]),
    Calls(&[getsockname, getpeername, getsockopt]),
    Calls(&[uname, sysinfo, sched_getaffinity, getuid, geteuid, getgid, getegid, getppid]),
    ArgumentIn(fcntl, 1, &[libc::F_DUPFD, libc::F_ADD_SEALS]),
    ArgumentIn(prctl, 0, &[libc::PR_SET_TIMERSLACK]),
    // For a vhost-user server's requests. One of a datagram pair could send to any address.
    Masked { call: socketpair, index: 1, mask: SOCKET_TYPE_MASK, value: libc::SOCK_STREAM },
    Ioctls(&[BLKROGET]),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::calls;

    #[test]
    fn qemu_can_never_make_a_socket_start_a_process_or_reach_one() {
        let allowed = calls::Calls::new(STARTING, false).allowed;
        for call in [socket, connect, bind, fork, vfork, kill, tgkill, ptrace, io_uring_setup] {
            assert!(!allowed.contains_key(&call), "{call}");
        }
        for call in [clone, ioctl, fcntl, openat] {
            assert!(allowed[&call].is_some(), "{call}");
        }
    }

    #[test]
    fn a_running_qemu_has_no_call_that_takes_a_path() {
        let allowed = calls::Calls::new(RUNNING, false).allowed;
        for call in [open, openat, openat2, execve, newfstatat, statx, readlink, access] {
            assert!(!allowed.contains_key(&call), "{call}");
        }
    }
}
