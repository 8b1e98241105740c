//! A guest and a network namespace of the test's own.

use serde_json::Value;
use turnstile_lab::{Process, enter_network_namespace};

use crate::guests::{Tree, run, tool};
use crate::shell;

pub fn add_tap(name: &str, mode: &str, addresses: &[&str]) {
    let ip = |words: String| run(tool("ip").args(words.split_whitespace()));
    ip(format!("tuntap add {name} mode tap {mode}"));
    for address in addresses {
        ip(format!("address add {address} dev {name}"));
    }
    ip(format!("link set {name} up"));
}

#[test]
fn ping_works_both_ways_on_each_interface_with_its_address_and_route() {
    enter_network_namespace();
    add_tap("tap0", "", &["10.0.0.1/24", "10.9.9.9/32"]);
    add_tap("tap1", "multi_queue", &["fd00::1/64 nodad"]);
    let flags = [
        ["--transport", "mmio"],
        ["--net", "tap=tap0,mac=02:00:00:00:00:0a,ip=10.0.0.2/24,gateway=10.0.0.1"],
        ["--net", "tap=tap1,ip=fd00::2/64"],
    ];
    let script =
        "set -e; for to in 127.0.0.1 10.0.0.1 10.9.9.9 fd00::1; do ping -c1 -s4000 -W60 $to; done
                  cat /sys/class/net/eth0/address; read _";
    let root = Tree::new();
    let mut vm = Process::spawn(&mut shell(root.path(), flags.as_flattened(), script));
    vm.wait_for("02:00:00:00:00:0a");
    for guest in ["10.0.0.2", "fd00::2"] {
        run(tool("ping").args(["-c1", "-W60", guest]));
    }
    vm.send("\n");
    vm.finish().assert_code(0);
}

#[test]
#[ignore = "it is slow on the emulated host; `scripts/test --long` runs it"]
fn iperf3_runs_both_ways_on_several_queues_with_segmentation_offloaded() {
    const BYTES: u64 = 32 << 20;
    enter_network_namespace();
    add_tap("tap0", "multi_queue", &["10.0.0.1/24"]);
    let mut server = Process::spawn(tool("iperf3").args(["--server", "--forceflush"]));
    server.wait_for("listening");
    let stats = tempfile::NamedTempFile::new().unwrap();
    let net = "tap=tap0,ip=10.0.0.2/24";
    let path = stats.path().to_str().unwrap();
    let flags = ["--ephemeral", "--cpus", "2", "--net", net, "--stats-json", path];
    let script = "set -e; ls /sys/class/net/eth0/queues | grep -c tx-
                  iperf3 -c 10.0.0.1 -n 64M -P 4; echo next; read _; iperf3 -c 10.0.0.1 -n 64M -R";
    let mut vm = Process::spawn(&mut shell("/", &flags, script));
    assert!(vm.wait_for("next").starts_with("2\n"));
    server.wait_for("listening");
    vm.send("\n");
    vm.finish().assert_code(0);

    let stats: Value = serde_json::from_reader(stats).unwrap();
    let net = &stats["devices"][0];
    assert!(net["id"] == "net0" && net["errors"] == 0, "{net}");
    let queues = net["queues"].as_array().unwrap();
    for (first, bytes) in [(0, "bytes_read"), (1, "bytes_written")] {
        let sum = |key| {
            [first, first + 2].map(|it| queues[it][key].as_u64().unwrap()).iter().sum::<u64>()
        };
        assert!(sum(bytes) > BYTES && sum(bytes) / sum("requests") > 2 * 1500, "{net}");
    }
}
