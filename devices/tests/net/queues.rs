//! Several pairs of queues, and the command that says how many are in use.

use std::collections::BTreeSet;

use turnstile_devices::testing::{Buffer, Via, eventually};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::net::{Net, Pairs, Tap};
use vm_memory::{Address, Bytes};

use super::rig::*;

const OK: u8 = 0;
const ERR: u8 = 1;

fn three_pairs() -> NetRig {
    enter_namespace();
    ip("tuntap add tap0 mode tap multi_queue");
    NetRig::on(Tap::open("tap0", Pairs::UpTo(3)).unwrap(), Via::Pci, |_| {})
}

/// Sends `command` on the last queue, and returns the answer.
fn control(rig: &mut NetRig, command: &[u8]) -> u8 {
    let queue = rig.queues.last_mut().unwrap();
    let ack = OUTGOING.unchecked_add(64);
    rig.guest.memory.write_slice(command, OUTGOING).unwrap();
    let len = command.len().try_into().unwrap();
    queue.submit(&[Buffer::readable(OUTGOING, len), Buffer::writable(ack, 1)]);
    assert_eq!(queue.wait().len, 1);
    rig.guest.memory.read_obj(ack).unwrap()
}

/// Sends many flows to the guest, and returns the queues on which they all arrive.
fn queues_reached(rig: &mut NetRig) -> Vec<usize> {
    let mut reached = BTreeSet::new();
    for port in 0..200 {
        rig.wire.send(&Frame::new(port, 100));
        let (queue, (frame, _)) =
            eventually(|| [0, 2, 4].into_iter().find_map(|queue| Some((queue, rig.poll(queue)?))));
        assert_eq!(frame, Frame::new(port, 100));
        rig.post(queue, 1, 2048);
        reached.insert(queue);
    }
    reached.into_iter().collect()
}

#[test]
fn frames_reach_just_the_queues_that_the_driver_uses() {
    let mut rig = three_pairs();
    assert_eq!(u16::from_le_bytes(rig.guest.config(8)), 3);
    // The second round shows that a reset goes back to one pair.
    for _ in 0..2 {
        rig.start::<7>(&[]);
        for queue in [0, 2, 4] {
            rig.post(queue, 1, 2048);
        }
        assert_eq!(queues_reached(&mut rig), [0]);
        for pairs in [3, 1, 2] {
            assert_eq!(control(&mut rig, &[4, 0, pairs, 0]), OK);
            // A suspension keeps the choice.
            rig.guest.handle.suspend().unwrap();
            rig.guest.handle.resume().unwrap();
            assert_eq!(queues_reached(&mut rig), [0, 2, 4][..pairs.into()]);
        }
    }
}

#[test]
fn each_pair_transmits_on_a_thread_of_its_own() {
    let mut rig = three_pairs();
    rig.start::<7>(&[]);
    assert_eq!(control(&mut rig, &[4, 0, 3, 0]), OK);
    for (queue, len) in [(1, 100), (3, 200), (5, 300)] {
        rig.transmit(queue, &Frame::new(1, len));
        assert_eq!(rig.wire.receive(), Frame::new(1, len));
        assert_eq!(rig.counters[queue].bytes_written.get(), u64::from(len));
    }
    let names: Vec<_> = rig.threads.times().unwrap().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["ctl", "q0", "q1", "q2"].map(|suffix| format!("{}-{suffix}", rig.name)));
}

#[test]
fn bad_commands_are_refused() {
    let mut rig = three_pairs();
    rig.start::<7>(&[]);
    for command in [&[4, 0, 0, 0][..], &[4, 0, 4, 0], &[4, 0, 1], &[4, 1, 1, 0], &[0, 0, 1], &[4]] {
        assert_eq!(control(&mut rig, command), ERR, "{command:?}");
    }
    rig.assert_works();
}

#[test]
fn a_driver_that_knows_of_one_pair_finds_the_control_queue_after_it() {
    let mut rig = three_pairs();
    rig.start::<3>(&[F_MQ]);
    assert_eq!(control(&mut rig, &[4, 0, 2, 0]), ERR);
    rig.assert_works();
    rig.start::<1>(&[]);
    assert!(rig.guest.needs_reset());
}

#[test]
fn a_restored_device_sets_up_its_tap_as_the_driver_left_it() {
    let mut rig = three_pairs();
    rig.start::<7>(&[]);
    assert_eq!(control(&mut rig, &[4, 0, 2, 0]), OK);
    rig.guest.handle.suspend().unwrap();
    let restored = rig.guest.handle.update(|net: &mut Net| {
        let state = net.save().unwrap();
        net.reset();
        let mut damaged = state.clone();
        damaged["pairs_in_use"] = 4.into();
        assert!(net.restore(damaged).is_err());
        net.restore(state)
    });
    restored.unwrap().unwrap();
    rig.guest.handle.resume().unwrap();

    for queue in [0, 2, 4] {
        rig.post(queue, 1, 2048);
    }
    assert_eq!(queues_reached(&mut rig), [0, 2]);
    // Only a tap with offloads passes this on in one piece.
    assert_eq!(control(&mut rig, &[4, 0, 1, 0]), OK);
    let frame = Frame::new(1, 3054).unsegmented();
    rig.post(RECEIVE, 1, 2048);
    rig.wire.send(&frame);
    assert_eq!(rig.receive().0.bytes, frame.bytes);
}
