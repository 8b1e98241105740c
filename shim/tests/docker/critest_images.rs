//! A registry on loopback, with stand-ins of BusyBox for the images that critest pulls.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use turnstile_harness::program;
use turnstile_image::testing::{ImageBuilder, LayerBuilder};
use turnstile_lab::Process;

use crate::node::client_dir;

pub const REGISTRY: &str = "127.0.0.1:5000";

/// A web server that has the name, the argument and the PID file that critest looks for.
const NGINX: &str = "#!/bin/sh
echo $$ > /var/run/nginx.pid
echo page > /tmp/index.html
trap exit TERM
httpd -f -p $2 -h /tmp & wait
";

/// Serves until the process is dropped.
pub fn serve(dir: &Path) -> Process {
    let config = json!({
        "version": "0.1",
        "log": { "accesslog": { "disabled": true } },
        "storage": { "filesystem": { "rootdirectory": dir.join("registry") } },
        "http": { "addr": REGISTRY },
    });
    let config_file = dir.join("registry.yml");
    fs::write(&config_file, config.to_string()).unwrap();
    let mut registry =
        Process::spawn(Command::new("docker-registry").arg("serve").arg(config_file));
    registry.wait_for_stderr("listening on");

    let layout = dir.join("layout");
    for (name, image) in images(dir) {
        image.write_layout(&layout);
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["--insecure-policy", "copy", "--dest-tls-verify=false"]);
        skopeo.arg(format!("oci:{}:latest", layout.display()));
        Process::run(skopeo.arg(format!("docker://{REGISTRY}/{name}"))).assert_code(0);
    }
    registry
}

fn images(dir: &Path) -> [(&'static str, ImageBuilder); 6] {
    let tree = turnstile_initramfs::cache_dir().unwrap().join("root/tree");
    let users = "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n\
                 default-user:x:1000:1000::/:/bin/sh\n";
    let groups = "root:x:0:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n";
    let files = LayerBuilder::new().host_path("bin", tree.join("bin")).dir("tmp").mode(0o1777);
    let files = files.dir("etc").file("etc/passwd", users).file("etc/group", groups);
    let files = files.dir("var").dir("var/run").file("bin/nginx", NGINX).mode(0o755);
    // The sandbox is a `sleep` too.
    let files =
        files.file("bin/pgrep", "#!/bin/sh\npidof $1 | tr ' ' '\\n' | grep -vx 1\n").mode(0o755);
    // A test masks this, which would mask the target of a link.
    let files = files.file("bin/ls", "#!/bin/sh\nexec busybox ls \"$@\"\n").mode(0o755);
    let base = ImageBuilder::new().layer(files).env(&["PATH=/bin"]).cmd(&["sh"]);
    let nginx = |port| base.clone().cmd(&["nginx", "master process", port]);
    let httpd = base.clone().cmd(&["sh", "-c", "echo httpd; exec nginx - 80"]);

    // BusyBox has no `ipcs`, and gives up a set-user-ID bit.
    let host = dir.join("programs");
    for (name, place) in [("ipcs", "/bin/ipcs"), ("id", "/root-id")] {
        program::install(&program::find(name).unwrap(), &host, place.as_ref()).unwrap();
    }
    // The static one's shell runs its own `ls`, whatever is masked.
    program::install(&client_dir("critest").join("busybox"), &host, "/bin/sh".as_ref()).unwrap();
    fs::set_permissions(host.join("root-id"), fs::Permissions::from_mode(0o4755)).unwrap();
    let with_programs = base.clone().layer(LayerBuilder::new().host_path("", &host));
    let report = ["sh", "-c", "echo Effective uid: $(/root-id -u)"];
    [
        ("e2e-test-images/nginx:1.14-2", nginx("80")),
        ("k8s-staging-cri-tools/hostnet-nginx-amd64", nginx("12003")),
        ("e2e-test-images/httpd:2.4.39-4", httpd),
        ("e2e-test-images/nonewprivs:1.3", with_programs.clone().cmd(&report)),
        ("k8s-staging-cri-tools/test-image-predefined-group", base.clone().user("1000")),
        ("e2e-test-images/busybox:1.29-2", with_programs),
    ]
}
