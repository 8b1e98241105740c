//! virtio-vsock (5.10): the guest's stream sockets, each joined to a Unix socket of the host.
//!
//! To follow a packet, read `worker.rs`, which takes it from `tx.rs` and hands it to `router.rs`.
//! The router finds its `connection.rs`, which answers through `rx.rs`.

mod connection;
mod credit;
mod events;
mod fault;
mod handshakes;
mod linger;
mod listeners;
mod packet;
mod router;
mod rx;
mod socket;
mod transport_reset;
mod tx;
mod worker;

use std::borrow::Cow;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

pub use linger::Linger;
pub use listeners::{LocalListeners, port_path};
use packet::HOST_CID;
use router::{Host, Router, SavedRouter};
use turnstile_sys::sandbox::rules::{CONNECT_UNIX, SERVE_QUEUES, USE_SOCKETS};
use turnstile_sys::sandbox::{DevicePolicy, Rule, Sysno};
use turnstile_sys::threads::Threads;
use worker::Suspended;

use super::timer::USE_TIMERS;
use super::{Features, QueueThread, Ring, VirtioDevice};
use crate::counters::QueueCounters;

/// The system calls of vsock, where the guest cannot call the host's sockets.
pub const POLICY: DevicePolicy = DevicePolicy {
    worker: &[SERVE_QUEUES, USE_SOCKETS, USE_TIMERS, Rule::Calls(&[Sysno::accept4])],
    activate: &[USE_SOCKETS, Rule::Calls(&[Sysno::epoll_ctl, Sysno::timerfd_create])],
    ..DevicePolicy::NONE
};

/// The system calls of vsock, where the guest can call the host's sockets. The threads may always
/// take this one: they inherit the launcher's filter, which has `connect` only if the VM's
/// policy does.
pub const POLICY_WITH_CONNECT: DevicePolicy =
    DevicePolicy { worker: &[Rule::All(POLICY.worker), CONNECT_UNIX], ..POLICY };

/// How a vsock device is set up.
#[derive(Debug)]
pub struct VsockOptions {
    /// Names the device and its thread.
    pub name: String,
    /// The guest's address, from 3 to `u32::MAX - 1`.
    pub guest_cid: u32,
    /// Where the host's programs call the guest, and its path. The guest's calls to port N go to
    /// that path with `_N` added. Without it, only the [`LocalListeners`] makes connections.
    pub socket: Option<(UnixListener, PathBuf)>,
}

/// A virtio socket device.
pub struct Vsock {
    name: String,
    host: Arc<Host>,
    config: [u8; 8],
    /// The counters of the receive, transmit and event queues (5.10.2).
    counters: [Arc<QueueCounters>; 3],
    threads: Threads,
    worker: Option<QueueThread<Option<Suspended>>>,
    /// The connections of a suspended device.
    suspended: Option<Router>,
    /// What a restored device goes on from, once it is activated.
    restored: Option<SavedRouter>,
}

impl Vsock {
    /// No thread runs until the driver is ready. Until then, callers wait in the listener's queue.
    pub fn new(options: VsockOptions, threads: &Threads) -> io::Result<Self> {
        let VsockOptions { name, guest_cid, socket } = options;
        // 5.10.4
        if guest_cid <= HOST_CID || guest_cid == u32::MAX {
            let message = format!("the vsock address {guest_cid} is reserved");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if let Some((listener, _)) = &socket {
            listener.set_nonblocking(true)?;
        }
        Ok(Self {
            name,
            host: Arc::new(Host {
                guest_cid,
                socket,
                local_listeners: LocalListeners::open(),
                linger: Arc::default(),
            }),
            config: u64::from(guest_cid).to_le_bytes(),
            counters: Default::default(),
            threads: threads.clone(),
            worker: None,
            suspended: None,
            restored: None,
        })
    }

    /// Where this process waits for connections from the guest.
    pub fn local_listeners(&self) -> LocalListeners {
        self.host.local_listeners.clone()
    }

    /// What holds the guest's last data for slow readers, once the device is reset or gone.
    pub fn linger(&self) -> Arc<Linger> {
        Arc::clone(&self.host.linger)
    }
}

impl VirtioDevice for Vsock {
    fn name(&self) -> &str {
        &self.name
    }

    fn device_id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    /// No feature is offered, which means stream sockets alone (5.10.3).
    fn features(&self) -> Features {
        Features::default()
    }

    fn queue_counters(&self) -> &[Arc<QueueCounters>] {
        &self.counters
    }

    fn config(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.config)
    }

    fn activate(&mut self, _accepted: Features, mut rings: Vec<Ring>) -> io::Result<()> {
        let mut take = |index| rings.extract_if(.., |ring| ring.index() == index).next();
        let (Some(rx), Some(tx)) = (take(0), take(1)) else {
            return Err(io::Error::other("the driver left out the receive or transmit queue"));
        };
        let host = Arc::clone(&self.host);
        let router = match (self.suspended.take(), self.restored.take()) {
            (Some(router), _) => router,
            (None, Some(saved)) => Router::restored(host, saved)?,
            (None, None) => Router::new(host)?,
        };
        let name = self.name.clone();
        self.worker = Some(worker::spawn(name, &self.threads, router, rx, tx, take(2))?);
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<Vec<Ring>> {
        let Some(Some(suspended)) = self.worker.take().and_then(QueueThread::suspend) else {
            return Ok(Vec::new());
        };
        self.suspended = Some(suspended.router);
        Ok(suspended.rings)
    }

    fn save(&self) -> io::Result<serde_json::Value> {
        let router = self.suspended.as_ref().map(Router::save).or_else(|| self.restored.clone());
        Ok(serde_json::to_value(router)?)
    }

    fn restore(&mut self, state: serde_json::Value) -> io::Result<()> {
        self.restored = serde_json::from_value(state)?;
        Ok(())
    }

    fn reset(&mut self) {
        self.worker = None;
        self.restored = None;
        if let Some(router) = self.suspended.take() {
            router.close(&self.threads);
        }
    }
}

impl Drop for Vsock {
    fn drop(&mut self) {
        self.reset();
        self.host.local_listeners.close();
    }
}
