//! What Linux does rarely or never, and what takes minutes, with made-up frames and a moved clock.

use std::io::{Read, Write};
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smoltcp::wire::TcpControl;
use turnstile_usernet::testing::{Rig, fuzz};

use crate::site::{TIMEOUT, read_until_reset, wait_until};

const MINUTE: Duration = Duration::from_secs(60);

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_stack_stands_any_guest(input in vec(any::<u8>(), 0..2000)) {
        fuzz(&input);
    }
}

#[test]
fn a_client_of_a_silent_guest_is_reset_in_the_end() {
    let mut rig = Rig::default();
    let client = rig.client();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    wait_until("the client is accepted", || {
        rig.advance(Duration::ZERO);
        rig.timeout().is_some()
    });
    for _ in 0..30 {
        rig.advance(Duration::from_secs(1));
    }
    assert_eq!(read_until_reset(&client), b"");
    assert_eq!(rig.timeout(), None);
}

#[test]
fn a_guest_that_reads_no_frames_gets_no_retransmissions_until_it_does() {
    let mut rig = Rig::default();
    let (_, mut peer) = rig.connect(1);
    peer.write_all(b"data").unwrap();
    wait_until("the data is sent", || {
        rig.advance(Duration::ZERO);
        rig.timeout().is_some()
    });
    rig.advance(60 * MINUTE);
    assert_eq!(rig.timeout(), None);
    assert_eq!(rig.segments().len(), 1);
    rig.advance(Duration::ZERO);
    assert!(matches!(rig.segments()[..], [(_, 4)]));
}

#[test]
fn data_that_the_guest_dropped_behind_a_closed_window_is_sent_again() {
    let mut rig = Rig::default();
    let (mut stream, mut peer) = rig.connect(1);
    peer.write_all(b"0123456789").unwrap();
    wait_until("the data is sent", || {
        rig.advance(Duration::ZERO);
        !rig.segments().is_empty()
    });
    stream.ack += 4;
    for window in [0, 1000] {
        stream.window = window;
        rig.send(&stream, TcpControl::None, &[]);
    }
    let [(segment, len)] = rig.segments()[..] else { panic!("expected one segment") };
    assert_eq!((segment.seq_number, len), (stream.ack, 6));
}

#[test]
fn data_behind_a_gap_survives_a_long_wait() {
    let mut rig = Rig::default();
    let (mut stream, mut peer) = rig.connect(1);
    let start = stream.sequence;
    for (offset, data) in [(0, b"a"), (2, b"c"), (1, b"b")] {
        stream.sequence = start + offset;
        rig.send(&stream, TcpControl::None, data);
        rig.advance(MINUTE);
    }
    let mut data = [0; 3];
    peer.read_exact(&mut data).unwrap();
    assert_eq!(&data, b"abc");
}

#[test]
fn a_half_closed_connection_that_the_guest_has_forgotten_is_found_out() {
    let mut rig = Rig::default();
    let (mut stream, _peer) = rig.connect(1);
    rig.send(&stream, TcpControl::Fin, &[]);
    rig.segments();
    rig.advance(2 * MINUTE);
    let [(probe, 1)] = rig.segments()[..] else { panic!("expected a probe") };
    stream.sequence = probe.ack_number.unwrap();
    rig.send(&stream, TcpControl::Rst, &[]);
    assert_eq!(rig.timeout(), None);
}

#[test]
fn window_probes_stop_once_the_guest_has_taken_everything() {
    let mut rig = Rig::default();
    let (mut stream, mut peer) = rig.connect(1);
    stream.window = 0;
    rig.send(&stream, TcpControl::None, &[]);
    peer.write_all(b"x").unwrap();
    peer.shutdown(std::net::Shutdown::Write).unwrap();
    wait_until("a probe carries the byte and the FIN", || {
        rig.advance(MINUTE);
        rig.segments().iter().any(|(probe, _)| probe.control == TcpControl::Fin)
    });
    stream.ack += 2;
    rig.send(&stream, TcpControl::None, &[]);
    rig.advance(2 * MINUTE);
    assert_eq!((rig.segments().len(), rig.timeout()), (0, None));
}
