//! The memory balloon (5.5), with free page reporting: RAM that the guest frees goes back to the host.
//!
//! The balloon's size is always 0, so a driver has no reason to use the inflate and deflate queues.

use std::io;

use libc::iovec;
use rustix::mm::{Advice, madvise};
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::threads::Threads;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{Chain, Features, Simple, SimpleDevice};
use crate::GuestRam;
use crate::counters::QueueCounters;

const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;
/// Drivers number only the queues of the features that they accepted, whatever 5.5.2 lists.
const REPORTING_QUEUE: u16 = 2;
/// `num_pages`, `actual`, `free_page_hint_cmd_id` and `poison_val` (5.5.4).
const CONFIG_LEN: usize = 16;

/// The system calls of the balloon. Every thread may call `madvise`.
pub const POLICY: DevicePolicy = DevicePolicy { worker: &[SERVE_QUEUES], ..DevicePolicy::NONE };

/// A memory balloon.
pub type Balloon = Simple<FreePages>;

/// Answers the requests of a [`Balloon`].
pub struct FreePages {
    /// The advice that frees a page of this RAM, after which the page reads as zeroes.
    discard: Advice,
}

impl Balloon {
    /// `name` is that of the device and of its thread. `ram` must not be pinned for DMA.
    pub fn new(name: String, ram: &GuestRam, threads: Threads) -> Self {
        // Unmapping a page of shared RAM would leave it in the file.
        let is_shared = ram.iter().any(|region| region.file_offset().is_some());
        let discard = if is_shared { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
        Self::with_model(name, FreePages { discard }, threads)
    }
}

impl FreePages {
    /// Frees the whole pages in `part`, and returns their size.
    ///
    /// # Safety
    ///
    /// `part` must lie in the guest's RAM.
    unsafe fn discard(&self, part: iovec) -> io::Result<u64> {
        let page_size = rustix::param::page_size();
        let before_first_page = part.iov_base.align_offset(page_size);
        let len = part.iov_len.saturating_sub(before_first_page) / page_size * page_size;
        // SAFETY: the range lies in `part`, and Rust holds no reference into the guest's RAM.
        unsafe { madvise(part.iov_base.wrapping_add(before_first_page), len, self.discard)? };
        Ok(len as u64)
    }
}

impl SimpleDevice for FreePages {
    const ID: u32 = VIRTIO_ID_BALLOON;
    const POLICY: &'static DevicePolicy = &POLICY;
    const QUEUES: usize = 3;

    /// PAGE_POISON is not offered, so a guest that fills its free pages reports none (5.5.6.7).
    fn features(&self) -> Features {
        Features::default().with(VIRTIO_BALLOON_F_PAGE_REPORTING)
    }

    fn config(&self) -> Vec<u8> {
        vec![0; CONFIG_LEN]
    }

    fn answer(&self, queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32 {
        if queue != REPORTING_QUEUE {
            return 0;
        }
        // Behind a DAX window or pmem is a file of the user's, which the advice would punch holes in.
        if chain.has_stray_buffer() || !chain.writable.is_ram() {
            counters.record_error(&"the guest reported free pages outside its RAM");
            return 0;
        }
        for part in chain.writable.iovecs() {
            // SAFETY: every part lies in RAM, which the chain keeps mapped.
            match unsafe { self.discard(*part) } {
                Ok(len) => counters.bytes_written.add(len),
                Err(error) => counters.record_error(&error),
            }
        }
        0
    }
}
