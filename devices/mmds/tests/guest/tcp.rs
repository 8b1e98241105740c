//! Connections: how they carry requests, how they end, and how many there may be.

use std::time::Duration;

use serde_json::json;
use turnstile_mmds::testing::{Client, SETTINGS};

use crate::rig::Rig;

const GET: &str = "GET /id HTTP/1.1\r\n\r\n";

fn open_connections(rig: &Rig) -> u64 {
    let counters = rig.store.counters();
    counters.connections_created - counters.connections_destroyed
}

#[test]
fn requests_may_come_in_pieces_and_together_and_responses_may_be_long() {
    let mut rig = Rig::new(SETTINGS);
    let long: String = (0..30_000).map(|number| number.to_string()).collect();
    rig.store.put(json!({ "id": long })).unwrap();
    let stream = rig.connect();
    assert_eq!(rig.send(stream, &GET[..7]), "");
    let response = rig.send(stream, &GET[7..]);
    assert!(response.ends_with(&long));
    assert!(rig.send(stream, &GET.repeat(3)) == response.repeat(3));
}

#[test]
fn a_connection_ends_when_either_side_says_so_and_leaves_no_timer() {
    let mut rig = Rig::new(SETTINGS);
    for request in ["GET /id HTTP/1.0\r\n\r\n", "GET /id HTTP/1.1\r\nConnection: close\r\n\r\n"] {
        let stream = rig.connect();
        assert!(rig.send(stream, request).ends_with("seven"));
        assert!(!rig.client.socket(stream).may_recv());
        rig.client.socket(stream).close();
    }
    let stream = rig.connect();
    rig.client.socket(stream).send_slice(GET.as_bytes()).unwrap();
    rig.client.socket(stream).close();
    rig.exchange();
    assert!(rig.client.read(stream).ends_with(b"seven"));
    assert_eq!((open_connections(&rig), rig.server.deadline(rig.now)), (0, None));
}

#[test]
fn a_lost_response_is_sent_again_at_the_deadline_and_a_silent_guest_is_given_up() {
    let mut rig = Rig::new(SETTINGS);
    let stream = rig.connect();
    rig.client.socket(stream).send_slice(GET.as_bytes()).unwrap();
    rig.server.receive(&rig.client.poll(None)[0], rig.now);
    assert!(rig.server.next_frame(rig.now).unwrap().ends_with(b"seven"));
    assert_eq!(rig.server.next_frame(rig.now), None);
    rig.now = rig.server.deadline(rig.now).unwrap();
    assert!(rig.server.next_frame(rig.now).unwrap().ends_with(b"seven"));
    for _ in 0..20 {
        rig.now = rig.server.deadline(rig.now).unwrap_or(rig.now);
        while rig.server.next_frame(rig.now).is_some() {}
    }
    assert_eq!((open_connections(&rig), rig.server.deadline(rig.now)), (0, None));
}

#[test]
fn a_connection_over_the_limit_waits_until_the_oldest_is_idle() {
    let mut rig = Rig::new(SETTINGS);
    let streams = [(); 33].map(|()| {
        rig.advance(Duration::from_millis(1));
        rig.connect()
    });
    assert!(!rig.client.socket(streams[32]).may_send());
    rig.advance(Duration::from_secs(5));
    rig.exchange();
    assert_eq!(open_connections(&rig), 32);
    for stream in &streams[1..] {
        assert!(rig.send(*stream, GET).ends_with("seven"));
    }
    assert_eq!(rig.send(streams[0], GET), "");
    assert!(!rig.client.socket(streams[0]).is_open());
}

#[test]
fn a_guest_that_has_forgotten_a_connection_can_use_its_port_again() {
    let mut rig = Rig::new(SETTINGS);
    rig.connect();
    rig.client = Client::default();
    assert!(rig.raw(GET).ends_with("seven"));
}

#[test]
fn a_guest_that_knows_the_mac_address_from_before_a_restore_is_served() {
    let mut saved = Rig::new(SETTINGS);
    let stream = saved.connect();
    let mut restored = Rig { client: saved.client, ..Rig::new(SETTINGS) };
    assert_eq!(restored.send(stream, GET), "");
    assert!(!restored.client.socket(stream).is_open());
    assert!(restored.raw(GET).ends_with("seven"));
}

#[test]
fn other_ports_refuse_and_no_packet_can_be_forwarded() {
    const TTL_OFFSET: usize = 22;
    let mut rig = Rig::new(SETTINGS);
    rig.connect();
    let [http, other] = [80, 81].map(|port| rig.client.connect(port));
    let frames = rig.exchange();
    assert!(rig.client.socket(http).may_send() && !rig.client.socket(other).is_open());
    assert_eq!(frames.iter().map(|frame| frame[TTL_OFFSET]).collect::<Vec<_>>(), [1, 1]);
}

#[test]
fn a_segment_from_the_far_side_of_the_sequence_space_is_dropped() {
    const SEQUENCE_OFFSET: usize = 38;
    const WINDOW: u32 = 4096;
    let mut rig = Rig::new(SETTINGS);
    let stream = rig.connect();
    // The FIN takes the next sequence number past the end of the window.
    rig.client.socket(stream).send_slice(&[b'a'; WINDOW as usize]).unwrap();
    rig.client.socket(stream).close();
    let mut frames = rig.client.poll(None);
    for frame in &frames {
        rig.server.receive(frame, rig.now);
    }
    let sequence = frames[0][SEQUENCE_OFFSET..].first_chunk_mut().unwrap();
    *sequence = u32::from_be_bytes(*sequence).wrapping_add(WINDOW + (1 << 31)).to_be_bytes();
    rig.server.receive(&frames[0], rig.now);
    assert_eq!(rig.store.counters().rx_accepted_err, 1);
}
