//! The network device across a suspension.

use std::num::NonZeroU64;
use std::time::Duration;

use turnstile_devices::rate_limit::Rate;
use turnstile_devices::testing::{Buffer, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::net::Net;
use vm_memory::{Address, Bytes};

use super::rig::*;

#[test]
fn frames_wait_for_the_resumption_and_no_buffer_is_lost() {
    let mut rig = NetRig::new(Via::Pci);
    // Each round fills two of these, so the last frame needs the last buffer.
    rig.post(RECEIVE, 6, 2048);
    for port in 0..3 {
        let frame = Frame::new(port, 100);
        rig.wire.send(&frame);
        assert_eq!(rig.receive(), (frame.clone(), 1));
        rig.guest.handle.suspend().unwrap();
        let len = rig.stage(&frame);
        rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
        rig.guest.assert_untouched(|| rig.wire.send(&frame));
        rig.guest.handle.resume().unwrap();
        assert_eq!([rig.receive().0, rig.wire.receive()], [frame.clone(), frame]);
    }
}

#[test]
fn a_frame_that_waits_for_more_buffers_survives_with_its_offloads() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 3054).unsegmented();
    rig.post(RECEIVE, 1, 1000);
    rig.wire.send(&frame);
    wait_until(|| rig.guest.memory.read_obj::<u8>(INCOMING.unchecked_add(12)).unwrap() != 0);
    for _ in 0..2 {
        rig.guest.handle.suspend().unwrap();
        rig.guest.memory.write_slice(&[0; 1000], INCOMING).unwrap();
        rig.guest.handle.resume().unwrap();
    }
    rig.post(RECEIVE, 7, 1000);
    let received = rig.receive();
    assert_eq!((&received.0.bytes, received.1), (&frame.bytes, 4));
    rig.wire.send(&frame);
    assert_eq!(rig.receive(), received);
}

#[test]
fn a_throttled_frame_is_sent_once_after_the_resumption() {
    let daily = Rate::new(NonZeroU64::MIN, Duration::from_hours(24));
    let mut rig =
        NetRig::with(Via::Pci, |options| options.transmit_limits.operations = Some(daily));
    let frame = Frame::new(1, 100);
    rig.transmit(TRANSMIT, &frame);
    let len = rig.stage(&frame);
    let head = rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
    wait_until(|| rig.counters[TRANSMIT].throttled.get() == 1);
    rig.guest.handle.suspend().unwrap();
    assert_eq!(rig.queues[TRANSMIT].poll(), None);
    rig.guest.handle.update(|net: &mut Net| net.limiters()[1].1.set(Default::default())).unwrap();
    rig.guest.handle.resume().unwrap();
    assert_eq!(rig.queues[TRANSMIT].wait().head, head);
    assert_eq!(rig.counters[TRANSMIT].bytes_written.get(), 200);

    rig.guest.handle.suspend().unwrap();
    rig.start::<2>(&[]);
    rig.guest.handle.resume().unwrap();
    rig.assert_works();
}
