//! `turnstile-cni` as a runtime calls it. Each test has a virtual function of its own.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;

use serde_json::{Value, json};
use turnstile_pod_network::join;

use crate::rig::{Namespace, Node, call};

const MAC: &str = "02:00:00:00:00:07";

struct Network {
    node: Node,
    function: String,
    config: Value,
}

impl Network {
    fn on_function(number: usize) -> Self {
        let node = Node::new();
        let function = turnstile_lab::virtual_functions().remove(number);
        let config = json!({
            "cniVersion": "1.0.0", "name": format!("net{number}"), "type": "turnstile-cni",
            "deviceID": function, "mtu": 9000, "ipam": node.host_local(),
        });
        Self { node, function, config }
    }

    /// Calls the plug-in with `changes` to the configuration. The error is its code and message.
    fn call(
        &self,
        verb: &str,
        container: &str,
        pod: &Path,
        changes: Value,
    ) -> Result<Value, String> {
        let mut config = self.config.clone();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        // The text is as an editor on Windows saves it.
        let text = format!("\u{feff}{config:#}\n").replace('\n', "\r\n");
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile-cni"));
        call(&mut command, verb, container, pod);
        let output = self.node.namespace.run(&mut command, &text);
        if output.status.success() && output.stdout.is_empty() {
            return Ok(Value::Null);
        }
        let answer: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        assert_eq!(answer["cniVersion"], config["cniVersion"]);
        if output.status.success() {
            Ok(answer)
        } else {
            Err(format!("{}: {}", answer["code"], answer["msg"].as_str().unwrap()))
        }
    }

    fn leases(&self) -> usize {
        let directory =
            self.node.state.path().join("ipam").join(self.config["name"].as_str().unwrap());
        let names =
            fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().file_name());
        names.filter(|name| name.to_str().unwrap().parse::<std::net::IpAddr>().is_ok()).count()
    }
}

#[track_caller]
fn assert_fails(result: Result<Value, String>, code: u32, text: &str) {
    let error = result.unwrap_err();
    assert!(error.starts_with(&format!("{code}: ")) && error.contains(text), "{error}");
}

#[test]
fn a_function_reaches_the_guest_whatever_the_order_of_commands() {
    let network = Network::on_function(0);
    let pod = Namespace::new();
    let call = |verb, changes| network.call(verb, "a", &pod.path, changes);
    call("DEL", json!({})).unwrap();
    assert_fails(call("CHECK", json!({})), 3, "a was not given eth0");

    let result = call("ADD", json!({"runtimeConfig": {"mac": MAC}})).unwrap();
    assert_eq!(result["interfaces"], json!([{"name": "eth0", "mac": MAC, "sandbox": pod.path}]));
    assert_eq!(
        result["ips"][0],
        json!({"address": "192.0.2.2/24", "gateway": "192.0.2.1", "interface": 0})
    );
    assert_fails(call("ADD", json!({})), 100, "a has eth0 already");
    let check = || call("CHECK", json!({"prevResult": result}));
    check().unwrap();

    let joined = join(&pod.path).unwrap();
    let guest = Namespace::new();
    assert_eq!(joined.taps(), []);
    assert_eq!(joined.virtual_functions(), [network.function.as_str()]);
    // This function is a drive, so a guest may have no interface for it.
    guest.within(|| joined.plan().apply()).unwrap();
    guest.ip(&format!("link add ens1 address {MAC} type dummy"));
    guest.within(|| joined.plan().apply()).unwrap();
    let link = &guest.list("address show eth0")[0];
    assert_eq!(link["mtu"], 9000);
    assert_eq!(link["flags"], json!(["BROADCAST", "UP", "LOWER_UP"]));
    assert_eq!(link["addr_info"][0]["local"], "192.0.2.2");
    assert_eq!(guest.list("route show default")[0]["gateway"], "192.0.2.1");

    pod.ip("route delete default");
    assert_fails(check(), 101, "the route to 0.0.0.0/0");
    pod.ip("address delete 192.0.2.2/24 dev eth0");
    assert_fails(check(), 101, "the address 192.0.2.2/24");

    assert_eq!(network.leases(), 2);
    for _ in 0..2 {
        call("DEL", json!({})).unwrap();
        assert_eq!((network.leases(), pod.link_names()), (0, vec!["lo".to_owned()]));
    }
    assert_fails(check(), 3, "a was not given eth0");
}

#[test]
fn of_two_pods_that_ask_at_once_one_gets_the_function() {
    let network = &Network::on_function(1);
    let pods = [("a", Namespace::new()), ("b", Namespace::new())];
    let add =
        |(name, pod): &(&str, Namespace), changes| network.call("ADD", name, &pod.path, changes);
    let respelled = json!({"deviceID": "", "runtimeConfig": {"deviceID": network.function[5..]}});
    let results = thread::scope(|scope| {
        let first = scope.spawn(|| add(&pods[0], json!({})));
        let second = add(&pods[1], respelled);
        [first.join().unwrap(), second]
    });
    let lost = results.iter().position(Result::is_err).unwrap();
    let loser = &pods[lost];
    let winner = &pods[1 - lost];
    assert_fails(results[lost].clone(), 100, &format!("belongs to {}", winner.0));

    network.call("DEL", loser.0, &loser.1.path, json!({})).unwrap();
    assert_fails(add(loser, json!({"name": "other"})), 100, "belongs to");
    // This call has neither the namespace nor the function's address.
    network.call("DEL", winner.0, Path::new(""), json!({"deviceID": null})).unwrap();
    add(loser, json!({})).unwrap();
}

#[test]
fn a_failed_add_leaves_nothing() {
    let network = Network::on_function(2);
    let pod = Namespace::new();
    let add = |changes| network.call("ADD", "a", &pod.path, changes);
    let mut unreachable = network.node.host_local();
    unreachable["routes"] = json!([{"dst": "10.0.0.0/8", "gw": "203.0.113.1"}]);
    for (changes, code, text) in [
        (json!({"ipam": unreachable}), 5, "cannot add the route to 10.0.0.0/8"),
        (json!({"ipam": {"type": "host-local"}}), 999, "host-local: "),
        (json!({"ipam": {"type": "absent"}}), 7, "is no plug-in in"),
        (json!({"vlan": 5}), 7, "cannot be given Vlan"),
    ] {
        assert_fails(add(changes), code, text);
        assert_eq!((network.leases(), pod.link_names()), (0, vec!["lo".to_owned()]));
    }

    let earlier = json!({"interfaces": [{"name": "br0"}]});
    let result = add(json!({"cniVersion": "0.3.1", "prevResult": earlier})).unwrap();
    assert_eq!(result["interfaces"][0], earlier["interfaces"][0]);
    assert_eq!(
        json!([result["ips"][1]["version"], result["ips"][1]["interface"]]),
        json!(["6", 1])
    );
}

#[test]
fn mistakes_are_named() {
    let network = Network::on_function(3);
    let pod = Namespace::new();
    let call = |verb, changes| network.call(verb, "a", &pod.path, changes);
    let device = Path::new("/sys/bus/pci/devices").join(&network.function);
    let parent = fs::read_link(device.join("physfn")).unwrap();
    for (changes, code, text) in [
        (json!({"cniVersion": "0.2.0"}), 1, "must be one of"),
        (json!({"vlanProto": "802.1ad"}), 2, "vlanProto is \"802.1ad\""),
        (json!({"deviceID": null}), 7, "deviceID is needed"),
        (json!({"deviceID": "eth2"}), 7, "not a PCI address"),
        (json!({"deviceID": "ffff:00:00.0"}), 7, "is no PCI device"),
        (json!({"deviceID": parent.file_name().unwrap().to_str()}), 7, "not a virtual function"),
        (json!({"vlan": 4095}), 7, "must be 0 to 4094"),
        (json!({"VLAN": 5}), 7, "write \"VLAN\" as \"vlan\""),
        (json!({"mac": "01:00:00:00:00:01"}), 7, "not a unicast MAC"),
    ] {
        assert_fails(call("ADD", changes), code, text);
    }
    call("DEL", json!({"vlan": "refused by ADD"})).unwrap();
    assert_fails(call("CHECK", json!({"cniVersion": "0.3.1"})), 1, "0.4.0 or later");
    assert_fails(call("GC", json!({})), 4, "CNI_COMMAND");
    assert_fails(network.call("ADD", "a", network.node.state.path(), json!({})), 4, "CNI_NETNS");
    assert_eq!(call("VERSION", json!({})).unwrap()["supportedVersions"][3], "1.0.0");

    // As PID 1 of a namespace of its own, the plug-in takes the node's network for the host's.
    let mut alone = Command::new("unshare");
    alone.args(["--pid", "--fork", "--mount-proc", env!("CARGO_BIN_EXE_turnstile-cni")]);
    crate::rig::call(&mut alone, "ADD", "a", Path::new("/proc/1/ns/net"));
    let refusal = network.node.namespace.run(&mut alone, &network.config.to_string()).stdout;
    assert!(refusal.contains("it is the host's own"), "{refusal}");

    fs::write(device.join("driver/unbind"), &network.function).unwrap();
    assert_fails(call("ADD", json!({})), 7, "is bound to no driver");
}
