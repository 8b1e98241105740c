//! Clones on other taps.

use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::thread;

use turnstile::{Net, Vm};
use turnstile_lab::{enter_network_namespace, eventually};

use super::{builder, text};
use crate::guests::{Tree, run, tool};
use crate::network::add_tap;

fn net(tap: &str, subnet: u8) -> Net {
    Net::tap(tap).address([10, 0, subnet, 2], 24).gateway([10, 0, subnet, 1])
}

#[track_caller]
fn assert_refused(snapshot: &Path, net: Option<Net>, words: &str) {
    let mut restore = Vm::restore(snapshot).unwrap();
    if let Some(net) = net {
        restore = restore.net(net);
    }
    let error = restore.start().unwrap_err().to_string();
    assert!(error.starts_with("--net: tap=") && error.contains(words), "{error}");
}

#[test]
#[ignore = "it runs three Linux guests; `scripts/test --long` runs it"]
fn a_clone_takes_another_tap_and_address_with_its_queues_and_offloads() {
    const BYTES: usize = 8 << 20;
    enter_network_namespace();
    add_tap("tap0", "multi_queue", &["10.0.0.1/24"]);
    add_tap("tap1", "multi_queue", &["10.0.1.1/24", "10.9.9.9/32"]);
    add_tap("single", "", &[]);
    add_tap("small", "multi_queue", &[]);
    run(tool("ip").args(["link", "set", "small", "mtu", "1400"]));
    let root = Tree::new().erofs();
    let vm = builder(&root).cpus(2).net(net("tap0", 0)).start().unwrap();
    text(&vm, "ping -c1 -W60 10.0.0.1");
    let dir = tempfile::tempdir().unwrap();
    let snapshot = dir.path().join("snapshot");
    vm.snapshot(&snapshot).unwrap();

    assert_refused(&snapshot, None, "give --net");
    assert_refused(&snapshot, Some(Net::tap("single")), "queues=2, but the tap has only one");
    assert_refused(&snapshot, Some(Net::tap("tap1").queues(1)), "queues=2");
    assert_refused(&snapshot, Some(Net::tap("small")), "MTU of 1500");

    let moved = net("tap1", 1).mac([2, 0, 0, 0, 0, 9]);
    let clone = Vm::restore(&snapshot).unwrap().net(moved).start().unwrap();
    let addresses = "cat /sys/class/net/eth0/address; ip -o address show eth0 | awk '{print $4}'";
    assert_eq!(text(&clone, addresses), "02:00:00:00:00:09\n10.0.1.2/24\nfe80::ff:fe00:9/64");
    text(&vm, "ping -c1 -W60 10.0.0.1");
    let listener = TcpListener::bind("10.9.9.9:5000").unwrap();
    let sender = thread::spawn(move || listener.accept().unwrap().0.write_all(&vec![1; BYTES]));
    assert_eq!(text(&clone, "nc 10.9.9.9 5000 < /dev/null | wc -c"), BYTES.to_string());
    sender.join().unwrap().unwrap();
    let frames = text(&clone, "cat /sys/class/net/eth0/statistics/rx_packets");
    assert!(BYTES / frames.parse::<usize>().unwrap() > 1500, "{frames} frames");
    assert!(run(tool("ip").args(["-details", "link", "show", "tap1"])).contains("numqueues 2"));

    // The tap is made anew, with another MAC address. The guest must not cling to the old one.
    drop((vm, clone));
    run(tool("ip").args(["link", "delete", "tap0"]));
    assert_refused(&snapshot, None, "give --net");
    add_tap("tap0", "multi_queue", &["10.0.0.1/24"]);
    let again = Vm::restore(&snapshot).unwrap().start().unwrap();
    text(&again, "! grep 10.0.0.1 /proc/net/arp && ping -c1 -W60 10.0.0.1");
}

#[test]
#[ignore = "it runs two Linux guests; `scripts/test --long` runs it"]
fn a_guest_without_the_agent_keeps_its_addresses() {
    enter_network_namespace();
    add_tap("tap0", "", &[]);
    add_tap("tap1", "", &["10.0.0.1/24"]);
    let root = Tree::new().erofs();
    let vm = builder(&root).agent(false).net(net("tap0", 0)).start().unwrap();
    eventually("the shell is up", || vm.console_tail().contains(" # ").then_some(()));
    let dir = tempfile::tempdir().unwrap();
    let snapshot = dir.path().join("snapshot");
    vm.snapshot(&snapshot).unwrap();

    assert_refused(&snapshot, Some(net("tap1", 1)), "leave out ip=");
    assert_refused(&snapshot, Some(Net::tap("tap1").mac([2; 6])), "MAC address must stay");
    let _clone = Vm::restore(&snapshot).unwrap().net(Net::tap("tap1")).start().unwrap();
    run(tool("ping").args(["-c1", "-W60", "10.0.0.2"]));
}
