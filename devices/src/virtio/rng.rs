//! The entropy device (5.4): it fills the guest's buffers from the host's `getrandom`.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::sleep::{Pace, QueueThread};
use super::{Chain, Features, Ring, VirtioDevice};
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;

/// A device may fill less than it is given (5.4.6.2), and a reset waits for the request in hand.
const LARGEST_ANSWER: usize = 64 << 10;

/// An entropy device.
pub struct Rng {
    name: String,
    counters: [Arc<QueueCounters>; 1],
    limiter: Arc<Limiter>,
    threads: Threads,
    worker: Option<QueueThread>,
}

impl Rng {
    /// `name` is that of its thread, which does not run until the driver is ready.
    pub fn new(name: String, threads: Threads) -> Self {
        Self { name, counters: [Arc::default()], limiter: Arc::default(), threads, worker: None }
    }
}

/// Returns how many bytes were written.
fn answer(chain: &mut Chain, counters: &QueueCounters) -> u32 {
    if chain.has_stray_buffer() || chain.writable.is_empty() {
        counters.record_error(&"the guest asked for entropy with nowhere to put it");
        return 0;
    }
    let mut filled = 0;
    while let Some(part) = chain.writable.part_at(filled).filter(|_| filled < LARGEST_ANSWER) {
        let len = part.iov_len.min(LARGEST_ANSWER - filled);
        // The C library's `getrandom` may fill the buffer from the vDSO, in user space, and would
        // then die of a page that has nothing behind it.
        // SAFETY: the part lies in the guest's memory, which the chain keeps mapped.
        let written = unsafe { libc::syscall(libc::SYS_getrandom, part.iov_base, len, 0) };
        let Ok(written) = usize::try_from(written) else {
            counters.record_error(&io::Error::last_os_error());
            break;
        };
        filled += written;
    }
    counters.bytes_read.add(filled as u64);
    filled.try_into().unwrap_or(0)
}

impl VirtioDevice for Rng {
    #[expect(clippy::cast_possible_truncation, reason = "device IDs are small")]
    fn device_id(&self) -> u16 {
        VIRTIO_ID_RNG as u16
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn limiters(&self) -> Vec<(&'static str, Arc<Limiter>)> {
        vec![("", Arc::clone(&self.limiter))]
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }

    fn activate(&mut self, _accepted: Features, mut rings: Vec<Ring>) -> io::Result<()> {
        let pace = Some(Pace { limiter: Arc::clone(&self.limiter), fixed_bytes: None });
        let serve = |ring| {
            QueueThread::answering(
                &self.threads,
                self.name.clone(),
                Role::Entropy,
                ring,
                pace,
                answer,
            )
        };
        self.worker = rings.pop().map(serve).transpose()?;
        Ok(())
    }

    fn reset(&mut self) {
        self.worker = None;
    }
}
