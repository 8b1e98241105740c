//! virtio-fs (5.11), whose queues a vhost-user server serves.
//!
//! No request passes through this process: the server maps the guest's memory, and its kicks and
//! interrupts go straight through KVM. What is left here is the set-up, and the DAX window.

mod connection;
mod dax;
mod watch;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use connection::{ConnectError, Connection};
pub use dax::Dax;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use watch::Watch;

use turnstile_sys as sys;
use turnstile_sys::threads::Threads;

use super::{Features, Ring, VirtioDevice};
use crate::GuestRam;
use crate::counters::QueueCounters;

/// The longest tag.
pub const TAG_LEN: usize = 36;

/// Linux needs more than 256 descriptors for a request of 1 MiB.
const QUEUE_SIZE: u16 = 1024;

/// A shared directory.
pub struct Fs {
    /// First, so that it is quiet before the connection closes.
    watch: Watch,
    connection: Connection,
    memory: GuestRam,
    config: Vec<u8>,
    window: Option<Range<u64>>,
    counters: Vec<Arc<QueueCounters>>,
    /// Those that the server holds.
    rings: Vec<Ring>,
}

/// How a shared directory appears to the guest.
pub struct FsOptions {
    /// Names the thread.
    pub name: String,
    /// What the guest mounts, of up to [`TAG_LEN`] bytes.
    pub tag: String,
    /// The DAX window, if the connection has agreed on one.
    pub dax: Option<Dax>,
    /// Called once if the server goes away or breaks the protocol. The guest would wait for ever.
    pub on_failure: Box<dyn FnOnce(&str) + Send>,
}

impl Fs {
    /// Gives `memory`, which must be in files, to the server.
    pub fn new(
        mut connection: Connection,
        memory: GuestRam,
        options: FsOptions,
        threads: &Threads,
    ) -> io::Result<Self> {
        let mut config = options.tag.into_bytes();
        config.resize(TAG_LEN, 0);
        config.extend(u32::from(connection.request_queues()).to_le_bytes());
        let window = options.dax.as_ref().map(|dax| dax.window.guest_range());
        let requests = options.dax.map(|dax| connection.accept_requests(dax)).transpose()?;
        let watch = Watch::spawn(
            options.name,
            connection.socket()?,
            requests,
            options.on_failure,
            threads,
        )?;
        connection.share_memory(&memory)?;
        connection.threads = threads.clone();
        // The first queue is for requests that must not wait.
        let counters = (0..=connection.request_queues()).map(|_| Arc::default()).collect();
        Ok(Self { watch, connection, memory, config, window, counters, rings: Vec::new() })
    }
}

impl VirtioDevice for Fs {
    #[expect(clippy::cast_possible_truncation, reason = "device IDs are small")]
    fn device_id(&self) -> u16 {
        VIRTIO_ID_FS as u16
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn ring_features(&self) -> Features {
        Features(self.connection.features().0 & Features::RINGS.0)
    }

    fn max_queue_size(&self) -> u16 {
        QUEUE_SIZE
    }

    fn shared_memory(&self) -> Option<Range<u64>> {
        self.window.clone()
    }

    fn is_served_elsewhere(&self) -> bool {
        true
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.config)
    }

    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        self.rings = rings;
        *sys::lock(&self.watch.breakage.alarm) = self.rings.first().map(Ring::alarm);
        self.connection.start(accepted, &self.rings, &self.memory, &self.watch.breakage.reported)
    }

    fn reset(&mut self) {
        if !self.rings.is_empty() {
            self.connection.stop(&self.rings);
            self.rings.clear();
            self.watch.breakage.reported.take();
            *sys::lock(&self.watch.breakage.alarm) = None;
        }
    }
}
