//! A disk (5.2) whose queues a vhost-user server serves.
//!
//! No request passes through this process. A server that dies, stalls or breaks the protocol is cut
//! off: the disk then needs a reset, which cannot mend it, and the VM runs on.
//!
//! The server must have `VHOST_USER_PROTOCOL_F_CONFIG`. The configuration space is read again on
//! request, but `qemu-storage-daemon` 7.2 keeps giving the size that it started with.

mod connection;

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use connection::{ConnectError, ConnectOptions, Connection};
use turnstile_sys as sys;
use turnstile_sys::sandbox::rules::USE_SOCKETS;
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::{Role, Threads};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::vhost_user::{NoRequests, Watch};
use super::{Features, Ring, Spawner, VirtioDevice};
use crate::GuestRam;
use crate::counters::QueueCounters;

/// The system calls of a vhost-user disk. `open` covers the handshake on a socket that is connected
/// already, and [`VhostUserBlock::refresh_config`].
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[USE_SOCKETS, Rule::Calls(&[Sysno::read, Sysno::ppoll])],
    activate: &[USE_SOCKETS, Rule::Calls(&[Sysno::ppoll])],
    close: &[USE_SOCKETS],
    open: &[USE_SOCKETS, Rule::Calls(&[Sysno::eventfd2])],
    ..DevicePolicy::NONE
};

/// A disk in another process.
pub struct VhostUserBlock {
    name: String,
    /// Dropped before the connection, whose closing it would report as a failure.
    watch: Watch,
    connection: Connection,
    memory: GuestRam,
    counters: Vec<Arc<QueueCounters>>,
    status: Arc<Mutex<Status>>,
    /// The rings that the server holds.
    rings: Vec<Ring>,
}

/// How the exchanges with a disk's server have gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Whether the server has hung up, or has been cut off.
    pub is_disconnected: bool,
    /// How long the handshake took.
    pub handshake_time: Duration,
    /// How long the server last took to accept the rings.
    pub activation_time: Duration,
    /// How long the last [`VhostUserBlock::refresh_config`] took.
    pub refresh_time: Duration,
    /// The times that the server did not accept the rings.
    pub activation_failures: u64,
    /// The times that the configuration space could not be read again.
    pub refresh_failures: u64,
}

impl VhostUserBlock {
    /// Gives `memory` to the server. It must be in files that are sealed against shrinking.
    pub fn new(
        name: String,
        mut connection: Connection,
        memory: GuestRam,
        threads: &Threads,
    ) -> io::Result<Self> {
        let status = Status { handshake_time: connection.handshake_time, ..Status::default() };
        let status = Arc::new(Mutex::new(status));
        connection.session.share_memory(&memory)?;
        connection.session.threads = threads.clone();
        memory.add_unlogged_writer();
        let on_failure = {
            let name = name.clone();
            let status = Arc::clone(&status);
            Box::new(move |what: &str| {
                log::warn!("{name}: its vhost-user server {what}, so the disk answers no more");
                sys::lock(&status).is_disconnected = true;
            })
        };
        let spawner = Spawner::new(threads, name.clone(), Role::Device(&POLICY));
        let watch =
            Watch::spawn::<NoRequests>(&spawner, connection.session.socket(), None, on_failure)?;
        let Connection { queues, features, .. } = connection;
        log::debug!("{name}: {queues} vhost-user queues, with the features {:#x}", features.0);
        let counters = (0..queues).map(|_| Arc::default()).collect();
        Ok(Self { name, watch, connection, memory, counters, status, rings: Vec::new() })
    }

    /// The status as it stands, which any thread may read.
    pub fn status(&self) -> Arc<Mutex<Status>> {
        Arc::clone(&self.status)
    }

    /// Reads the server's configuration space again, as after a resize. The driver hears of a change
    /// if this is called through [`VirtioHandle::update`](super::VirtioHandle::update).
    pub fn refresh_config(&mut self) -> io::Result<()> {
        let started = Instant::now();
        let refreshed = self.connection.refresh_config();
        if let Err(error) = &refreshed {
            self.cut_off(error);
        }
        let mut status = sys::lock(&self.status);
        status.refresh_time = started.elapsed();
        status.refresh_failures += u64::from(refreshed.is_err());
        refreshed
    }

    /// After a failed exchange nothing says where the server's next message starts.
    fn cut_off(&self, error: &io::Error) {
        self.connection.session.hang_up();
        if let Some(ring) = self.rings.first() {
            ring.fail(&format_args!("the vhost-user server has failed: {error}"));
        }
    }

    fn take_rings_back(&mut self) -> Vec<Ring> {
        if let Err(error) = self.connection.stop(&mut self.rings) {
            self.cut_off(&error);
        }
        std::mem::take(&mut self.rings)
    }
}

impl VirtioDevice for VhostUserBlock {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> Features {
        self.connection.features
    }

    fn ring_features(&self) -> Features {
        self.connection.session.ring_features()
    }

    fn is_served_elsewhere(&self) -> bool {
        true
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.connection.config)
    }

    /// A failed server is the disk's failure alone, and does not keep the VM from resuming.
    fn activate(&mut self, accepted: Features, rings: Vec<Ring>) -> io::Result<()> {
        let began = Instant::now();
        self.rings = rings;
        self.watch.report_to(self.rings.first().map(|ring| Arc::clone(ring.signals())));
        let broken = self.watch.error_event();
        let started = self.connection.session.start(accepted, &self.rings, &self.memory, broken);
        if let Err(error) = &started {
            self.cut_off(error);
        }
        let mut status = sys::lock(&self.status);
        status.activation_time = began.elapsed();
        status.activation_failures += u64::from(started.is_err());
        Ok(())
    }

    /// A failed server does not keep the VM from pausing. One that has stalled still maps the
    /// guest's memory, but no snapshot relies on that being still.
    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        Ok(self.take_rings_back())
    }

    fn save(&self) -> io::Result<serde_json::Value> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "a vhost-user disk cannot be saved"))
    }

    fn reset(&mut self) {
        self.take_rings_back();
        self.watch.report_to(None);
    }
}
