//! TCP through a tap, each test in a network namespace of its own.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use turnstile::stats::Traffic;
use turnstile_bare::peer;
use turnstile_bare::step::{Connect, Link};
use turnstile_bare::tap::{TAP, with_tap};
use turnstile_lab::Process;

use crate::support::{KERNEL, Scratch, TRANSPORTS};
use crate::{BYTES, both_ways, exchange};

const USUAL: Connect = Connect { over: Link::Net, tso: true, mergeable: true, event_idx: true };

/// What each frame has beside its payload, which at the usual MTU is at most [`MSS`].
const HEADERS: u64 = 54;
const MSS: u64 = 1460;

/// Returns the counters of the receive and the transmit queue.
fn stream(connect: Connect, transport: &str, limit: &str, bytes: u64) -> [Traffic; 2] {
    let scratch = Scratch::new();
    let mut command = scratch.vm(&both_ways(connect, bytes));
    command.args(["--transport", transport, "--net", &format!("tap={TAP}{limit}")]);
    with_tap(|listener| {
        let vm = Process::spawn(&mut command);
        exchange(vm, peer::accept::<TcpStream>(listener).expect("the guest connects"), bytes);
    })
    .expect("make a tap");
    let device = scratch.typed_stats().devices.into_iter().find(|device| device.id == "net0");
    let device = device.expect("the device is counted");
    assert_eq!(device.last_error, None);
    [0, 1].map(|queue| device.queues[queue].clone())
}

#[test]
fn large_frames_arrive_whole_and_are_counted() {
    for transport in TRANSPORTS {
        let [receive, transmit] = stream(USUAL, transport, "", BYTES);
        assert!(receive.bytes_read >= BYTES + HEADERS * receive.requests);
        assert!(transmit.bytes_written >= BYTES + HEADERS * transmit.requests);
        assert!(receive.requests.max(transmit.requests) < BYTES / MSS / 2);
        assert_eq!((receive.bytes_written, transmit.bytes_read), (0, 0));
        assert_eq!((receive.throttled, transmit.throttled), (0, 0));
    }
}

#[test]
fn a_guest_without_segmentation_offload_gets_frames_of_the_mtu() {
    let [receive, transmit] = stream(Connect { tso: false, ..USUAL }, "pci", "", BYTES);
    assert!(receive.requests.min(transmit.requests) > BYTES / MSS);
}

#[test]
fn a_driver_needs_neither_mergeable_buffers_nor_the_event_index() {
    stream(Connect { mergeable: false, event_idx: false, ..USUAL }, "mmio", "", BYTES);
}

#[test]
fn a_limit_delays_frames_and_loses_none() {
    // Twice what the buckets start with.
    let [receive, transmit] = stream(USUAL, "pci", ",rx-bandwidth=60K,tx-bandwidth=60K", 120 << 10);
    assert!(receive.throttled > 0 && transmit.throttled > 0);
}

/// The address of a guest on `tap0`, on a host with this name and this `/etc/machine-id`.
fn default_mac(host_name: &str, machine_id: &str) -> [u8; 6] {
    let scratch = Scratch::new();
    let on_that_host = |_| {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWUTS) }.expect("unshare");
        let set_up = format!(
            "echo {host_name} >/proc/sys/kernel/hostname; mount --make-rprivate /
             mount -t tmpfs none /etc; echo {machine_id} >/etc/machine-id"
        );
        Process::run(Command::new("sh").args(["-ec", &set_up])).assert_code(0);
        assert_eq!(fs::read_dir("/etc").expect("list /etc").count(), 1);
        let vm = turnstile::Vm::builder().kernel(scratch.path(KERNEL));
        let prepared = vm.net(turnstile::Net::tap(TAP)).prepare().expect("open the tap");
        prepared.taps().map(|(_, mac, ..)| mac).next().expect("the VM has a tap")
    };
    with_tap(on_that_host).expect("make a tap")
}

#[test]
fn the_default_mac_differs_from_host_to_host_and_not_from_run_to_run() {
    let hosts = [("a", "0123"), ("a", "4567"), ("b", "0123"), ("a", "")];
    let macs = hosts.map(|(name, id)| default_mac(name, id));
    assert_eq!(std::collections::BTreeSet::from(macs).len(), hosts.len());
    assert_eq!(hosts.map(|(name, id)| default_mac(name, id)), macs);
}
