//! Which frames are the service's, and how many wait for the guest.

use std::net::Ipv4Addr;

use turnstile_mmds::testing::SETTINGS;
use turnstile_mmds::{Route, Server, Settings, Store, route};

use crate::rig::Rig;

/// The client's ARP request, and its SYN.
fn first_frames() -> [Vec<u8>; 2] {
    let mut rig = Rig::new(SETTINGS);
    rig.client.connect(80);
    let arp = rig.client.poll(None).remove(0);
    rig.server.receive(&arp, rig.now);
    let syn = rig.client.poll(rig.server.next_frame(rig.now).as_deref()).remove(0);
    [arp, syn]
}

#[test]
fn no_vlan_tag_hides_the_destination() {
    let other = Ipv4Addr::new(192, 0, 2, 9);
    for (mut frame, end) in first_frames().into_iter().zip([42, 34]) {
        assert_eq!(route(&frame[..end - 1], other), Route::Unknown);
        for tags in 0..20 {
            let inspected = end + 4 * tags;
            let expected = match inspected {
                ..=64 => [Route::Service, Route::Tap { inspected }],
                _ => [Route::Unknown; 2],
            };
            assert_eq!([SETTINGS.address, other].map(|address| route(&frame, address)), expected);
            frame.splice(12..12, if tags % 2 == 0 { [0x81, 0, 0, 0] } else { [0x88, 0xa8, 0, 0] });
        }
    }
}

#[test]
fn few_frames_wait_for_a_guest_that_takes_none() {
    let [arp, _] = first_frames();
    let mut rig = Rig::new(SETTINGS);
    for _ in 0..1000 {
        rig.server.receive(&arp, rig.now);
    }
    assert_eq!(std::iter::from_fn(|| rig.server.next_frame(rig.now)).count(), 64);
    let counters = rig.store.counters();
    assert_eq!((counters.rx_accepted, counters.tx_errors, counters.tx_bytes), (1000, 936, 64 * 42));
}

#[test]
fn an_address_that_no_host_can_have_is_refused() {
    for address in [Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST, Ipv4Addr::new(224, 0, 0, 1)] {
        assert!(Server::new(Store::new(0), Settings { address, ..SETTINGS }).is_err());
    }
}
