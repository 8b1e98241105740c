//! The part of the vhost-user protocol that only a file server speaks: DAX, and its state.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use vhost::vhost_user::message::{
    VhostTransferStateDirection as Direction, VhostTransferStatePhase,
    VhostUserProtocolFeatures as Protocol,
};
use vhost::vhost_user::{FrontendReqHandler, VhostUserFrontend};

use super::POLICY;
use super::dax::Dax;
use super::state::{self, Channel};
use crate::virtio::vhost_user::{EXCHANGE_TIMEOUT, NEGOTIATION_TIMEOUT, Session, SessionOptions};

/// Linux needs more than 256 descriptors for a request of 1 MiB.
pub(super) const QUEUE_SIZE: u16 = 1024;

/// How long a pause waits for a server's requests. Giving up ends the VM, and a `sync` may be slow.
pub(super) const SUSPEND_TIMEOUT: Duration = Duration::from_secs(600);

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
    pub(super) session: Session,
    request_queues: u16,
    window_len: Option<u64>,
}

impl Connection {
    /// Agrees on as many of `queues` as the server has. If `dax`, the server must offer a window.
    pub fn new(
        socket: UnixStream,
        queues: std::ops::RangeInclusive<u16>,
        dax: bool,
    ) -> Result<Self, ConnectError> {
        let dax_protocol = Protocol::BACKEND_REQ | Protocol::SHMEM;
        let mut protocol = Protocol::DEVICE_STATE | Protocol::LOG_SHMFD;
        protocol.set(dax_protocol, dax);
        let options = SessionOptions {
            protocol,
            default_queues: 2,
            policy: &POLICY,
            timeout: EXCHANGE_TIMEOUT,
        };
        let mut session = Session::new(socket, options)?;
        let mut window_len = None;
        if session.protocol.contains(dax_protocol) {
            let regions =
                session.ask(NEGOTIATION_TIMEOUT, |frontend| frontend.get_shmem_config())?;
            window_len = Some(regions.memory_sizes[0]).filter(|len| *len > 0);
        }
        if dax && window_len.is_none() {
            return Err(ConnectError::NoDax);
        }
        let offered_queues = session.queues.saturating_sub(1);
        let request_queues = u16::try_from(offered_queues).unwrap_or(u16::MAX).min(*queues.end());
        if !queues.contains(&request_queues) {
            return Err(ConnectError::TooFewQueues(offered_queues));
        }
        Ok(Self { session, request_queues, window_len })
    }

    /// The size of the DAX window that the server asks for.
    pub fn window_len(&self) -> Option<u64> {
        self.window_len
    }

    /// Whether the server can hand its state over, and take one.
    pub fn transfers_state(&self) -> bool {
        self.session.protocol.contains(Protocol::DEVICE_STATE)
    }

    pub(super) fn request_queues(&self) -> u16 {
        self.request_queues
    }

    /// Opens the channel on which the server asks for mappings.
    pub(super) fn accept_requests(&mut self, dax: Arc<Dax>) -> io::Result<FrontendReqHandler<Dax>> {
        let acknowledges = self.session.protocol.contains(Protocol::REPLY_ACK);
        self.session.ask(EXCHANGE_TIMEOUT, |frontend| {
            let mut requests = FrontendReqHandler::new(dax)?;
            requests.set_reply_ack_flag(acknowledges);
            frontend.set_backend_request_fd(&requests.get_tx_raw_fd())?;
            Ok(requests)
        })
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
        let preferred = self.session.ask(SUSPEND_TIMEOUT, |frontend| {
            frontend.set_device_state_fd(direction, VhostTransferStatePhase::STOPPED, theirs)
        })?;
        Channel::new(preferred.unwrap_or(ours.into()), SUSPEND_TIMEOUT)
    }

    fn finish_transfer(&mut self) -> io::Result<()> {
        self.session.ask(SUSPEND_TIMEOUT, |frontend| frontend.check_device_state())
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Connection")
            .field("protocol", &self.session.protocol)
            .field("request_queues", &self.request_queues)
            .field("window_len", &self.window_len)
            .finish_non_exhaustive()
    }
}
