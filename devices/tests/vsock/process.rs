//! What the device does to its process: signals, descriptors and threads.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;
use std::{env, fs, thread};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use turnstile_devices::testing::{Via, wait_until};

use crate::rig::*;

/// Runs the calling test in a process of its own.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "TURNSTILE_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}: {report}", output.status);
}

fn limit_descriptors(current: Option<u64>) {
    setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) }).unwrap();
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn a_peer_half_closes_or_vanishes_mid_write_and_the_other_direction_drains_with_no_sigpipe() {
    alone(|| {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut rig = Rig::new();
        for vanishes in [false, true] {
            let (mut link, mut host) = rig.pair();
            rig.write(&mut link, b"read by nobody");
            link.buf_alloc = 0;
            rig.send(&link.packet(CREDIT_UPDATE));
            host.write_all(b"last words").unwrap();
            host.shutdown(Shutdown::Read).unwrap();
            let _host = if vanishes {
                drop(host);
                None
            } else {
                Some(host)
            };

            link.buf_alloc = 100;
            rig.write(&mut link, b"into a closed pipe");
            let flags = if vanishes { NO_RECEIVE | NO_SEND } else { NO_RECEIVE };
            rig.run(&mut link, |link| link.host_flags == flags && link.received == b"last words");
            rig.send(&link.packet(RST));
            rig.machine.assert_comes_to_rest();
            while rig.poll().is_some() {}
        }
        // The device's thread blocks signals, so one sent to it would still be pending.
        for task in fs::read_dir("/proc/self/task").unwrap() {
            let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
            assert!(status.contains("SigPnd:\t0000000000000000"), "{status}");
        }
    });
}

#[test]
fn a_caller_waits_while_the_process_is_out_of_descriptors() {
    alone(|| {
        let mut rig = Rig::new();
        let usual = getrlimit(Resource::Nofile).current;
        let _listener = rig.machine.listen(52);
        let late = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        limit_descriptors(Some(0));
        net::connect(&late, &SocketAddrUnix::new(rig.machine.path()).unwrap()).unwrap();
        rustix::io::write(&late, b"CONNECT 2\n").unwrap();
        assert!(rig.call(1000, 52).is_none());
        rig.assert_quiet();
        limit_descriptors(usual);
        assert_eq!(rig.answer().port, 2);
    });
}

#[test]
fn at_the_limit_of_connections_the_guest_is_refused_and_the_host_waits() {
    alone(|| {
        limit_descriptors(getrlimit(Resource::Nofile).maximum);
        let mut rig = Rig::new();
        let listener = rig.machine.listen(52);
        let connect = |port| (rig.call(port, 52).unwrap(), listener.accept().unwrap());
        let ends: Vec<_> = (1..=1024).map(connect).collect();
        assert!(rig.call(2000, 52).is_none());
        let _host = rig.machine.dial("CONNECT 53\n");
        rig.machine.assert_comes_to_rest();
        rig.assert_quiet();

        let (expected, _stream) = rig.pair();
        rig.send(&expected.packet(RST));
        rig.send(&ends[0].0.packet(RST));
        assert_eq!(rig.answer().port, 53);
    });
}

#[test]
fn a_dropped_device_leaves_no_thread_or_descriptor() {
    alone(|| {
        let census = || (count("/proc/self/fd"), count("/proc/self/task"));
        let before = census();
        let mut rig = Machine::new(Via::Mmio).start();
        let local_listeners = rig.machine.local_listeners.clone();
        let streams = [rig.pair().1, rig.machine.dial("CONN"), local_listeners.expect().unwrap().1];
        rig.assert_quiet();
        assert_eq!(rig.machine.threads.times().unwrap()[0].0, "vsock");
        drop((rig, streams));
        assert_eq!(census().0, before.0);
        // A thread that has been joined may stay in /proc a moment longer.
        wait_until(|| census() == before);
    });
}
