//! Connections across a suspension.

use std::io::Write;
use std::thread;

use crate::rig::*;

#[test]
fn a_connection_keeps_its_backlog_and_what_comes_meanwhile() {
    let mut rig = Rig::new();
    let (mut link, mut host) = rig.pair();
    let backlog = rig.fill(&mut link);
    rig.machine.guest.handle.suspend().unwrap();
    let mut caller = None;
    rig.machine.guest.assert_untouched(|| {
        host.write_all(b"during").unwrap();
        caller = Some(rig.machine.dial("CONNECT 52\n"));
    });
    rig.machine.guest.handle.resume().unwrap();

    assert_eq!(rig.step(&mut link), RW);
    assert_eq!(link.received, b"during");
    let port = rig.answer().host_port;
    let answer = format!("OK {port}\n");
    assert_eq!(read(&caller.unwrap(), answer.len()), answer.as_bytes());
    assert!(read(&host, backlog.len()) == backlog);
}

#[test]
fn streams_in_both_directions_lose_nothing_to_many_suspensions() {
    let mut rig = Rig::new();
    let (mut link, host) = rig.pair();
    let data = pattern(2 << 20);
    let handle = rig.machine.guest.handle.clone();
    thread::scope(|scope| {
        scope.spawn(|| (&host).write_all(&data).unwrap());
        let reader = scope.spawn(|| read(&host, data.len()));
        for piece in data.chunks(32 << 10) {
            rig.write(&mut link, piece);
            handle.suspend().unwrap();
            handle.resume().unwrap();
        }
        rig.run(&mut link, |link| link.received.len() == data.len());
        assert!(link.received == data && reader.join().unwrap() == data);
    });
    assert!(rig.machine.counters.iter().all(|queue| queue.errors.get() == 0));
}

#[test]
fn a_reset_or_a_drop_while_suspended_delivers_the_backlog_and_the_end_of_file() {
    for is_dropped in [false, true] {
        let mut rig = Rig::new();
        let (mut link, host) = rig.pair();
        let backlog = rig.fill(&mut link);
        rig.machine.guest.handle.suspend().unwrap();
        if is_dropped {
            rig.machine.guest.pci.clear();
        } else {
            rig.machine.guest.reset();
        }
        assert!(read_to_end(&host) == backlog);
    }
}
