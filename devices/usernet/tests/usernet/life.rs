//! The helper's confinement, and its end.

use std::fs;
use std::io::Write;
use std::net::Shutdown;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use turnstile_sys::sandbox::{Policy, Role, Sandbox};
use turnstile_sys::threads::Threads;
use turnstile_usernet::{Framing, Network, Options, POLICY};

use crate::site::*;

fn signal(network: &Network, signal: Signal) {
    kill_process(Pid::from_raw(network.id().cast_signed()).unwrap(), signal).unwrap();
}

fn sandboxed_threads() -> Threads {
    let policy = Policy { devices: vec![&POLICY], has_windows: false };
    Threads::confined(Sandbox::new(Some(policy), &[]).unwrap()).unwrap()
}

#[test]
fn roots_helper_has_no_capability_no_stray_descriptor_and_a_filter() {
    let _site = Site::new();
    let inheritable = rustix::io::dup(fs::File::open("/proc/self/status").unwrap()).unwrap();
    let (network, _link) = Network::start(&Options::default(), Framing::Virtio).unwrap();
    drop(inheritable);
    let dir = format!("/proc/{}", network.id());
    let status = fs::read_to_string(format!("{dir}/status")).unwrap();
    for line in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", "Threads:\t1"] {
        assert!(status.contains(line), "{status}");
    }
    for entry in fs::read_dir(format!("{dir}/fd")).unwrap() {
        let target = fs::read_link(entry.unwrap().path()).unwrap();
        assert!(!target.is_absolute(), "{target:?}");
    }
    assert!(!fs::read_to_string(format!("{dir}/environ")).unwrap().contains("CARGO"));
}

#[test]
fn only_a_kill_ends_the_helper_which_is_reported_and_resets_its_peers() {
    let site = Site::new();
    let running = site.start("");
    let (report, reports) = mpsc::channel();
    running.network.on_failure(&sandboxed_threads(), move || report.send(()).unwrap()).unwrap();
    let (guest, server) = site.pair(PUBLIC[0]);
    for ignored in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::TSTP] {
        signal(&running.network, ignored);
    }
    say(&guest, &server);
    assert!(reports.try_recv().is_err());
    signal(&running.network, Signal::KILL);
    reports.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(read_until_reset(&server), b"");
}

#[test]
fn a_drop_in_the_sandbox_frees_the_ports_and_reports_nothing() {
    let site = Site::new();
    let Running { relay: _relay, network } = site.start("-p 8080:80");
    let process = format!("/proc/{}", network.id());
    let threads = sandboxed_threads();
    let (report, reports) = mpsc::channel();
    network.on_failure(&threads, move || report.send(()).unwrap()).unwrap();
    threads.spawn("control".into(), Role::Control, || drop(network)).unwrap().join().unwrap();
    assert!(!fs::exists(process).unwrap());
    wait_until_free(8080);
    assert_eq!(reports.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn what_was_acknowledged_is_delivered_after_the_vm_has_ended() {
    const LEN: usize = 500_000;
    let site = Site::new();
    // Small buffers in the kernel leave most of the data in the helper.
    fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 4096 16384").unwrap();
    let running = site.start("");
    let (guest, mut server) = site.pair(PUBLIC[0]);
    write_pattern(&guest, LEN);
    wait_until("all is acknowledged", || {
        site.guest.run(|| crate::namespace::sh("ss -Htn state fin-wait-2")).contains(PUBLIC[0])
    });
    thread::scope(|scope| {
        scope.spawn(|| drop(running));
        thread::sleep(Duration::from_millis(300));
        server.write_all(b"nobody reads this").unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        read_pattern(&server, LEN);
    });
}

/// The test runs itself again, as the parent that is killed.
#[test]
fn the_helper_ends_with_a_parent_that_is_killed() {
    const VARIABLE: &str = "USERNET_TEST_PARENT";
    if std::env::var_os(VARIABLE).is_some() {
        let options = Options { publish: vec!["8080:80".parse().unwrap()], ..Options::default() };
        let _network = Network::start(&options, Framing::Virtio).unwrap();
        kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    }
    let _site = Site::new();
    let mut parent = Command::new("/proc/self/exe");
    parent.arg("the_helper_ends_with_a_parent").env(VARIABLE, "").stdout(Stdio::null());
    assert_eq!(parent.status().unwrap().code(), None);
    wait_until_free(8080);
}
