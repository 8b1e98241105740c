//! Containers that share a VM, as the CRI plug-in describes them.

use std::fs;
use std::time::Duration;

use turnstile_lab::{Process, load_modules};

use crate::daemon::{Daemon, HOST_PROGRAMS};
use crate::network::{self, PLUGINS, host};

pub const NAMESPACE: &str = "/run/netns/pod";

/// Makes [`NAMESPACE`] and connects it to a bridge.
pub fn add_pod_network(daemon: &Daemon) {
    host("ip netns add pod");
    bridge("ADD", daemon);
}

pub fn delete_pod_network(daemon: &Daemon) {
    bridge("DEL", daemon);
    host("ip netns delete pod");
}

fn bridge(command: &str, daemon: &Daemon) {
    let config = network::bridge(&daemon.path(""));
    let variables =
        format!("CNI_CONTAINERID=pod CNI_NETNS={NAMESPACE} CNI_IFNAME=eth0 CNI_PATH={PLUGINS}");
    host(&format!("echo '{config}' | CNI_COMMAND={command} {variables} {PLUGINS}/bridge"));
}

#[track_caller]
fn assert_refused(daemon: &Daemon, flags: &[&str], reason: &str) {
    let output = Process::run(&mut daemon.run("refused", &[flags, &["--rm"]].concat(), "true"));
    assert!(output.stderr.contains(reason), "{output:?}");
}

#[test]
fn a_pods_containers_come_and_go_in_one_vm_with_one_network_and_a_volume() {
    network::enter();
    let daemon = Daemon::start();
    add_pod_network(&daemon);
    fs::create_dir(daemon.path("volume")).unwrap();
    let network = format!("network:{NAMESPACE}");
    let volume = daemon.path("volume");
    let volume = format!("type=bind,src={},dst=/volume,options=rbind", volume.display());
    let in_pod = ["--annotation", "io.kubernetes.cri.sandbox-id=pod", "--with-ns", &network];
    let size =
        ["quota=150000", "period=100000"].map(|it| format!("io.kubernetes.cri.sandbox-cpu-{it}"));
    daemon.detach(
        "pod",
        &[&in_pod[..], &["--annotation", &size[0], "--annotation", &size[1]]].concat(),
        "sleep 1000",
    );
    let (vm, _) = daemon.task("pod");
    let ipc = format!("ipc:/proc/{vm}/ns/ipc");
    let member = [&in_pod[..], &["--with-ns", &ipc, "--mount", &volume]].concat();

    daemon.detach("server", &member, "exec httpd -f -h /volume");
    let (server, _) = daemon.task("server");
    assert!(server != vm && fs::exists(format!("/proc/{vm}/task/{server}")).unwrap());
    let script =
        "nproc; readlink /proc/self/ns/ipc; stat -c %d /volume; echo page > /volume/index.html
                  until wget -qO- 127.0.0.1 2> /dev/null; do sleep 0.1; done; cat /proc/1/comm";
    // This is how `kubectl debug --target` joins.
    let target = format!("pid:/proc/{server}/ns/pid");
    let flags = [&member[..], &["--rm", "--with-ns", &target]].concat();
    let client = Process::run(&mut daemon.run("client", &flags, script));
    let sandbox_ipc = daemon.exec("pod", "readlink /proc/self/ns/ipc").assert_code(0).stdout;
    let device = daemon.exec("server", "stat -c %d /volume").assert_code(0).stdout;
    assert_eq!(client.assert_code(0).stdout, format!("2\n{sandbox_ipc}{device}page\nhttpd\n"));
    assert_eq!(network::fetch_page(), "page\n");
    // This is how containerd forwards a port.
    let request = "printf 'GET / HTTP/1.0\\r\\n\\r\\n'";
    let answer = host(&format!("{request} | ip netns exec pod socat -t 60 - TCP:127.0.0.1:80"));
    assert!(answer.ends_with("\r\n\r\npage\n"), "{answer}");

    assert_refused(&daemon, &["--with-ns", &network], "another VM is using this network namespace");
    let hosts_ipc = [&in_pod[..], &["--with-ns", "ipc:/proc/1/ns/ipc"]].concat();
    assert_refused(&daemon, &hosts_ipc, "ipc namespace /proc/1/ns/ipc is not its sandbox's");
    assert_eq!(network::fetch_page(), "page\n");
    load_modules(&["nf_tables"]);
    host("ip netns exec pod iptables-nft -A OUTPUT -j DROP");
    assert_refused(&daemon, &member, "rules in chain OUTPUT of table filter");

    daemon.remove("server");
    daemon.remove("pod");
    daemon.assert_nothing_is_left();
    assert!(!host("ip -n pod -details link").contains("tun"));
    assert_refused(&daemon, &["--with-ns", &network], "rules in chain OUTPUT of table filter");
    delete_pod_network(&daemon);
}

#[test]
#[ignore = "its guest loads many modules; `scripts/test --long` runs it"]
fn the_rules_and_qdiscs_of_an_init_container_hold_for_the_pod() {
    network::enter();
    let daemon = Daemon::start();
    add_pod_network(&daemon);
    let network = format!("network:{NAMESPACE}");
    let in_pod = ["--annotation", "io.kubernetes.cri.sandbox-id=pod", "--with-ns", &network];
    let script =
        "echo page > /tmp/index.html; for port in 81 82 83; do httpd -p $port -h /tmp; done
                  sleep 1000";
    daemon.detach("pod", &in_pod, script);

    let init = [&in_pod[..], &HOST_PROGRAMS, &["--rm", "--cap-add", "CAP_NET_ADMIN"]].concat();
    let script = "set -e
        iptables-nft -t nat -A PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 81
        iptables-legacy -A INPUT -p tcp --dport 82 -j REJECT
        nft 'table inet pod { chain in { type filter hook input priority 0; tcp dport 83 reject; }; }'
        /usr/sbin/tc qdisc add dev eth0 root tbf rate 1gbit burst 1m limit 1m
        /usr/sbin/tc qdisc show dev eth0";
    // The guest decompresses and loads a score of modules, which takes minutes under emulation.
    let init = Process::spawn(&mut daemon.run("init", &init, script));
    let output = init.timeout(Duration::from_mins(10)).finish().assert_code(0);
    assert!(output.stdout.starts_with("qdisc tbf"), "{output:?}");

    assert_eq!(network::fetch_page(), "page\n");
    for port in [82, 83] {
        let refusal = host(&format!("! socat /dev/null TCP:10.9.0.2:{port} 2>&1"));
        assert!(refusal.contains("refused"), "{refusal}");
    }
    daemon.remove("pod");
    daemon.assert_nothing_is_left();
    delete_pod_network(&daemon);
}
