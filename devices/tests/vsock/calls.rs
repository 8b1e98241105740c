//! Making connections: from the host, from the guest, and through the local_listeners.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;

use turnstile_devices::testing::{Guest, Via};
use turnstile_devices::virtio::vsock::{Vsock, VsockOptions};
use turnstile_sys::threads::Threads;

use crate::rig::*;

#[test]
fn the_host_calls_before_the_driver_is_ready_and_loses_no_byte() {
    for via in [Via::Mmio, Via::Pci] {
        let machine = Machine::new(via);
        assert_eq!(u64::from_le_bytes(machine.guest.config(0)), u64::from(GUEST_CID));
        let host = machine.dial("CONNECT 52\nearly");
        let mut rig = machine.start();
        let mut link = rig.answer();
        rig.run(&mut link, |link| link.received.len() == 5);
        assert_eq!((link.port, &link.received[..]), (52, &b"early"[..]));

        rig.write(&mut link, b"reply");
        let expected = format!("OK {}\nreply", link.host_port);
        assert_eq!(read(&host, expected.len()), expected.as_bytes());
    }
}

#[test]
fn a_line_may_come_in_pieces_and_a_refused_caller_sees_the_end() {
    let mut rig = Rig::new();
    let mut host = rig.machine.dial("conn");
    rig.assert_quiet();
    host.write_all(b"ect 52\r\nunread").unwrap();
    let request = rig.next();
    assert_eq!((request.op, request.dst_port), (REQUEST, 52));
    rig.send(&GuestSocket::new(52, request.src_port).packet(RST));
    assert_eq!(read_to_end(&host), b"");
    rig.assert_quiet();
}

#[test]
fn a_caller_that_says_anything_else_is_dropped() {
    let mut rig = Rig::new();
    for line in ["\n", "CONNECT\n", "LISTEN 1\n", "CONNECT 4294967296\n", &"1".repeat(99)] {
        assert_eq!(read_to_end(&rig.machine.dial(line)), b"", "{line}");
    }
    let unfinished = rig.machine.dial("CONNECT 1");
    unfinished.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_to_end(&unfinished), b"");
    rig.assert_quiet();
}

#[test]
fn the_guest_reaches_the_socket_of_its_port_if_one_listens() {
    for via in [Via::Mmio, Via::Pci] {
        let mut rig = Machine::new(via).start();
        assert!(rig.call(1000, 52).is_none());
        let listener = rig.machine.listen(52);
        let mut link = rig.call(1000, 52).unwrap();
        rig.write(&mut link, b"hello");
        assert_eq!(read(&listener.accept().unwrap().0, 5), b"hello");
    }
}

#[test]
fn an_expectation_keeps_its_data_through_a_reset_comes_first_and_serves_once() {
    let machine = Machine::new(Via::Pci);
    let mut host = machine.local_listeners.expect_on(52).unwrap();
    assert_eq!(machine.local_listeners.expect_on(52).unwrap_err().kind(), ErrorKind::AddrInUse);
    host.write_all(b"orders").unwrap();
    drop(host);
    let listener = machine.listen(52);
    let mut rig = machine.start().machine.start();

    let mut link = rig.call(1000, 52).unwrap();
    rig.run(&mut link, |link| link.host_flags == NO_SEND | NO_RECEIVE);
    assert_eq!(link.received, b"orders");

    let mut second = rig.call(1001, 52).unwrap();
    rig.write(&mut second, b"next");
    assert_eq!(read(&listener.accept().unwrap().0, 4), b"next");
}

#[test]
fn expectations_end_with_the_device() {
    let options = VsockOptions { name: "vsock".into(), guest_cid: 3, socket: None };
    let vsock = Vsock::new(options, &Threads::default()).unwrap();
    let local_listeners = vsock.local_listeners();
    let (port, mut host) = local_listeners.expect().unwrap();
    assert!((0xc000_0000..0xffff_0000).contains(&port));
    host.write_all(b"unread").unwrap();

    let guest = Guest::new(vsock, Via::Mmio);
    drop((guest.start::<3>(), guest));
    assert_eq!(read_to_end(&with_timeouts(host)), b"");
    assert_eq!(local_listeners.expect().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn reserved_addresses_are_refused() {
    for guest_cid in [0, 1, 2, u32::MAX] {
        let options = VsockOptions { name: "vsock".into(), guest_cid, socket: None };
        let error = Vsock::new(options, &Threads::default()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_call_waits_for_a_receive_buffer() {
    let mut rig = Machine::new(Via::Pci).start_with(&[]);
    rig.send(&GuestSocket::new(1000, 52).packet(REQUEST));
    let _host = rig.machine.dial("CONNECT 53\n");
    rig.framing = vec![4096];
    rig.post(RX_AREA);
    assert_eq!((rig.next().op, rig.answer().port), (RST, 53));
    assert_eq!(rig.machine.counters[0].requests.get(), 2);
}
