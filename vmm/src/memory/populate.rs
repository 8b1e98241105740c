//! Has the host allocate all of the guest's RAM at once.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use turnstile_devices::GuestRam;
use turnstile_devices::fault::{self, Intent};
use turnstile_sys::threads::Threads;
use vm_memory::GuestMemoryBackend;

use super::HUGE_PAGE;

/// What a thread takes at a time.
const CHUNK: usize = 8 * HUGE_PAGE;

/// More threads add nothing: zeroing is bound by the memory's bandwidth.
const MAX_THREADS: usize = 16;

/// Has the host allocate every page.
pub(crate) fn populate(memory: &GuestRam, threads: &Threads) -> io::Result<()> {
    let next = Arc::new(AtomicUsize::new(0));
    let (sender, results) = mpsc::channel();
    let count = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS);
    log::debug!("allocating all of the guest's RAM on {count} threads");
    let spawn = |_| {
        let memory = memory.clone();
        let next = Arc::clone(&next);
        let sender = sender.clone();
        threads.spawn_for_set_up("prefault".into(), move || {
            // The receiver outlives every worker.
            let _ = sender.send(populate_chunks(&memory, &next));
        })
    };
    let workers: Vec<_> = (0..count).map(spawn).collect();
    // Every worker is joined, also after a failure.
    let mut outcome = Ok(());
    for worker in workers {
        let joined =
            worker.and_then(|worker| worker.join().map_err(|_| io::ErrorKind::Other.into()));
        outcome = outcome.and(joined);
    }
    outcome.and(results.try_iter().collect())
}

fn populate_chunks(memory: &GuestRam, next: &AtomicUsize) -> io::Result<()> {
    let chunks = || {
        memory
            .iter()
            .flat_map(|region| (0..region.size()).step_by(CHUNK).map(move |at| (region, at)))
    };
    while let Some((region, offset)) = chunks().nth(next.fetch_add(1, Ordering::Relaxed)) {
        let start = region.as_ptr().wrapping_add(offset);
        let len = CHUNK.min(region.size() - offset);
        // SAFETY: the range lies within the region.
        unsafe { fault::populate(start, len, Intent::Write) }?;
    }
    Ok(())
}
