//! Connections that the guest opens.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt;
use turnstile_usernet::Framing;

use crate::namespace::sh;
use crate::site::*;

#[test]
fn either_side_may_half_close_and_the_other_direction_drains() {
    for framing in [Framing::Virtio, Framing::Ethernet] {
        let site = Site::with_framing(framing);
        let running = site.start("");
        let idle = running.descriptors();
        for address in PUBLIC {
            let (guest, server) = site.pair(address);
            transfer(&guest, &server, 5_000_000);
            transfer(&server, &guest, 5_000_000);
            let (guest, server) = site.pair(address);
            transfer(&server, &guest, 1);
            transfer(&guest, &server, 100_000);
        }
        wait_until("the connections are closed", || running.descriptors() == idle);
    }
}

#[test]
fn both_directions_flow_at_once_through_readers_that_start_late() {
    let site = Site::new();
    let _running = site.start("");
    let (guest, server) = site.pair(PUBLIC[0]);
    thread::scope(|scope| {
        for end in [&guest, &server] {
            scope.spawn(move || write_pattern(end, 30_000_000));
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(1500));
                read_pattern(end, 30_000_000);
            });
        }
    });
}

#[test]
fn a_reset_stays_a_reset_and_follows_the_data() {
    let site = Site::new();
    let _running = site.start("");
    for is_from_guest in [true, false] {
        let (guest, server) = site.pair(PUBLIC[0]);
        let (mut from, to) = if is_from_guest { (guest, server) } else { (server, guest) };
        from.set_nodelay(true).unwrap();
        from.write_all(b"last words").unwrap();
        sockopt::set_socket_linger(&from, Some(Duration::ZERO)).unwrap();
        drop(from);
        assert_eq!(read_until_reset(&to), b"last words");
    }
}

#[test]
fn a_guest_that_only_writes_learns_that_its_peer_has_gone() {
    let site = Site::new();
    let _running = site.start("");
    let (mut guest, server) = site.pair(PUBLIC[0]);
    drop(server);
    let error = std::io::copy(&mut std::io::repeat(0), &mut guest).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");
}

#[test]
fn a_refusal_fails_in_the_guest() {
    let site = Site::new();
    let _running = site.start("");
    for address in PUBLIC {
        assert_eq!(site.connect(address, 80).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn without_a_route_or_ipv6_ports_are_published_and_connections_out_fail() {
    let site = Site::new();
    sh("ip link del wan; echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    let _running = site.start("-p 8080:80");
    for address in PUBLIC {
        assert_ne!(site.connect(address, 80).unwrap_err().kind(), ErrorKind::TimedOut);
        let socket = site.udp_to(address, 80);
        socket.send(b"anyone?").unwrap();
        assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    let server = site.guest.run(|| listen(80));
    say(&connect("127.0.0.1", 8080).unwrap(), &accept(&server));
}

#[test]
fn a_thousand_connections_work_and_give_their_memory_back_when_idle() {
    let site = Site::new();
    let running = site.start("");
    let server = site.world.run(|| listen(80));
    let pairs: Vec<_> = site.guest.run(|| {
        (0..1000).map(|index| (connect(PUBLIC[index % 2], 80).unwrap(), accept(&server))).collect()
    });
    let mut data = vec![0; 50_000];
    for (guest, _) in &pairs {
        (&*guest).write_all(&data).unwrap();
    }
    for (guest, server) in &pairs {
        std::io::Read::read_exact(&mut &*server, &mut data).unwrap();
        say(server, guest);
    }
    // A buffer that stayed resident would hold all that has passed through it.
    let moved_kib = (pairs.len() * data.len() / 1024) as u64;
    wait_until("the buffers are released", || running.status("RssAnon") < moved_kib / 4);
    running.wait_until_asleep_for(Duration::from_millis(1200));
    say(&pairs[0].0, &pairs[0].1);
}

#[test]
fn a_paused_guest_costs_nothing_and_loses_nothing() {
    let site = Site::new();
    let running = site.start("");
    let pairs = [PUBLIC[0]; 40].map(|address| site.pair(address));
    let pause = running.relay.pause();
    thread::scope(|scope| {
        for (guest, server) in &pairs {
            scope.spawn(|| transfer(server, guest, 1_000_000));
        }
        running.wait_until_asleep_for(Duration::from_millis(1500));
        drop(pause);
    });
}

#[test]
fn a_restored_guest_has_its_old_connections_reset_and_is_reached_before_it_speaks() {
    let site = Site::new();
    let server = site.guest.run(|| listen(80));
    let first = site.start("");
    let (guest, peer) = site.pair(PUBLIC[0]);
    say(&guest, &peer);
    drop(first);
    assert_eq!(read_until_reset(&peer), b"");
    let _second = site.start("-p 8080:80");
    say(&connect("127.0.0.1", 8080).unwrap(), &accept(&server));
    (&guest).write_all(b"still there?").unwrap();
    assert_eq!(read_until_reset(&guest), b"");
}

#[test]
#[ignore = "long: moves 10 GiB each way"]
fn ten_gibibytes_arrive_intact_in_bounded_memory() {
    let site = Site::new();
    let running = site.start("");
    let (guest, server) = site.pair(PUBLIC[0]);
    let before = running.status("VmHWM");
    transfer(&guest, &server, 10 << 30);
    transfer(&server, &guest, 10 << 30);
    // Two buffers and the link's backlog, with room for the code that has been paged in.
    assert!(running.status("VmHWM") - before < 8 << 10);
}
