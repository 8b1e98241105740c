//! Data and credit.

use std::io::Write;
use std::sync::Arc;
use std::thread;

use turnstile_devices::testing::{Via, wait_until};
use vm_memory::Address;

use crate::rig::*;

#[test]
fn data_flows_both_ways_at_once_however_buffers_are_cut() {
    let framings: [&[u32]; 4] = [&[4096], &[HEADER_LEN, 4096], &[7, 50, 1000], &[1 << 16]];
    for (framing, via) in framings.into_iter().zip([Via::Mmio, Via::Pci].into_iter().cycle()) {
        let mut rig = Machine::new(via).start_with(framing);
        let (mut link, host) = rig.pair();
        let data = pattern(3 << 20);
        thread::scope(|scope| {
            scope.spawn(|| (&host).write_all(&data).unwrap());
            let reader = scope.spawn(|| read(&host, data.len()));
            rig.write(&mut link, &data);
            rig.run(&mut link, |link| link.received.len() == data.len());
            assert!(link.received == data && reader.join().unwrap() == data);
        });
        let [rx, tx, _] = &rig.machine.counters[..] else { panic!("expected three queues") };
        assert_eq!((rx.bytes_read.get(), tx.bytes_written.get()), (3 << 20, 3 << 20));
        assert_eq!(rx.errors.get() + tx.errors.get(), 0);
    }
}

#[test]
fn packets_that_come_together_reach_their_own_sockets_in_order() {
    let mut rig = Rig::new();
    let mut ends = [rig.pair(), rig.pair()];
    let data = pattern(60 * 100);
    let mut expected: [Vec<u8>; 2] = [Vec::new(), Vec::new()];
    for (index, piece) in (0..).zip(data.chunks(100)) {
        let end = usize::from(index % 5 == 0);
        expected[end].extend(piece);
        let mut packet = ends[end].0.data(piece);
        packet.data.extend(b"past the length");
        rig.offer(
            &packet,
            TX_AREA.unchecked_add(index << 12),
            &[1, 2 * u32::try_from(index).unwrap()],
        );
    }
    for ((_, host), expected) in ends.iter().zip(expected) {
        assert_eq!(read(host, expected.len()), expected);
    }
}

#[test]
fn a_slow_host_stops_the_guest_and_then_gets_everything() {
    let mut rig = Rig::new();
    let (mut link, host) = rig.pair();
    let sent = rig.fill(&mut link);
    let (mut other, other_host) = rig.pair();
    rig.write(&mut other, b"not held up");
    assert_eq!(read(&other_host, 11), b"not held up");

    assert!(read(&host, sent.len()) == sent);
    rig.run(&mut link, |link| link.credit() >= link.host_buf_alloc as usize / 2);
}

#[test]
fn a_slow_guest_gets_what_it_has_room_for_and_is_asked_once_for_more() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    link.buf_alloc = 10;
    rig.send(&link.packet(CREDIT_UPDATE));
    host.write_all(&pattern(25)).unwrap();
    assert_eq!([rig.step(&mut link), rig.step(&mut link)], [RW, CREDIT_REQUEST]);
    rig.send(&link.packet(CREDIT_UPDATE));
    rig.assert_quiet();

    link.fwd_cnt = 10;
    rig.send(&link.packet(CREDIT_UPDATE));
    rig.run(&mut link, |link| link.received.len() == 25);
    assert_eq!(link.received, pattern(25));
}

#[test]
fn credit_comes_when_asked_for_and_before_a_small_window_is_spent() {
    let mut rig = Rig::new();
    let (mut link, _host) = rig.pair();
    link.buf_alloc = 1000;
    rig.write(&mut link, &[0; 10]);
    rig.assert_quiet();
    rig.send(&link.packet(CREDIT_REQUEST));
    assert_eq!(rig.next().fwd_cnt, 10);
    rig.write(&mut link, &[0; 500]);
    assert_eq!(rig.next().fwd_cnt, 510);
}

#[test]
fn a_guest_that_exceeds_its_credit_is_reset() {
    let mut rig = Rig::new();
    let (mut link, host) = rig.pair();
    let sent = rig.fill(&mut link);
    rig.send(&link.data(b"!"));
    assert_eq!(rig.step(&mut link), RST);
    assert!(rig.machine.counters[1].last_error().unwrap().contains("credit"));
    assert!(read_to_end(&host) == sent);
}

#[test]
fn a_busy_connection_lets_another_have_its_turn() {
    let mut rig = Rig::new();
    let (mut busy, mut busy_host) = rig.pair();
    let (quiet, mut quiet_host) = rig.pair();
    busy.buf_alloc = u32::MAX;
    rig.send(&busy.packet(CREDIT_UPDATE));
    busy_host.set_nonblocking(true).unwrap();
    let mut flood = || while busy_host.write(&[0; 1 << 16]).is_ok() {};
    flood();
    quiet_host.write_all(b"me too").unwrap();
    let mut others = (0..1000).map(|_| (flood(), rig.next()).1);
    assert!(others.any(|packet| packet.src_port == quiet.host_port));
}

#[test]
fn a_quick_sender_that_waits_for_each_interrupt_gets_each() {
    let mut rig = Machine::new(Via::Mmio).start();
    let (mut link, _host) = rig.pair();
    rig.machine.assert_comes_to_rest();
    let counters = Arc::clone(&rig.machine.counters[1]);
    for _ in 0..100 {
        let before = counters.interrupts.get();
        rig.tx.want_interrupt(true);
        rig.offer(&link.data(b"x"), TX_AREA, &[HEADER_LEN]);
        wait_until(|| counters.interrupts.get() > before);
        rig.tx.wait();
    }
    rig.machine.assert_comes_to_rest();
}

#[test]
fn messages_of_any_length_arrive_whole_between_idle_spells() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    let room = 4096 - HEADER_LEN as usize;
    for len in [1, room - 1, room, room + 1, 3 * room, 100_000, 1] {
        let start = link.received.len();
        host.write_all(&pattern(len)).unwrap();
        rig.run(&mut link, |link| link.received.len() == start + len);
        assert!(link.received[start..] == pattern(len));
        rig.assert_quiet();
    }
}
