//! Published ports.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener};

use turnstile_usernet::GATEWAYS;

use crate::namespace::sh;
use crate::site::*;

#[test]
fn a_client_is_reset_until_the_guest_listens_and_may_then_half_close() {
    let site = Site::new();
    let _running = site.start("-p 8080:80");
    match connect("127.0.0.1", 8080) {
        Ok(early) => assert_eq!(read_until_reset(&early), b""),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
    let server = site.guest.run(|| listen(80));
    let client = connect("127.0.0.1", 8080).unwrap();
    write_pattern(&client, 1000);
    let guest = accept(&server);
    read_pattern(&guest, 1000);
    transfer(&guest, &client, 3_000_000);
    let from_outside = site.world.run(|| connect(HOST_PUBLIC[0], 8080));
    assert_eq!(from_outside.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_guest_sees_and_answers_clients_at_addresses_that_are_closed_to_it() {
    let site = Site::new();
    site.world.run(|| sh("ip route add 11.0.0.1 dev wan src 10.1.0.2"));
    let _running = site.start("-p 0.0.0.0:8080:80 [::]:8080:80");
    let server = site.guest.run(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let check = |client: std::net::TcpStream, seen_as: IpAddr| {
        let guest = accept(&server);
        assert_eq!(guest.peer_addr().unwrap().ip(), seen_as);
        say(&guest, &client);
    };
    check(connect("127.0.0.1", 8080).unwrap(), GATEWAYS[0]);
    check(connect("[::1]", 8080).unwrap(), GATEWAYS[0]);
    check(site.world.run(|| connect(HOST_PUBLIC[0], 8080).unwrap()), PRIVATE[0].parse().unwrap());
}

#[test]
fn each_udp_client_of_a_range_gets_its_own_answers() {
    let site = Site::new();
    let _running = site.start("-p 7000-7299:1000-1299/udp");
    let server = site.guest.run(|| udp("0.0.0.0:1299"));
    let clients = [(); 2].map(|()| udp("127.0.0.1:0"));
    for _ in 0..2 {
        for (number, client) in (0..).zip(&clients) {
            let mut byte = [number];
            client.send_to(&byte, "127.0.0.1:7299").unwrap();
            let (_, sender) = server.recv_from(&mut byte).unwrap();
            server.send_to(&[byte[0] + 10], sender).unwrap();
            assert_eq!(
                (client.recv_from(&mut byte).unwrap().1.port(), byte),
                (7299, [number + 10])
            );
        }
    }
}

#[test]
fn a_port_that_cannot_be_had_is_refused_with_its_cause_and_frees_the_others() {
    let site = Site::new();
    let _taken = (listen(8081), udp("127.0.0.1:8081"));
    for (value, cause, fix) in [
        ("80:80", "no right to bind port 80", "ip_unprivileged_port_start"),
        ("8081:80", "port 8081 of 127.0.0.1 is in use", "ss -tlnp"),
        ("8080-8081:80-81/udp", "port 8081 of 127.0.0.1 is in use", "ss -ulnp"),
        ("10.1.0.2:8082:80", "not an address of this host", "0.0.0.0"),
    ] {
        let error = site.try_start(&format!("-p 9000:80 {value}")).err().unwrap();
        wait_until_free(9000);
        let text = error.to_string();
        assert!(error.is_configuration(), "{text}");
        assert!([&format!("-p {value}:"), cause, fix].iter().all(|it| text.contains(it)), "{text}");
    }
}
