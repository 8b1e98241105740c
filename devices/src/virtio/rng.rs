//! The entropy device (5.4): it fills the guest's buffers from the host's `getrandom`.

use std::io;

use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::threads::Threads;
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Chain, Simple, SimpleDevice};
use crate::counters::QueueCounters;

/// A device may fill less than it is given (5.4.6.2), and a reset waits for the request in hand.
const MAX_ANSWER: usize = 64 << 10;

/// The system calls of the entropy device.
pub const POLICY: DevicePolicy = DevicePolicy { worker: &[SERVE_QUEUES], ..DevicePolicy::NONE };

/// An entropy device.
pub type Rng = Simple<Entropy>;

/// Answers the requests of an [`Rng`].
pub struct Entropy;

impl Rng {
    /// `name` is that of the device and of its thread.
    pub fn new(name: String, threads: Threads) -> Self {
        Self::with_model(name, Entropy, threads)
    }
}

impl SimpleDevice for Entropy {
    const ID: u32 = VIRTIO_ID_RNG;
    const POLICY: &'static DevicePolicy = &POLICY;
    const HAS_LIMITER: bool = true;

    fn answer(&self, _queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32 {
        if chain.has_stray_buffer() || chain.writable.is_empty() {
            counters.record_error(&"the guest asked for entropy with nowhere to put it");
            return 0;
        }
        let mut filled = 0;
        while let Some(part) = chain.writable.parts_in(filled..MAX_ANSWER).next() {
            // The C library's `getrandom` may fill the buffer from the vDSO, in user space, and
            // would then die of a page that has nothing behind it.
            // SAFETY: the part lies in the guest's memory, which the chain keeps mapped.
            let written =
                unsafe { libc::syscall(libc::SYS_getrandom, part.iov_base, part.iov_len, 0) };
            let Ok(written) = usize::try_from(written) else {
                counters.record_error(&io::Error::last_os_error());
                break;
            };
            filled += written;
        }
        counters.bytes_read.add(filled as u64);
        filled.try_into().unwrap_or(0)
    }
}
