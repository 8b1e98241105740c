//! Accesses to guest memory that return an error where a load or a store would raise a signal.
//!
//! Each is a raw system call. A function of the C library may do its work in user space.

use std::io;
use std::ptr::null_mut;

use libc::iovec;
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, madvise};

const PAGE: usize = 4096;

/// What a page is made ready for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// A load, or the fetch of an instruction.
    Read,
    /// A store.
    Write,
}

/// Copies from `source` until a page cannot be read, and returns how many bytes that was.
pub fn copy_from(source: *const u8, out: &mut [u8]) -> usize {
    let local = iovec { iov_base: out.as_mut_ptr().cast(), iov_len: out.len() };
    let remote = iovec { iov_base: source.cast_mut().cast(), iov_len: out.len() };
    // SAFETY: the kernel writes to `out` alone, and checks the source.
    let copied = unsafe {
        libc::process_vm_readv(libc::getpid(), &raw const local, 1, &raw const remote, 1, 0)
    };
    copied.try_into().unwrap_or(0)
}

/// Copies to `target` until a page cannot be written, and returns how many bytes that was.
///
/// # Safety
///
/// The target must be guest memory, to which no Rust reference leads.
pub unsafe fn copy_to(target: *mut u8, bytes: &[u8]) -> usize {
    let local = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = iovec { iov_base: target.cast(), iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and the caller vouches for the target.
    let copied = unsafe {
        libc::process_vm_writev(libc::getpid(), &raw const local, 1, &raw const remote, 1, 0)
    };
    copied.try_into().unwrap_or(0)
}

/// Takes the page faults of `len` bytes from `start`, a page boundary, and changes no contents.
/// Fails with `EFAULT` or `EHWPOISON` at a page whose access would raise SIGBUS.
///
/// # Safety
///
/// The range must be guest memory, to which no Rust reference leads.
pub unsafe fn populate(start: *mut u8, len: usize, intent: Intent) -> Result<(), Errno> {
    let advice = match intent {
        Intent::Read => Advice::LinuxPopulateRead,
        Intent::Write => Advice::LinuxPopulateWrite,
    };
    // SAFETY: the advice changes no contents.
    let advise = |len| retry_on_intr(|| unsafe { madvise(start.cast(), len, advice) });
    let outcome = advise(len);
    // Linux knows this advice from 5.14 on, and then accepts it for an empty range.
    if outcome != Err(Errno::INVAL) || advise(0).is_ok() {
        return outcome;
    }
    for offset in (0..len).step_by(PAGE) {
        // SAFETY: the page lies within the caller's range.
        unsafe { touch(start.wrapping_add(offset), intent) }?;
    }
    Ok(())
}

/// Has the kernel access the word at `address` as a futex, which it does atomically, so that a
/// guest that runs meanwhile loses no store.
///
/// # Safety
///
/// The word must be guest memory, to which no Rust reference leads.
unsafe fn touch(address: *mut u8, intent: Intent) -> Result<(), Errno> {
    let mut unused = 0_u32;
    // SAFETY: the first call compares the word and the second adds 0 to it. No thread waits on
    // either futex, so none is woken or moved.
    let result = unsafe {
        let futex =
            |first: *mut u8, operation: libc::c_int, second: *mut u8, value: libc::c_int| {
                let operation = operation | libc::FUTEX_PRIVATE_FLAG;
                libc::syscall(libc::SYS_futex, first, operation, 0, null_mut::<u8>(), second, value)
            };
        let unused = (&raw mut unused).cast();
        match intent {
            Intent::Read => futex(address, libc::FUTEX_CMP_REQUEUE, unused, 0),
            Intent::Write => {
                let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
                futex(unused, libc::FUTEX_WAKE_OP, address, add_zero)
            }
        }
    };
    if result >= 0 {
        return Ok(());
    }
    match Errno::from_io_error(&io::Error::last_os_error()) {
        // The word was read, and is not 0.
        Some(Errno::AGAIN) => Ok(()),
        error => Err(error.unwrap_or(Errno::FAULT)),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::window::{Access, Window};

    #[test]
    fn both_ways_to_take_a_fault_keep_the_contents_and_fail_past_the_end_of_the_file() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; PAGE], 0).unwrap();
        let window = Window::new(0..2 * PAGE as u64).unwrap();
        let access = Access { writable: true, populate: false };
        window.map(0, 2 * PAGE as u64, file.as_fd(), 0, access).unwrap();
        let pages = [window.host_start(), window.host_start().wrapping_add(PAGE)];
        let expected = [Ok(()), Err(Errno::FAULT)];
        for intent in [Intent::Read, Intent::Write] {
            // SAFETY: both pages lie in the window.
            unsafe {
                assert_eq!(pages.map(|page| touch(page, intent)), expected);
                assert_eq!(pages.map(|page| populate(page, PAGE, intent)), expected);
            }
        }
        let mut contents = [0; 2 * PAGE];
        assert_eq!(copy_from(window.host_start(), &mut contents), PAGE);
        assert_eq!(contents[..PAGE], [7; PAGE]);
    }
}
