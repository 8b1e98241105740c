//! Rate limits, a tap that fails and resets: what the device waits for, and that it does not spin.

use std::fs;
use std::num::NonZeroU64;
use std::time::Duration;

use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::testing::{Buffer, Via, eventually, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::net::Net;
use vm_memory::Bytes;

use super::rig::*;
use crate::support::assert_comes_to_rest;

fn rate(tokens: u64, refill: Duration) -> Option<Rate> {
    Some(Rate::new(NonZeroU64::new(tokens).unwrap(), refill))
}

fn limited(receive_limits: Limits, transmit_limits: Limits) -> NetRig {
    NetRig::with(Via::Pci, |options| {
        (options.receive_limits, options.transmit_limits) = (receive_limits, transmit_limits);
    })
}

/// Each allows two frames of 100 bytes, and then none for hours.
fn strict_limits() -> [Limits; 2] {
    let day = Duration::from_secs(86_400);
    [
        Limits { bytes: rate(250, day), operations: None },
        Limits { bytes: None, operations: rate(2, day) },
    ]
}

#[test]
fn a_limit_on_receiving_holds_frames_back_and_spares_transmission() {
    for limits in strict_limits() {
        let mut rig = limited(limits, Limits::default());
        let frame = Frame::new(1, 100);
        rig.post(RECEIVE, 9, 2048);
        for _ in 0..9 {
            rig.wire.send(&frame);
        }
        wait_until(|| rig.counters[RECEIVE].throttled.get() == 1);
        for _ in 0..9 {
            rig.transmit(TRANSMIT, &frame);
        }
        assert_comes_to_rest(&rig.threads);
        assert_eq!(std::iter::from_fn(|| rig.poll(RECEIVE)).count(), 2);
    }
}

#[test]
fn a_limit_on_transmitting_holds_frames_back_and_spares_reception() {
    for limits in strict_limits() {
        let mut rig = limited(Limits::default(), limits);
        let frame = Frame::new(1, 100);
        let len = rig.stage(&frame);
        for _ in 0..9 {
            rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
        }
        wait_until(|| rig.counters[TRANSMIT].throttled.get() == 1);
        rig.post(RECEIVE, 9, 2048);
        for _ in 0..9 {
            rig.wire.send(&frame);
        }
        for _ in 0..9 {
            assert_eq!(rig.receive().0, frame);
        }
        assert_comes_to_rest(&rig.threads);
        assert_eq!(rig.counters[TRANSMIT].bytes_written.get(), 200);
    }
}

#[test]
fn frames_that_wait_are_judged_by_new_limits_at_once() {
    let [_, two_a_day] = strict_limits();
    let mut rig = limited(two_a_day, two_a_day);
    let mut limiters = Vec::new();
    rig.guest.handle.update(|net: &mut Net| limiters = net.limiters()).unwrap();
    let frame = Frame::new(1, 100);
    let len = rig.stage(&frame);
    rig.post(RECEIVE, 9, 2048);
    for _ in 0..9 {
        rig.wire.send(&frame);
        rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
    }
    for queue in [RECEIVE, TRANSMIT] {
        let counters = &rig.counters[queue];
        wait_until(|| counters.throttled.get() == 1);
        for (limits, passed) in [(two_a_day, 4), (Limits::default(), 9)] {
            limiters[queue].1.set(limits);
            wait_until(|| counters.requests.get() >= passed);
            assert_comes_to_rest(&rig.threads);
            assert_eq!(counters.requests.get(), passed);
        }
    }
}

#[test]
fn frames_that_were_held_back_go_on_by_themselves() {
    // Each frame is larger than the bucket, so each has to wait.
    let limits = Limits { bytes: rate(50, Duration::from_millis(2)), operations: None };
    let mut rig = limited(limits, limits);
    rig.post(RECEIVE, 5, 2048);
    for frame in (0..5).map(|port| Frame::new(port, 100)) {
        rig.wire.send(&frame);
        rig.transmit(TRANSMIT, &frame);
        assert_eq!([rig.wire.receive(), rig.receive().0], [frame.clone(), frame]);
    }
    assert_eq!([RECEIVE, TRANSMIT].map(|queue| rig.counters[queue].throttled.get()), [5, 5]);
}

#[test]
fn frames_wait_in_the_tap_while_the_guest_has_no_buffers() {
    let mut rig = NetRig::new(Via::Pci);
    for port in 0..200 {
        rig.wire.send(&Frame::new(port, 100));
    }
    assert_comes_to_rest(&rig.threads);
    rig.post(RECEIVE, 250, 2048);
    for port in 0..200 {
        assert_eq!(rig.receive().0, Frame::new(port, 100));
    }
    assert_comes_to_rest(&rig.threads);
}

#[test]
fn a_tap_that_is_down_or_deleted_loses_frames_and_keeps_nothing_awake() {
    let mut rig = NetRig::new(Via::Pci);
    rig.post(RECEIVE, 9, 2048);
    for (command, reason) in [("link set tap0 down", "is down"), ("link delete tap0", "deleted")] {
        ip(command);
        rig.transmit(TRANSMIT, &Frame::new(1, 100));
        assert!(rig.counters[TRANSMIT].last_error().unwrap().contains(reason));
        assert_comes_to_rest(&rig.threads);
    }
    assert!(eventually(|| rig.counters[RECEIVE].last_error()).contains("deleted"));
    assert!(!rig.guest.needs_reset());
}

fn assert_no_thread_is_left(device: &str) {
    let prefix = format!("{device}-");
    let is_ours = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(&prefix))
    };
    // The kernel lists a thread for a moment after it has been joined.
    wait_until(|| !fs::read_dir("/proc/self/task").unwrap().flatten().any(is_ours));
}

#[test]
fn a_reset_amid_traffic_leaves_no_thread_and_memory_untouched() {
    let mut rig = NetRig::new(Via::Pci);
    let frame = Frame::new(1, 1500);
    let len = rig.stage(&frame);
    for _ in 0..200 {
        rig.post(RECEIVE, 1, 1000);
        rig.wire.send(&frame);
        rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
    }
    rig.receive();
    rig.guest.reset();

    let mut memory = vec![0xff; 1 << 20];
    rig.guest.memory.write_slice(&memory, INCOMING).unwrap();
    rig.wire.send(&frame);
    assert_no_thread_is_left(&rig.name);
    rig.guest.memory.read_slice(&mut memory, INCOMING).unwrap();
    assert!(memory.iter().all(|byte| *byte == 0xff));

    rig.start::<2>(&[]);
    rig.post(RECEIVE, 1, 2048);
    assert_eq!(rig.receive().0, frame);
    drop(rig.guest);
    assert_no_thread_is_left(&rig.name);
}
