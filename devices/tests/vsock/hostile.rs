//! Whatever a guest sends, the device answers, drops it or asks for a reset.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use turnstile_devices::testing::{Buffer, Guest, Via, wait_until};
use vm_memory::GuestAddress;

use crate::rig::*;

fn assert_works(rig: &mut Rig) {
    let (mut link, host) = rig.pair();
    rig.write(&mut link, b"alive");
    assert_eq!(read(&host, 5), b"alive");
    assert!(!rig.machine.guest.needs_reset());
}

/// Mostly plausible, so that the checks behind the first one are reached too.
fn packet() -> impl Strategy<Value = Packet> {
    let number = || prop_oneof![3 => 0..300_u32, 1 => u32::MAX - 9.., 1 => any::<u32>()];
    let cid = |right: u64| prop_oneof![20 => Just(right), 1 => any::<u64>()];
    let addresses = (cid(GUEST_CID.into()), cid(2), 1..3_u32, 51..54_u32);
    let kind = prop_oneof![20 => Just(1), 1 => any::<u16>()];
    let op = prop_oneof![2 => Just(REQUEST), 3 => Just(RW), 5 => 0..9_u16];
    let payload = (0..200_u32, prop::option::weighted(0.1, number()));
    (addresses, (kind, op, 0..8_u32), (number(), number()), payload).prop_map(
        |(addresses, (kind, op, flags), (buf_alloc, fwd_cnt), (len, lie))| {
            let (src_cid, dst_cid, src_port, dst_port) = addresses;
            let base = GuestSocket::new(src_port, dst_port).packet(op);
            let data = pattern(len as usize);
            let len = lie.unwrap_or(len);
            Packet { src_cid, dst_cid, len, kind, flags, buf_alloc, fwd_cnt, data, ..base }
        },
    )
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_packets_harm_another_connection(packets in vec((packet(), 0..=HEADER_LEN), 1..60)) {
        let mut rig = Rig::new();
        let (mut bystander, host) = rig.pair();
        let _listener = rig.machine.listen(52);
        let talker = rig.machine.local_listeners.expect_on(53).unwrap();
        std::io::Write::write_all(&mut &talker, &pattern(5000)).unwrap();
        for (packet, cut) in &packets {
            rig.offer(packet, TX_AREA, &[*cut]);
            rig.tx.wait();
            while let Some(answer) = rig.poll() {
                prop_assert_ne!(answer.dst_port, bystander.port);
            }
        }
        rig.write(&mut bystander, b"unharmed");
        prop_assert_eq!(read(&host, 8), b"unharmed");
        prop_assert!(!rig.machine.guest.needs_reset());
    }
}

#[test]
fn a_packet_that_breaks_the_protocol_costs_its_connection() {
    let ways: [fn(Packet) -> Packet; 6] = [
        |data| Packet { kind: 2, ..data },
        |data| Packet { op: 99, ..data },
        |data| Packet { op: REQUEST, ..data },
        |data| Packet { op: RESPONSE, ..data },
        |data| Packet { len: 5, ..data },
        |data| Packet { len: u32::MAX, ..data },
    ];
    let mut rig = Rig::new();
    for (errors, spoil) in (1..).zip(ways) {
        let (mut link, host) = rig.pair();
        rig.send(&spoil(link.data(b"data")));
        assert_eq!((rig.step(&mut link), read_to_end(&host)), (RST, Vec::new()));
        assert_eq!(rig.machine.counters[1].errors.get(), errors);
    }
}

#[test]
fn packets_that_cannot_be_answered_are_dropped() {
    let mut rig = Rig::new();
    let request = GuestSocket::new(1000, 52).packet(REQUEST);
    rig.send(&Packet { src_cid: 8, ..request.clone() });
    rig.send(&Packet { dst_cid: 2 | 1 << 32, ..request.clone() });
    rig.send(&Packet { op: RST, ..request });
    let outside = GuestAddress(Guest::MEMORY_BYTES.into());
    for (address, len) in [(TX_AREA, 43), (outside, 44), (GuestAddress(Guest::WINDOW), 44)] {
        rig.tx.submit(&[Buffer::readable(address, len)]);
        rig.tx.wait();
    }
    rig.assert_quiet();
    assert_eq!(rig.machine.counters[1].errors.get(), 5);
}

#[test]
fn a_guest_that_takes_no_answers_is_made_to_wait_and_loses_none() {
    let mut rig = Machine::new(Via::Pci).start_with(&[]);
    let stray = GuestSocket::new(1000, 52).packet(RW);
    for _ in 0..1024 {
        rig.send(&stray);
    }
    rig.offer(&stray, TX_AREA, &[]);
    rig.machine.assert_comes_to_rest();
    assert_eq!(rig.tx.poll(), None);

    rig.framing = vec![4096];
    rig.post(RX_AREA);
    assert!((0..1025).all(|_| rig.next().op == RST));
    assert_works(&mut rig);
}

#[test]
fn a_broken_ring_closes_the_connections_and_a_reset_mends_it() {
    let mut rig = Rig::new();
    let (_link, host) = rig.pair();
    rig.tx.submit(&[Buffer::writable(TX_AREA, 44), Buffer::readable(TX_AREA, 44)]);
    assert_eq!(read_to_end(&host), b"");
    assert!(rig.machine.guest.needs_reset());
    assert!(rig.machine.counters[1].last_error().unwrap().contains("readable"));
    assert_works(&mut rig.machine.start());
}

#[test]
fn a_receive_buffer_with_no_room_needs_a_reset() {
    let mut rig = Machine::new(Via::Mmio).start_with(&[HEADER_LEN]);
    rig.offer(&GuestSocket::new(1000, 52).packet(REQUEST), TX_AREA, &[]);
    wait_until(|| rig.machine.guest.needs_reset());
    assert!(rig.machine.counters[0].last_error().unwrap().contains("receive buffer"));
    assert_works(&mut rig.machine.start());
}
