//! One stream between a socket in the guest and a Unix socket (5.10.6.5).
//!
//! Packets for the guest are never queued. The connection works out from its state what it owes
//! when its turn comes, so a guest that takes none costs no memory.

use std::io::{self, ErrorKind};

use rustix::event::epoll::EventFlags;
use rustix::net::Shutdown;

use super::credit::Credit;
use super::fault::Fault;
use super::linger::Backlog;
use super::packet::{Header, Op, Ports, STREAM, ShutdownFlags};
use super::rx::Rx;
use super::socket::{Payloads, Socket};
use super::tx::Packet;

/// The most that one connection sends before the others have their turn. It is half of Linux's
/// window, so the guest reads one half while the device fills the other.
const TURN_BYTES: usize = 128 << 10;

/// How the guest broke the protocol. It costs the connection.
#[derive(Debug, thiserror::Error)]
pub(super) enum Violation {
    #[error("the guest asked for a type of socket other than a stream")]
    NotAStream,
    #[error("the guest sent a packet that is shorter than its header says")]
    Truncated,
    #[error("the guest sent more than it had credit for")]
    OverCredit,
    #[error("the guest sent a packet that is unknown or out of turn")]
    OutOfTurn,
}

impl Violation {
    /// Looks for the violations that one packet shows by itself.
    pub(super) fn check(packet: &Packet) -> Result<(), Self> {
        match packet.header {
            Header { op: Op::Reset, .. } => Ok(()),
            Header { op: Op::Invalid, .. } => Err(Self::OutOfTurn),
            header if header.socket_type != STREAM => Err(Self::NotAStream),
            _ if packet.payload_len() > packet.payload().len() => Err(Self::Truncated),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host has called, and the guest does not know yet.
    RequestDue,
    /// The guest has our request, and has not answered.
    RequestSent,
    /// The guest has called, and does not know yet that it is connected.
    ResponseDue,
    Open,
    /// The guest has no part in it any more. Only the backlog may be left.
    Detached,
}

pub(super) struct Connection {
    pub socket: Socket,
    pub ports: Ports,
    phase: Phase,
    credit: Credit,
    /// The guest's data for which the socket had no room. Credit bounds it.
    backlog: Vec<u8>,
    /// Whether the socket may have data or its end of file.
    readable: bool,
    /// Whether the last read got all that it asked for, so that more is likely to be waiting.
    is_streaming: bool,
    guest_shut: ShutdownFlags,
    host_shut: ShutdownFlags,
    /// What the guest knows of `host_shut`.
    reported_shut: ShutdownFlags,
}

impl Connection {
    pub(super) fn from_host(socket: Socket, ports: Ports) -> Self {
        Self {
            socket,
            ports,
            phase: Phase::RequestDue,
            credit: Credit::default(),
            backlog: Vec::new(),
            readable: false,
            is_streaming: false,
            guest_shut: ShutdownFlags::default(),
            host_shut: ShutdownFlags::default(),
            reported_shut: ShutdownFlags::default(),
        }
    }

    pub(super) fn from_guest(socket: Socket, request: &Header) -> Self {
        let mut connection = Self::from_host(socket, request.ports);
        connection.phase = Phase::ResponseDue;
        connection.credit.update_peer(request.space);
        connection
    }

    pub(super) fn awaits_answer(&self) -> bool {
        matches!(self.phase, Phase::RequestDue | Phase::RequestSent)
    }

    pub(super) fn is_detached(&self) -> bool {
        self.phase == Phase::Detached
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    fn has_input(&self) -> bool {
        self.readable && !self.host_shut.send
    }

    /// Whether the host's data waits for credit, for which the guest is yet to be asked.
    pub(super) fn is_stalled(&self) -> bool {
        self.phase == Phase::Open && self.has_input() && self.credit.is_used_up_unasked()
    }

    pub(super) fn ask_for_credit(&mut self) {
        self.credit.schedule_request();
    }

    /// Whether the guest has closed its socket, and so waits for a reset.
    pub(super) fn guest_has_closed(&self) -> bool {
        self.guest_shut == ShutdownFlags::BOTH
    }

    /// Ends the guest's part. What it has sent still goes to the host.
    pub(super) fn detach(&mut self) {
        self.phase = Phase::Detached;
        // Without this, a host that writes before it reads would wait for ever.
        self.socket.shut(Shutdown::Read);
    }

    /// Ends the connection, and returns what the host is still owed.
    pub(super) fn into_backlog(mut self) -> Option<Backlog> {
        if !self.has_backlog() {
            return None;
        }
        self.detach();
        Some(Backlog { socket: self.socket, bytes: self.backlog })
    }

    pub(super) fn on_socket_event(&mut self, flags: EventFlags) {
        self.readable |= flags.contains(EventFlags::IN);
        if flags.contains(EventFlags::HUP) {
            self.stop_forwarding();
        } else if flags.contains(EventFlags::OUT) && self.has_backlog() {
            self.flush();
        }
    }

    /// Takes one control packet or a run of data, and returns how much data it was.
    pub(super) fn on_packets(&mut self, run: &[Packet]) -> Result<usize, Violation> {
        let Some(Packet { header, .. }) = run.last() else { return Ok(0) };
        self.credit.update_peer(header.space);
        match (self.phase, header.op) {
            (_, Op::Reset) => self.detach(),
            (Phase::RequestSent, Op::Response) => self.open(),
            (Phase::Open, Op::Data) if !self.guest_shut.send => return self.forward(run),
            (Phase::Open, Op::Shutdown) => self.on_shutdown(header.shut),
            (Phase::Open, Op::CreditRequest) => self.credit.on_credit_request(),
            (Phase::Open | Phase::ResponseDue, Op::CreditUpdate) => {}
            _ => return Err(Violation::OutOfTurn),
        }
        Ok(0)
    }

    /// The packet that the guest is owed next.
    pub(super) fn next_op(&self) -> Option<Op> {
        let has_input = self.has_input();
        match self.phase {
            Phase::RequestDue => Some(Op::Request),
            Phase::ResponseDue => Some(Op::Response),
            Phase::RequestSent | Phase::Detached => None,
            Phase::Open if self.reported_shut != self.host_shut => Some(Op::Shutdown),
            Phase::Open if has_input && self.credit.available() > 0 => Some(Op::Data),
            Phase::Open if has_input && self.credit.is_request_due() => Some(Op::CreditRequest),
            Phase::Open if self.credit.should_report() => Some(Op::CreditUpdate),
            Phase::Open => None,
        }
    }

    /// Sends what [`Self::next_op`] names, for which `rx` has a buffer reserved.
    pub(super) fn send_next(&mut self, rx: &mut Rx) -> Result<(), Fault> {
        let Some(op) = self.next_op() else { return Ok(()) };
        let mut shut = ShutdownFlags::default();
        match op {
            Op::Data => return self.send_data(rx),
            Op::Request => self.phase = Phase::RequestSent,
            Op::Response => self.phase = Phase::Open,
            Op::CreditRequest => self.credit.on_request_sent(),
            Op::Shutdown => {
                shut = self.host_shut;
                self.reported_shut = shut;
            }
            _ => {}
        }
        // The guest's reset may wait until its program has read everything. Nothing needs it.
        if shut == ShutdownFlags::BOTH {
            self.detach();
        }
        rx.send(Header { shut, ..Header::new(op, self.ports, self.credit.report()) }, 0)
    }

    /// Sends until the socket is empty, or the turn, the credit or the buffers are used up.
    fn send_data(&mut self, rx: &mut Rx) -> Result<(), Fault> {
        let mut left = self.credit.available().min(TURN_BYTES);
        while left > 0 && self.has_input() && rx.reserve()? {
            // Each buffer that a read is given costs, whether or not it is filled.
            let limit = if self.is_streaming { left } else { left.min(rx.room_in_next()) };
            let len = self.send_some(rx, limit)?;
            self.is_streaming = len == limit;
            left -= len;
        }
        Ok(())
    }

    /// Sends what one read of up to `limit` bytes brings, and returns how much that was.
    fn send_some(&mut self, rx: &mut Rx, limit: usize) -> Result<usize, Fault> {
        match self.socket.receive_into(&rx.room_for(limit)?) {
            Ok(0) => self.host_shut.send = true,
            Ok(len) => {
                self.credit.consume(len);
                rx.send(Header::new(Op::Data, self.ports, self.credit.report()), len)?;
                return Ok(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) => {
                // A reset comes after all the data, from a host that closed with some of ours unread.
                if error.kind() != ErrorKind::ConnectionReset {
                    rx.ring.counters().record_error(&error);
                }
                self.stop_reading();
            }
        }
        Ok(0)
    }

    fn open(&mut self) {
        self.phase = Phase::Open;
        // Nothing has been written yet, so this fits.
        if self.socket.send(format!("OK {}\n", self.ports.host).as_bytes()).is_err() {
            self.stop_forwarding();
        }
    }

    fn on_shutdown(&mut self, shut: ShutdownFlags) {
        if shut.receive {
            self.guest_shut.receive = true;
            self.reported_shut.send = true;
            self.stop_reading();
        }
        if shut.send && !std::mem::replace(&mut self.guest_shut.send, true) {
            self.flush();
        }
    }

    /// Writes straight from the guest's buffers, and copies only what the socket does not take.
    fn forward(&mut self, run: &[Packet]) -> Result<usize, Violation> {
        let len = run.iter().map(Packet::payload_len).sum();
        if !self.credit.admit(len) {
            return Err(Violation::OverCredit);
        }
        let mut sent = 0;
        if !self.has_backlog() && !self.host_shut.receive {
            let mut payloads = Payloads::with_capacity(run.len());
            for packet in run {
                payloads.add(packet.payload(), 0..packet.payload_len());
            }
            sent = self.count_sent(self.socket.send_from(&payloads));
        }
        if self.host_shut.receive {
            self.credit.forward(len);
            return Ok(len);
        }
        for packet in run {
            let skipped = sent.min(packet.payload_len());
            let end = self.backlog.len();
            sent -= skipped;
            if skipped < packet.payload_len() {
                self.backlog.resize(end + packet.payload_len() - skipped, 0);
                packet.payload().read_at(skipped, &mut self.backlog[end..]);
            }
        }
        Ok(len)
    }

    /// Writes the backlog, and after it the end of file if the guest has sent one.
    fn flush(&mut self) {
        if self.has_backlog() {
            let sent = self.count_sent(self.socket.send(&self.backlog));
            // A fresh copy, so that an empty backlog holds no memory.
            self.backlog = self.backlog[sent..].to_vec();
        }
        if self.guest_shut.send && !self.has_backlog() {
            self.socket.shut(Shutdown::Write);
        }
    }

    fn count_sent(&mut self, outcome: io::Result<usize>) -> usize {
        if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.stop_forwarding();
        }
        let sent = outcome.unwrap_or(0);
        self.credit.forward(sent);
        sent
    }

    /// The host reads no more. What it has written is still in the socket, for the guest.
    fn stop_forwarding(&mut self) {
        // Once only: each shutdown is an event on this socket, which would lead here again.
        if !std::mem::replace(&mut self.host_shut.receive, true) {
            self.socket.shut(Shutdown::Write);
            self.credit.forward(std::mem::take(&mut self.backlog).len());
        }
    }

    /// Nothing more goes to the guest, and the host's writes fail.
    fn stop_reading(&mut self) {
        self.host_shut.send = true;
        self.socket.shut(Shutdown::Read);
    }
}
