//! virtio-pmem (5.19): a file that the guest sees as memory. Its one request is a flush.

use std::borrow::Cow;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::block::Image;
use super::sleep::{Pace, QueueThread};
use super::{Chain, Features, Ring, VirtioDevice};
use crate::counters::QueueCounters;
use crate::rate_limit::Limiter;
use crate::window::{Access, Window};

const FLUSH: u32 = 0;
const SUCCEEDED: u32 = 0;
const FAILED: u32 = u32::MAX;

/// A persistent memory device.
pub struct Pmem {
    name: String,
    image: Arc<Image>,
    config: Vec<u8>,
    counters: [Arc<QueueCounters>; 1],
    limiter: Arc<Limiter>,
    threads: Threads,
    worker: Option<QueueThread>,
}

impl Pmem {
    /// Linux maps persistent memory in units of this, so a window is a multiple of it.
    pub const ALIGNMENT: u64 = 2 << 20;

    /// Maps `image` at the start of `window`, and zeroes behind the rest.
    pub fn new(name: String, image: Image, window: &Window, threads: Threads) -> io::Result<Self> {
        let (range, mapped) = (window.guest_range(), image.size().next_multiple_of(4096));
        let (len, access) =
            (range.end - range.start, Access { writable: !image.is_read_only(), populate: false });
        window.map(0, mapped, image.file().as_fd(), 0, access)?;
        if mapped < len {
            window.pad(mapped, len - mapped, access)?;
        }
        let config = [range.start, len].map(u64::to_le_bytes).concat();
        Ok(Self {
            name,
            image: Arc::new(image),
            config,
            counters: [Arc::default()],
            limiter: Arc::default(),
            threads,
            worker: None,
        })
    }
}

/// Returns how many bytes were written.
fn answer(chain: &mut Chain, image: &Image, counters: &QueueCounters) -> u32 {
    let outcome = match chain.readable.take_front().map(u32::from_le_bytes) {
        Some(FLUSH) if image.is_read_only() => Ok(()),
        Some(FLUSH) => image.flush(),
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

impl VirtioDevice for Pmem {
    #[expect(clippy::cast_possible_truncation, reason = "device IDs are small")]
    fn device_id(&self) -> u16 {
        VIRTIO_ID_PMEM as u16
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
        Cow::Borrowed(&self.config)
    }

    fn activate(&mut self, _accepted: Features, mut rings: Vec<Ring>) -> io::Result<()> {
        let Some(ring) = rings.pop() else { return Ok(()) };
        let (name, image) = (self.name.clone(), Arc::clone(&self.image));
        // Nothing tells how much a flush writes, so it costs the whole image.
        let pace = Pace { limiter: Arc::clone(&self.limiter), fixed_bytes: Some(image.size()) };
        let flush =
            move |chain: &mut Chain, counters: &QueueCounters| answer(chain, &image, counters);
        self.worker = Some(QueueThread::answering(
            &self.threads,
            name,
            Role::Storage,
            ring,
            Some(pace),
            flush,
        )?);
        Ok(())
    }

    fn reset(&mut self) {
        self.worker = None;
    }
}
