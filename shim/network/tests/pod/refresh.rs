//! A guest follows interfaces that come, change and go after the join.

use std::io::ErrorKind;
use std::thread;

use turnstile_pod_network::{Joined, Plan, Update, join};

use crate::join::assert_gateway_answers;
use crate::plan::settings;
use crate::rig::{Namespace, Node, mac_text};

const FIRST: &str = "link add eth0 address 02:00:00:00:00:01 up type dummy
    address add 192.0.2.2/24 dev eth0
    route add default via 192.0.2.1";
const SECOND: &str = "link add eth1 address 02:00:00:00:00:02 up type dummy
    address add 198.51.100.2/24 dev eth1
    address add 2001:db8::2/64 dev eth1 nodad
    route add 10.1.0.0/16 via 198.51.100.1
    route add default via 2001:db8::1
    rule add from 198.51.100.2 table 7";

/// A joined namespace, and one that stands for its guest.
struct Pod {
    host: Namespace,
    guest: Namespace,
    joined: Joined,
}

impl Pod {
    fn new() -> Self {
        let host = Namespace::new();
        let guest = Namespace::new();
        let joined = join(&host.path).unwrap();
        guest.within(|| joined.plan().apply()).unwrap();
        Self { host, guest, joined }
    }

    /// Changes the host's side, and plugs in and applies what follows. Nothing is unplugged.
    fn change(&mut self, lines: &str) -> Update {
        self.host.ip(lines);
        let update = self.joined.refresh().unwrap();
        for tap in &update.added {
            self.guest.ip(&format!("link add address {} type dummy", mac_text(tap.mac)));
        }
        if let Some(plan) = &update.plan {
            let plan: Plan = serde_json::from_str(&serde_json::to_string(plan).unwrap()).unwrap();
            self.guest.within(|| plan.apply().and_then(|()| plan.apply())).unwrap();
        }
        assert_eq!(self.joined.refresh().unwrap(), Update::default());
        update
    }

    fn assert_alike(&self) {
        let of = |namespace| {
            let mut lines = settings(namespace);
            lines.retain(|line| !["tstap", "tsgone", "\"lo\""].iter().any(|it| line.contains(it)));
            lines
        };
        assert_eq!(of(&self.guest), of(&self.host));
    }
}

#[test]
fn an_interface_comes_changes_and_goes() {
    let mut pod = Pod::new();
    for not_ready in [
        "link add veth01ab9ef up type dummy\naddress add 192.0.2.2/24 dev veth01ab9ef",
        "link set veth01ab9ef down\nlink set veth01ab9ef name eth0",
    ] {
        assert_eq!(pod.change(not_ready), Update::default());
    }
    let added = pod.change("link set eth0 up\nroute add default via 192.0.2.1").added;
    assert_eq!((added.len(), pod.joined.taps()), (1, &added[..]));
    pod.assert_alike();

    // The default route goes with the old address, and is the same afterwards.
    let update = pod.change(
        "link set eth0 mtu 1300
        address delete 192.0.2.2/24 dev eth0
        address add 192.0.2.3/24 dev eth0
        route add default via 192.0.2.1
        neighbour add 192.0.2.1 lladdr 02:00:00:00:00:09 dev eth0",
    );
    assert_eq!((update.added, update.removed), (vec![], vec![]));
    assert_eq!(pod.host.list(&format!("link show {}", added[0].name))[0]["mtu"], 1300);
    pod.assert_alike();

    let update = pod.change("link set eth0 address 02:00:00:00:00:07");
    assert_eq!((update.added[0].mac, update.removed), ([2, 0, 0, 0, 0, 7], added));
    pod.assert_alike();

    let removed = pod.change("link set eth0 down\nlink set eth0 name veth01ab9ef").removed;
    assert_eq!(removed, update.added);
    assert_eq!(pod.host.link_names(), ["lo", "veth01ab9ef"]);
    assert_eq!(pod.guest.list("route show").len(), 0);
}

#[test]
fn a_second_network_brings_its_routes_and_takes_them_away() {
    let mut pod = Pod::new();
    pod.change(FIRST);
    let second = pod.change(SECOND).added;
    pod.assert_alike();
    pod.change("route replace default via 198.51.100.1");
    pod.assert_alike();
    let update =
        pod.change("link delete eth1\nrule delete table 7\nroute add default via 192.0.2.1");
    assert_eq!(update.removed, second);
    pod.assert_alike();
}

#[test]
fn an_interface_that_returns_between_two_refreshes_is_set_up_anew() {
    let mut pod = Pod::new();
    let first = pod.change(FIRST).added;
    pod.guest.ip("link delete eth0");
    let update = pod.change(&format!("link delete eth0\n{FIRST}"));
    assert_eq!((update.added.len(), update.removed), (1, first));
    pod.assert_alike();
}

#[test]
fn an_update_leaves_alone_what_the_pod_has_set_up() {
    const SYSCTL: &str = "/proc/sys/net/core/somaxconn";
    let mut pod = Pod::new();
    pod.host.sh(&format!("echo 77 > {SYSCTL}"));
    pod.change(FIRST);
    assert_eq!(pod.guest.sh(&format!("cat {SYSCTL}; echo 88 > {SYSCTL}")), "77\n");
    pod.guest.ip("link set eth0 mtu 1280
        address add 203.0.113.2/24 dev eth0
        route replace default via 203.0.113.1
        link add own up type dummy
        address add 10.9.0.1/24 dev own");
    let before = settings(&pod.guest);
    pod.change(SECOND);
    pod.change("link delete eth1\nrule delete table 7");
    let mut after = settings(&pod.guest);
    after.retain(|line| !line.contains("tsgone"));
    assert_eq!(after, before);
    assert_eq!(pod.guest.sh(&format!("cat {SYSCTL}")), "88\n");
}

#[test]
fn what_cannot_be_followed_is_refused_and_nothing_is_lost() {
    let mut pod = Pod::new();
    let first = pod.change(FIRST).added;
    pod.host.ip("link delete eth0
        link add net1 up type dummy
        link set net1 alias turnstile-vf=0000:00:00.0");
    let error = pod.joined.refresh().unwrap_err();
    assert!(error.to_string().starts_with("net1, a virtual function"), "{error}");
    pod.host.ip(&format!("link delete net1\n{SECOND}"));
    pod.host.tc("qdisc add dev lo root pfifo");
    assert_eq!(pod.joined.refresh().unwrap_err().kind(), ErrorKind::Unsupported);
    pod.host.tc("qdisc delete dev lo root");
    let update = pod.change("link set lo up");
    assert_eq!((update.added.len(), update.removed), (1, first));
    pod.assert_alike();
}

#[test]
fn a_watcher_sees_an_interface_whose_frames_then_cross() {
    let node = Node::new();
    let pod = Namespace::new();
    let mut joined = join(&pod.path).unwrap();
    let mut watcher = joined.watch().unwrap();
    node.connect(&pod);
    assert!(watcher.wait());
    let added = joined.refresh().unwrap().added;
    assert_gateway_answers(&pod, &added[0]);

    let waiter = thread::spawn(move || while watcher.wait() {});
    drop(joined);
    waiter.join().unwrap();
    assert_eq!(pod.link_names(), ["lo", "eth0"]);
}

#[test]
fn nothing_holds_the_namespace_after_a_drop() {
    let node = Node::new();
    let pod = Namespace::new();
    node.connect(&pod);
    let joined = join(&pod.path).unwrap();
    let mut watcher = joined.watch().unwrap();
    let listener = joined.listen_on_loopback().unwrap();
    let _relay = joined.dns_relay().unwrap();
    drop((joined, pod));
    turnstile_lab::eventually("the veth goes with the namespace", || {
        (node.namespace.link_names() == ["lo"]).then_some(())
    });
    assert!(!watcher.wait() && listener.accept().is_none());
}
