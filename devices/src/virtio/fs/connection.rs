//! The frontend's half of the vhost-user protocol (QEMU's docs/interop/vhost-user.rst).

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use turnstile_sys as sys;
use turnstile_sys::threads::{Role, Threads};
use vhost::vhost_user::message::{
    VhostTransferStateDirection as Direction, VhostTransferStatePhase, VhostUserHeaderFlag,
    VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{Frontend, FrontendReqHandler, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::POLICY;
use super::dax::Dax;
use super::dirty_log::DirtyLog;
use super::state::{self, Channel};
use crate::GuestRam;
use crate::virtio::{Features, Ring};

/// Linux needs more than 256 descriptors for a request of 1 MiB.
pub(super) const QUEUE_SIZE: u16 = 1024;

/// How long a server may take over one exchange. Stopping a queue waits for its requests.
pub(super) const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a pause waits for a server's requests. Giving up ends the VM, and a `sync` may be slow.
pub(super) const SUSPEND_TIMEOUT: Duration = Duration::from_secs(600);
const NEGOTIATION_TIMEOUT: Duration = Duration::from_secs(10);

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();

/// Why a server cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The server hung up, stalled, or said something else than the protocol demands.
    #[error("is not a working vhost-user server: {0}")]
    Protocol(#[from] io::Error),
    /// The server lacks the messages for shared memory, or offers no window.
    #[error("has no DAX; drop `,dax`, or use --share, whose server has it")]
    NoDax,
    /// The server has fewer request queues than were asked for.
    #[error("has {0} request queues at most; lower `queues=`")]
    TooFewQueues(u64),
}

/// A server with which features have been agreed. Dropping this hangs up.
pub struct Connection {
    frontend: Frontend,
    socket: Arc<UnixStream>,
    features: Features,
    protocol: Protocol,
    request_queues: u16,
    window_len: Option<u64>,
    /// Whether the server is to log the pages that it writes.
    is_logging: bool,
    /// Takes the interrupts of a queue to which the driver has given no vector.
    no_interrupt: sys::Event,
    /// The VM's threads, once there is a VM.
    pub(super) threads: Threads,
}

impl Connection {
    /// Agrees on as many of `queues` as the server has. If `dax`, the server must offer a window.
    pub fn new(
        socket: UnixStream,
        queues: std::ops::RangeInclusive<u16>,
        dax: bool,
    ) -> Result<Self, ConnectError> {
        let mut connection = Self {
            frontend: Frontend::from_stream(socket.try_clone()?, 2),
            socket: Arc::new(socket),
            features: Features::default(),
            protocol: Protocol::empty(),
            request_queues: 0,
            window_len: None,
            is_logging: false,
            no_interrupt: sys::Event::new()?,
            threads: Threads::default(),
        };
        let offered_queues =
            connection.exchange(NEGOTIATION_TIMEOUT, |this| this.negotiate(dax))?.saturating_sub(1);
        if !connection.features.has(VIRTIO_F_VERSION_1) {
            return Err(io::Error::other("it does not speak virtio 1").into());
        }
        if dax && connection.window_len.is_none() {
            return Err(ConnectError::NoDax);
        }
        connection.request_queues =
            u16::try_from(offered_queues).unwrap_or(u16::MAX).min(*queues.end());
        if !queues.contains(&connection.request_queues) {
            return Err(ConnectError::TooFewQueues(offered_queues));
        }
        Ok(connection)
    }

    /// The size of the DAX window that the server asks for.
    pub fn window_len(&self) -> Option<u64> {
        self.window_len
    }

    /// Whether the server can hand its state over, and take one.
    pub fn transfers_state(&self) -> bool {
        self.protocol.contains(Protocol::DEVICE_STATE)
    }

    pub(super) fn request_queues(&self) -> u16 {
        self.request_queues
    }

    pub(super) fn features(&self) -> Features {
        self.features
    }

    pub(super) fn socket(&self) -> Arc<UnixStream> {
        Arc::clone(&self.socket)
    }

    /// Returns how many queues the server has.
    fn negotiate(&mut self, dax: bool) -> vhost::Result<u64> {
        let frontend = &mut self.frontend;
        frontend.set_owner()?;
        self.features = Features(frontend.get_features()?);
        if self.features.0 & PROTOCOL_FEATURES != 0 {
            let mut wanted =
                Protocol::MQ | Protocol::REPLY_ACK | Protocol::DEVICE_STATE | Protocol::LOG_SHMFD;
            wanted.set(Protocol::BACKEND_REQ | Protocol::SHMEM, dax);
            self.protocol = frontend.get_protocol_features()? & wanted;
            frontend.set_protocol_features(self.protocol)?;
        }
        if self.protocol.contains(Protocol::REPLY_ACK) {
            frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        }
        if self.protocol.contains(Protocol::BACKEND_REQ | Protocol::SHMEM) {
            self.window_len =
                Some(frontend.get_shmem_config()?.memory_sizes[0]).filter(|len| *len > 0);
        }
        if self.protocol.contains(Protocol::MQ) { frontend.get_queue_num() } else { Ok(2) }
    }

    /// Opens the channel on which the server asks for mappings.
    pub(super) fn accept_requests(&mut self, dax: Arc<Dax>) -> io::Result<FrontendReqHandler<Dax>> {
        self.exchange(EXCHANGE_TIMEOUT, |this| {
            let mut requests = FrontendReqHandler::new(dax)?;
            requests.set_reply_ack_flag(this.protocol.contains(Protocol::REPLY_ACK));
            this.frontend.set_backend_request_fd(&requests.get_tx_raw_fd())?;
            Ok(requests)
        })
    }

    pub(super) fn share_memory(&mut self, memory: &GuestRam) -> io::Result<()> {
        self.exchange(EXCHANGE_TIMEOUT, |this| {
            let regions = memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
            this.frontend.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?).map(drop)
        })
    }

    pub(super) fn can_log(&self) -> bool {
        self.features.0 & LOG_ALL != 0 && self.protocol.contains(Protocol::LOG_SHMFD)
    }

    /// Has the server mark the pages that it writes in `log`, from the next [`Self::start`] on.
    pub(super) fn start_logging(&mut self, log: &DirtyLog) -> io::Result<()> {
        self.is_logging = true;
        self.exchange(EXCHANGE_TIMEOUT, |this| this.frontend.set_log_base(0, Some(log.region())))
    }

    /// Hands `rings` over. The server raises `broken` if it cannot go on with one.
    pub(super) fn start(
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
        self.exchange(EXCHANGE_TIMEOUT, |Self { frontend, no_interrupt, .. }| {
            frontend.set_features(accepted.0 | has_protocol | log_all)?;
            for ring in rings {
                let index = ring.index().into();
                let [desc_table_addr, avail_ring_addr, used_ring_addr] = ring.areas().map(host);
                let config = VringConfigData {
                    queue_max_size: QUEUE_SIZE,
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
    pub(super) fn stop(&mut self, rings: &mut [Ring], timeout: Duration) -> io::Result<()> {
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

    /// Writes the server's state to `file`. The server must have no rings.
    pub(super) fn save_state(&mut self, file: &File) -> io::Result<()> {
        let (ours, theirs) = io::pipe()?;
        let channel = self.start_transfer(Direction::SAVE, ours.into(), theirs.into())?;
        let copied = state::copy(channel, file);
        // The server is asked in any case, so that it is ready for another transfer.
        copied.and(self.finish_transfer())
    }

    /// Has the server take over the state in `file`. The server must have no rings.
    pub(super) fn load_state(&mut self, file: &File) -> io::Result<()> {
        let (theirs, ours) = io::pipe()?;
        let channel = self.start_transfer(Direction::LOAD, ours.into(), theirs.into())?;
        let copied = state::copy(file, channel);
        self.finish_transfer().and(copied)
    }

    /// Offers the server `theirs`, and returns `ours` or the channel that the server prefers.
    fn start_transfer(
        &mut self,
        direction: Direction,
        ours: OwnedFd,
        theirs: OwnedFd,
    ) -> io::Result<Channel> {
        let preferred = self.exchange(SUSPEND_TIMEOUT, |this| {
            this.frontend.set_device_state_fd(direction, VhostTransferStatePhase::STOPPED, theirs)
        })?;
        Channel::new(preferred.unwrap_or(ours.into()), SUSPEND_TIMEOUT)
    }

    fn finish_transfer(&mut self) -> io::Result<()> {
        self.exchange(SUSPEND_TIMEOUT, |this| this.frontend.check_device_state())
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
        let timer = self.threads.spawn("vhost-timer".into(), Role::Device(&POLICY), move || {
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
                timeout.as_secs()
            )));
        }
        result.map_err(io::Error::other)
    }

    fn hang_up(&self) {
        // This fails only if the server has hung up first.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Connection")
            .field("protocol", &self.protocol)
            .field("request_queues", &self.request_queues)
            .field("window_len", &self.window_len)
            .finish_non_exhaustive()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.hang_up();
    }
}
