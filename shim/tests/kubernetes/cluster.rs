//! Drives the cluster that `cluster.sh` brings up.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::Value;
use turnstile_lab::{Output, Process};

pub const STATE: &str = "/run/cluster";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
/// The installer's image, which the node imports when it starts.
pub const IMAGE_ARCHIVE: &str = "/run/node-image.tar";
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kubernetes/cluster.sh");

const START_TIMEOUT: Duration = Duration::from_secs(40 * 60);
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Each poll takes the one processor from what it waits for.
const POLL_INTERVAL: Duration = Duration::from_secs(4);

pub fn start() {
    let up = Process::spawn(Command::new(SCRIPT).args(["up", IMAGE_ARCHIVE]));
    up.timeout(START_TIMEOUT).finish().assert_code(0);
}

pub fn restart(daemon: &str) {
    succeed(Command::new(SCRIPT).args(["restart", daemon]));
}

fn runtime_class() -> String {
    env::var("TURNSTILE_TEST_RUNTIME_CLASS").unwrap_or_else(|_| "turnstile".into())
}

pub fn pods_are_vms() -> bool {
    !runtime_class().is_empty()
}

#[track_caller]
fn run(command: &mut Command) -> Output {
    let mut process = Process::spawn(command).timeout(TIMEOUT);
    process.close_stdin();
    process.finish()
}

/// What a command that must succeed prints.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    run(command).assert_code(0).stdout
}

fn kubectl_command(words: &[&str]) -> Command {
    let programs = turnstile_initramfs::cache_dir().unwrap().join("kubernetes/bin");
    let mut command = Command::new(programs.join("kubectl"));
    command.env("KUBECONFIG", format!("{STATE}/kubeconfig")).env("no_proxy", "*");
    command.env("GOGC", "off").args(words);
    command
}

#[track_caller]
pub fn kubectl(words: &[&str]) -> String {
    succeed(&mut kubectl_command(words))
}

pub fn spawn_kubectl(words: &[&str]) -> Process {
    Process::spawn(&mut kubectl_command(words))
}

/// Makes the objects of `pods.yaml` that have this `part` as a label.
pub fn apply(part: &str) {
    let class = if pods_are_vms() { runtime_class() } else { "null".into() };
    let path = format!("{STATE}/pods.yaml");
    fs::write(&path, include_str!("pods.yaml").replace("RUNTIME_CLASS", &class)).unwrap();
    kubectl(&["apply", "--validate=false", "-f", &path, "-l", &format!("part={part}")]);
}

/// The body at `url`, or else curl's error.
pub fn fetch(url: &str) -> Result<String, String> {
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "--max-time", "120", url]).current_dir(STATE);
    let output =
        run(curl.args(["--cacert", "ca.crt", "--cert", "admin.crt", "--key", "admin.key"]));
    if output.status.success() { Ok(output.stdout) } else { Err(output.stderr) }
}

/// Reads from the API server, at a fraction of the cost of starting kubectl.
pub fn get_text(path: &str) -> Result<String, String> {
    fetch(&format!("https://10.77.0.1:6443{path}"))
}

/// The object at `path`, or null.
pub fn get(path: &str) -> Value {
    get_text(path).map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Repeats `attempt` until it succeeds. Its error says what it has seen instead.
#[track_caller]
pub fn wait_until<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < deadline, "timed out until {what}: {seen}"),
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Waits until the object at `path` is as `is_ready` wants it, and returns it.
#[track_caller]
pub fn wait_for(path: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
    wait_until(&format!("{path} is as expected"), || {
        let object = get(path);
        if is_ready(&object) { Ok(object) } else { Err(object.to_string()) }
    })
}

/// All warnings, as `reason: message`, one on each line.
pub fn warnings() -> String {
    let events = get("/api/v1/events?fieldSelector=type=Warning");
    let line = |event: &Value| format!("{}: {}\n", event["reason"], event["message"]);
    items(&events["items"]).iter().map(line).collect()
}

pub struct Pod {
    pub name: String,
}

impl Pod {
    /// The one pod that has this `part` as a label.
    #[track_caller]
    pub fn of(part: &str) -> Self {
        let list = get(&format!("{PODS}?labelSelector=part={part}"));
        let name = list["items"][0]["metadata"]["name"].as_str().expect("the pod exists");
        Self { name: name.into() }
    }

    pub fn path(&self) -> String {
        format!("{PODS}/{}", self.name)
    }

    /// Waits until the container is in one of `states`, and returns its status.
    #[track_caller]
    pub fn wait_for_container(&self, name: &str, states: &[&str]) -> Value {
        wait_until(&format!("{name} is {states:?}"), || {
            let status = &get(&self.path())["status"];
            let kinds =
                ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"];
            let mut all = kinds.iter().flat_map(|kind| items(&status[kind]));
            let container = all.find(|it| it["name"] == name).unwrap_or(&Value::Null);
            if states.iter().any(|state| container["state"][state].is_object()) {
                return Ok(container.clone());
            }
            let has_ended = container["state"]["terminated"].is_object();
            assert!(!has_ended && status["phase"] != "Failed", "{name} has failed: {status}");
            Err(status.to_string())
        })
    }

    /// Waits for a container that must succeed, and returns its log.
    #[track_caller]
    pub fn output_of(&self, container: &str) -> String {
        let status = self.wait_for_container(container, &["terminated"]);
        let log = self.log(container);
        assert_eq!(status["state"]["terminated"]["exitCode"], 0, "{status}\n{log}");
        log
    }

    pub fn log(&self, container: &str) -> String {
        get_text(&format!("{}/log?container={container}", self.path()))
            .unwrap_or_else(|error| error)
    }

    /// What a shell script that must succeed prints.
    #[track_caller]
    pub fn exec(&self, container: &str, script: &str) -> String {
        kubectl(&["exec", &self.name, "-c", container, "--", "sh", "-ec", script])
    }

    /// Has a process in the container touch so much memory.
    #[track_caller]
    pub fn fill_memory(&self, container: &str, mib: u32) {
        let script = format!("dd if=/dev/zero of=/dev/null bs={mib}M count=1 iflag=fullblock");
        self.exec(container, &script);
    }
}
