//! The frontend's half of the protocol, as far as it is the same for every kind of device.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use turnstile_sys as sys;
use turnstile_sys::sandbox::DevicePolicy;
use turnstile_sys::threads::{Role, Threads};
use vhost::vhost_user::message::{
    VhostUserHeaderFlag, VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use crate::GuestRam;
use crate::virtio::{Features, Ring};

/// How long a server may take over one exchange. Stopping a queue waits for its requests.
pub(crate) const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server may take over a question that needs no I/O.
pub(crate) const NEGOTIATION_TIMEOUT: Duration = Duration::from_secs(10);

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();

/// A server with which features have been agreed. Dropping this hangs up.
pub(crate) struct Session {
    frontend: Frontend,
    socket: Arc<UnixStream>,
    /// The virtio features that the server offers.
    pub(crate) features: Features,
    /// The protocol features that both sides have.
    pub(crate) protocol: Protocol,
    /// How many queues the server has.
    pub(crate) queues: u64,
    /// Whether the server is to log the pages that it writes.
    is_logging: bool,
    /// Takes the interrupts of a queue to which the driver has given no vector.
    no_interrupt: sys::Event,
    /// The VM's threads, once there is a VM.
    pub(crate) threads: Threads,
    policy: &'static DevicePolicy,
    timeout: Duration,
}

/// What one kind of device asks of its server.
pub(crate) struct SessionOptions {
    /// The protocol features that the device can use, apart from `MQ` and `REPLY_ACK`.
    pub(crate) protocol: Protocol,
    /// How many queues a server has that cannot say.
    pub(crate) default_queues: u64,
    pub(crate) policy: &'static DevicePolicy,
    /// How long the server may take to accept memory or rings.
    pub(crate) timeout: Duration,
}

impl Session {
    pub(crate) fn new(socket: UnixStream, options: SessionOptions) -> io::Result<Self> {
        let mut session = Self {
            frontend: Frontend::from_stream(socket.try_clone()?, options.default_queues),
            socket: Arc::new(socket),
            features: Features::default(),
            protocol: Protocol::empty(),
            queues: options.default_queues,
            is_logging: false,
            no_interrupt: sys::Event::new()?,
            threads: Threads::default(),
            policy: options.policy,
            timeout: options.timeout,
        };
        let timeout = options.timeout.min(NEGOTIATION_TIMEOUT);
        session.exchange(timeout, |this| this.negotiate(options.protocol))?;
        if !session.features.has(VIRTIO_F_VERSION_1) {
            return Err(io::Error::other("it does not speak virtio 1"));
        }
        Ok(session)
    }

    fn negotiate(&mut self, wanted: Protocol) -> vhost::Result<()> {
        let frontend = &mut self.frontend;
        frontend.set_owner()?;
        self.features = Features(frontend.get_features()?);
        if self.features.0 & PROTOCOL_FEATURES != 0 {
            let wanted = wanted | Protocol::MQ | Protocol::REPLY_ACK;
            self.protocol = frontend.get_protocol_features()? & wanted;
            frontend.set_protocol_features(self.protocol)?;
        }
        if self.protocol.contains(Protocol::REPLY_ACK) {
            frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        }
        if self.protocol.contains(Protocol::MQ) {
            self.queues = frontend.get_queue_num()?;
        }
        Ok(())
    }

    pub(crate) fn socket(&self) -> Arc<UnixStream> {
        Arc::clone(&self.socket)
    }

    /// The features of its rings that the server shares with the transports.
    pub(crate) fn ring_features(&self) -> Features {
        Features(self.features.0 & Features::RINGS.0)
    }

    pub(crate) fn share_memory(&mut self, memory: &GuestRam) -> io::Result<()> {
        self.exchange(self.timeout, |this| {
            let regions = memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
            this.frontend.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?).map(drop)
        })
    }

    pub(crate) fn can_log(&self) -> bool {
        self.features.0 & LOG_ALL != 0 && self.protocol.contains(Protocol::LOG_SHMFD)
    }

    /// Has the server mark the pages that it writes in `log`, from the next [`Self::start`] on.
    pub(crate) fn start_logging(&mut self, log: VhostUserDirtyLogRegion) -> io::Result<()> {
        self.is_logging = true;
        self.ask(self.timeout, |frontend| frontend.set_log_base(0, Some(log)))
    }

    /// Hands `rings` over. The server raises `broken` if it cannot go on with one.
    pub(crate) fn start(
        &mut self,
        accepted: Features,
        rings: &[Ring],
        memory: &GuestRam,
        broken: &sys::Event,
    ) -> io::Result<()> {
        let has_protocol = self.features.0 & PROTOCOL_FEATURES;
        let log_all = if self.is_logging { LOG_ALL } else { 0 };
        // The protocol names a ring by our address for it. The transport has checked that it is RAM.
        let host = |address: GuestAddress| {
            memory.get_host_address(address).map_or(0, |it| it.addr() as u64)
        };
        self.exchange(self.timeout, |Self { frontend, no_interrupt, .. }| {
            frontend.set_features(accepted.0 | has_protocol | log_all)?;
            for ring in rings {
                let index = ring.index().into();
                let [desc_table_addr, avail_ring_addr, used_ring_addr] = ring.areas().map(host);
                let config = VringConfigData {
                    queue_max_size: ring.size(),
                    queue_size: ring.size(),
                    desc_table_addr,
                    used_ring_addr,
                    avail_ring_addr,
                    ..Default::default()
                };
                frontend.set_vring_num(index, ring.size())?;
                frontend.set_vring_base(index, ring.next_available())?;
                frontend.set_vring_addr(index, &config)?;
                frontend.set_vring_call(
                    index,
                    ring.interrupt_event().unwrap_or(no_interrupt).eventfd(),
                )?;
                frontend.set_vring_err(index, broken.eventfd())?;
                frontend.set_vring_kick(index, ring.kick_event().eventfd())?;
                if has_protocol != 0 {
                    frontend.set_vring_enable(index, true)?;
                }
                // The server may have taken the doorbell of these requests just before it stopped.
                if ring.has_work() {
                    ring.kick_event().raise();
                }
            }
            Ok(())
        })
    }

    /// Takes `rings` back, each at the position that the server has reached. A server that does not
    /// give them up is cut off.
    pub(crate) fn stop(&mut self, rings: &mut [Ring], timeout: Duration) -> io::Result<()> {
        if rings.is_empty() {
            return Ok(());
        }
        let stopped = self.exchange(timeout, |this| {
            for ring in rings {
                let base = this.frontend.get_vring_base(ring.index().into())?;
                #[expect(clippy::cast_possible_truncation, reason = "a split ring has 16 bits")]
                ring.skip_to(base as u16);
            }
            Ok(())
        });
        stopped.inspect_err(|_| self.hang_up())
    }

    /// Sends the messages of one kind of device. A server that takes over `timeout` is cut off.
    pub(crate) fn ask<T>(
        &mut self,
        timeout: Duration,
        talk: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> io::Result<T> {
        self.exchange(timeout, |this| talk(&mut this.frontend))
    }

    /// The vhost crate waits for ever, whatever timeout the socket has, so a thread cuts it short.
    fn exchange<T>(
        &mut self,
        timeout: Duration,
        talk: impl FnOnce(&mut Self) -> vhost::Result<T>,
    ) -> io::Result<T> {
        let (talking, done) = mpsc::channel::<()>();
        let (report, timed_out) = mpsc::channel();
        let socket = Arc::clone(&self.socket);
        let timer =
            self.threads.spawn("vhost-timer".into(), Role::Device(self.policy), move || {
                if done.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                    // The receiver outlives this thread, and the server may have hung up first.
                    let _ = report.send(socket.shutdown(Shutdown::Both));
                }
            })?;
        let result = talk(self);
        drop(talking);
        if timer.join().is_err() || timed_out.try_recv().is_ok() {
            return Err(io::Error::other(format!(
                "it did not answer within {} s",
                timeout.as_secs_f32()
            )));
        }
        result.map_err(io::Error::other)
    }

    pub(crate) fn hang_up(&self) {
        // This fails only if the server has hung up first.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.hang_up();
    }
}
