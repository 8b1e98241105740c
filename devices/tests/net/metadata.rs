//! The metadata service, between the guest and the tap.

use std::num::NonZeroU64;
use std::time::Duration;

use serde_json::json;
use turnstile_devices::rate_limit::{Limits, Rate};
use turnstile_devices::testing::{Buffer, Via, wait_until};
use turnstile_devices::virtio::VirtioDevice;
use turnstile_devices::virtio::net::{Net, Pairs, Tap};
use turnstile_mmds::Store;
use turnstile_mmds::testing::{Client, SETTINGS};
use vm_memory::{Address, Bytes};

use super::rig::*;
use crate::support::assert_comes_to_rest;

const DESTINATION: usize = 30;

/// Two pairs of queues, and a document that is one string.
fn with_metadata(text: &str) -> (NetRig, Store) {
    enter_namespace();
    ip("tuntap add tap0 mode tap multi_queue");
    let mut rig = NetRig::on(Tap::open("tap0", Pairs::Exactly(2)).unwrap(), Via::Pci, |_| {});
    let store = Store::new(1 << 16);
    store.put(json!(text)).unwrap();
    let serve = |net: &mut Net| net.serve_metadata(store.clone(), SETTINGS).unwrap();
    rig.guest.handle.update(serve).unwrap();
    rig.start::<5>(&[]);
    (rig, store)
}

fn plain(bytes: Vec<u8>) -> Frame {
    Frame { header: [0; 10], bytes }
}

fn for_the_service() -> Frame {
    let mut frame = Frame::new(1, 5000);
    frame.bytes[DESTINATION..][..4].copy_from_slice(&SETTINGS.address.octets());
    frame
}

fn arp_request() -> Frame {
    let mut client = Client::default();
    client.connect(80);
    plain(client.poll(None).remove(0))
}

/// Sends the frame in three descriptors, with a seam inside the destination address.
fn transmit_split(rig: &mut NetRig, frame: &Frame) {
    let len = rig.stage(frame);
    let part =
        |start: u32, end| Buffer::readable(OUTGOING.unchecked_add(start.into()), end - start);
    rig.queues[TRANSMIT].submit(&[part(0, 5), part(5, 44), part(44, len)]);
    rig.queues[TRANSMIT].wait();
}

#[test]
fn a_request_on_either_queue_is_answered_on_the_first_even_across_pauses() {
    let text = "metadata ".repeat(500);
    let (mut rig, _) = with_metadata(&text);
    let mut client = Client::default();
    rig.post(RECEIVE, 100, 1000);
    for queue in [TRANSMIT, TRANSMIT + 2] {
        let stream = client.connect(80);
        let mut request = Some(b"GET / HTTP/1.1\r\n\r\n");
        let mut response = Vec::new();
        let mut outgoing = client.poll(None);
        while !response.ends_with(text.as_bytes()) {
            for bytes in outgoing {
                rig.transmit(queue, &plain(bytes));
            }
            if queue == TRANSMIT {
                rig.guest.handle.suspend().unwrap();
                rig.guest.handle.resume().unwrap();
            }
            outgoing = client.poll(Some(&rig.receive().0.bytes));
            if let Some(request) = request.take_if(|_| client.socket(stream).may_send()) {
                client.socket(stream).send_slice(request).unwrap();
                outgoing.extend(client.poll(None));
            }
            response.extend(client.read(stream));
        }
        for bytes in outgoing {
            rig.transmit(queue, &plain(bytes));
        }
    }
    assert_eq!([1, 3].map(|queue| rig.counters[queue].bytes_written.get()), [0, 0]);
    assert_comes_to_rest(&rig.threads);
}

#[test]
fn an_answer_waits_for_a_buffer_but_not_for_the_next_driver() {
    let (mut rig, store) = with_metadata("");
    rig.transmit(TRANSMIT, &arp_request());
    assert_comes_to_rest(&rig.threads);
    rig.post(RECEIVE, 1, 2048);
    assert_eq!(rig.receive().0.bytes[28..32], SETTINGS.address.octets());

    rig.transmit(TRANSMIT, &arp_request());
    rig.start::<5>(&[]);
    rig.assert_works();
    assert_eq!(store.counters().tx_frames, 1);
}

#[test]
fn an_answer_that_the_guest_ignores_is_repeated() {
    let (mut rig, _) = with_metadata("");
    let mut client = Client::default();
    client.connect(80);
    rig.post(RECEIVE, 3, 2048);
    rig.transmit(TRANSMIT, &plain(client.poll(None).remove(0)));
    let syn = client.poll(Some(&rig.receive().0.bytes)).remove(0);
    rig.transmit(TRANSMIT, &plain(syn));
    assert_eq!(rig.receive(), rig.receive());
}

#[test]
fn no_disguise_gets_a_frame_for_the_service_to_the_tap() {
    let (mut rig, store) = with_metadata("");
    let mut tagged = for_the_service();
    tagged.bytes.splice(12..12, [0x81, 0, 0, 0]);
    for frame in [for_the_service(), for_the_service().unsegmented(), tagged] {
        transmit_split(&mut rig, &frame);
    }
    let counters = store.counters();
    assert_eq!((counters.rx_accepted, counters.rx_count), (3, 2));

    let checksum_in_address = [1, 0, 0, 0, 0, 0, 26, 0, 6, 0];
    rig.transmit(TRANSMIT, &Frame { header: checksum_in_address, ..Frame::new(1, 100) });
    assert!(rig.counters[TRANSMIT].last_error().unwrap().contains("overwrite its destination"));

    for frame in [Frame::new(1, 54), Frame::new(2, 5000).unsegmented()] {
        transmit_split(&mut rig, &frame);
        let received = rig.wire.receive();
        assert_eq!((received.offloads(), &received.bytes), (frame.offloads(), &frame.bytes));
    }
}

#[test]
fn a_frame_that_changes_while_it_waits_keeps_its_destination() {
    let (mut rig, _) = with_metadata("");
    let mut limiters = Vec::new();
    rig.guest.handle.update(|net: &mut Net| limiters = net.limiters()).unwrap();
    let (_, limiter) = &limiters[TRANSMIT];
    let daily = Rate::new(NonZeroU64::MIN, Duration::from_hours(24));
    limiter.set(Limits { bytes: Some(daily), operations: None });
    // The service's frames are not held back.
    rig.transmit(TRANSMIT, &arp_request());

    let frame = Frame::new(1, 100);
    let len = rig.stage(&frame);
    rig.queues[TRANSMIT].submit(&[Buffer::readable(OUTGOING, len)]);
    wait_until(|| rig.counters[TRANSMIT].throttled.get() == 1);
    let destination = OUTGOING.unchecked_add(12 + DESTINATION as u64);
    rig.guest.memory.write_slice(&SETTINGS.address.octets(), destination).unwrap();
    limiter.set(Limits::default());
    assert_eq!(rig.wire.receive(), frame);
}
