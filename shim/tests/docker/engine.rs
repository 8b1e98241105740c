//! A Docker daemon of the test's own, with its default bridge and firewall rules.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use turnstile_lab::{Output, Process, Signal, eventually};
use turnstile_sys::ChildGuard;

use crate::daemon::IMAGE;
use crate::node::{NODE_ADDRESS, Node, client_dir, mounts, runtime};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Docker {
    dockerd: ChildGuard,
    node: Node,
    programs: PathBuf,
    /// The mounts while no container exists.
    idle_mounts: Vec<String>,
    dir: TempDir,
}

impl Docker {
    /// Starts the Docker that `scripts/fetch-clients` calls `client`, and loads the image.
    pub fn start(client: &str) -> Self {
        let programs = client_dir(client);
        let node = Node::start("moby");
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        let config = json!({
            "containerd": node.containerd.path("socket"),
            "data-root": path("data"),
            "exec-root": path("exec"),
            "pidfile": path("pid"),
            "hosts": [format!("unix://{}", path("socket").display())],
            // These keep the machine's own resolver out of the containers.
            "dns": [NODE_ADDRESS],
            "dns-search": ["."],
        });
        fs::write(path("daemon.json"), config.to_string()).unwrap();
        let log = File::create(path("log")).unwrap();
        let mut command = Command::new(programs.join("dockerd"));
        command.env_clear().arg("--config-file").arg(path("daemon.json"));
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", programs.display()));
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let dockerd = ChildGuard::from(command.spawn().unwrap());

        let mut docker = Self { dockerd, node, programs, idle_mounts: Vec::new(), dir };
        eventually("dockerd listens", || {
            let ended = docker.dockerd.wait_timeout(Duration::from_millis(500)).unwrap();
            assert_eq!(ended, None, "dockerd has ended");
            docker.log().contains("API listen on").then_some(())
        });
        docker.ok(&format!("load -i {}", docker.node.containerd.path("image.tar").display()));
        docker.idle_mounts = mounts();
        docker
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A command for the client `program` that reaches this daemon and no other.
    pub fn client(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("DOCKER_CONFIG", self.path("client"));
        command.env("DOCKER_HOST", format!("unix://{}", self.path("socket").display()));
        command
    }

    /// `docker` with arguments that have spaces between them.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.client(self.programs.join("docker"));
        command.args(words.split_whitespace());
        command
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        Process::run(&mut self.command(words)).assert_code(0).stdout
    }

    /// `docker run` of a shell script, under the runtime that is tested.
    pub fn run(&self, name: &str, flags: &str, script: &str) -> Command {
        let mut command = self.command(&format!("run --pull never --runtime {}", runtime()));
        command.args(["--name", name, "--hostname", name]).args(flags.split_whitespace());
        command.args([IMAGE, "sh", "-c", script]);
        command
    }

    #[track_caller]
    pub fn detach(&self, name: &str, flags: &str, script: &str) {
        Process::run(&mut self.run(name, &format!("--detach {flags}"), script)).assert_code(0);
    }

    #[track_caller]
    pub fn exec(&self, name: &str, script: &str) -> Output {
        Process::run(self.command("exec").args([name, "sh", "-c", script]))
    }

    /// One field of a container, such as `.State.Pid`.
    #[track_caller]
    pub fn inspect(&self, name: &str, field: &str) -> String {
        self.ok(&format!("container inspect --format {{{{{field}}}}} {name}")).trim_end().into()
    }

    #[track_caller]
    pub fn address(&self, name: &str, network: &str) -> String {
        let field = format!(".NetworkSettings.Networks.{network}.IPAddress");
        let address = self.inspect(name, &field);
        assert!(!address.is_empty(), "{name} has no address on {network}");
        address
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        self.node.assert_nothing_is_left(&self.idle_mounts);
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }
}

impl Drop for Docker {
    /// Lets the daemon stop the containers of a failed test, and undo its own mounts.
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- dockerd\n{}", self.log());
        }
        let signalled = self.dockerd.signal(Signal::TERM);
        if let Err(error) = signalled.and_then(|_| self.dockerd.wait_timeout(STOP_TIMEOUT)) {
            eprintln!("cannot stop dockerd: {error}");
        }
    }
}
