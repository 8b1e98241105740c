//! Firewall rules and traffic filters in a pod's namespace hold, or are refused by name.

use std::io::{ErrorKind, Write};
use std::net::UdpSocket;

use serde_json::{Value, json};
use turnstile_lab::{eventually, load_modules};
use turnstile_pod_network::join;

use crate::join::{assert_gateway_answers, open};
use crate::rig::{Namespace, Node};

const TC_MODULES: [&str; 5] = ["sch_netem", "cls_matchall", "cls_flower", "act_gact", "act_police"];

/// Each script sets policy in a new namespace, whose refusal must have the words beside it.
fn assert_refused(cases: &[(&str, &str)]) {
    for (script, words) in cases {
        let pod = Namespace::new();
        pod.sh(&format!("ip link add eth0 up type dummy; {script}"));
        let error = join(&pod.path).expect_err(script);
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{script}: {error}");
        assert!(error.to_string().contains(words), "{script}: {error}");
        assert_eq!(pod.link_names(), ["lo", "eth0"]);
    }
}

fn load_firewall_modules() {
    load_modules(&["nf_tables", "iptable_filter", "iptable_raw", "ip6table_filter", "xfrm_user"]);
}

#[test]
fn firewall_rules_of_each_kind_are_refused_by_name() {
    load_firewall_modules();
    assert_refused(&[
        (
            "iptables-legacy -A OUTPUT -j DROP",
            "iptables-legacy rules in chain OUTPUT of table filter",
        ),
        ("iptables-legacy -t raw -P PREROUTING DROP", "chain PREROUTING of table raw"),
        ("ip6tables-legacy -P INPUT DROP", "ip6tables-legacy rules in chain INPUT"),
        ("iptables-nft -A INPUT -j DROP", "iptables-nft rules in chain INPUT of table filter"),
        ("ip6tables-nft -P OUTPUT DROP", "drop policy on chain OUTPUT of table filter"),
        (
            "nft 'table inet mesh { chain out { type filter hook output priority 0; drop; }; }'",
            "chain out of table mesh",
        ),
        ("ip xfrm policy add dst 192.0.2.0/24 dir out action block", "IPsec"),
    ]);
}

#[test]
fn empty_tables_pass_and_a_rule_that_comes_later_is_found() {
    load_firewall_modules();
    let pod = Namespace::new();
    pod.sh("ip link add eth0 up type dummy
            for tool in iptables-legacy ip6tables-legacy iptables-nft; do
                $tool -A INPUT -j DROP; $tool -F
            done");
    let joined = join(&pod.path).unwrap();
    joined.check_policy().unwrap();
    pod.sh("iptables-legacy -A INPUT -j DROP");
    assert!(joined.check_policy().unwrap_err().to_string().contains("chain INPUT"));
}

#[test]
fn traffic_control_that_a_guest_would_escape_is_refused_by_name() {
    load_modules(&TC_MODULES);
    let filter =
        |rest| format!("tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress {rest}");
    assert_refused(&[
        ("tc qdisc add dev lo root netem delay 1ms", "netem qdisc on lo"),
        (
            "ip link set eth0 alias turnstile-vf=0000:00:00.0; tc qdisc add dev eth0 root netem",
            "netem qdisc on eth0",
        ),
        (&filter("pref 65535 matchall action drop"), "on eth0 (matchall, pref 65535)"),
        (&filter("pref 1 matchall action pass"), "on eth0 (matchall, pref 1)"),
        (&filter("pref 2 u32 match u8 0 0 police rate 1mbit burst 9k drop"), "(u32, pref 2)"),
    ]);
}

#[test]
fn a_qdisc_and_filters_that_drop_hold_for_a_guest() {
    load_modules(&TC_MODULES);
    let node = Node::new();
    let pod = node.pod("bridge");
    pod.tc("qdisc add dev eth0 root netem
            qdisc add dev eth0 clsact
            filter add dev eth0 egress protocol 0x88b5 matchall action drop
            filter add dev eth0 ingress protocol ip flower ip_proto udp dst_port 9 action drop
            filter add dev eth0 ingress protocol ip u32 match ip dport 7 0xffff action drop");
    let joined = join(&pod.path).unwrap();
    let tap = &joined.taps()[0];
    assert_gateway_answers(&pod, tap);
    let count = |what: &str, key: &str| -> Vec<u64> {
        let listing = pod.sh(&format!("tc -json -stats {what}"));
        let entries: Vec<Value> = serde_json::from_str(&listing).unwrap();
        entries.iter().filter_map(|entry| entry.pointer(key)?.as_u64()).collect()
    };
    let drops =
        |side| count(&format!("filter show dev eth0 {side}"), "/options/actions/0/stats/drops");

    let frame = [&[0xff; 6][..], &tap.mac, &[0x88, 0xb5], &[0; 46]].concat();
    let mut queue = open(&pod, tap);
    queue.write_all(&frame).unwrap();
    eventually("the guest's frame is dropped", || (drops("egress") == [1]).then_some(()));

    let socket = node.namespace.within(|| UdpSocket::bind("192.0.2.1:0").unwrap());
    socket.set_broadcast(true).unwrap();
    for port in [7, 9] {
        socket.send_to(b"for the guest", ("192.0.2.255", port)).unwrap();
    }
    eventually("the node's are dropped", || drops("ingress").starts_with(&[1, 1]).then_some(()));

    // Nothing but the guest sends a frame of this length.
    let sent = || count("qdisc show dev eth0 root", "/bytes")[0];
    let before = sent();
    queue.write_all(&[&frame[..12], &[0x88, 0xb6], &[0; 1300]].concat()).unwrap();
    eventually("the qdisc has the frame", || (sent() >= before + 1314).then_some(()));
}

#[test]
fn what_portmap_and_bandwidth_leave_is_accepted() {
    load_modules(&["nf_tables", "nft_compat", "nft_chain_nat", "iptable_nat", "ifb"]);
    load_modules(&["xt_nat", "xt_MASQUERADE", "xt_mark", "xt_comment", "xt_addrtype"]);
    load_modules(&["xt_multiport", "xt_tcpudp", "xt_conntrack"]);
    let ports = json!([{ "hostPort": 8080, "containerPort": 80, "protocol": "tcp" }]);
    let chained = [
        json!({ "type": "portmap", "runtimeConfig": { "portMappings": ports } }),
        json!({
            "type": "bandwidth",
            "ingressRate": 8_000_000, "ingressBurst": 800_000,
            "egressRate": 8_000_000, "egressBurst": 800_000,
        }),
    ];
    let node = Node::new();
    let pod = node.pod_of_chain("bridge", &chained);
    let on_the_node = node.namespace.sh("iptables -t nat -S; tc qdisc");
    assert!(on_the_node.contains("192.0.2.2:80") && on_the_node.contains("tbf"), "{on_the_node}");
    assert_gateway_answers(&pod, &join(&pod.path).unwrap().taps()[0]);
}
