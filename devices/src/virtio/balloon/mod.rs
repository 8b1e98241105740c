//! The memory balloon (5.5): RAM that the guest frees or is asked to give up goes back to the host,
//! and the guest says how it uses the rest.

mod hint_commands;
mod hinting;
mod pages;
mod statistics;
mod status;
mod worker;

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use hint_commands::Hinting;
use hinting::HintService;
pub use pages::Granule;
use pages::Reclaimer;
use serde::{Deserialize, Serialize};
pub use statistics::GuestStatistics;
pub use status::{Counts, RequestCounts, Size, Status};
use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::sandbox::rules::SERVE_QUEUES;
use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::signals::Source;
use super::{Features, QueueThread, Ring, Spawner, VirtioDevice};
use crate::counters::QueueCounters;

/// The unit of the balloon's size and of its page frame numbers, whatever the guest's own (5.5.6).
pub const PAGE_BYTES: u64 = 4096;

const VIRTIO_BALLOON_F_MUST_TELL_HOST: u32 = 0;
const VIRTIO_BALLOON_F_STATS_VQ: u32 = 1;
const VIRTIO_BALLOON_F_DEFLATE_ON_OOM: u32 = 2;
const VIRTIO_BALLOON_F_FREE_PAGE_HINT: u32 = 3;
const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;

/// Where `actual` lies in the configuration space (5.5.4).
const ACTUAL_OFFSET: u64 = 4;

/// The system calls of the balloon.
pub const POLICY: DevicePolicy = DevicePolicy { worker: &[SERVE_QUEUES], ..DevicePolicy::NONE };

/// What a queue is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Inflate,
    Deflate,
    Statistics,
    Hinting,
    Reporting,
}

impl Queue {
    /// The queues by their index. Drivers number only those of the features that they accepted,
    /// whatever 5.5.2 lists.
    fn all(features: Features) -> Vec<Self> {
        let mut queues = vec![Self::Inflate, Self::Deflate];
        for (feature, queue) in [
            (VIRTIO_BALLOON_F_STATS_VQ, Self::Statistics),
            (VIRTIO_BALLOON_F_FREE_PAGE_HINT, Self::Hinting),
            (VIRTIO_BALLOON_F_PAGE_REPORTING, Self::Reporting),
        ] {
            if features.has(feature) {
                queues.push(queue);
            }
        }
        queues
    }
}

/// A memory balloon.
pub struct Balloon {
    name: String,
    granule: Granule,
    features: Features,
    status: Arc<Mutex<Status>>,
    counters: Vec<Arc<QueueCounters>>,
    threads: Threads,
    thread: Option<QueueThread<(Vec<Ring>, Reclaimer)>>,
    hints: Option<HintService>,
    /// What the thread knew of the balloon's pages when the device was suspended.
    parked: Option<Reclaimer>,
    /// Whether a restore has changed the configuration space, and the driver has yet to be told.
    owes_config_interrupt: bool,
}

/// What a balloon offers its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BalloonOptions {
    /// The pages that the guest is asked for at first.
    pub target_pages: u32,
    /// Whether a guest that runs out of memory may take pages back.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for its statistics, which is not zero. `None` leaves their
    /// queue out.
    pub statistics_interval: Option<Duration>,
    /// Whether the host can ask for the guest's free pages (5.5.6.5).
    pub free_page_hinting: bool,
    /// Whether the guest reports its free pages unasked (5.5.6.7).
    pub free_page_reporting: bool,
}

impl Default for BalloonOptions {
    fn default() -> Self {
        Self {
            target_pages: 0,
            deflate_on_oom: true,
            statistics_interval: Some(Duration::from_secs(1)),
            free_page_hinting: false,
            free_page_reporting: true,
        }
    }
}

/// Why a balloon cannot do what its owner asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The statistics queue is there from the start or never.
    #[error("the statistics cannot be switched on or off once the VM has started")]
    StatisticsAreFixed,
    /// The device was made without hinting.
    #[error("the balloon was made without free page hinting")]
    NoHinting,
    /// No driver would see the command.
    #[error("the guest has not started the balloon's driver")]
    NotActive,
}

/// What a snapshot holds of a balloon. The first snapshots have only the size.
#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(flatten)]
    size: Size,
    #[serde(default)]
    is_active: bool,
    #[serde(default)]
    statistics_interval: Option<Duration>,
    #[serde(default)]
    hinting: Option<Hinting>,
}

impl Balloon {
    /// A balloon with the default options.
    pub fn new(name: String, granule: Granule, threads: Threads) -> Self {
        Self::with_options(name, granule, BalloonOptions::default(), threads)
    }

    /// `name` is that of the device and of its thread. The guest's RAM must not be pinned for DMA.
    pub fn with_options(
        name: String,
        granule: Granule,
        options: BalloonOptions,
        threads: Threads,
    ) -> Self {
        // PAGE_POISON is not offered, so a guest that fills its free pages reports none (5.5.6.7).
        let features = Features::default()
            .with(VIRTIO_BALLOON_F_MUST_TELL_HOST)
            .with_if(VIRTIO_BALLOON_F_STATS_VQ, options.statistics_interval.is_some())
            .with_if(VIRTIO_BALLOON_F_DEFLATE_ON_OOM, options.deflate_on_oom)
            .with_if(VIRTIO_BALLOON_F_FREE_PAGE_HINT, options.free_page_hinting)
            .with_if(VIRTIO_BALLOON_F_PAGE_REPORTING, options.free_page_reporting);
        let status = Status {
            size: Size { target_pages: options.target_pages, actual_pages: 0 },
            statistics_interval: options.statistics_interval,
            hinting: if options.free_page_hinting { Some(Hinting::default()) } else { None },
            ..Status::default()
        };
        Self {
            name,
            granule,
            features,
            status: Arc::new(Mutex::new(status)),
            counters: Queue::all(features).iter().map(|_| Arc::default()).collect(),
            threads,
            thread: None,
            hints: None,
            parked: None,
            owes_config_interrupt: false,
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

    /// Has the guest asked for its statistics now and at `interval`, if that is a change. Zero
    /// stands for no statistics.
    pub fn set_statistics_interval(&mut self, interval: Duration) -> Result<(), Refusal> {
        match &mut sys::lock(&self.status).statistics_interval {
            None if interval.is_zero() => {}
            Some(current) if !interval.is_zero() => *current = interval,
            _ => return Err(Refusal::StatisticsAreFixed),
        }
        if let Some(thread) = &self.thread {
            thread.waker().raise();
        }
        Ok(())
    }

    /// Starts a run of free page hinting, in place of any other. The guest holds its hinted pages
    /// until [`Self::stop_hinting`], or with `acknowledge_on_stop` until it has no more. Call both
    /// through [`VirtioHandle::update`](super::VirtioHandle::update).
    pub fn start_hinting(&mut self, acknowledge_on_stop: bool) -> Result<(), Refusal> {
        self.command_hinting(|hinting| hinting.start(acknowledge_on_stop))
    }

    /// Ends the run of hinting, and lets the guest use the pages that it has hinted.
    pub fn stop_hinting(&mut self) -> Result<(), Refusal> {
        self.command_hinting(Hinting::stop)
    }

    fn command_hinting(&self, command: impl FnOnce(&mut Hinting)) -> Result<(), Refusal> {
        match &mut *sys::lock(&self.status) {
            Status { hinting: None, .. } => Err(Refusal::NoHinting),
            Status { is_active: false, .. } => Err(Refusal::NotActive),
            Status { hinting: Some(hinting), .. } => {
                command(hinting);
                Ok(())
            }
        }
    }

    fn start(&mut self, accepted: Features, mut rings: Vec<Ring>) -> io::Result<()> {
        let Some(first) = rings.first() else { return Ok(()) };
        if std::mem::take(&mut self.owes_config_interrupt) {
            first.signals().raise(Source::Config);
        }
        let ram = first.memory().clone();
        // Any other driver may use a page again unannounced, so none can wait for its neighbours.
        let tells_host = accepted.has(VIRTIO_BALLOON_F_MUST_TELL_HOST);
        let granule = if tells_host { self.granule } else { Granule::Page };
        let queues = Queue::all(accepted);
        let is_hinting =
            |ring: &Ring| queues.get(usize::from(ring.index())) == Some(&Queue::Hinting);
        if let Some(position) = rings.iter().position(is_hinting) {
            let reclaimer = Reclaimer::new(ram.clone(), granule);
            self.hints = Some(HintService::start(rings.remove(position), reclaimer, self.status()));
        }
        if !rings.is_empty() {
            let reclaimer = self.parked.take().unwrap_or_else(|| Reclaimer::new(ram, granule));
            let spawner = Spawner::new(&self.threads, self.name.clone(), Role::Device(&POLICY));
            self.thread = Some(worker::spawn(&spawner, rings, reclaimer, queues, self.status())?);
        }
        Ok(())
    }
}

impl VirtioDevice for Balloon {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> Features {
        self.features
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    /// `num_pages`, `actual`, `free_page_hint_cmd_id` and `poison_val` (5.5.4).
    fn config(&self) -> Cow<'_, [u8]> {
        let Status { size, hinting, .. } = *sys::lock(&self.status);
        let command = hinting.unwrap_or_default().host_cmd;
        [size.target_pages, size.actual_pages, command, 0].map(u32::to_le_bytes).concat().into()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if offset == ACTUAL_OFFSET
            && let Ok(bytes) = data.try_into()
        {
            sys::lock(&self.status).size.actual_pages = u32::from_le_bytes(bytes);
        }
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        let started = self.start(accepted, rings);
        let mut status = sys::lock(&self.status);
        status.is_active = started.is_ok();
        status.counts.activation_failures += u64::from(started.is_err());
        started
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        let mut rings = Vec::new();
        if let Some((served, reclaimer)) = self.thread.take().and_then(QueueThread::suspend) {
            rings = served;
            self.parked = Some(reclaimer);
        }
        rings.extend(self.hints.take().and_then(HintService::stop));
        Ok(rings)
    }

    /// The target stays for the next driver, and the guest's figures for the final statistics: Linux
    /// resets its devices as it shuts down.
    fn reset(&mut self) {
        self.thread = None;
        self.hints = None;
        self.parked = None;
        self.owes_config_interrupt = false;
        let mut status = sys::lock(&self.status);
        status.is_active = false;
        status.size.actual_pages = 0;
        if let Some(hinting) = &mut status.hinting {
            hinting.reset();
        }
    }

    /// The statistics are in their buffer, which is back on its ring. The pages that wait for
    /// their neighbours are left out, which at worst keeps their huge pages with the guest.
    fn save(&self) -> io::Result<serde_json::Value> {
        let Status { size, is_active, statistics_interval, hinting, .. } = *sys::lock(&self.status);
        Ok(serde_json::to_value(Saved { size, is_active, statistics_interval, hinting })?)
    }

    /// A run of hinting ends here. Whoever would have stopped it has stayed with the saved VM.
    fn restore(&mut self, state: serde_json::Value) -> io::Result<()> {
        let saved: Saved = serde_json::from_value(state)?;
        if let Some(interval) = saved.statistics_interval {
            self.set_statistics_interval(interval).map_err(io::Error::other)?;
        }
        let mut status = sys::lock(&self.status);
        status.size = saved.size;
        status.is_active = saved.is_active;
        if let (Some(hinting), Some(saved)) = (&mut status.hinting, saved.hinting) {
            *hinting = saved;
            hinting.stop();
            self.owes_config_interrupt = true;
        }
        Ok(())
    }
}
