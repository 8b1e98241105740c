//! What the guest learns after a restore, and in which order.

use std::io::Write;

use turnstile_devices::testing::{Buffer, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::vsock::Vsock;
use vm_memory::{Bytes, GuestAddress};

use crate::rig::*;

const EVENT: GuestAddress = GuestAddress(0xf_0000);
const TRANSPORT_RESET: u32 = 0;

fn offer_event_buffer(rig: &mut Rig) {
    rig.machine.guest.memory.write_obj(u32::MAX, EVENT).unwrap();
    rig.events.submit(&[Buffer::writable(EVENT, 4)]);
}

/// Leaves the device with nothing but its rings and its saved state.
fn save_and_restore(rig: &Rig) {
    let handle = &rig.machine.guest.handle;
    handle.suspend().unwrap();
    let restored = handle.update(|vsock: &mut Vsock| {
        // Twice, as for a VM that is saved again before it has run.
        for _ in 0..2 {
            let state = vsock.save().unwrap();
            vsock.reset();
            vsock.restore(state).unwrap();
        }
    });
    restored.unwrap();
    handle.resume().unwrap();
}

#[test]
fn no_packet_overtakes_the_event_which_a_plain_resume_does_not_send() {
    for via in [Via::Pci, Via::Mmio] {
        let mut rig = Machine::new(via).start();
        for _ in 0..3 {
            offer_event_buffer(&mut rig);
        }
        let (mut old, _old_host) = rig.pair();
        rig.machine.guest.handle.suspend().unwrap();
        rig.machine.guest.handle.resume().unwrap();
        rig.assert_quiet();
        assert_eq!(rig.events.poll(), None);

        save_and_restore(&rig);
        assert_eq!(rig.events.wait().len, 4);
        assert_eq!(rig.machine.guest.memory.read_obj::<u32>(EVENT).unwrap(), TRANSPORT_RESET);
        // The guest is saved again in the middle of a call, and has yet to handle the event.
        let (port, _host) = rig.machine.local_listeners.expect().unwrap();
        let mut interrupted = GuestSocket::new(1001, port);
        rig.send(&interrupted.packet(REQUEST));
        save_and_restore(&rig);
        let (port, mut host) = rig.machine.local_listeners.expect().unwrap();
        host.write_all(b"new").unwrap();
        let mut new = GuestSocket::new(1002, port);
        rig.send(&new.packet(REQUEST));
        rig.machine.assert_comes_to_rest();
        assert!(rig.poll().is_none() && rig.events.poll().is_none());

        offer_event_buffer(&mut rig);
        assert_eq!([rig.step(&mut old), rig.step(&mut interrupted)], [RST, RST]);
        assert_eq!([rig.step(&mut new), rig.step(&mut new)], [RESPONSE, RW]);
        assert_eq!(new.received, b"new");
    }
}

#[test]
fn a_driver_without_event_buffers_gets_resets_and_no_late_event() {
    let mut rig = Rig::new();
    let _caller = rig.machine.dial("CONNECT 52\n");
    let mut old = rig.answer();
    save_and_restore(&rig);
    assert_eq!(rig.step(&mut old), RST);

    offer_event_buffer(&mut rig);
    let _caller = rig.machine.dial("CONNECT 52\n");
    assert_ne!(rig.answer().host_port, old.host_port);
    assert_eq!(rig.events.poll(), None);
}

#[test]
fn a_broken_event_queue_asks_for_a_reset() {
    let mut rig = Rig::new();
    rig.events.offer(u16::MAX);
    save_and_restore(&rig);
    wait_until(|| rig.machine.guest.needs_reset());
}

#[test]
fn only_a_privileged_port_gets_a_connection_that_asks_for_one() {
    let mut rig = Rig::new();
    let _host = rig.machine.local_listeners.expect_privileged_on(52).unwrap();
    assert!(rig.call(1024, 52).is_none());
    assert!(rig.call(1023, 52).is_some());
}
