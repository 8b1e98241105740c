//! The DNS address, and the host's name servers behind it.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};

use crate::site::*;

const DNS: [&str; 2] = ["10.0.2.3", "[fd74:7572:6e73::3]"];
const SERVFAIL: u8 = 2;
const NXDOMAIN: u8 = 3;

fn query(id: u8) -> Vec<u8> {
    [&[0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], b"\x01a\x04test\0\0\x01\0\x01"].concat()
}

/// Answers one query with `code` and no record.
fn answer(server: &UdpSocket, code: u8) {
    let mut message = [0; 512];
    let (len, asker) = server.recv_from(&mut message).unwrap();
    message[2..4].copy_from_slice(&[0x81, 0x80 | code]);
    server.send_to(&message[..len], asker).unwrap();
}

/// The ID and the code of the next answer.
fn receive(guest: &UdpSocket) -> (u8, u8) {
    let mut message = [0; 512];
    guest.recv(&mut message).unwrap();
    (message[1], message[3] & 0xf)
}

#[test]
fn a_stub_on_loopback_answers_whatever_the_rules() {
    let site = Site::new();
    site.set_resolv_conf("nameserver 127.0.0.53\nsearch lan.test\n");
    assert_eq!(turnstile_usernet::guest_resolv_conf(), "nameserver 10.0.2.3\nsearch lan.test\n");
    let stub = udp("127.0.0.53:53");
    let tcp_stub = TcpListener::bind("127.0.0.53:53").unwrap();
    let running = site.start("10.1.0.2:80");
    let idle = running.descriptors();
    for address in DNS {
        let guest = site.udp_to(address, 53);
        for id in [1, 2] {
            guest.send(&query(id)).unwrap();
        }
        for id in [1, 2] {
            answer(&stub, 0);
            assert_eq!(receive(&guest), (id, 0));
        }
        wait_until("the answered flow is closed", || running.descriptors() == idle);
    }
    for address in DNS {
        say(&site.connect(address, 53).unwrap(), &accept(&tcp_stub));
    }
}

#[test]
fn servers_that_refuse_fail_or_are_silent_are_passed_over() {
    let site = Site::new();
    site.set_resolv_conf("nameserver 127.0.0.2\nnameserver 127.0.0.3\nnameserver fd00::2\n");
    let second = udp("127.0.0.3:53");
    let (third, tcp_third) = site.world.run(|| (udp("[fd00::2]:53"), listen(53)));
    let _running = site.start("");
    let guest = site.udp_to(DNS[0], 53);
    guest.send(&query(1)).unwrap();
    answer(&second, NXDOMAIN);
    assert_eq!(receive(&guest), (1, NXDOMAIN));
    guest.send(&query(2)).unwrap();
    answer(&second, SERVFAIL);
    answer(&third, 0);
    assert_eq!(receive(&guest), (2, 0));
    guest.send(&query(3)).unwrap();
    answer(&third, SERVFAIL);
    assert_eq!(receive(&guest), (3, SERVFAIL));
    say(&site.connect(DNS[0], 53).unwrap(), &accept(&tcp_third));
}

#[test]
fn with_no_server_named_loopback_is_asked() {
    let site = Site::new();
    let _running = site.start("");
    let guest = site.udp_to(DNS[0], 53);
    guest.send(&query(1)).unwrap();
    assert_eq!(guest.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    let server = udp("127.0.0.1:53");
    guest.send(&query(2)).unwrap();
    answer(&server, 0);
    assert_eq!(receive(&guest), (2, 0));
}
