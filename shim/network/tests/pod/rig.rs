//! Network namespaces, and a runtime's way of calling CNI plug-ins.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::thread;

use rustix::thread::move_into_link_name_space;
use serde_json::{Value, json};
use tempfile::TempDir;
use turnstile_lab::Process;

/// Where Debian and upstream install the stock plug-ins.
const CNI_PATH: &str = "/usr/lib/cni:/opt/cni/bin";

pub struct Namespace {
    file: File,
    pub path: PathBuf,
}

impl Namespace {
    pub fn new() -> Self {
        turnstile_lab::load_pod_network_modules();
        let maker = thread::spawn(|| {
            turnstile_lab::enter_network_namespace();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let file = maker.join().unwrap();
        Self { path: format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into(), file }
    }

    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let worker = scope.spawn(|| {
                move_into_link_name_space(self.file.as_fd(), None).unwrap();
                work()
            });
            worker.join().unwrap()
        })
    }

    /// Runs each line with ip(8).
    pub fn ip(&self, lines: &str) -> String {
        self.batch(Command::new("ip").arg("-json"), lines)
    }

    /// Runs each line with tc(8).
    pub fn tc(&self, lines: &str) -> String {
        self.batch(&mut Command::new("tc"), lines)
    }

    /// What a script that must succeed prints.
    pub fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").args(["-ec", script]);
        self.run(&mut shell, "").assert_code(0).stdout
    }

    /// The entries that one command of ip(8) lists.
    pub fn list(&self, line: &str) -> Vec<Value> {
        serde_json::from_str(&self.ip(line)).unwrap()
    }

    pub fn link_names(&self) -> Vec<String> {
        let links = self.list("link show");
        let names = links.iter().map(|link| link["ifname"].as_str().unwrap().to_owned());
        // Every namespace has this once a test has loaded ipip.
        names.filter(|name| name != "tunl0").collect()
    }

    fn batch(&self, command: &mut Command, lines: &str) -> String {
        self.run(command.args(["-batch", "-"]), &format!("{lines}\n")).assert_code(0).stdout
    }

    pub fn run(&self, command: &mut Command, input: &str) -> turnstile_lab::Output {
        self.within(|| {
            let mut process = Process::spawn_with(command, Stdio::piped(), Stdio::piped());
            process.send(input);
            process.close_stdin();
            process.finish()
        })
    }
}

/// A node: the namespace in which plug-ins run, and a directory for what they remember.
pub struct Node {
    pub namespace: Namespace,
    pub state: TempDir,
}

impl Node {
    pub fn new() -> Self {
        Self { namespace: Namespace::new(), state: TempDir::new().unwrap() }
    }

    /// Gives out 192.0.2.2 and 2001:db8::2 first.
    pub fn host_local(&self) -> Value {
        json!({
            "type": "host-local",
            "dataDir": self.state.path().join("ipam"),
            "ranges": [[{"subnet": "192.0.2.0/24"}], [{"subnet": "2001:db8::/64"}]],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        })
    }

    /// Gives a pod that exists an `eth0` with those addresses, whose peer is its gateway.
    pub fn connect(&self, pod: &Namespace) {
        self.namespace.ip(&format!(
            "link add gateway up type veth peer name eth0 netns {}
            address add 192.0.2.1/24 dev gateway
            address add 2001:db8::1/64 dev gateway nodad",
            pod.path.display()
        ));
        pod.ip("address add 192.0.2.2/24 dev eth0
            address add 2001:db8::2/64 dev eth0 nodad
            link set eth0 up");
    }

    /// A new pod with an `eth0` from a stock plug-in.
    pub fn pod(&self, plugin: &str) -> Namespace {
        self.pod_of_chain(plugin, &[])
    }

    /// A new pod with an `eth0` from `plugin`, which the plug-ins of `chained` have then worked on.
    pub fn pod_of_chain(&self, plugin: &str, chained: &[Value]) -> Namespace {
        let pod = Namespace::new();
        let first =
            json!({ "type": plugin, "isGateway": true, "mtu": 1400, "ipam": self.host_local() });
        let mut result = Value::Null;
        for config in [&first].into_iter().chain(chained) {
            let mut config = config.clone();
            config["cniVersion"] = "1.0.0".into();
            config["name"] = "pods".into();
            config["prevResult"] = result;
            let mut command = Command::new(config["type"].as_str().unwrap());
            call(
                command.env("PATH", format!("{CNI_PATH}:/usr/sbin:/sbin")),
                "ADD",
                "pod",
                &pod.path,
            );
            let output = self.namespace.run(&mut command, &config.to_string()).assert_code(0);
            result = serde_json::from_str(&output.stdout).unwrap();
        }
        pod
    }
}

/// Sets the environment in which a runtime would call a plug-in.
pub fn call(command: &mut Command, verb: &str, container: &str, namespace: &Path) {
    command.envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", container), ("CNI_IFNAME", "eth0")]);
    command.env("CNI_PATH", CNI_PATH).env("CNI_NETNS", namespace);
}

pub fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
