//! The memory balloon (5.5): RAM that the guest frees or is asked to give up goes back to the host,
//! and the guest says how it uses the rest.

mod pages;
mod statistics;
mod worker;

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex};

pub use pages::Granule;
use pages::Reclaimer;
use serde::{Deserialize, Serialize};
pub use statistics::GuestStatistics;
use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Features, QueueThread, Ring, Spawner, VirtioDevice};
use crate::counters::QueueCounters;

/// The unit of the balloon's size and of its page frame numbers, whatever the guest's own (5.5.6).
pub const PAGE_BYTES: u64 = 4096;

const VIRTIO_BALLOON_F_MUST_TELL_HOST: u32 = 0;
const VIRTIO_BALLOON_F_STATS_VQ: u32 = 1;
const VIRTIO_BALLOON_F_DEFLATE_ON_OOM: u32 = 2;
const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;

const QUEUES: usize = 4;
/// Where `actual` lies in the configuration space (5.5.4).
const ACTUAL_OFFSET: u64 = 4;

/// The system calls of the balloon.
pub const POLICY: DevicePolicy = DevicePolicy { worker: &[SERVE_QUEUES], ..DevicePolicy::NONE };

/// A memory balloon.
pub struct Balloon {
    name: String,
    granule: Granule,
    status: Arc<Mutex<Status>>,
    counters: Vec<Arc<QueueCounters>>,
    threads: Threads,
    thread: Option<QueueThread<(Vec<Ring>, Reclaimer)>>,
    /// What the thread knew of the balloon's pages when the device was suspended.
    parked: Option<Reclaimer>,
}

/// The balloon's size, and what the guest last said of its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The balloon's size.
    pub size: Size,
    /// The guest's latest statistics, if it has sent any.
    pub guest: Option<GuestStatistics>,
}

/// The size of a balloon, in units of [`PAGE_BYTES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// The pages that the host asks for.
    pub target_pages: u32,
    /// The pages that the driver says it has given.
    pub actual_pages: u32,
}

impl Balloon {
    /// `name` is that of the device and of its thread. The guest's RAM must not be pinned for DMA.
    pub fn new(name: String, granule: Granule, threads: Threads) -> Self {
        Self {
            name,
            granule,
            status: Arc::default(),
            counters: (0..QUEUES).map(|_| Arc::default()).collect(),
            threads,
            thread: None,
            parked: None,
        }
    }

    /// The status as it stands, which any thread may read for as long as it likes.
    pub fn status(&self) -> Arc<Mutex<Status>> {
        Arc::clone(&self.status)
    }

    /// Asks the guest to grow or shrink the balloon to so many pages. The driver hears of it if
    /// this is called through [`VirtioHandle::update`](super::VirtioHandle::update).
    pub fn set_target(&mut self, pages: u32) {
        sys::lock(&self.status).size.target_pages = pages;
    }
}

impl VirtioDevice for Balloon {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    /// PAGE_POISON is not offered, so a guest that fills its free pages reports none (5.5.6.7).
    fn features(&self) -> Features {
        Features::default()
            .with(VIRTIO_BALLOON_F_MUST_TELL_HOST)
            .with(VIRTIO_BALLOON_F_STATS_VQ)
            .with(VIRTIO_BALLOON_F_DEFLATE_ON_OOM)
            .with(VIRTIO_BALLOON_F_PAGE_REPORTING)
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    /// `num_pages`, `actual`, `free_page_hint_cmd_id` and `poison_val` (5.5.4).
    fn config(&self) -> Cow<'_, [u8]> {
        let Size { target_pages, actual_pages } = sys::lock(&self.status).size;
        [target_pages, actual_pages, 0, 0].map(u32::to_le_bytes).concat().into()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if offset == ACTUAL_OFFSET
            && let Ok(bytes) = data.try_into()
        {
            sys::lock(&self.status).size.actual_pages = u32::from_le_bytes(bytes);
        }
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        let Some(first) = rings.first() else { return Ok(()) };
        let reclaimer = self.parked.take().unwrap_or_else(|| {
            // Any other driver may use a page again unannounced, so none can wait for its neighbours.
            let tells_host = accepted.has(VIRTIO_BALLOON_F_MUST_TELL_HOST);
            let granule = if tells_host { self.granule } else { Granule::Page };
            Reclaimer::new(first.memory().clone(), granule)
        });
        let spawner = Spawner::new(&self.threads, self.name.clone(), Role::Device(&POLICY));
        let has_statistics = accepted.has(VIRTIO_BALLOON_F_STATS_VQ);
        self.thread =
            Some(worker::spawn(&spawner, rings, reclaimer, has_statistics, self.status())?);
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        let Some((rings, reclaimer)) = self.thread.take().and_then(QueueThread::suspend) else {
            return Ok(Vec::new());
        };
        self.parked = Some(reclaimer);
        Ok(rings)
    }

    /// The target stays for the next driver, and the guest's figures for the final statistics: Linux
    /// resets its devices as it shuts down.
    fn reset(&mut self) {
        self.thread = None;
        self.parked = None;
        sys::lock(&self.status).size.actual_pages = 0;
    }

    /// The statistics are in their buffer, which is back on its ring. The pages that wait for
    /// their neighbours are left out, which at worst keeps their huge pages with the guest.
    fn save(&self) -> io::Result<serde_json::Value> {
        Ok(serde_json::to_value(sys::lock(&self.status).size)?)
    }

    fn restore(&mut self, state: serde_json::Value) -> io::Result<()> {
        sys::lock(&self.status).size = serde_json::from_value(state)?;
        Ok(())
    }
}
