//! A connection's end towards the guest: a smoltcp socket with an interface of its own, so that a
//! segment costs the same however many connections there are.

use std::io;
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, TcpControl, TcpRepr, TcpSeqNumber};

use super::buffers::{BufferSize, Buffers};
use super::device::{Device, Outgoing};
use crate::flow::{FlowKey, Io};
use crate::link::Link;
use crate::packet::{bare_segment, ether_type_for, tcp_packet};

/// No honest segment is further from what has been acknowledged. Half the sequence space away,
/// smoltcp's comparisons wrap, and it panics.
const MAX_SEQUENCE_DISTANCE: u32 = 1 << 30;

/// The duplicate ACKs that cause a fast retransmission (RFC 5681, 3.2).
const DUPLICATE_ACKS: usize = 3;

pub(super) struct GuestSocket {
    key: FlowKey,
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// The memory that `sockets` borrows, and so is dropped after it.
    buffers: Buffers,
    /// The zero of smoltcp's clock.
    created: Instant,
    /// When smoltcp's next timer runs out.
    timer: Option<Instant>,
    sent_ack: TcpSeqNumber,
    /// The end of the furthest data from the guest. Past `sent_ack`, some may wait behind a gap.
    received_end: TcpSeqNumber,
    /// The acknowledgement number and the window in the guest's last segment.
    received_ack: (Option<TcpSeqNumber>, u16),
}

impl GuestSocket {
    /// A socket that awaits the guest's SYN.
    pub fn listen(key: FlowKey, size: BufferSize, io: &mut Io) -> io::Result<Self> {
        let mut this = Self::new(key, size, io)?;
        this.socket().listen(key.remote).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(this)
    }

    /// A socket that will send the guest a SYN.
    pub fn connect(key: FlowKey, size: BufferSize, io: &mut Io) -> io::Result<Self> {
        let mut this = Self::new(key, size, io)?;
        let socket = this.sockets.get_mut::<Socket<'_>>(this.handle);
        let connected = socket.connect(this.interface.context(), key.guest, key.remote);
        connected.map_err(|error| io::Error::other(error.to_string()))?;
        Ok(this)
    }

    fn new(key: FlowKey, size: BufferSize, io: &mut Io) -> io::Result<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(turnstile_sys::random_bytes()?);
        let mut sent_ack = TcpSeqNumber(0);
        let mut device = device(&key, &mut io.link, &mut sent_ack);
        let mut interface = Interface::new(config, &mut device, smoltcp::time::Instant::ZERO);
        interface.set_any_ip(true);
        // SAFETY: only the socket gets the halves, and it is dropped before `buffers`.
        let (buffers, [receive, send]) = unsafe { Buffers::new(size) }?;
        let mut socket = Socket::new(SocketBuffer::new(receive), SocketBuffer::new(send));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        Ok(Self {
            key,
            interface,
            handle: sockets.add(socket),
            sockets,
            buffers,
            created: io.now,
            timer: None,
            sent_ack,
            received_end: sent_ack,
            received_ack: (None, 0),
        })
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Takes `segment`, which is what the IP packet `bytes` holds.
    pub fn receive(&mut self, io: &mut Io, bytes: &[u8], segment: &TcpRepr<'_>) {
        if matches!(self.socket().state(), State::Listen | State::SynSent) {
            self.sent_ack = segment.seq_number;
            self.received_end = segment.seq_number;
        }
        let distance = segment.seq_number.0.wrapping_sub(self.sent_ack.0);
        if distance.unsigned_abs() > MAX_SEQUENCE_DISTANCE {
            return;
        }
        let end = segment.seq_number + segment.payload.len();
        if !segment.payload.is_empty() {
            self.received_end = self.received_end.max(end);
        }
        self.received_ack = (segment.ack_number, segment.window_len);
        if segment.control == TcpControl::Fin && !segment.payload.is_empty() {
            // smoltcp would honour the FIN even where its window cuts the data short.
            self.inject(io, &TcpRepr { control: TcpControl::None, ..*segment });
            self.inject(io, &TcpRepr { seq_number: end, payload: &[], ..*segment });
        } else {
            self.process(io, bytes);
        }
    }

    /// Sends what is due, and returns false if the link cannot take all of it yet.
    pub fn transmit(&mut self, io: &mut Io) -> bool {
        if self.timer.take().is_some_and(|timer| timer <= io.now) {
            io.link.block_until_read();
        }
        self.send_segments(io);
        let now = self.timer_clock(io);
        let mut delay = self.interface.poll_delay(now, &self.sockets);
        if delay.is_none() && self.socket().send_queue() > 0 {
            self.restart_timer(io);
            delay = self.interface.poll_delay(now, &self.sockets);
        }
        match delay.map(Duration::from) {
            Some(Duration::ZERO) if io.link.is_blocked() => return false,
            Some(delay) if self.has_timers() => {
                self.timer = Some(io.now + delay.max(Duration::from_millis(1)));
            }
            _ => {}
        }
        true
    }

    /// When [`Self::transmit`] has something to do without further news.
    pub fn timer(&self) -> Option<Instant> {
        self.timer
    }

    /// Sends a reset, even if the link is blocked.
    pub fn abort(&mut self, io: &mut Io) {
        self.socket().abort();
        self.send_segment(io);
    }

    /// Gives the buffers' pages back, unless they hold data. Returns whether it has.
    pub fn release_buffers(&mut self) -> bool {
        let socket = self.socket();
        let is_empty =
            socket.send_queue() + socket.recv_queue() == 0 && self.received_end <= self.sent_ack;
        if is_empty {
            self.buffers.release();
        }
        is_empty
    }

    /// If the guest drops data and closes its window, smoltcp stops its timer when the window opens
    /// again, and would never send that data. Duplicates of the last ACK get it going.
    fn restart_timer(&mut self, io: &mut Io) {
        let (ack_number, window_len) = self.received_ack;
        let bare = bare_segment(self.key.guest, self.key.remote);
        for _ in 0..DUPLICATE_ACKS {
            self.inject(io, &TcpRepr { seq_number: self.sent_ack, ack_number, window_len, ..bare });
        }
        self.send_segments(io);
    }

    /// Takes a segment as if the guest had sent it.
    fn inject(&mut self, io: &mut Io, segment: &TcpRepr<'_>) {
        self.process(io, &tcp_packet([self.key.guest.ip(), self.key.remote.ip()], segment));
    }

    fn process(&mut self, io: &mut Io, packet: &[u8]) {
        let now = self.clock(io);
        let mut device = device(&self.key, &mut io.link, &mut self.sent_ack);
        device.incoming = Some(packet);
        self.interface.poll_ingress_single(now, &mut device, &mut self.sockets);
    }

    fn send_segments(&mut self, io: &mut Io) {
        while !io.link.is_blocked() && self.send_segment(io) {}
    }

    /// Returns whether there was one to send.
    fn send_segment(&mut self, io: &mut Io) -> bool {
        let now = self.timer_clock(io);
        let mut device = device(&self.key, &mut io.link, &mut self.sent_ack);
        self.interface.poll_egress(now, &mut device, &mut self.sockets) != PollResult::None
    }

    /// Whether smoltcp's timers count. Once the guest has acknowledged the FIN they only do harm: a
    /// leftover window probe would be sent without end, and TIME-WAIT's end discards unread data.
    fn has_timers(&mut self) -> bool {
        !matches!(self.socket().state(), State::FinWait2 | State::TimeWait)
    }

    fn clock(&self, io: &Io) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + io.now.duration_since(self.created).into()
    }

    /// The time for sending, at which no timer has run out unless timers count.
    fn timer_clock(&mut self, io: &Io) -> smoltcp::time::Instant {
        if self.has_timers() { self.clock(io) } else { smoltcp::time::Instant::ZERO }
    }
}

fn device<'a>(key: &FlowKey, link: &'a mut Link, sent_ack: &'a mut TcpSeqNumber) -> Device<'a> {
    let ether_type = ether_type_for(key.guest.ip());
    Device { incoming: None, outgoing: Outgoing { link, ether_type, sent_ack } }
}
