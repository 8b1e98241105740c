//! What the guest reaches. Every address here has a server of the test's behind it.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::os::fd::AsFd;

use smoltcp::wire::{IpProtocol, IpRepr};
use turnstile_sys::{is_readable, wait_readable};
use turnstile_usernet::{Framing, GUEST_ADDRESSES, Network, Options};

use crate::site::*;

const LINK_LOCAL: &str = "169.254.7.7";
const TRANSLATED_PRIVATE: [&str; 2] = ["[64:ff9b::a01:2]", "[2002:a01:2::2]"];

fn addresses() -> Vec<&'static str> {
    [PUBLIC, PRIVATE, TRANSLATED_PRIVATE, GATEWAY, HOST_PUBLIC, [HOST_SECONDARY, LINK_LOCAL]]
        .concat()
}

/// The addresses on which the guest reaches `port` under `rules`. TCP and UDP must agree.
fn reached(site: &Site, rules: &str, port: u16) -> Vec<&'static str> {
    let _running = site.start(rules);
    let bind = || (listen(port), udp(&format!("[::]:{port}")));
    let servers = [bind(), site.world.run(bind)];
    let is_reached = |address: &&str| {
        let guest = site.udp_to(address, port);
        guest.send(b"x").unwrap();
        let sockets = [&guest, &servers[0].1, &servers[1].1];
        let ready = wait_readable(sockets.map(UdpSocket::as_fd), Some(TIMEOUT)).unwrap();
        let index = ready.iter().position(|is_ready| *is_ready).unwrap();
        let by_udp = sockets[index].recv(&mut [0]).is_ok();
        match site.connect(address, port) {
            Ok(stream) => say(&stream, &accept(&servers[index - 1].0)),
            Err(error) => {
                assert!(!by_udp && error.kind() != ErrorKind::TimedOut, "{address}: {error}")
            }
        }
        by_udp
    };
    let reached = addresses().into_iter().filter(is_reached).collect();
    assert!(servers.iter().all(|(tcp, udp)| !is_readable(tcp) && !is_readable(udp)));
    reached
}

#[test]
fn only_public_addresses_of_others_are_open_by_default_or_to_a_wide_rule() {
    let site = Site::new();
    assert_eq!(reached(&site, "", 81), PUBLIC);
    assert_eq!(reached(&site, "0.0.0.0/0 ::/0", 82), PUBLIC);
}

#[test]
fn rules_open_what_they_name_and_nothing_else() {
    let site = Site::new();
    assert_eq!(reached(&site, "[fd00::/8]:81 169.254.0.0/16", 81), [PRIVATE[1], LINK_LOCAL]);
    assert_eq!(reached(&site, "[fd00::/8]:81 11.0.0.0/24", 82), [PUBLIC[0]]);
    assert_eq!(reached(&site, "10.0.0.0/8", 83), [&PRIVATE[..1], &TRANSLATED_PRIVATE].concat());
    assert_eq!(reached(&site, "127.0.0.1:84 ::1", 84), GATEWAY);
    assert_eq!(
        reached(&site, "10.0.2.2 11.0.0.1 2a00::1", 85),
        [&GATEWAY[..1], &HOST_PUBLIC].concat()
    );
}

/// Linux would not send these, so the test writes the frames.
#[test]
fn other_spellings_of_loopback_are_forbidden() {
    let _site = Site::new();
    let server = udp("[::]:7");
    let (_network, link) = Network::start(&Options::default(), Framing::Ethernet).unwrap();
    for text in ["127.0.0.1", "0.0.0.0", "::", "::1", "::ffff:127.0.0.1", "::ffff:11.0.0.1"] {
        let address: std::net::IpAddr = text.parse().unwrap();
        let guest = GUEST_ADDRESSES[usize::from(address.is_ipv6())].0;
        let header = IpRepr::new(guest.into(), address.into(), IpProtocol::Udp, 8, 64);
        let mut packet = vec![0; header.header_len()];
        header.emit(&mut packet, &Default::default());
        // Each EtherType, with ICMP's "administratively prohibited".
        let (ether_type, prohibited) =
            if address.is_ipv4() { ([8, 0], [3, 13]) } else { ([0x86, 0xdd], [1, 1]) };
        let frame = [&[2; 12][..], &ether_type, &packet, &[0, 9, 0, 7, 0, 8, 0, 0]].concat();
        rustix::io::write(&link, &frame).unwrap();
        wait_readable([link.as_fd()], Some(TIMEOUT)).unwrap();
        let mut answer = [0; 200];
        rustix::io::read(&link, &mut answer).expect(text);
        assert_eq!(answer[14 + header.header_len()..][..2], prohibited, "{text}");
    }
    assert!(!is_readable(&server));
}
