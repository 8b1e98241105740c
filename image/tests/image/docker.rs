//! Images that Docker builds and saves, and that containerd exports as Docker 25 and later do.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use turnstile_image::testing::{ImageBuilder, LayerBuilder};

use crate::mount::Mount;
use crate::workspace::Workspace;

const START_TIMEOUT: Duration = Duration::from_secs(120);
const DOCKER: &str = "DOCKER_BUILDKIT=0 DOCKER_CONFIG=. docker --host unix://$PWD/docker.sock";

/// An engine with its own data, socket and containerd, in namespaces with no network.
struct Engine(Child);

impl Engine {
    fn start(workspace: &Workspace) -> Self {
        workspace.shell("dockerd --version", "docker.io");
        workspace.write("daemon.json", "{}");
        // With an empty /run, the engine cannot find the machine's containerd, and starts its own.
        // It also writes to /etc/docker and /opt, which overlays keep off the machine.
        let script = "mount -t tmpfs none /run; mount -t tmpfs none /opt; mkdir /run/etc /run/work
            mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work none /etc
            exec dockerd --config-file daemon.json \
                --bridge=none --iptables=false --ip-forward=false \
                --host unix://$PWD/docker.sock --data-root $PWD/data --exec-root $PWD/run";
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--mount", "sh", "-ec", script]).current_dir(workspace.path("."));
        let log = workspace.path("dockerd.log");
        let mut engine = Self(unshare.stderr(File::create(&log).unwrap()).spawn().unwrap());
        let start = Instant::now();
        loop {
            let log = fs::read_to_string(&log).unwrap();
            if log.contains("API listen on") {
                return engine;
            }
            assert!(
                engine.0.try_wait().unwrap().is_none() && start.elapsed() < START_TIMEOUT,
                "{log}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}

#[test]
#[ignore = "long: starts a Docker engine"]
fn what_docker_builds_and_saves_is_read_as_docker_reads_it() {
    let workspace = Workspace::new();
    let _engine = Engine::start(&workspace);
    let lower = LayerBuilder::new()
        .file("usr/lib/a", "a")
        .symlink("lib", "usr/lib")
        .file("gone/a", "")
        .file("opaque/old", "")
        .file("su", "su")
        .mode(0o4755)
        .owner(70_000, 70_000)
        .hard_link("su2", "su");
    let upper =
        LayerBuilder::new().file(".wh.gone", "").dir("opaque").file("opaque/.wh..wh..opq", "");
    ImageBuilder::new()
        .layer(lower)
        .layer(upper.clone())
        .layer(upper)
        .write_layout(workspace.path("base"));
    workspace.shell(
        "skopeo --insecure-policy copy -q oci:base docker-archive:base.tar:base:1",
        "skopeo",
    );
    workspace.write("context/file", "built");
    workspace.write("context/Dockerfile", "FROM base:1\nCOPY file /lib/\nUSER 7\nCMD [\"go\"]\n");
    let id = workspace.shell(
        &format!(
            "{DOCKER} load -q -i base.tar >&2; {DOCKER} build -q -t app:1 context
            {DOCKER} save -o one.tar app:1; {DOCKER} save app:1 base:1 | gzip >two.tgz
            {DOCKER} export -o export.tar $({DOCKER} create --network none app:1)"
        ),
        "docker.io",
    );
    let ctr = "ctr --address run/containerd/containerd.sock --namespace test images";
    workspace.shell(
        &format!("{ctr} import --no-unpack one.tar; {ctr} export new.tar docker.io/library/app:1"),
        "containerd",
    );
    let exported =
        workspace.shell("tar -tf export.tar | grep -Ev '/$|^(dev|etc)/|^.dockerenv' | sort", "tar");

    for name in ["one.tar", "two.tgz:app:1", "new.tar", "new.tar:app:1"] {
        let image = workspace.get(name).unwrap();
        assert_eq!((&image.id, image.config.user.as_deref()), (&id, Some("7")));
        let mount = Mount::image(&image);
        assert_eq!(mount.files().join("\n"), exported);
        assert_eq!(mount.read("usr/lib/file"), "built");
        workspace.store.remove(&id).unwrap();
    }
    assert!(workspace.get("two.tgz").unwrap_err().is_configuration());
}
