//! The place where one page's commands run, with the files that the manual's examples name.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use turnstile_image::testing::{ImageBuilder, LayerBuilder, Response, Server};
use turnstile_initramfs::{Archive, CachedKernel, cache_dir};
use turnstile_lab::{Output, Process, enter_network_namespace};

const BLOCK_TIMEOUT: Duration = Duration::from_mins(20);

/// Stands in for Cargo, whose build of the command is the one under test. The examples use it
/// to boot to a shell, so it also types the word that ends that.
const CARGO: &str = r#"#!/bin/sh
[ "$1 $2" = "run --" ] || { echo "only 'cargo run --' works here: mark the block" >&2; exit 1; }
shift 2
echo poweroff | turnstile "$@"
"#;

/// The test is root, and sudo would look for the command on a `PATH` of its own.
const SUDO: &str = "#!/bin/sh\nexec \"$@\"\n";

/// A home directory, on a network that has only loopback.
pub struct Scratch {
    home: TempDir,
    mirror: Server,
}

impl Scratch {
    /// Moves this thread to a network namespace of its own.
    pub fn new() -> Self {
        enter_network_namespace();
        let home = tempfile::tempdir().unwrap();
        let busybox = cached("root/tree/bin/busybox");
        succeed(Command::new(&busybox).args(["ip", "link", "set", "lo", "up"]));

        let layout = home.path().join("layout");
        let layer = LayerBuilder::new().host_path("bin/busybox", &busybox);
        let applets = succeed(Command::new(&busybox).arg("--list"));
        let applets = applets.lines().filter(|name| *name != "busybox");
        let layer =
            applets.fold(layer, |layer, name| layer.symlink(format!("bin/{name}"), "busybox"));
        ImageBuilder::new().layer(layer).write_layout(&layout);

        let scratch = Self { home, mirror: serve_as_mirror(layout) };
        scratch.install_programs();
        scratch.make_files(&busybox);
        scratch
    }

    /// Runs a block, which ends at the first command that fails.
    pub fn run(&self, script: &str) -> Output {
        let mut bash = self.command("bash");
        let mut process = Process::spawn(bash.args(["-euxo", "pipefail", "-c", script]));
        process.close_stdin();
        process.timeout(BLOCK_TIMEOUT).finish()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let search_path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.path("bin").display());
        command.current_dir(self.path("work")).env_clear().env("PATH", search_path);
        command.env("USER", "root").env("HOME", self.home.path()).env("TMPDIR", self.home.path());
        command.env("TURNSTILE_CACHE", self.path("cache"));
        command.env("TURNSTILE_REGISTRY_MIRRORS", format!("http://{}", self.mirror.host()));
        command
    }

    fn install_programs(&self) {
        fs::create_dir(self.path("bin")).unwrap();
        symlink(env!("CARGO_BIN_EXE_turnstile"), self.path("bin/turnstile")).unwrap();
        for (name, script) in [("bin/cargo", CARGO), ("bin/sudo", SUDO)] {
            fs::write(self.path(name), script).unwrap();
            fs::set_permissions(self.path(name), Permissions::from_mode(0o755)).unwrap();
        }
        // The kernel and the disk of its modules take long to make. The images are the page's own.
        fs::create_dir(self.path("cache")).unwrap();
        fs::create_dir_all(cached("disks")).unwrap();
        for name in ["distribution", "disks"] {
            symlink(cached(name), self.path("cache").join(name)).unwrap();
        }
    }

    fn make_files(&self, busybox: &Path) {
        fs::create_dir_all(self.path("work/tree/bin")).unwrap();
        let kernel = CachedKernel::find().expect("run scripts/fetch-kernel");
        symlink(kernel.image(), self.path("work/vmlinux")).unwrap();
        succeed(self.command("cp").arg("--sparse=always").arg(cached("root/ext4")).arg("img"));
        fs::copy(busybox, self.path("work/tree/bin/busybox")).unwrap();
        symlink("busybox", self.path("work/tree/bin/sh")).unwrap();
        succeed(self.command("tar").args(["-cf", "app.tar", "-C", "../layout", "."]));

        let mut initrd = Archive::with_init(Some(kernel.modules()), &[]).unwrap();
        initrd.file("/bin/busybox", 0o755, &fs::read(busybox).unwrap());
        initrd.file("/stage2", 0o755, b"#!/bin/busybox sh\nexec /bin/busybox reboot -f\n");
        fs::write(self.path("work/initrd"), initrd.finish()).unwrap();
        let config = json!({
            "boot-source": {
                "kernel_image_path": "vmlinux",
                "initrd_path": "initrd",
                "boot_args": "console=ttyS0 quiet reboot=k panic=1",
            },
            "drives": [],
            "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
        });
        fs::write(self.path("work/vm.json"), config.to_string()).unwrap();
    }
}

/// Serves the one image of an OCI layout as Docker Hub's `busybox`.
fn serve_as_mirror(layout: PathBuf) -> Server {
    let index: Value =
        serde_json::from_slice(&fs::read(layout.join("index.json")).unwrap()).unwrap();
    let manifest = index["manifests"][0]["digest"].as_str().unwrap().to_owned();
    Server::start(None, move |request| {
        let path = request.target.split('?').next().unwrap();
        let digest = match path.strip_prefix("/v2/library/busybox/") {
            Some("manifests/latest") => &manifest,
            Some(rest) => rest.rsplit('/').next().unwrap(),
            None if path == "/v2/" => return Response::new(200, "{}"),
            None => return Response::new(404, ""),
        };
        match fs::read(layout.join("blobs").join(digest.replace(':', "/"))) {
            Ok(blob) => Response::new(200, blob),
            Err(_) => Response::new(404, ""),
        }
    })
}

fn cached(name: &str) -> PathBuf {
    cache_dir().unwrap().join(name)
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    Process::run(command).assert_code(0).stdout
}
