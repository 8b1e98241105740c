//! The rules that several kinds of thread share, each named for what it lets a thread do.

use kvm_bindings::{
    KVMIO, kvm_ioeventfd, kvm_pre_fault_memory, kvm_sregs, kvm_userspace_memory_region,
};
use libc::{_IOW, _IOWR, O_ACCMODE, O_CREAT, O_TRUNC, PROT_EXEC};
use syscalls::Sysno::*;

use super::calls::Rule::{self, *};

/// What every thread may do: use memory that is never executable, locks and clocks, log, and exit.
pub(super) const BASELINE: Rule = All(&[
    Masked { call: mmap, index: 2, mask: PROT_EXEC, value: 0 },
    Masked { call: mprotect, index: 2, mask: PROT_EXEC, value: 0 },
    Calls(&[munmap, madvise, brk, futex, sched_yield, clock_gettime, restart_syscall]),
    Calls(&[write, close, sigaltstack, rt_sigprocmask, exit, exit_group]),
    // For a panic's message, and for a thread's first hash map.
    Calls(&[gettid, getrandom]),
]);

/// Waits for eventfds and other descriptors, and reads them.
pub const WAIT_FOR_EVENTS: Rule =
    Calls(&[read, epoll_create1, epoll_ctl, epoll_wait, epoll_pwait, epoll_pwait2]);

/// Copies in a way that fails, and does not fault, where a window has nothing behind it.
pub(super) const COPY_IN_WINDOWS: Rule =
    IfWindows(&[Calls(&[getpid]), OnOwnProcess(process_vm_readv), OnOwnProcess(process_vm_writev)]);

/// Serves virtqueues: waits for doorbells, learns whether it has a core to poll on, and reaches
/// buffers wherever the guest has put them.
pub const SERVE_QUEUES: Rule = All(&[WAIT_FOR_EVENTS, Calls(&[getrusage]), COPY_IN_WINDOWS]);

/// Has KVM take a doorbell, or leave it to the vCPU's thread.
pub const MOVE_DOORBELLS: Rule = Ioctls(&[_IOW::<kvm_ioeventfd>(KVMIO, 0x79)]); // KVM_IOEVENTFD

/// Puts memory behind guest addresses, or takes it away: KVM_SET_USER_MEMORY_REGION.
pub const CHANGE_MEMORY_SLOTS: Rule = Ioctls(&[_IOW::<kvm_userspace_memory_region>(KVMIO, 0x46)]);

/// Uses sockets that are open already.
pub const USE_SOCKETS: Rule = All(&[
    Calls(&[sendto, recvfrom, sendmsg, recvmsg, shutdown, setsockopt]),
    ArgumentIn(fcntl, 1, &[libc::F_GETFD, libc::F_GETFL, libc::F_DUPFD_CLOEXEC]),
    Ioctls(&[libc::FIONBIO]),
]);

/// Connects to Unix sockets by name.
pub const CONNECT_UNIX: Rule = All(&[ArgumentIn(socket, 0, &[libc::AF_UNIX]), Calls(&[connect])]);

/// Has KVM map pages before the guest touches them.
pub const PREFAULT_FOR_GUEST: Rule = Ioctls(&[
    _IOW::<kvm_sregs>(KVMIO, 0x84),             // KVM_SET_SREGS
    _IOWR::<kvm_pre_fault_memory>(KVMIO, 0xd5), // KVM_PRE_FAULT_MEMORY
]);

/// Opens files, but never to change them.
pub(super) const OPEN_READ_ONLY: Rule =
    Masked { call: openat, index: 2, mask: O_ACCMODE | O_CREAT | O_TRUNC, value: 0 };

/// Asks a block device for its sector sizes.
pub(super) const GET_SECTOR_SIZES: Rule = Ioctls(&[libc::BLKSSZGET, libc::BLKPBSZGET]);

/// Reads and sets the resource limits of this process alone.
pub(super) const OWN_LIMITS: Rule = ArgumentIn(prlimit64, 0, &[0]);

const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWCGROUP;

/// Starts threads, but no process and no namespace.
pub(super) const START_THREADS: Rule = All(&[
    Masked {
        call: clone,
        index: 0,
        mask: libc::CLONE_THREAD | NEW_NAMESPACES,
        value: libc::CLONE_THREAD,
    },
    ArgumentIn(prctl, 0, &[libc::PR_SET_NAME, libc::PR_GET_NAME]),
    Calls(&[rseq]),
]);
