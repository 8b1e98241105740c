//! Enough TCP for one connection to the host's own stack, over a link that keeps frames in order.
//!
//! The device thus carries what it would under Linux: large frames one way, and acknowledgements the
//! other. Only bytes that arrive count, and neither side can overrun the other.

use core::ops::Range;

use turnstile_bare_common::line::Peer;

use super::segment::{ACK, FIN, Incoming, MSS, PSH, RST, SYN, Segment, WINDOW_SCALE, buffer_count};
use crate::cpu::now;
use crate::register::halves;
use crate::stream::{Connection, Inbox, Outbox, length};
use crate::virtio::Queue;

/// The receive window. In frames of the usual MTU it is less than a tap's queue holds.
const WINDOW: u32 = 1 << 20;
/// The most whole segments that fit in an IP packet.
const MAX_PAYLOAD: u32 = 44 * MSS as u32;

/// Linux acknowledges what GRO has gathered, which is all that comes while an interrupt is on its
/// way. A guest that polls has to wait on purpose: about 20 µs.
const GATHER_CYCLES: u64 = 50_000;
/// About 200 ms, as Linux's shortest.
const RETRANSMIT_CYCLES: u64 = 500_000_000;

pub struct Tcp {
    inbox: Inbox,
    outbox: Outbox,
    mergeable: bool,
    max_payload: u32,
    /// `None` until the host has answered.
    peer: Option<Peer>,

    /// Offsets in the outgoing stream.
    sent: u64,
    acknowledged: u64,
    progress_at: u64,
    peer_window: u32,
    peer_scale: u8,

    /// Sequence numbers of the incoming stream.
    expected: u32,
    reported: u32,
    report_at: Option<u64>,
}

impl Tcp {
    pub(super) fn connect(inbox: Inbox, outbox: Outbox, tso: bool, mergeable: bool) -> Self {
        let mut tcp = Self {
            inbox,
            outbox,
            mergeable,
            max_payload: if tso { MAX_PAYLOAD } else { MSS.into() },
            peer: None,
            sent: 0,
            acknowledged: 0,
            progress_at: 0,
            peer_window: 0,
            peer_scale: 0,
            expected: 0,
            reported: 0,
            report_at: None,
        };
        while tcp.peer.is_none() {
            tcp.push(SYN, 0..0);
            tcp.outbox.queue.publish();
            let deadline = now() + RETRANSMIT_CYCLES;
            while tcp.peer.is_none() && now() < deadline {
                tcp.receive(&mut |_| {});
                tcp.inbox.refill();
            }
        }
        tcp.transmit();
        tcp
    }

    fn push(&mut self, flags: u8, payload: Range<u64>) {
        // The SYN takes the number before 0, so that the others are offsets in the stream.
        let sequence = if flags == SYN { u32::MAX } else { halves(payload.start)[0] };
        let window = (WINDOW >> WINDOW_SCALE).try_into().expect("the scale is large enough");
        let segment = Segment { sequence, acknowledged: self.expected, flags, window };
        let bytes = length(&payload).try_into().expect("it fits in an IP packet");
        self.outbox.push(segment.headers(bytes, &mut [0; _]), payload);
        self.reported = self.expected;
        self.report_at = None;
    }

    /// Sends what the host's window admits, and any acknowledgement that is due.
    fn transmit(&mut self) {
        let time = now();
        if self.sent == self.acknowledged {
            self.progress_at = time;
        } else if time - self.progress_at > RETRANSMIT_CYCLES {
            self.progress_at = time;
            // What the device still has is late, and not lost.
            if self.outbox.is_empty() {
                self.sent = self.acknowledged;
            }
        }
        while self.sent < self.outbox.written() && self.outbox.has_room() {
            let room = self.peer_window.saturating_sub(length(&(self.acknowledged..self.sent)));
            let whole = Outbox::contiguous(self.sent..self.outbox.written(), self.max_payload);
            // Linux too waits for a third of the window, before it cuts a frame short.
            if room < length(&whole) && room <= self.peer_window / 3 {
                break;
            }
            let payload = Outbox::contiguous(whole, room);
            self.sent = payload.end;
            self.push(if self.sent == self.outbox.written() { ACK | PSH } else { ACK }, payload);
        }
        if self.report_at.is_some_and(|due| due <= time) {
            self.push(ACK, self.sent..self.sent);
        }
        self.outbox.queue.publish();
    }

    /// Handles the next frame, and returns whether there was one.
    fn receive(&mut self, deliver: &mut dyn FnMut(&[u8])) -> bool {
        let Some(first) = self.inbox.pop() else { return false };
        let buffers = if self.mergeable { buffer_count(first) } else { 1 };
        let Some(incoming) = Incoming::parse(first) else { return true };
        let Segment { sequence, flags, .. } = incoming.segment;
        if flags & SYN != 0 && self.peer.is_none() {
            self.peer_scale = incoming.window_scale();
            self.expected = sequence.wrapping_add(1);
            self.peer = Some(Peer::Open);
        }

        // What has come before is skipped, and so is all after a gap.
        let mut position = sequence;
        let mut accept = |data: &[u8]| {
            let end = position.wrapping_add(data.len().try_into().expect("a buffer is short"));
            if let Some(new) = data.get(self.expected.wrapping_sub(position) as usize..) {
                deliver(new);
                self.expected = end;
            }
            position = end;
        };
        let segment = incoming.segment;
        accept(incoming.payload);
        for _ in 1..buffers {
            accept(self.inbox.pop().expect("a frame has come without all of its buffers"));
        }

        let in_order = position == self.expected;
        if flags & RST != 0 {
            self.peer = Some(Peer::Gone);
            return true;
        } else if flags & FIN != 0 && in_order {
            self.peer = Some(Peer::Finished);
            self.expected = position.wrapping_add(1);
        }
        if !in_order || self.expected.wrapping_sub(self.reported) >= MAX_PAYLOAD {
            self.report_at = Some(0);
        } else if self.expected != self.reported {
            self.report_at = Some(now() + GATHER_CYCLES);
        }
        self.note_acknowledgement(segment);
        true
    }

    fn note_acknowledgement(&mut self, segment: Segment) {
        let news = segment.acknowledged.wrapping_sub(halves(self.acknowledged)[0]);
        if (1..=Outbox::CAPACITY).contains(&news) {
            self.acknowledged += u64::from(news);
            self.sent = self.sent.max(self.acknowledged);
            self.progress_at = now();
        }
        let scale = if segment.flags & SYN == 0 { self.peer_scale } else { 0 };
        self.peer_window = u32::from(segment.window) << scale;
    }
}

impl Connection for Tcp {
    fn send(&mut self, data: &[u8]) -> usize {
        let held = length(&(self.acknowledged..self.outbox.written()));
        if held + MAX_PAYLOAD > Outbox::CAPACITY {
            return 0;
        }
        let taken = self.outbox.write(data, MAX_PAYLOAD);
        self.transmit();
        length(&taken) as usize
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(&[u8])) {
        while self.report_at != Some(0) && self.receive(deliver) {
            self.inbox.refill();
        }
        self.transmit();
    }

    fn is_flushed(&mut self) -> bool {
        self.acknowledged == self.outbox.written()
    }

    fn peer(&self) -> Peer {
        self.peer.unwrap_or(Peer::Open)
    }

    fn queues(&mut self) -> [&mut Queue; 2] {
        [&mut self.inbox.queue, &mut self.outbox.queue]
    }
}
