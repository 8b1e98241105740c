//! A machine that runs containers: a network with no route out, and a containerd on it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, thread};

use rustix::process::{Resource, Rlimit, Signal, kill_process, setrlimit};
use turnstile_lab::{eventually, load_modules};

use crate::daemon::{Daemon, TURNSTILE};
use crate::network::{self, host};

/// The node's own address, from the range for documentation.
pub const NODE_ADDRESS: &str = "192.0.2.1";

/// A container's script. It serves its host name over HTTP, and exits with the status that is
/// written to `/tmp/status`.
pub const SERVER: &str = "echo to stdout; echo to stderr >&2; hostname >/tmp/index.html; \
    mkfifo /tmp/status; httpd -h /tmp; read status </tmp/status; exit $status";

/// What the rules of Docker and of the CNI plug-ins take.
const FIREWALL_MODULES: [&str; 12] = [
    "br_netfilter",
    "nf_conntrack_netlink",
    "nft_chain_nat",
    "nft_compat",
    "xt_MASQUERADE",
    "xt_addrtype",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_multiport",
    "xt_nat",
    "xt_tcpudp",
];

/// The runtime under test.
pub fn runtime() -> String {
    env::var("TURNSTILE_TEST_RUNTIME").unwrap_or_else(|_| TURNSTILE.into())
}

pub fn is_turnstile() -> bool {
    runtime() == TURNSTILE
}

/// The directory in which `scripts/fetch-clients` has put the programs of `name`.
pub fn client_dir(name: &str) -> PathBuf {
    let dir = turnstile_initramfs::cache_dir().unwrap().join("clients").join(name);
    assert!(dir.is_dir(), "{} is missing; run: scripts/fetch-clients {name}", dir.display());
    dir
}

pub struct Node {
    pub containerd: Daemon,
}

impl Node {
    /// Moves this thread to a new network, and starts containerd with the image in `namespace`.
    pub fn start(namespace: &'static str) -> Self {
        Self::start_with(namespace, |_| "disabled_plugins = ['io.containerd.grpc.v1.cri']".into())
    }

    /// As [`Self::start`], with the settings that `more` makes of containerd's directory.
    pub fn start_with(namespace: &'static str, more: impl FnOnce(&Path) -> String) -> Self {
        network::enter();
        load_modules(&FIREWALL_MODULES);
        host(&format!(
            "ip link add node0 up type dummy; ip address add {NODE_ADDRESS}/32 dev node0"
        ));
        // A service manager raises this for containerd, and containers inherit it.
        let descriptors = Some(65536);
        setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
        Self { containerd: Daemon::start_with(namespace, more) }
    }

    /// Waits until no container has a process, a socket, a cgroup or an interface, and the mounts
    /// are `mounts_before` again.
    #[track_caller]
    pub fn assert_nothing_is_left(&self, mounts_before: &[String]) {
        let left = || {
            let mut left = mounts();
            left.retain(|mount| !mounts_before.contains(mount));
            left.extend(runtime_processes());
            left.extend(container_interfaces());
            left.extend(docker_cgroups());
            left
        };
        eventually(&format!("{:#?} are gone", left()), || {
            if left().is_empty() {
                return Some(());
            }
            // The emulated host's one processor has the cleaning up to do.
            thread::sleep(Duration::from_secs(1));
            None
        });
        self.containerd.assert_nothing_is_left();
    }
}

impl Drop for Node {
    /// Shows containerd's log, which has the shim's, if the test has failed.
    fn drop(&mut self) {
        // The dump that this signal asks for marks where the log ends.
        if thread::panicking() && kill_process(self.containerd.pid(), Signal::USR1).is_ok() {
            let log = self.containerd.wait_for_log("BEGIN goroutine stack dump");
            eprintln!("--- containerd\n{log}");
        }
    }
}

/// A mount on the emulated host, which later tests must not see.
pub struct Mount(&'static str);

impl Mount {
    pub fn new(kind: &str, target: &'static str) -> Self {
        host(&format!("mkdir -p {target}; mount -t {kind} {kind} {target}"));
        Self(target)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        host(&format!("umount --lazy {}", self.0));
    }
}

/// The targets of all mounts.
pub fn mounts() -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    table.lines().map(|line| line.split(' ').nth(1).unwrap().into()).collect()
}

/// The directories in `/proc` of the process's vCPU threads.
pub fn vcpu_threads(pid: &str) -> Vec<PathBuf> {
    let mut threads = subdirectories(format!("/proc/{pid}/task"));
    assert!(!threads.is_empty(), "there is no process {pid}");
    threads.retain(|thread| name_of(thread).starts_with("vcpu"));
    threads
}

/// Waits until the [`SERVER`] called `name` answers on `port`: at the node's address, which the
/// firewall translates, and on loopback, which takes another way.
#[track_caller]
pub fn assert_published(port: u16, name: &str) {
    for address in [NODE_ADDRESS, "127.0.0.1"] {
        let page = eventually(&format!("{address}:{port} answers"), || {
            let answer = http_get(address, port).unwrap_or_default();
            if let Some((_, page)) = answer.split_once("\r\n\r\n") {
                return Some(page.to_owned());
            }
            thread::sleep(Duration::from_secs(1));
            None
        });
        assert_eq!(page.trim_end(), name);
    }
}

fn http_get(address: &str, port: u16) -> io::Result<String> {
    let mut stream = TcpStream::connect((address, port))?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}

/// The shims of any runtime, VMs, and Docker's helpers for published ports.
fn runtime_processes() -> Vec<String> {
    let mut found = Vec::new();
    for process in subdirectories("/proc") {
        let name = name_of(&process);
        // One that has ended has no executable, even if nobody has waited for it yet.
        let is_running = process.join("exe").read_link().is_ok();
        let prefixes = ["containerd-shim", "turnstile", "docker-proxy", "nerdctl"];
        if is_running && prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            found.push(format!("{} ({name})", process.display()));
        }
    }
    found
}

/// The node's taps and veths. A container's namespace, with any tap in it, can outlive the
/// container only through a process or a mount, and those are looked for too.
fn container_interfaces() -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    names.filter(|name| name.starts_with("veth") || name.contains("tap")).map(Into::into).collect()
}

fn docker_cgroups() -> Vec<String> {
    let cgroups = subdirectories("/sys/fs/cgroup/docker");
    cgroups.iter().map(|cgroup| cgroup.display().to_string()).collect()
}

/// The name of a process or thread, or nothing if it has gone.
fn name_of(task: &Path) -> String {
    fs::read_to_string(task.join("comm")).unwrap_or_default().trim_end().into()
}

fn subdirectories(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.map(|entry| entry.path()).collect()
}
