//! A containerd of the test's own, with an image of BusyBox.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rustix::process::Pid;
use serde_json::json;
use tempfile::TempDir;
use turnstile_lab::{Output, Process, eventually};

pub const TURNSTILE: &str = "io.containerd.turnstile.v2";
pub const RUNC: &str = "io.containerd.runc.v2";
pub const SHIM: &str = env!("CARGO_BIN_EXE_containerd-shim-turnstile-v2");
pub const IMAGE: &str = "turnstile.test/busybox:1";

const SHIM_CONFIG: &str = "
memory-mib = 256
disk-mib = 64
max-cpus = 2
allowed-rootfs = ['fs', 'fs-dax', 'blk']
";

/// The flags of `ctr run` that let a container run the host's programs.
pub const HOST_PROGRAMS: [&str; 4] = [
    "--mount=type=bind,src=/usr,dst=/usr,options=bind:ro",
    "--mount=type=bind,src=/lib,dst=/lib,options=bind:ro",
    "--mount=type=bind,src=/lib64,dst=/lib64,options=bind:ro",
    "--env=PATH=/bin:/usr/bin:/usr/sbin",
];

pub struct Daemon {
    process: Option<Process>,
    namespace: &'static str,
    dir: TempDir,
}

impl Daemon {
    pub fn start() -> Self {
        Self::start_at_level("info")
    }

    pub fn start_at_level(level: &str) -> Self {
        Self::start_with("default", |_| {
            format!("disabled_plugins = ['io.containerd.grpc.v1.cri']\ndebug.level = '{level}'")
        })
    }

    /// Starts containerd with the image in `namespace`, and the settings that `more` makes of the
    /// directory.
    pub fn start_with(namespace: &'static str, more: impl FnOnce(&Path) -> String) -> Self {
        let mut daemon = Self { process: None, namespace, dir: tempfile::tempdir().unwrap() };
        let [root, state, socket] = ["root", "state", "socket"].map(|name| daemon.path(name));
        let more = more(daemon.dir.path()).replace("version = 2", "");
        let config = format!(
            "version = 2\nroot = {root:?}\nstate = {state:?}\ngrpc.address = {socket:?}\n{more}\n\
             [plugins.'io.containerd.internal.v1.opt']\npath = {root:?}\n"
        );
        fs::write(daemon.path("config.toml"), config).unwrap();
        fs::write(daemon.path("shim.toml"), SHIM_CONFIG).unwrap();
        daemon.restart();
        daemon.ctr(&["images", "import", &daemon.make_image()]);
        daemon
    }

    /// Starts containerd, after killing the one that runs.
    pub fn restart(&mut self) {
        self.process = None;
        let shims = Path::new(SHIM).parent().unwrap().display();
        let mut command = Command::new("containerd");
        command.env("PATH", format!("{shims}:{}:/usr/sbin:/sbin", env::var("PATH").unwrap()));
        command.env("TURNSTILE_SHIM_CONFIG", self.path("shim.toml"));
        let mut process = Process::spawn(command.arg("--config").arg(self.path("config.toml")));
        process.wait_for_stderr("containerd successfully booted");
        self.process = Some(process);
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.as_ref().unwrap().id().cast_signed()).unwrap()
    }

    /// Waits for `text` in containerd's log, and returns the log since the last wait.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> String {
        self.process.as_mut().unwrap().wait_for_stderr(text)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Makes the directory `name` if it is missing, and returns the `--mount` that binds it.
    pub fn volume(&self, name: &str, destination: &str) -> String {
        fs::create_dir_all(self.path(name)).unwrap();
        format!("type=bind,src={},dst={destination},options=rbind", self.path(name).display())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("ctr");
        command.arg("--address").arg(self.path("socket"));
        command.args(["--namespace", self.namespace]).args(words);
        command
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn ctr(&self, words: &[&str]) -> String {
        Process::run(&mut self.command(words)).assert_code(0).stdout
    }

    /// `ctr run` of a shell script.
    pub fn run_under(&self, runtime: &str, id: &str, flags: &[&str], script: &str) -> Command {
        let mut command = self.command(&["run", "--runtime", runtime]);
        command.args(flags).args([IMAGE, id, "sh", "-c", script]);
        command
    }

    pub fn run(&self, id: &str, flags: &[&str], script: &str) -> Command {
        self.run_under(TURNSTILE, id, flags, script)
    }

    #[track_caller]
    pub fn detach(&self, id: &str, flags: &[&str], script: &str) {
        Process::run(&mut self.run(id, &[&["--detach", "--null-io"], flags].concat(), script))
            .assert_code(0);
    }

    pub fn exec(&self, id: &str, script: &str) -> Output {
        Process::run(&mut self.command(&["task", "exec", "--exec-id", "e", id, "sh", "-c", script]))
    }

    /// The task's process ID and its status.
    pub fn task(&self, id: &str) -> (i32, String) {
        let list = self.ctr(&["task", "list"]);
        let rows = list.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.into_iter().find(|row| row[0] == id).expect("the task is listed");
        (row[1].parse().unwrap(), row[2].into())
    }

    pub fn remove(&self, id: &str) {
        self.ctr(&["task", "delete", "--force", id]);
        self.ctr(&["container", "delete", id]);
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        wait_for_shim_processes(0);
        let bundles = self.path("state/io.containerd.runtime.v2.task").join(self.namespace);
        let dirs = ["/run/turnstile".as_ref(), "/run/containerd/s".as_ref(), bundles.as_path()];
        let cgroup = Path::new("/sys/fs/cgroup").join(self.namespace);
        let cgroups = || entries(&cgroup).filter(|entry| entry.is_dir());
        let left = || dirs.into_iter().flat_map(entries).chain(cgroups()).collect::<Vec<_>>();
        eventually(&format!("{:?} are gone", left()), || left().is_empty().then_some(()));
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        assert!(!mounts.contains(self.dir.path().to_str().unwrap()), "{mounts}");
    }

    /// Makes an archive in the form of `docker save`.
    fn make_image(&self) -> String {
        let tree = turnstile_initramfs::cache_dir().unwrap().join("root/tree");
        let in_dir = |program: &str, words: &[&str]| {
            Process::run(Command::new(program).args(words).current_dir(&self.dir))
                .assert_code(0)
                .stdout
        };
        let tree = format!("-C{}", tree.display());
        in_dir("tar", &["-cf", "layer.tar", &tree, "--exclude=fio", "bin", "etc", "tmp"]);
        let layers = [format!("sha256:{}", &in_dir("sha256sum", &["layer.tar"])[..64])];
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Env": ["PATH=/bin"], "Cmd": ["sleep", "100000"] },
            "rootfs": { "type": "layers", "diff_ids": layers },
        });
        let manifest =
            json!([{ "Config": "image.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
        fs::write(self.path("image.json"), config.to_string()).unwrap();
        fs::write(self.path("manifest.json"), manifest.to_string()).unwrap();
        in_dir("tar", &["-cf", "image.tar", "manifest.json", "image.json", "layer.tar"]);
        self.path("image.tar").to_str().unwrap().into()
    }
}

#[track_caller]
pub fn wait_for_shim_processes(count: usize) {
    eventually(&format!("the shim has {count} processes"), || {
        (shim_processes().len() == count).then_some(())
    });
}

/// The processes that run the shim's executable. They are all this test's, since the emulated host
/// has one processor and so runs one test at a time.
pub fn shim_processes() -> Vec<Pid> {
    let shim = Path::new(SHIM).canonicalize().unwrap();
    let is_shim = |process: &PathBuf| process.join("exe").read_link().is_ok_and(|exe| exe == shim);
    let pid = |process: PathBuf| Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?);
    entries("/proc".as_ref()).filter(is_shim).filter_map(pid).collect()
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
