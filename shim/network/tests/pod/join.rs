//! Taps and filters: that frames cross them, and that they go away.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::{mem, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::NamedTempFile;
use turnstile_lab::eventually;
use turnstile_pod_network::{Tap, clear, join};

use crate::rig::{Namespace, Node, mac_text};

const VETH: &str = "link add eth0 up type veth peer name eth1";

/// Opens a queue as a monitor does, which the kernel allows only if the tap is `multi_queue`.
pub fn open(pod: &Namespace, tap: &Tap) -> File {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let queue = pod.within(|| options.open("/dev/net/tun").unwrap());
    let flags = i16::try_from(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_MULTI_QUEUE).unwrap();
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..tap.name.len()].copy_from_slice(tap.name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the call reads and writes one `ifreq`.
    assert_eq!(unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }, 0);
    queue
}

/// Asks for the bridge's address by ARP, as the guest, and waits for the answer.
pub fn assert_gateway_answers(pod: &Namespace, tap: &Tap) {
    let arp = |operation| [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
    let guest = [192, 0, 2, 2];
    let gateway = [192, 0, 2, 1];
    let request = [&[0xff; 6][..], &tap.mac, &arp(1), &tap.mac, &guest, &[0; 6], &gateway].concat();
    let mut queue = open(pod, tap);
    let mut frame = [0; 2048];
    eventually("the gateway's answer", || {
        queue.write_all(&request).unwrap();
        while queue.read(&mut frame).is_ok() {
            if frame[..6] == tap.mac && frame[12..22] == arp(2) && frame[28..32] == gateway {
                return Some(());
            }
        }
        None
    });
}

/// Joins, and then loses all descriptors without a destructor's running, as a killed shim does.
pub fn join_and_crash(pod: &Namespace) {
    let path = pod.path.clone();
    let shim = thread::spawn(move || {
        // SAFETY: no descriptor passes between this thread and the others.
        unsafe { unshare_unsafe(UnshareFlags::FILES) }.unwrap();
        mem::forget(join(&path).unwrap());
    });
    shim.join().unwrap();
    // The kernel closes a thread's descriptors after it has woken whoever waits for it.
    eventually("the lock is free", || {
        (!pod.sh("cat /proc/self/net/unix").contains("@turnstile")).then_some(())
    });
}

fn links_and_filters(pod: &Namespace) -> (Vec<String>, String) {
    let shown = pod.tc("qdisc show dev eth0\nqdisc show dev eth1\nfilter show dev eth0 ingress");
    (pod.link_names(), shown)
}

#[test]
fn frames_cross_between_the_bridge_and_the_tap_also_after_a_crash() {
    let node = Node::new();
    let pod = node.pod("bridge");
    let first = join(&pod.path).unwrap();
    let [tap] = first.taps() else { panic!("{first:?}") };
    assert_eq!(pod.list("link show eth0")[0]["address"], mac_text(tap.mac));
    assert_eq!(pod.list(&format!("link show {}", tap.name))[0]["mtu"], 1400);
    assert_gateway_answers(&pod, tap);

    let taps = first.taps().to_vec();
    let plan = first.plan().clone();
    drop(first);

    join_and_crash(&pod);
    let second = join(&pod.path).unwrap();
    assert_eq!((second.taps(), second.plan()), (&taps[..], &plan));
    assert_gateway_answers(&pod, &second.taps()[0]);

    pod.ip(&format!("link delete {}", second.taps()[0].name));
    drop(second);
    assert_gateway_answers(&pod, &join(&pod.path).unwrap().taps()[0]);
}

#[test]
fn a_second_guest_is_refused_and_leaves_the_first_its_tap() {
    let node = Node::new();
    let pod = node.pod("bridge");
    let first = join(&pod.path).unwrap();
    let error = join(&pod.path).unwrap_err();
    assert_eq!(error.to_string(), "another VM is using this network namespace");
    clear(&pod.path).unwrap();
    assert_gateway_answers(&pod, &first.taps()[0]);
}

#[test]
fn dropping_or_clearing_leaves_the_pod_as_it_was() {
    let pod = Namespace::new();
    pod.ip(VETH);
    pod.tc("qdisc add dev eth0 ingress\nfilter add dev eth0 ingress u32 match u8 1 1");
    let before = links_and_filters(&pod);

    let joined = join(&pod.path).unwrap();
    assert_eq!(joined.taps().len(), 2);
    drop(joined);
    assert_eq!(links_and_filters(&pod), before);

    join_and_crash(&pod);
    assert_ne!(links_and_filters(&pod), before);
    clear(&pod.path).unwrap();
    assert_eq!(links_and_filters(&pod), before);
}

#[test]
fn a_join_that_fails_halfway_leaves_nothing() {
    let pod = Namespace::new();
    // The later of the two has more than a tap can take.
    pod.ip(&format!("{VETH}\nlink set eth0 mtu 65535"));
    pod.tc("qdisc add dev eth0 clsact");
    let before = links_and_filters(&pod);
    let error = join(&pod.path).unwrap_err().to_string();
    assert!(error.starts_with("cannot give eth0 a tap: cannot set its MTU"), "{error}");
    assert_eq!(links_and_filters(&pod), before);
}

#[test]
fn a_tunnel_is_ignored_unless_it_has_routes() {
    turnstile_lab::load_modules(&["ipip"]);
    let pod = Namespace::new();
    assert_eq!(join(&pod.path).unwrap().taps(), []);
    pod.ip("link set tunl0 up\nroute add 192.0.2.0/24 dev tunl0");
    let error = join(&pod.path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().starts_with("tunl0"), "{error}");
}

#[test]
fn a_namespace_that_is_gone_can_be_cleared_but_not_joined() {
    let unmounted = NamedTempFile::new().unwrap();
    for path in [unmounted.path(), &unmounted.path().with_extension("absent")] {
        clear(path).unwrap();
        assert!(join(path).unwrap_err().to_string().contains(path.to_str().unwrap()));
    }
}
