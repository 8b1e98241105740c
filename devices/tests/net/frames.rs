//! Frames arrive whole and in order, however the driver cuts its buffers.

use turnstile_devices::testing::{Buffer, DriverQueue, Guest, Used, Via, wait_until};
use vm_memory::{Address, Bytes, GuestAddress};

use super::rig::*;

#[test]
fn frames_pass_both_ways_and_are_counted_while_the_rings_wrap() {
    for (via, declined) in [(Via::Pci, &[][..]), (Via::Mmio, &[F_EVENT_IDX, F_MRG_RXBUF])] {
        let mut rig = NetRig::new(via);
        rig.start::<2>(declined);
        assert_eq!(rig.guest.config(0), MAC);
        rig.post(RECEIVE, 100, 1526);
        for len in 60..=1514 {
            let frame = Frame::new(len, len);
            rig.transmit(TRANSMIT, &frame);
            assert_eq!(rig.wire.receive(), frame);
            rig.wire.send(&frame);
            assert_eq!(rig.receive(), (frame, 1));
            rig.post(RECEIVE, 1, 1526);
        }
        let [received, sent] = &rig.counters[..] else { panic!("expected one pair") };
        assert_eq!([received.requests.get(), sent.requests.get()], [1455; 2]);
        assert_eq!(
            [received.bytes_read.get(), sent.bytes_written.get()],
            [(60..=1514).sum::<u64>(); 2]
        );
        assert_eq!([received.errors.get(), sent.errors.get()], [0; 2]);
    }
}

#[test]
fn a_frame_may_be_cut_into_descriptors_anywhere() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 1500);
    // The most that a chain may have, with the header spread over twelve of them.
    let pieces = |start: GuestAddress, piece: fn(GuestAddress, u32) -> Buffer| -> Vec<_> {
        let len = |offset| if offset < 1023 { 1 } else { 1512 - 1023 };
        (0..1024).map(|offset| piece(start.unchecked_add(offset), len(offset))).collect()
    };
    let table = GuestAddress(0x20_0000);
    rig.stage(&frame);
    rig.queues[TRANSMIT].submit_indirect(table, &pieces(OUTGOING, Buffer::readable));
    assert_eq!(rig.wire.receive(), frame);
    rig.queues[RECEIVE].submit_indirect(table, &pieces(INCOMING, Buffer::writable));
    rig.wire.send(&frame);
    assert_eq!(rig.receive(), (frame, 1));
}

#[test]
fn a_large_segment_passes_whole_both_ways_and_fills_merged_buffers() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 65_000).unsegmented();
    for _ in 0..50 {
        rig.transmit(TRANSMIT, &frame);
        let sent = rig.wire.receive();
        rig.post(RECEIVE, 43, 1536);
        rig.wire.send(&frame);
        let (received, buffers) = rig.receive();
        assert_eq!(buffers, 43);
        for passed in [sent, received] {
            assert_eq!(passed.offloads(), frame.offloads());
            assert!(passed.bytes == frame.bytes);
        }
    }
}

#[test]
fn a_large_segment_passes_whole_after_a_long_run_of_small_frames() {
    let mut rig = NetRig::new(Via::Pci);
    let small = Frame::new(1, 60);
    rig.post(RECEIVE, 43, 1536);
    for _ in 0..1000 {
        rig.wire.send(&small);
        rig.receive();
        rig.post(RECEIVE, 1, 1536);
    }
    let large = Frame::new(2, 65_000).unsegmented();
    rig.wire.send(&large);
    let (received, buffers) = rig.receive();
    assert_eq!(buffers, 43);
    assert!(received.bytes == large.bytes);
}

#[test]
fn the_host_does_the_work_that_the_driver_declined() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 3054).unsegmented();
    let ways = [(&[F_GUEST_TSO4][..], 1), (&[F_GUEST_TSO4, F_GUEST_TSO6], 1), (&[F_GUEST_CSUM], 0)];
    for (declined, flags) in ways {
        // This was left for the last driver, and the next must not see it.
        rig.start::<2>(&[]);
        rig.wire.send(&frame);
        rig.start::<2>(declined);
        rig.post(RECEIVE, 3, 4096);
        rig.wire.send(&frame);
        for payload in frame.bytes[Frame::HEADERS..].chunks(1000) {
            let (segment, _) = rig.receive();
            assert_eq!(segment.header[..2], [flags, 0]);
            assert_eq!(segment.bytes[Frame::HEADERS..], *payload);
        }
    }
}

#[test]
fn a_merged_frame_interrupts_a_driver_that_waits_for_its_first_buffer() {
    for wanted in [true, false] {
        let mut rig = NetRig::new(Via::Mmio);
        rig.post(RECEIVE, 100, 100);
        rig.queues[RECEIVE].want_interrupt(wanted);
        rig.wire.send(&Frame::new(1, 988));
        assert_eq!(rig.receive().1, 10);
        rig.guest.reset();
        assert_eq!(rig.counters[RECEIVE].interrupts.get(), u64::from(wanted));
    }
}

#[test]
fn frames_that_are_waiting_share_an_interrupt() {
    let mut rig = NetRig::new(Via::Mmio);
    // Without the event index, each announcement is an interrupt.
    rig.start::<2>(&[F_EVENT_IDX]);
    for port in 0..50 {
        rig.wire.send(&Frame::new(port, 100));
    }
    let buffer = |head: u64| Buffer::writable(INCOMING.unchecked_add(head << 12), 2048);
    rig.queues[RECEIVE].submit_together(&(0..50).map(buffer).collect::<Vec<_>>());
    for port in 0..50 {
        assert_eq!(rig.receive().0, Frame::new(port, 100));
    }
    rig.guest.reset();
    assert_eq!(rig.counters[RECEIVE].interrupts.get(), 1);
}

#[test]
fn a_frame_waits_for_the_rest_of_its_buffers() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 1500);
    rig.post(RECEIVE, 1, 500);
    rig.wire.send(&frame);
    // The frame has been read once its first bytes are there.
    wait_until(|| rig.guest.memory.read_obj::<u8>(INCOMING.unchecked_add(12)).unwrap() == 2);
    assert_eq!(rig.poll(RECEIVE), None);
    rig.post(RECEIVE, 3, 500);
    assert_eq!(rig.receive(), (frame, 4));
}

#[test]
fn a_frame_that_cannot_fit_is_dropped_and_the_next_gets_through() {
    // No merging, a full ring, and a driver that has no more to give.
    let drivers = [(&[F_MRG_RXBUF][..], 9, 2048), (&[], DriverQueue::SIZE, 16), (&[], 1, 2048)];
    for (declined, count, len) in drivers {
        let mut rig = NetRig::new(Via::Pci);
        rig.start::<2>(declined);
        rig.post(RECEIVE, count, len);
        rig.wire.send(&Frame::new(1, 5000).unsegmented());
        rig.wire.send(&Frame::new(2, 100));
        assert_eq!(rig.receive().0, Frame::new(2, 100));
        assert_eq!(rig.counters[RECEIVE].errors.get(), 1);
        assert!(rig.counters[RECEIVE].last_error().unwrap().contains("does not fit"));
    }
}

#[test]
fn bad_frames_and_buffers_are_counted_and_given_back() {
    let mut rig = NetRig::new(Via::Pci);
    let nowhere = GuestAddress(1 << 40);
    let unbacked = GuestAddress(Guest::WINDOW);
    let checksum_past_the_end = [1, 0, 0, 0, 0, 0, 0xff, 0x7f, 0, 0];
    let len = rig.stage(&Frame { header: checksum_past_the_end, ..Frame::new(1, 100) });
    let frames =
        [(OUTGOING, len), (INCOMING, 25), (INCOMING, 1 << 20), (nowhere, 99), (unbacked, 99)];
    for (address, len) in frames {
        let head = rig.queues[TRANSMIT].submit(&[Buffer::readable(address, len)]);
        assert_eq!(rig.queues[TRANSMIT].wait(), Used { head, len: 0 });
    }
    rig.wire.send(&Frame::new(2, 100));
    for (address, len) in [(INCOMING, 11), (nowhere, 2048), (unbacked, 2048)] {
        let head = rig.queues[RECEIVE].submit(&[Buffer::writable(address, len)]);
        assert_eq!(rig.queues[RECEIVE].wait(), Used { head, len: 0 });
    }
    assert_eq!([RECEIVE, TRANSMIT].map(|queue| rig.counters[queue].errors.get()), [3, 5]);
    assert_eq!(rig.counters[TRANSMIT].bytes_written.get(), 0);
    rig.assert_works();
}
