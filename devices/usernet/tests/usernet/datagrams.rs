//! UDP, pings and DHCP.

use std::io::ErrorKind;

use turnstile_usernet::Framing;

use crate::namespace::sh;
use crate::site::*;

#[test]
fn datagrams_of_any_size_pass_both_ways() {
    for framing in [Framing::Virtio, Framing::Ethernet] {
        let site = Site::with_framing(framing);
        let _running = site.start("");
        for address in PUBLIC {
            let server = site.world.run(|| udp(&format!("{address}:7")));
            let guest = site.udp_to(address, 7);
            let mut buffer = vec![0; 1 << 16];
            for len in [0, 1, 1473, 65_000] {
                let data: Vec<u8> = (0..=250).cycle().take(len).collect();
                guest.send(&data).unwrap();
                let (received, sender) = server.recv_from(&mut buffer).unwrap();
                server.send_to(&buffer[..received], sender).unwrap();
                let received = guest.recv(&mut buffer).unwrap();
                assert!(buffer[..received] == data);
            }
            drop(server);
            guest.send(b"gone?").unwrap();
            assert_eq!(guest.recv(&mut buffer).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
    }
}

#[test]
fn idle_flows_make_room_and_a_busy_one_keeps_its_port() {
    let site = Site::new();
    let running = site.start("");
    let server = site.world.run(|| udp("[::]:7"));
    let busy = site.udp_to(PUBLIC[0], 7);
    let sender = |socket: &std::net::UdpSocket| {
        socket.send_to(b"x", (PUBLIC[0], 7)).unwrap();
        server.recv_from(&mut [0]).unwrap().1
    };
    let first = sender(&busy);
    let before = running.descriptors();
    site.guest.run(|| {
        for port in 2000..5000 {
            sender(&udp(&format!("0.0.0.0:{port}")));
            assert_eq!(sender(&busy), first);
        }
    });
    assert_eq!(running.descriptors(), before - 1 + 2048);
}

#[test]
fn the_gateway_answers_pings_and_others_do_where_the_host_allows() {
    let site = Site::with_framing(Framing::Ethernet);
    let _running = site.start("");
    let ping = |address: &str| {
        let address = address.trim_matches(['[', ']']);
        site.guest.run(|| sh(&format!("command -v ping; ping -nc1 -s 3000 {address} || true")))
    };
    for address in GATEWAY {
        assert!(ping(address).contains(" 1 received"));
    }
    for address in PUBLIC {
        assert!(ping(address).contains("+1 errors"));
    }
    sh("echo 0 65534 >/proc/sys/net/ipv4/ping_group_range");
    for address in PUBLIC {
        assert!(ping(address).contains(" 1 received"));
    }
    for address in PRIVATE {
        assert!(ping(address).contains("+1 errors"));
    }
}

#[test]
fn a_dhcp_client_gets_the_fixed_addresses() {
    let site = Site::new();
    let _running = site.start("");
    let script = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let script = script.display();
    let lease = site.guest.run(|| {
        sh(&format!(
            "printf '#!/bin/sh\\necho $1 $ip/$mask $router $dns $mtu\\n' >{script}; chmod +x {script}
            ip -4 addr flush eth0; busybox udhcpc -fqn -i eth0 -s {script}"
        ))
    });
    assert!(lease.contains("bound 10.0.2.15/24 10.0.2.2 10.0.2.3 65520"), "{lease}");
}
