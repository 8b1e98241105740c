//! Says which thread has made which forbidden call.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Cursor, Write};
use std::mem::zeroed;
use std::sync::atomic::{AtomicU8, Ordering};

use syscalls::Sysno;

use super::calls::Rule;

/// The system calls with which a violation is reported.
pub(super) const REPORT: Rule = Rule::All(&[
    Rule::ArgumentIn(Sysno::write, 0, &[libc::STDERR_FILENO]),
    Rule::Calls(&[Sysno::exit_group]),
]);

/// Where `siginfo_t` has the call's number, in `int`s.
const SI_SYSCALL: usize = 6;

static STATUS: AtomicU8 = AtomicU8::new(0);

thread_local! {
    /// The thread's name, which the handler may not ask the kernel for.
    static NAME: Cell<[u8; 16]> = const { Cell::new([0; 16]) };
}

/// From now on a violation is named on stderr, and ends the process with `status`. Otherwise SIGSYS
/// ends it without a word.
pub fn report_violations(status: u8) -> io::Result<()> {
    STATUS.store(status, Ordering::Relaxed);
    // SAFETY: zeroes are an action with an empty mask, and the handler is async-signal-safe.
    let failed = unsafe {
        let handler = (report as *const ()).addr();
        let action =
            libc::sigaction { sa_sigaction: handler, sa_flags: libc::SA_SIGINFO, ..zeroed() };
        libc::sigaction(libc::SIGSYS, &raw const action, std::ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Notes this thread's name, and unblocks SIGSYS: the kernel skips the handler of a blocked signal.
pub(super) fn watch_this_thread() {
    let mut name = [0; 16];
    // SAFETY: the name has at most 16 bytes, and zeroes are an empty set.
    unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        let mut signals = zeroed();
        libc::sigaddset(&raw mut signals, libc::SIGSYS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const signals, std::ptr::null_mut());
    }
    NAME.set(name);
}

extern "C" fn report(_signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the `siginfo_t` of a SIGSYS.
    let number = unsafe { *info.cast::<c_int>().add(SI_SYSCALL) };
    // SAFETY: the kernel passes the context, and has left the call's arguments in their registers.
    let registers = unsafe { (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let call = usize::try_from(number).ok().and_then(Sysno::new).map_or("", |it| it.name());
    let [first, second] =
        [libc::REG_RDI, libc::REG_RSI].map(|it| registers[it.cast_unsigned() as usize]);
    let name = NAME.get();
    let name = CStr::from_bytes_until_nul(&name).ok().and_then(|it| it.to_str().ok());
    // A thread that has inherited its filter has not noted its name.
    let name = name.filter(|it| !it.is_empty()).unwrap_or("helper");
    let mut line = Cursor::new([0; 200]);
    // A line that is cut short, or cannot be written, must not keep the process from ending.
    let _ = writeln!(
        line,
        "turnstile: the thread {name} made the forbidden system call {number}, {call}({first:#x}, {second:#x}, ...)"
    );
    let len = line.position().try_into().unwrap_or(0);
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..len]);
    // SAFETY: the call takes no pointer, and no lock.
    unsafe { libc::_exit(STATUS.load(Ordering::Relaxed).into()) }
}
