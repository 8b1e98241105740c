//! The signals that get a vCPU out of the guest.
//!
//! The signals are unblocked inside `KVM_RUN` alone, so they are never delivered and need no
//! handler. One that is sent early waits for the next entry.

use std::time::Duration;
use std::{io, mem};

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use rustix::thread::Pid;
use turnstile_sys::threads::cpu_clock_id;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use crate::kvm::KICK;

ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);

/// KVM raises SIGBUS for a page of host memory that has failed, and then repeats the access. If the
/// signal were blocked, it would do so for ever.
const AWAITED: u64 = 1 << (KICK - 1) | 1 << (libc::SIGBUS - 1);

/// Why `KVM_RUN` was interrupted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interruption {
    Kick,
    /// The thread's [`CpuTimer`] has expired.
    Timer,
    /// The host's memory has an uncorrectable error.
    MemoryFailure,
    /// A SIGBUS with any other cause.
    BusError,
}

/// Kicks a thread each time that it has used some CPU time, and so costs an idle guest nothing.
pub(super) struct CpuTimer(libc::c_int);

impl CpuTimer {
    pub(super) fn start(thread: Pid, period: Duration) -> io::Result<Self> {
        // SAFETY: zeroes are a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = KICK;
        event.sigev_notify_thread_id = thread.as_raw_nonzero().get();
        let clock = cpu_clock_id(thread);
        let mut id = 0;
        // SAFETY: the call reads `event` and writes `id`.
        if unsafe { libc::syscall(libc::SYS_timer_create, clock, &raw mut event, &raw mut id) } != 0
        {
            return Err(io::Error::last_os_error());
        }
        let timer = Self(id);
        let period = libc::timespec {
            tv_sec: period.as_secs().cast_signed(),
            tv_nsec: period.subsec_nanos().into(),
        };
        let setting = libc::itimerspec { it_interval: period, it_value: period };
        // SAFETY: the call reads `setting`, and is given no place for the old one.
        match unsafe { libc::syscall(libc::SYS_timer_settime, id, 0, &raw const setting, 0_usize) }
        {
            0 => Ok(timer),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for CpuTimer {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer, and the timer is this one's own.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

pub(super) fn unblock_in_guest(fd: &VcpuFd) -> io::Result<()> {
    #[repr(C)]
    struct SignalMask {
        len: u32,
        blocked: [u8; 8],
    }
    let mask = SignalMask { len: 8, blocked: (!AWAITED).to_ne_bytes() };
    // SAFETY: KVM reads the length and then that many bytes, all of which `mask` holds.
    match unsafe { ioctl_with_ref(fd, KVM_SET_SIGNAL_MASK(), &mask) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Takes the signal that has interrupted `KVM_RUN`. A stop by job control leaves none.
pub(super) fn take() -> Option<Interruption> {
    let awaited = AWAITED;
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: zeroes are a valid `siginfo_t`, which the call fills. It reads a set of 8 bytes and
    // the time.
    let (signal, info) = unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        let signal = libc::syscall(
            libc::SYS_rt_sigtimedwait,
            &raw const awaited,
            &raw mut info,
            &raw const at_once,
            size_of_val(&awaited),
        );
        (signal, info)
    };
    if signal < 0 {
        return None;
    }
    Some(match (info.si_signo, info.si_code) {
        (libc::SIGBUS, libc::BUS_MCEERR_AR | libc::BUS_MCEERR_AO) => Interruption::MemoryFailure,
        (libc::SIGBUS, _) => Interruption::BusError,
        (_, libc::SI_TIMER) => Interruption::Timer,
        _ => Interruption::Kick,
    })
}
