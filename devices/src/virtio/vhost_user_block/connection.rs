//! What a block server is asked: its features and its configuration space, and to give rings back.

use std::io;
use std::mem::offset_of;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserProtocolFeatures as Protocol};
use virtio_bindings::virtio_blk::{virtio_blk_config as Config, *};
use vm_memory::{Address, Bytes, GuestAddress};

use super::POLICY;
use crate::virtio::vhost_user::{EXCHANGE_TIMEOUT, NEGOTIATION_TIMEOUT, Session, SessionOptions};
use crate::virtio::{Features, MAX_QUEUE_SIZE, Ring};

/// The features that need nothing of the frontend but a copy of the configuration space.
const PASSED_ON: Features = Features(0)
    .with(VIRTIO_BLK_F_SIZE_MAX)
    .with(VIRTIO_BLK_F_SEG_MAX)
    .with(VIRTIO_BLK_F_GEOMETRY)
    .with(VIRTIO_BLK_F_RO)
    .with(VIRTIO_BLK_F_BLK_SIZE)
    .with(VIRTIO_BLK_F_TOPOLOGY)
    .with(VIRTIO_BLK_F_DISCARD)
    .with(VIRTIO_BLK_F_WRITE_ZEROES);

/// The fields of those features (5.2.4). An older server refuses to give more.
const CONFIG_LEN: usize = offset_of!(Config, max_secure_erase_sectors);

/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = MAX_QUEUE_SIZE as u32 - 2;

/// How often the rings are looked at while their last requests complete.
const DRAIN_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// What is asked of a block server.
#[derive(Clone, Copy, Debug)]
pub struct ConnectOptions {
    /// The most queues to use, of those that the server has.
    pub max_queues: u16,
    /// Whether the guest may flush, if the server can.
    pub flush: bool,
    /// How long the server may take to start or to finish its requests before it is cut off. The
    /// handshake and a read of the configuration get 10 s at most.
    pub timeout: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { max_queues: 1, flush: true, timeout: EXCHANGE_TIMEOUT }
    }
}

/// Why a server cannot be used. The text follows the socket's name.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The server hung up, stalled, or said something else than the protocol demands.
    #[error("is not a working vhost-user server: {0}")]
    Protocol(#[from] io::Error),
    /// The server cannot say how large its disk is.
    #[error("is not a vhost-user block server: it lacks VHOST_USER_PROTOCOL_F_CONFIG")]
    NoConfig,
}

/// A block server with which features have been agreed. Dropping this hangs up.
pub struct Connection {
    pub(super) session: Session,
    /// The features of a disk that the guest is offered.
    pub(super) features: Features,
    pub(super) queues: u16,
    /// The configuration space as the guest sees it.
    pub(super) config: [u8; CONFIG_LEN],
    pub(super) handshake_time: Duration,
    timeout: Duration,
}

impl Connection {
    /// Shakes hands with the server at the other end of `socket`, which must block.
    pub fn new(socket: UnixStream, options: ConnectOptions) -> Result<Self, ConnectError> {
        let started = Instant::now();
        let ConnectOptions { max_queues, flush, timeout } = options;
        let wanted = SessionOptions {
            protocol: Protocol::CONFIG,
            default_queues: 1,
            policy: &POLICY,
            timeout,
        };
        let mut session = Session::new(socket, wanted)?;
        if !session.protocol.contains(Protocol::CONFIG) {
            return Err(ConnectError::NoConfig);
        }
        if session.queues == 0 {
            return Err(io::Error::other("it has no queue").into());
        }
        let config = read_config(&mut session, timeout)?;
        let mut queues = 1;
        if session.features.has(VIRTIO_BLK_F_MQ) {
            let in_config = u16::from_le_bytes(field(&config, offset_of!(Config, num_queues)));
            let in_protocol = u16::try_from(session.queues).unwrap_or(u16::MAX);
            queues = max_queues.min(in_config).min(in_protocol).max(1);
        }
        let supported =
            PASSED_ON.with_if(VIRTIO_BLK_F_FLUSH, flush).with_if(VIRTIO_BLK_F_MQ, queues > 1);
        Ok(Self {
            features: Features(session.features.0 & supported.0),
            session,
            queues,
            config: fit_to_queues(config, queues),
            handshake_time: started.elapsed(),
            timeout,
        })
    }

    /// Whether the server refuses writes.
    pub fn is_read_only(&self) -> bool {
        self.features.has(VIRTIO_BLK_F_RO)
    }

    pub(super) fn refresh_config(&mut self) -> io::Result<()> {
        self.config = fit_to_queues(read_config(&mut self.session, self.timeout)?, self.queues);
        Ok(())
    }

    /// Takes `rings` back once their requests are answered. QEMU's server gives a ring back at once,
    /// and would then go on writing to the guest's memory, and fail to interrupt it.
    pub(super) fn stop(&mut self, rings: &mut [Ring]) -> io::Result<()> {
        self.wait_until_idle(rings)?;
        self.session.stop(rings, self.timeout)
    }

    fn wait_until_idle(&self, rings: &[Ring]) -> io::Result<()> {
        // The driver may have been stopped between a request and its doorbell.
        for ring in rings.iter().filter(|ring| !is_idle(ring)) {
            ring.kick_event().raise();
        }
        let socket = self.session.socket();
        let started = Instant::now();
        while !rings.iter().all(is_idle) {
            if started.elapsed() > self.timeout {
                let seconds = self.timeout.as_secs_f32();
                return Err(io::Error::other(format!("its requests took over {seconds} s")));
            }
            let mut hang_up = [PollFd::new(&socket, PollFlags::RDHUP)];
            if rustix::io::retry_on_intr(|| poll(&mut hang_up, Some(&DRAIN_INTERVAL)))? > 0 {
                return Err(io::Error::other("it has gone"));
            }
        }
        Ok(())
    }
}

fn read_config(session: &mut Session, timeout: Duration) -> io::Result<[u8; CONFIG_LEN]> {
    let len = u32::try_from(CONFIG_LEN).map_err(io::Error::other)?;
    let (_, config) = session.ask(timeout.min(NEGOTIATION_TIMEOUT), |frontend| {
        frontend.get_config(0, len, VhostUserConfigFlags::empty(), &[0; CONFIG_LEN])
    })?;
    config.as_slice().try_into().map_err(io::Error::other)
}

/// The server knows neither how many queues the guest gets, nor how long they are.
fn fit_to_queues(mut config: [u8; CONFIG_LEN], queues: u16) -> [u8; CONFIG_LEN] {
    let segments =
        u32::from_le_bytes(field(&config, offset_of!(Config, seg_max))).min(MAX_SEGMENTS);
    config[offset_of!(Config, seg_max)..][..4].copy_from_slice(&segments.to_le_bytes());
    config[offset_of!(Config, num_queues)..][..2].copy_from_slice(&queues.to_le_bytes());
    config
}

fn field<const N: usize>(config: &[u8; CONFIG_LEN], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| config[offset + index])
}

/// Whether the server has answered every request. Each ring's index follows its flags (2.7.6).
fn is_idle(ring: &Ring) -> bool {
    let index = |area: GuestAddress| {
        ring.memory().load::<u16>(area.unchecked_add(2), Ordering::Acquire).ok()
    };
    let [_, available, used] = ring.areas();
    index(available) == index(used)
}
