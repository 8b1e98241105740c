//! A copy that survives SIGBUS, which is how a mapping reports that its file cannot be read.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::null_mut;
use std::sync::OnceLock;

/// The length of `rep movsq`.
const COPY_INSTRUCTION_BYTES: i64 = 3;

/// The bytes that [`copy`] moves at a time.
pub(super) const WORD: usize = 8;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// The handler of every SIGBUS that does not come from [`copy`].
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Lets disks with the default engine copy a long run of small cached reads from a mapping.
///
/// This installs a SIGBUS handler for the whole process, once and for good, since that is how a
/// mapping reports a shrunken image. Any other SIGBUS goes to the handler that was there before.
pub fn install_handler() {
    PREVIOUS.get_or_init(|| {
        // SAFETY: zeroes are an action with an empty mask, and the handler is async-signal-safe.
        unsafe {
            let ours = libc::sigaction {
                sa_sigaction: (skip_copy as *const ()).addr(),
                sa_flags: libc::SA_SIGINFO | libc::SA_ONSTACK,
                ..zeroed()
            };
            let mut previous = zeroed();
            libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut previous);
            previous
        }
    });
}

pub(super) fn has_handler() -> bool {
    PREVIOUS.get().is_some()
}

/// Unblocks SIGBUS on this thread until it is dropped. A thread that faults with the signal
/// blocked is killed, and a vCPU's thread must block it again to learn of the host's failed pages.
pub(super) struct Unblocked(libc::sigset_t);

impl Unblocked {
    pub(super) fn new() -> Self {
        // SAFETY: zeroes are an empty set.
        unsafe {
            let [mut sigbus, mut before] = zeroed::<[libc::sigset_t; 2]>();
            libc::sigaddset(&raw mut sigbus, libc::SIGBUS);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const sigbus, &raw mut before);
            Self(before)
        }
    }
}

impl Drop for Unblocked {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.0, null_mut()) };
    }
}

/// Returns whether all was copied, which it never is unless `len` is a multiple of [`WORD`].
///
/// # Safety
///
/// Both ranges must be mapped, the first writably, and no Rust reference may lead into the first.
/// The handler must be installed, and this thread must hold an [`Unblocked`].
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    // SAFETY: the caller vouches for both ranges.
    len.is_multiple_of(WORD) && unsafe { move_words(to, from, 0, len / WORD) == 0 }
}

/// Returns how many are left. The arguments arrive where the first instruction wants them.
/// Moving words is fast on every processor, and moving bytes only on those with ERMS.
#[unsafe(naked)]
unsafe extern "sysv64" fn move_words(
    to: *mut u8,
    from: *const u8,
    _: usize,
    count: usize,
) -> usize {
    naked_asm!("rep movsq", "mov rax, rcx", "ret")
}

extern "C" fn skip_copy(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both for this call alone. The previous handler gets what it asked for.
    unsafe {
        let next = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs
            [libc::REG_RIP.cast_unsigned() as usize];
        if usize::try_from(*next) == Ok((move_words as *const ()).addr()) {
            *next += COPY_INSTRUCTION_BYTES;
            return;
        }
        let previous = PREVIOUS.get().copied().unwrap_or(zeroed());
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, &raw const previous, null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
