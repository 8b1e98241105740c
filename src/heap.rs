//! Keeps the C library's heap small in a process that runs a VM.

/// Makes all threads allocate from one arena. Each would otherwise map its own and dirty several
/// pages of it, while the main one has room. Small blocks still come from a cache of the thread's.
pub fn share_among_threads() {
    // SAFETY: the call takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives the host the pages that the start has freed: the flags' parser, the initramfs and the
/// kernel's relocations. An idle VM would otherwise keep them for as long as it runs.
pub fn release_free_pages() {
    // SAFETY: the call takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
