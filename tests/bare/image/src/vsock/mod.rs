//! The virtio-vsock driver (virtio 1.2, 5.10), with one connection. Sizes and the rules for
//! credit and refills are those of Linux's.

mod header;

use core::ops::Range;

use header::{HEADER_BYTES, Header};
use turnstile_bare_common::line::{Connected, Line, Peer};
use turnstile_bare_common::step::Connect;
use turnstile_bare_common::stream::PORT;

use crate::boot::BootInfo;
use crate::console::print;
use crate::memory::Heap;
use crate::register::halves;
use crate::stream::{Connection, Inbox, Layout, Outbox, length};
use crate::virtio::{Device, F_EVENT_IDX, F_INDIRECT_DESC, Queue};

const DEVICE_ID: u16 = 19;
const HOST_CID: u64 = 2;
const OWN_PORT: u32 = 1024;

// Operations (5.10.6).
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RST: u16 = 3;
const SHUTDOWN: u16 = 4;
const RW: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;
const SHUTDOWN_RECEIVE: u32 = 1;
const SHUTDOWN_SEND: u32 = 2;

const WINDOW: u32 = 256 << 10;
const MAX_PACKET: u32 = 64 << 10;
const RECEIVE_BUFFER: u32 = 4 << 10;

pub struct Vsock {
    inbox: Inbox,
    outbox: Outbox,
    cid: u64,
    /// `None` until the host has answered.
    peer: Option<Peer>,
    /// The host's `buf_alloc` and `fwd_cnt` (5.10.6.3).
    peer_window: u32,
    peer_forwarded: u32,
    received: u32,
    /// What the host has been told of `received`.
    reported: u32,
}

impl Vsock {
    pub fn connect(options: Connect, boot: &BootInfo, heap: &mut Heap) -> Self {
        let device = Device::find(DEVICE_ID, 0, 0, boot, heap).expect("there is no vsock device");
        let event_idx = if options.event_idx { F_EVENT_IDX } else { 0 };
        let features = device.negotiate(F_INDIRECT_DESC | event_idx);
        let [receive, transmit, _events] =
            [0, 1, 2].map(|index| device.enable(index, features, heap));
        device.start();
        let piece_bytes = HEADER_BYTES + RECEIVE_BUFFER;
        let layout = Layout { pieces: 1, piece_bytes, refill_at: receive.size() / 2 };
        let mut vsock = Self {
            inbox: Inbox::new(receive, layout, heap),
            outbox: Outbox::new(transmit, features, heap),
            cid: device.config().read64(),
            peer: None,
            peer_window: 0,
            peer_forwarded: 0,
            received: 0,
            reported: 0,
        };
        vsock.transmit(REQUEST, 0..0);
        while vsock.peer.is_none() {
            vsock.receive(&mut |_| panic!("data has come before the response"));
        }
        let peer = vsock.peer();
        print(Line::Connected(Connected { transport: device.transport(), features, peer }));
        vsock
    }

    fn transmit(&mut self, operation: u16, payload: Range<u64>) {
        let header = Header {
            source_cid: self.cid,
            destination_cid: HOST_CID,
            source_port: OWN_PORT,
            destination_port: PORT.into(),
            bytes: length(&payload),
            operation,
            window: WINDOW,
            forwarded: self.received,
            ..Header::STREAM
        };
        self.reported = self.received;
        self.outbox.push(&header.to_bytes(), payload);
        self.outbox.queue.publish();
    }

    /// Handles the next packet, and returns whether there was one.
    fn receive(&mut self, deliver: &mut dyn FnMut(&[u8])) -> bool {
        let Some(packet) = self.inbox.pop() else { return false };
        let (header, payload) = Header::split(packet);
        let addressee = (header.destination_cid, header.destination_port);
        assert!(addressee == (self.cid, OWN_PORT), "a packet for {addressee:?}");
        self.peer_window = header.window;
        self.peer_forwarded = header.forwarded;
        match header.operation {
            RESPONSE => self.peer = Some(Peer::Open),
            RST => self.peer = Some(Peer::Gone),
            SHUTDOWN => {
                self.peer = Some(match (self.peer, header.flags) {
                    (Some(Peer::Open | Peer::Deaf), SHUTDOWN_RECEIVE) => Peer::Deaf,
                    (Some(Peer::Open | Peer::Finished), SHUTDOWN_SEND) => Peer::Finished,
                    _ => Peer::Gone,
                });
            }
            RW => {
                deliver(payload);
                self.received = self.received.wrapping_add(header.bytes);
                let unreported = self.received.wrapping_sub(self.reported);
                assert!(unreported <= WINDOW, "the device has overdrawn its credit");
                if WINDOW - unreported < MAX_PACKET {
                    self.transmit(CREDIT_UPDATE, 0..0);
                }
            }
            CREDIT_UPDATE => {}
            CREDIT_REQUEST => self.transmit(CREDIT_UPDATE, 0..0),
            operation => panic!("a packet with operation {operation}"),
        }
        true
    }
}

impl Connection for Vsock {
    fn send(&mut self, data: &[u8]) -> usize {
        let [sent, _] = halves(self.outbox.written());
        let in_flight = sent.wrapping_sub(self.peer_forwarded);
        let credit = self.peer_window.min(WINDOW).saturating_sub(in_flight);
        if credit == 0 {
            return 0;
        }
        let payload = self.outbox.write(data, credit.min(MAX_PACKET));
        self.transmit(RW, payload.clone());
        length(&payload) as usize
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8])) {
        while self.receive(deliver) {
            self.inbox.refill();
        }
    }

    fn is_flushed(&mut self) -> bool {
        self.outbox.is_empty()
    }

    fn peer(&self) -> Peer {
        self.peer.unwrap_or(Peer::Open)
    }

    fn queues(&mut self) -> [&mut Queue; 2] {
        [&mut self.inbox.queue, &mut self.outbox.queue]
    }
}
