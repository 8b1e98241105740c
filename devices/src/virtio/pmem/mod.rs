//! virtio-pmem (5.19): a file that the guest sees as memory. Its one request is a flush.

mod read_ahead;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use read_ahead::ReadAhead;
use turnstile_sys::sandbox::rules::{CHANGE_MEMORY_SLOTS, SERVE_QUEUES};
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::block::{self, Image};
use super::{Chain, QueueThread, Simple, SimpleDevice, Spawner};
use crate::counters::QueueCounters;
use crate::window::{Access, Prefault, Window};

const FLUSH: u32 = 0;
const SUCCEEDED: u32 = 0;
const FAILED: u32 = u32::MAX;

/// The system calls of the thread that answers flushes.
const FLUSH_POLICY: DevicePolicy = DevicePolicy {
    worker: &[SERVE_QUEUES, Rule::Calls(&[Sysno::fdatasync])],
    ..DevicePolicy::NONE
};

/// The system calls of both of the device's threads.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[Rule::All(FLUSH_POLICY.worker), Rule::All(read_ahead::POLICY.worker)],
    open: &[Rule::Calls(&[Sysno::fstatfs, Sysno::mremap]), CHANGE_MEMORY_SLOTS],
    save: &[block::COPY_IMAGES],
    ..DevicePolicy::NONE
};

/// A persistent memory device.
pub type Pmem = Simple<PmemFile>;

/// Answers the requests of a [`Pmem`].
pub struct PmemFile {
    image: Image,
    config: Vec<u8>,
    /// Runs through resets and pauses, since the guest can touch the window at any time.
    _read_ahead: Option<QueueThread<()>>,
}

impl Pmem {
    /// Linux maps persistent memory in units of this, so a window is a multiple of it.
    pub const ALIGNMENT: u64 = 2 << 20;

    /// Maps `image` at the start of `window`, and zeroes behind the rest. With a `prefault`,
    /// sequential reads are mapped ahead of the guest, if the host grants a userfaultfd.
    pub fn new(
        name: String,
        image: Image,
        window: &Arc<Window>,
        prefault: Option<Prefault>,
        threads: Threads,
    ) -> io::Result<Self> {
        let range = window.guest_range();
        let len = range.end - range.start;
        let mapped = image.size().next_multiple_of(4096);
        let access = Access { writable: !image.is_read_only(), populate: false };
        let map_whole = || window.map(0, mapped, image.file().as_fd(), 0, access);
        // An image that cannot be mapped is refused now, even if it is then mapped piece by piece.
        map_whole()?;
        if mapped < len {
            window.pad(mapped, len - mapped, access)?;
        }
        let mut read_ahead = None;
        if let Some(prefault) = prefault {
            match ReadAhead::new(Arc::clone(window), image.file(), mapped, access, prefault) {
                Ok(reader) => {
                    let role = Role::Device(&read_ahead::POLICY);
                    let spawner = Spawner::new(&threads, format!("{name}-map"), role);
                    read_ahead = Some(QueueThread::spawn(&spawner, |stop| reader.run(stop))?);
                }
                Err(error) => {
                    log::debug!("{name} is not read ahead, for want of a userfaultfd: {error}");
                    map_whole()?;
                }
            }
        }
        let config = [range.start, len].map(u64::to_le_bytes).concat();
        Ok(Self::with_model(name, PmemFile { image, config, _read_ahead: read_ahead }, threads))
    }
}

impl PmemFile {
    /// The image, which has all that the guest has stored.
    pub fn image(&self) -> &Image {
        &self.image
    }
}

impl SimpleDevice for PmemFile {
    const ID: u32 = VIRTIO_ID_PMEM;
    const POLICY: &'static DevicePolicy = &FLUSH_POLICY;
    const HAS_LIMITER: bool = true;

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn answer(&self, _queue: u16, chain: &mut Chain, counters: &QueueCounters) -> u32 {
        let outcome = match chain.readable.take_front().map(u32::from_le_bytes) {
            Some(FLUSH) if self.image.is_read_only() => Ok(()),
            Some(FLUSH) => self.image.flush(),
            _ => Err(io::Error::other("the guest made a request of an unknown kind")),
        };
        match &outcome {
            Ok(()) => counters.flushes.add(1),
            Err(error) if error.raw_os_error().is_some() => counters.record_write_error(error),
            Err(error) => counters.record_error(error),
        }
        let status = if outcome.is_ok() { SUCCEEDED } else { FAILED };
        chain.writable.write_at(0, &status.to_le_bytes()).try_into().unwrap_or(0)
    }

    /// Nothing tells how much a flush writes, so it costs the whole image.
    fn cost(&self, _written: u32) -> u64 {
        self.image.size()
    }
}
