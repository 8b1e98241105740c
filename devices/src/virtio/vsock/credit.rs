//! How much each end of a connection may still send (5.10.6.3). All the counts wrap.

use super::packet::Space;

/// The most that the device holds for a host that reads slowly.
const CAPACITY: u32 = 512 << 10;

#[derive(Default)]
pub(super) struct Credit {
    /// What the guest last said of its buffer.
    guest: Space,
    /// Bytes sent to the guest.
    sent: u32,
    /// Bytes taken from the guest.
    received: u32,
    /// The bytes of `received` that have left the device.
    forwarded: u32,
    /// The value of `forwarded` that the guest was last told.
    reported: u32,
    guest_has_asked: bool,
    request: Request,
    /// Whether the answer to the last request gave credit. Such a guest may give none unasked.
    asking_helped: bool,
}

/// How far we are with asking for credit, since we last had some.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Request {
    #[default]
    Unneeded,
    /// A request goes out as soon as data waits for credit.
    Due,
    Sent,
    Answered,
}

impl Credit {
    /// Every packet of the guest's tells of its buffer.
    pub(super) fn update_peer(&mut self, guest: Space) {
        self.guest = guest;
        if self.request == Request::Sent {
            self.request = Request::Answered;
            self.asking_helped = self.available() > 0;
        }
    }

    /// How many bytes the guest has room for. It may have shrunk its buffer below what is in it.
    pub(super) fn available(&self) -> usize {
        self.guest.capacity.saturating_sub(self.sent.wrapping_sub(self.guest.forwarded)) as usize
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.sent = advance(self.sent, len);
        self.request = if self.asking_helped { Request::Due } else { Request::Unneeded };
    }

    /// Whether credit is used up and not asked for. Once is enough: an answer of none would
    /// start a loop.
    pub(super) fn is_used_up_unasked(&self) -> bool {
        self.available() == 0 && self.request == Request::Unneeded
    }

    pub(super) fn schedule_request(&mut self) {
        self.request = Request::Due;
    }

    pub(super) fn is_request_due(&self) -> bool {
        self.request == Request::Due
    }

    pub(super) fn on_request_sent(&mut self) {
        self.request = Request::Sent;
    }

    /// Takes `len` bytes from the guest, and returns whether it had credit for them.
    pub(super) fn admit(&mut self, len: usize) -> bool {
        let allowed = len <= (CAPACITY - self.received.wrapping_sub(self.reported)) as usize;
        if allowed {
            self.received = advance(self.received, len);
        }
        allowed
    }

    pub(super) fn forward(&mut self, len: usize) {
        self.forwarded = advance(self.forwarded, len);
    }

    pub(super) fn on_credit_request(&mut self) {
        self.guest_has_asked = true;
    }

    /// Linux never asks, so it is told when half its window is free again. Newer versions keep that
    /// window within the size of their own buffer.
    pub(super) fn should_report(&self) -> bool {
        let window = CAPACITY.min(self.guest.capacity);
        self.guest_has_asked || self.forwarded.wrapping_sub(self.reported) >= (window / 2).max(1)
    }

    /// What a packet that leaves now tells of our buffer.
    pub(super) fn report(&mut self) -> Space {
        self.reported = self.forwarded;
        self.guest_has_asked = false;
        Space { capacity: CAPACITY, forwarded: self.forwarded }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the count is modulo 2^32")]
fn advance(count: u32, len: usize) -> u32 {
    count.wrapping_add(len as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guests_room_is_right_across_the_wrap_and_when_its_buffer_shrinks() {
        let mut credit = Credit { sent: u32::MAX - 9, ..Credit::default() };
        credit.update_peer(Space { capacity: 100, forwarded: u32::MAX - 9 });
        credit.consume(30);
        assert_eq!(credit.available(), 70);
        credit.update_peer(Space { capacity: 100, forwarded: 5 });
        assert_eq!(credit.available(), 85);
        credit.update_peer(Space { capacity: 10, forwarded: 5 });
        assert_eq!(credit.available(), 0);
    }

    #[test]
    fn a_guest_is_asked_at_once_for_as_long_as_asking_brings_credit() {
        let mut credit = Credit::default();
        let mut use_up_and_ask = |forwarded| {
            credit.consume(credit.available());
            let was_due = credit.is_request_due();
            credit.on_request_sent();
            credit.update_peer(Space { capacity: 100, forwarded });
            was_due
        };
        assert_eq!([0, 100, 100, 200].map(&mut use_up_and_ask), [false, true, true, false]);
    }

    #[test]
    fn the_guest_gets_exactly_its_window_across_the_wrap() {
        let start = u32::MAX - 9;
        let mut credit =
            Credit { received: start, forwarded: start, reported: start, ..Credit::default() };
        credit.update_peer(Space { capacity: 100, forwarded: 0 });
        assert!(credit.admit(CAPACITY as usize) && !credit.admit(1));
        credit.forward(49);
        assert!(!credit.should_report());
        credit.forward(1);
        assert!(credit.should_report());
        assert_eq!(credit.report().forwarded, 40);
        assert!(!credit.admit(51) && credit.admit(50));
    }
}
