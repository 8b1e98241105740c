//! virtio-fs (5.11), whose queues a vhost-user server serves.
//!
//! The server maps the guest's memory, and its kicks and interrupts go straight through KVM. What is
//! left here is the set-up and the DAX window, and a relay for a guest whose memory is private.

mod connection;
mod dax;
mod dirty_log;
mod relay;
mod state;
mod write_ahead;

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use connection::QUEUE_SIZE;
pub use connection::{ConnectError, Connection};
pub use dax::Dax;
use dirty_log::DirtyLog;
use relay::Relay;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use turnstile_sys::sandbox::rules::{PREFAULT_FOR_GUEST, SERVE_QUEUES, USE_SOCKETS};
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::{Role, Threads};

use super::vhost_user::{EXCHANGE_TIMEOUT, Watch};
use super::{Features, Ring, Spawner, VirtioDevice};
use crate::GuestRam;
use crate::counters::QueueCounters;

/// The longest tag.
pub const TAG_LEN: usize = 36;

/// The system calls of a share, whose threads talk to its server.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[
        USE_SOCKETS,
        Rule::Calls(&[Sysno::read, Sysno::ppoll, Sysno::pread64, Sysno::pwrite64]),
        Rule::Calls(&[Sysno::fstat, Sysno::fstatfs, Sysno::statx, Sysno::mremap]),
        Rule::Calls(&[Sysno::cachestat, Sysno::lseek]),
        PREFAULT_FOR_GUEST,
        SERVE_QUEUES,
    ],
    activate: &[USE_SOCKETS, Rule::Calls(&[Sysno::epoll_ctl])],
    close: &[Rule::Calls(&[Sysno::pidfd_send_signal, Sysno::wait4])],
    save: &[USE_SOCKETS, Rule::Calls(&[Sysno::pipe2, Sysno::read, Sysno::ppoll, Sysno::pread64])],
    ..DevicePolicy::NONE
};

/// A shared directory.
pub struct Fs {
    name: String,
    /// `None` if the server maps the guest's memory.
    relay: Option<Relay>,
    /// Dropped before the connection, whose closing it would report as a failure.
    watch: Watch,
    connection: Connection,
    memory: GuestRam,
    config: Vec<u8>,
    dax: Option<Arc<Dax>>,
    /// `None` if the server keeps no log of the pages that it writes.
    dirty_log: Option<DirtyLog>,
    counters: Vec<Arc<QueueCounters>>,
    /// The rings that the server holds.
    rings: Vec<Ring>,
}

/// How a shared directory appears to the guest.
pub struct FsOptions {
    /// Names the device and its thread.
    pub name: String,
    /// What the guest mounts, of up to [`TAG_LEN`] bytes.
    pub tag: String,
    /// The DAX window, if the connection has agreed on one.
    pub dax: Option<Dax>,
    /// Whether the server is trusted to log every page that it writes, if it offers to. Otherwise
    /// a diff snapshot has to compare pages.
    pub trusts_dirty_log: bool,
    /// Whether a relay may spin for a moment before it sleeps.
    pub polls: bool,
    /// Called once if the server goes away or breaks the protocol. The guest would wait for ever.
    pub on_failure: Box<dyn FnOnce(&str) + Send>,
}

impl Fs {
    /// Gives `memory` to the server if that is in files. Otherwise each request is copied.
    pub fn new(
        mut connection: Connection,
        memory: GuestRam,
        options: FsOptions,
        threads: &Threads,
    ) -> io::Result<Self> {
        let mut config = options.tag.into_bytes();
        config.resize(TAG_LEN, 0);
        config.extend(u32::from(connection.request_queues()).to_le_bytes());
        let dax = options.dax.map(Arc::new);
        let requests = match &dax {
            Some(dax) => Some(connection.accept_requests(Arc::clone(dax))?),
            None => None,
        };
        let name = options.name;
        log::debug!("{name}: {connection:?}");
        let spawner = Spawner::new(threads, name.clone(), Role::Device(&POLICY));
        let watch =
            Watch::spawn(&spawner, connection.session.socket(), requests, options.on_failure)?;
        // The first queue is for requests that must not wait.
        let counters: Vec<_> = (0..=connection.request_queues()).map(|_| Arc::default()).collect();
        let mut relay = None;
        let mut dirty_log = None;
        if !memory.is_shared() {
            relay = Some(Relay::new(counters.len(), spawner, options.polls)?);
        } else if options.trusts_dirty_log && connection.session.can_log() {
            dirty_log = Some(DirtyLog::new(&memory)?);
        } else {
            memory.add_unlogged_writer();
        }
        connection.session.share_memory(relay.as_ref().map_or(&memory, Relay::memory))?;
        connection.session.threads = threads.clone();
        Ok(Self {
            name,
            relay,
            watch,
            connection,
            memory,
            config,
            dax,
            dirty_log,
            counters,
            rings: Vec::new(),
        })
    }

    /// Writes the server's state to `file`. The device must be suspended, and can be resumed
    /// whatever the outcome.
    pub fn save_server(&mut self, file: &File) -> io::Result<()> {
        self.connection.save_state(file)
    }

    /// Has the server of a new device take over what [`Self::save_server`] has written.
    pub fn restore_server(&mut self, file: &File) -> io::Result<()> {
        self.set_restoring(true);
        let loaded = self.connection.load_state(file);
        self.set_restoring(false);
        loaded
    }

    fn collect_dirty_log(&self) {
        if let Some(log) = &self.dirty_log {
            log.drain_into(&self.memory);
        }
    }

    fn set_restoring(&self, is_restoring: bool) {
        if let Some(dax) = &self.dax {
            dax.is_restoring.store(is_restoring, Relaxed);
        }
    }
}

impl VirtioDevice for Fs {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn ring_features(&self) -> Features {
        self.connection.session.ring_features()
    }

    fn max_queue_size(&self) -> u16 {
        QUEUE_SIZE
    }

    fn shared_memory(&self) -> Option<Range<u64>> {
        self.dax.as_ref().map(|dax| dax.window.guest_range())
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
        self.watch.report_to(rings.first().map(|ring| Arc::clone(ring.signals())));
        if let Some(relay) = &mut self.relay {
            return relay.start(&mut self.connection.session, rings, self.watch.error_event());
        }
        self.rings = rings;
        if let Some(log) = &mut self.dirty_log
            && !log.is_in_use
            && self.memory.has_dirty_log()
        {
            log.is_in_use = true;
            self.connection.session.start_logging(log.region())?;
        }
        self.connection.session.start(accepted, &self.rings, &self.memory, self.watch.error_event())
    }

    /// The server keeps its open files, and the DAX window its mappings.
    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        if let Some(relay) = &mut self.relay {
            return relay.suspend(&mut self.connection.session, connection::SUSPEND_TIMEOUT);
        }
        let mut rings = std::mem::take(&mut self.rings);
        self.connection.session.stop(&mut rings, connection::SUSPEND_TIMEOUT)?;
        self.collect_dirty_log();
        Ok(rings)
    }

    fn reset(&mut self) {
        // A server that does not stop is cut off, which `watch` reports.
        let _ = match &mut self.relay {
            Some(relay) => relay.reset(&mut self.connection.session, EXCHANGE_TIMEOUT),
            None => self.connection.session.stop(&mut self.rings, EXCHANGE_TIMEOUT),
        };
        self.collect_dirty_log();
        self.rings.clear();
        self.watch.report_to(None);
    }
}
