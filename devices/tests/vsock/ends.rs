//! Half-closes, peers that vanish, and resets of the device.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::thread;

use turnstile_devices::testing::Via;
use vm_memory::Address;

use crate::rig::*;

#[test]
fn the_host_half_closes_and_the_guest_still_sends() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    host.write_all(b"question").unwrap();
    host.shutdown(Shutdown::Write).unwrap();
    rig.run(&mut link, |link| link.host_flags != 0);
    assert_eq!((link.host_flags, &link.received[..]), (NO_SEND, &b"question"[..]));
    rig.machine.assert_comes_to_rest();

    let answer = rig.fill(&mut link);
    rig.send(&link.shutdown(NO_SEND));
    assert!(read_to_end(&host) == answer);
    rig.run(&mut link, |link| link.host_flags == NO_SEND | NO_RECEIVE);
}

#[test]
fn the_guest_half_closes_behind_its_data_and_the_host_still_sends() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    let question = rig.fill(&mut link);
    rig.send(&link.shutdown(NO_SEND));
    assert!(read_to_end(&host) == question);

    host.write_all(b"answer").unwrap();
    rig.run(&mut link, |link| link.received == b"answer");
    assert_eq!(link.host_flags, 0);
}

#[test]
fn the_guest_stops_reading_and_still_sends() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    rig.send(&link.shutdown(NO_RECEIVE));
    assert_eq!(host.write(b"unwanted").unwrap_err().kind(), ErrorKind::BrokenPipe);
    rig.write(&mut link, b"more");
    assert_eq!(read(&host, 4), b"more");
    rig.assert_quiet();
}

#[test]
fn the_host_vanishes_mid_write_and_what_it_had_sent_drains() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    rig.fill(&mut link);
    link.buf_alloc = 0;
    rig.send(&link.packet(CREDIT_UPDATE));
    host.write_all(&pattern(100_000)).unwrap();
    drop(host);
    while link.host_flags == 0 {
        rig.step(&mut link);
    }
    assert_eq!((link.host_flags, link.received.len()), (NO_RECEIVE, 0));
    rig.machine.assert_comes_to_rest();

    link.buf_alloc = 30_000;
    rig.write(&mut link, b"already on its way");
    rig.run(&mut link, |link| link.host_flags == NO_SEND | NO_RECEIVE);
    assert!(link.received == pattern(100_000) && !link.was_reset);
    assert_eq!(rig.machine.counters[0].errors.get(), 0);
}

#[test]
fn the_guest_closes_or_resets_and_a_slow_host_still_gets_its_data() {
    for (op, flags) in [(SHUTDOWN, NO_SEND | NO_RECEIVE), (RST, 0)] {
        let mut rig = Rig::new();
        let (mut link, mut host) = rig.pair();
        let sent = rig.fill(&mut link);
        rig.send(&Packet { flags, ..link.packet(op) });
        if op == SHUTDOWN {
            assert_eq!(rig.step(&mut link), RST);
        }
        assert_eq!(host.write(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);

        // The ports are free at once, and the old connection's end does not take them along.
        let next_host = rig.machine.local_listeners.expect_on(link.host_port).unwrap();
        let mut next = rig.call(link.port, link.host_port).unwrap();
        assert!(read_to_end(&host) == sent);
        rig.write(&mut next, b"anew");
        assert_eq!(read(&next_host, 4), b"anew");
    }
}

#[test]
fn a_reset_hands_over_what_is_still_on_the_ring() {
    let mut rig = Rig::new();
    let (mut link, host) = rig.pair();
    let data = pattern(100_000);
    for (index, piece) in (0..).zip(data.chunks(1000)) {
        rig.offer(&link.data(piece), TX_AREA.unchecked_add(index << 12), &[]);
    }
    drop(rig);
    assert!(read_to_end(&host) == data);
}

#[test]
fn all_that_the_guest_handed_over_outlives_the_device() {
    let mut rig = Rig::new();
    let (mut first_link, first) = rig.pair();
    let (mut second_link, second) = rig.pair();
    let sent = [rig.fill(&mut first_link), rig.fill(&mut second_link)];
    drop(rig);
    // The reader that comes last does not hold up the other.
    assert!(read_to_end(&second) == sent[1]);
    assert!(read_to_end(&first) == sent[0]);
}

#[test]
fn a_reset_amid_traffic_closes_every_connection_and_the_device_works_again() {
    for via in [Via::Mmio, Via::Pci] {
        let mut rig = Machine::new(via).start();
        let (mut link, host) = rig.pair();
        let sent = rig.fill(&mut link);
        thread::scope(|scope| {
            let writer = scope.spawn(|| std::io::copy(&mut std::io::repeat(1), &mut &host));
            rig.run(&mut link, |link| link.received.len() > 1 << 20);
            rig.machine.guest.reset();
            assert_eq!(writer.join().unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
        });
        assert!(read_to_end(&host) == sent);

        let _host = rig.machine.dial("CONNECT 52\n");
        assert_eq!(rig.machine.start().answer().port, 52);
    }
}
