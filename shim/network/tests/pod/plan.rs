//! A plan applied in a second namespace, which stands for the guest, must make it like the first.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use serde_json::{Value, json};
use turnstile_pod_network::{Plan, join};

use crate::rig::{Namespace, Node, mac_text};

/// All that ip(8) shows, but for what differs between kernels or from moment to moment.
pub fn settings(namespace: &Namespace) -> Vec<String> {
    let mut lines = Vec::new();
    let listings = "address show\nroute show table all\nrule show\nneighbour show nud permanent";
    for listing in namespace.ip(listings).lines() {
        for mut entry in serde_json::from_str::<Vec<Value>>(listing).unwrap() {
            if let Some(addresses) = entry["addr_info"].as_array() {
                let keys = ["local", "address", "prefixlen", "broadcast", "scope", "noprefixroute"];
                let addresses = addresses.iter().filter(|address| address["scope"] != "link");
                let addresses: Vec<_> = addresses.map(|one| keys.map(|key| &one[key])).collect();
                entry = json!([entry["ifname"], entry["address"], entry["mtu"], addresses]);
            } else if entry["table"] == "local" || entry["dst"] == "fe80::/64" {
                continue;
            }
            lines.push(entry.to_string());
        }
    }
    lines.retain(|line| !line.contains("tunl0"));
    lines.sort();
    lines
}

/// Gives the guest its interfaces under names that are in the way, and returns its settings.
fn assert_carried(pod: &Namespace) -> String {
    pod.ip("link set lo up");
    let joined = join(&pod.path).unwrap();
    let plan: Plan = serde_json::from_str(&serde_json::to_string(joined.plan()).unwrap()).unwrap();
    let guest = Namespace::new();
    for (number, tap) in joined.taps().iter().rev().enumerate() {
        guest.ip(&format!("link add eth{number} up address {} type dummy", mac_text(tap.mac)));
    }
    drop(joined);
    let wanted = settings(pod);
    for _ in 0..2 {
        guest.within(|| plan.apply()).unwrap();
        assert_eq!(settings(&guest), wanted);
    }
    wanted.join("\n")
}

#[test]
fn the_stock_plugins_settings_are_carried() {
    for plugin in ["bridge", "ptp"] {
        let node = Node::new();
        let settings = assert_carried(&node.pod(plugin));
        for wanted in ["192.0.2.2", "2001:db8::2", r#""gateway":"192.0.2.1""#] {
            assert!(settings.contains(wanted), "{plugin}: {settings}");
        }
    }
}

#[test]
fn every_kind_of_route_is_carried() {
    let pod = Namespace::new();
    pod.ip("link set lo up
        link add eth0 up mtu 1440 type dummy
        link add eth1 up mtu 9000 type dummy
        link set eth0 arp on
        address add 203.0.113.80/32 dev lo
        address add 192.0.2.7/32 dev eth0
        route add 169.254.1.1 dev eth0 scope link
        route add default via 169.254.1.1 dev eth0 mtu 1400 initcwnd 20
        neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0
        address add 198.51.100.2/24 broadcast + dev eth1
        address add 198.51.100.3/24 dev eth1
        address add 10.1.0.1 peer 10.1.0.2 dev eth1
        address add 10.2.0.1/24 dev eth1 noprefixroute
        address add 2001:db8::2/64 dev eth1
        address add 2001:db8::3/64 dev eth1
        neighbour add 2001:db8::1 lladdr 02:00:00:00:00:01 dev eth1
        route add default via 198.51.100.1 metric 200 src 198.51.100.3
        route add default via fe80::1 dev eth1 metric 5
        route add 10.3.0.0/16 via 10.9.9.9 dev eth1 onlink
        route add 10.4.0.0/16 nexthop via 198.51.100.8 weight 3 nexthop via 169.254.1.1 dev eth0
        route add 10.5.0.0/16 via inet6 fe80::1 dev eth1
        route add 2001:db8:1::/48 nexthop via 2001:db8::8 nexthop via 2001:db8::9
        route add 2001:db8:2::/48 from 2001:db8::/64 via 2001:db8::1
        route add blackhole 10.6.0.0/16
        route add unreachable 2001:db8:3::/48
        route add default via 198.51.100.9 table 1000
        rule add from 198.51.100.2 table 1000");
    assert_carried(&pod);
}

#[test]
fn the_sysctls_of_the_tuning_plugin_are_carried() {
    let wanted = [
        ("net.core.somaxconn", "77"),
        ("net.ipv4.conf.all.forwarding", "1"),
        ("net.ipv4.conf.eth0.arp_ignore", "2"),
        ("net.ipv4.neigh.eth0.ucast_solicit", "9"),
    ];
    let node = Node::new();
    let tuning = json!({ "type": "tuning", "sysctl": BTreeMap::from(wanted) });
    let pod = node.pod_of_chain("bridge", &[tuning]);
    let exception = ("net.ipv4.conf.eth0.forwarding", "0");
    pod.sh("echo 0 > /proc/sys/net/ipv4/conf/eth0/forwarding");
    let joined = join(&pod.path).unwrap();
    let guest = Namespace::new();
    guest.ip(&format!("link add eth0 address {} type dummy", mac_text(joined.taps()[0].mac)));
    guest.within(|| joined.plan().apply()).unwrap();
    for (key, value) in wanted.into_iter().chain([exception]) {
        let path = format!("/proc/sys/{}", key.replace('.', "/"));
        assert_eq!(guest.within(|| fs::read_to_string(path)).unwrap().trim(), value, "{key}");
    }
}

#[test]
fn a_missing_interface_is_named_before_anything_changes() {
    let pod = Namespace::new();
    let guest = Namespace::new();
    pod.ip("link add net1 address 02:00:00:00:00:01 type dummy
        link add net2 address 02:00:00:00:00:01 type dummy");
    guest.ip("link add eth0 address 02:00:00:00:00:01 type dummy");
    let joined = join(&pod.path).unwrap();
    let error = guest.within(|| joined.plan().apply()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.to_string(), "no interface has the MAC of net2, 02:00:00:00:00:01");
    assert_eq!(guest.link_names(), ["lo", "eth0"]);
}
